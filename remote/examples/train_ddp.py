"""Train train_cnn.py's network on digits with DistributedDataParallel. Plain PyTorch.

python train_ddp.py
torchrun --nproc_per_node 2 train_ddp.py

The ranks divide each batch, so any number of them ends with the same weights, to rounding.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))
from examples.train_cnn import Split, build_model, evaluate, load_digits, split


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lr", type=float, default=0.03)
    parser.add_argument("--batch-size", "--batch_size", type=int, default=64, help="over all ranks")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", "--output_dir", type=Path, default=Path("checkpoints"))
    parser.add_argument("--resume", type=Path, help="a checkpoint")
    return parser.parse_args()


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Split, batches: list[torch.Tensor]
) -> float:
    """Returns the mean loss over all ranks."""
    model.train()
    is_distributed = distributed.is_initialized()
    rank, ranks = (
        (distributed.get_rank(), distributed.get_world_size()) if is_distributed else (0, 1)
    )
    total = torch.zeros((), device=data.labels.device)
    for batch in batches:
        share = batch[rank::ranks]
        # With one channel, they might pass for channels-last, and DDP would warn of that.
        scores = model(data.images[share].clone(memory_format=torch.contiguous_format))
        loss = nn.CrossEntropyLoss(reduction="sum")(scores, data.labels[share])
        optimizer.zero_grad()
        (loss * ranks / len(batch)).backward()  # the gradients are averaged, and shares may differ
        optimizer.step()
        total += loss.detach()
    if is_distributed:
        distributed.all_reduce(total)
    return total.item() / len(data.labels)


def main() -> None:
    options = parse_arguments()
    on_gpu = torch.cuda.is_available()
    device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        distributed.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(options.seed)
    training, validation = split(*load_digits(Path()), None, device)
    network = build_model(*training.images.shape[1:3]).to(device)
    optimizer = torch.optim.SGD(network.parameters(), options.lr, momentum=0.9)
    done = 0
    if options.resume:
        saved = torch.load(options.resume, map_location=device)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
    is_distributed = distributed.is_initialized()
    model = nn.parallel.DistributedDataParallel(network) if is_distributed else network
    for epoch in range(done + 1, options.epochs + 1):
        shuffler = torch.Generator().manual_seed(1000 * options.seed + epoch)
        order = torch.randperm(len(training.labels), generator=shuffler).to(device)
        batches = list(torch.split(order, options.batch_size))
        train_loss = train_epoch(model, optimizer, training, batches)
        if not is_distributed or distributed.get_rank() == 0:
            loss, accuracy = evaluate(network, validation)
            print(f"{epoch=} {train_loss=:.6f} val_loss={loss:.6f} val_accuracy={accuracy:.6f}")
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
            options.output_dir.mkdir(parents=True, exist_ok=True)
            torch.save({**state, "epoch": epoch}, options.output_dir / f"epoch-{epoch}.pt")
    if is_distributed:
        distributed.barrier()  # rank 0 may still be saving
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
