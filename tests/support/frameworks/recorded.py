"""Small, ordinary programs whose output is kept in tests/data/metrics. Its README says how.

Each also writes truth.json: the values as the library itself holds them.
"""

import json
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
INPUTS = torch.randn(64, 4)
LABELS = (INPUTS.sum(1) > 0).long()
BATCHES = DataLoader(TensorDataset(INPUTS, LABELS), batch_size=16)
REDRAW_S = 0.11  # bars draw at most ten times a second


def hugging_face():
    import transformers

    transformers.set_seed(0)
    texts = (torch.randint(16, (40, 1)) + torch.arange(8)) % 16
    rows = [{"input_ids": text, "labels": text} for text in texts]
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    options = transformers.TrainingArguments(
        "out",
        num_train_epochs=3,
        learning_rate=0.01,
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="no",
        use_cpu=True,
        report_to="tensorboard",
    )
    model = transformers.GPT2LMHeadModel(config)
    trainer = transformers.Trainer(model, options, train_dataset=rows[:32], eval_dataset=rows[32:])
    trainer.train()
    history = trainer.state.log_history
    return {name: [row[name] for row in history if name in row] for name in ("loss", "eval_loss")}


def lightning(bar="tqdm"):
    import lightning
    from lightning.pytorch.callbacks import TQDMProgressBar
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    truth = {"val_loss": [], "val/top 1.acc": []}

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 2)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.log("train_loss", loss, prog_bar=True)
            return loss

        def validation_step(self, batch):
            scores = self.net(batch[0])
            self.log("val_loss", torch.nn.functional.cross_entropy(scores, batch[1]), prog_bar=True)
            self.log("val/top 1.acc", (scores.argmax(1) == batch[1]).float().mean())

        def on_validation_end(self):
            for name in () if self.trainer.sanity_checking else truth:
                truth[name].append(self.trainer.callback_metrics[name].item())

    lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        log_every_n_steps=2,
        enable_checkpointing=False,
        callbacks=[TQDMProgressBar()] if bar == "tqdm" else [],
        logger=[CSVLogger("csv"), TensorBoardLogger("events")],
    ).fit(Classifier(), BATCHES, BATCHES)
    return truth


def keras(verbose="1"):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, activation="softmax")])
    model.compile(
        keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", None, ["accuracy"]
    )
    slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: time.sleep(REDRAW_S))
    data = INPUTS.numpy(), LABELS.numpy()
    fitted = model.fit(*data, 16, 3, int(verbose), [slow], validation_data=data)
    return fitted.history


def train(net, optimizer, inputs, labels):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(net(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss.item()


def tqdm(style):
    """A bar an epoch, named in the bar or in a heading; or one bar over all the epochs."""
    from tqdm import tqdm

    net = torch.nn.Linear(4, 2)
    optimizer, losses = torch.optim.Adam(net.parameters(), 0.05), []
    for _ in tqdm(range(3), desc="Loading"):
        time.sleep(REDRAW_S)
    epochs = tqdm(range(3), desc="Training", disable=style != "outer")
    for epoch in epochs:
        if style == "heading":
            print(f"Epoch {epoch + 1}/3")
        name = f"Epoch {epoch + 1}" if style == "named" else "Training"
        bar = tqdm(BATCHES, desc=name, disable=style == "outer")
        for batch in bar:
            time.sleep(REDRAW_S)
            loss = train(net, optimizer, *batch)
            bar.set_postfix(loss=loss)
        epochs.set_postfix(loss=loss)
        losses.append(loss)
    return {"loss": losses}


def mnist():
    """It prints in the manner of PyTorch's MNIST example."""
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    truth = {"Average loss": [], "Accuracy": []}
    for epoch in (1, 2, 3):
        for n, batch in enumerate(BATCHES):
            loss = train(net, optimizer, *batch)
            print(f"Train Epoch: {epoch} [{16 * n}/64 ({25 * n}%)]\tLoss: {loss:.6f}")
        loss = torch.nn.functional.cross_entropy(net(INPUTS), LABELS).item()
        right = (net(INPUTS).argmax(1) == LABELS).sum().item()
        print(f"\nTest set: Average loss: {loss:.4f}, Accuracy: {right}/64 ({right / 64:.0%})\n")
        truth["Average loss"].append(loss)
        truth["Accuracy"].append(100 * right / 64)
    return truth


def nano_gpt():
    """It prints in the manner of nanoGPT's train.py."""
    net = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    truth = {"train loss": [], "val loss": []}
    print("tokens per iteration will be: 16,384\nnumber of parameters: 10.65M")
    for step in range(501):
        loss = train(net, optimizer, INPUTS[:48], LABELS[:48])
        if step % 250 == 0:
            held_out = torch.nn.functional.cross_entropy(net(INPUTS[48:]), LABELS[48:]).item()
            print(f"step {step}: train loss {loss:.4f}, val loss {held_out:.4f}")
            truth["train loss"].append(loss)
            truth["val loss"].append(held_out)
        if step % 100 == 0:
            print(f"iter {step}: loss {loss:.4f}, time 12.31ms, mfu -100.00%")
    return truth


if __name__ == "__main__":
    Path("truth.json").write_text(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])) + "\n")
