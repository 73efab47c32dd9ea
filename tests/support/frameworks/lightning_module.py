"""An ordinary Lightning script with a tiny net. It hangs, once, at each point named in --holds."""

import argparse
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--ckpt_path")
parser.add_argument("--holds", type=Path)
options = parser.parse_args()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        hold = options.holds / f"batch-{self.global_step}"
        if hold.exists():
            hold.unlink()
            print(f"holding at {hold.name}")
            while not self.trainer.received_sigterm:
                time.sleep(0.05)
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            loss = self.trainer.callback_metrics["val_loss"].item()
            print(f"Epoch {self.current_epoch}: val_loss={loss}")


lightning.seed_everything(0)
inputs = torch.randn(32, 4)
# Not shuffled: Lightning's checkpoints hold no random state.
batches = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
trainer = lightning.Trainer(
    max_epochs=14, accelerator="cpu", callbacks=[ModelCheckpoint(save_top_k=-1)]
)
trainer.fit(Regression(), batches, batches, ckpt_path=options.ckpt_path)
