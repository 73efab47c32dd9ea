"""Train on digits with Ray Tune: a learner on the head, fed by tasks on every node.

python tune_digits.py --output-dir out training.config.lr=0.1 training.epochs=20
python tune_digits.py --output-dir more --restore out/final training.epochs=30

The learner takes the head's GPU if it has one. Only the head writes, so the nodes need no shared
folder. The last checkpoint and its settings end up in OUTPUT_DIR/final.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback

DEFAULTS = {
    "seed": 0,
    "training": {
        "epochs": 10,
        "save_every": 5,
        "config": {"lr": 0.03, "momentum": 0.9, "batch_size": 64, "hidden": 128},
    },
    "augment": {"copies": 4, "noise": 0.1},  # each copy of the images is one task an epoch
}
VALIDATION_IMAGES = 359
STATE = "state.pt"


def overridden(settings: dict[str, Any], overrides: list[str]) -> dict[str, Any]:
    """Each is `dotted.name=value`, and the value keeps the type of the one that it replaces."""
    settings = copy.deepcopy(settings)
    for override in overrides:
        name, _, text = override.lstrip("+").partition("=")
        *path, last = name.split(".")
        section: Any = settings
        for key in path:
            section = section.get(key) if isinstance(section, dict) else None
        if not isinstance(section, dict) or isinstance(section.get(last, {}), dict):
            raise ValueError(f"`{name}` is no setting. They are: {', '.join(names_in(settings))}")
        kind = type(section[last])
        try:
            section[last] = kind(text)
        except ValueError:
            raise ValueError(f"`{name}` must be of type {kind.__name__}, not `{text}`") from None
    return settings


def names_in(settings: dict[str, Any]) -> list[str]:
    names = []
    for key, value in settings.items():
        is_section = isinstance(value, dict)
        names += [f"{key}.{name}" for name in names_in(value)] if is_section else [key]
    return names


def augment(images: Any, labels: Any, noise: float, seed: list[int]) -> tuple[Any, Any]:
    """The seed names the epoch, so a restored run sees what an unbroken one would."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(labels))
    return images[order] + random.normal(0, noise, images.shape).astype("float32"), labels[order]


def learn(settings: dict[str, Any], data: tuple[Any, Any], restore: str | None) -> None:
    import torch  # here, so that the driver and the other nodes' tasks start without it
    from torch import nn

    config = settings["training"]["config"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(settings["seed"])
    hidden = config["hidden"]
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])
    loss_of = nn.CrossEntropyLoss()
    held_out = [torch.tensor(part[:VALIDATION_IMAGES], device=device) for part in data]
    training = [ray.put(part[VALIDATION_IMAGES:]) for part in data]
    task = ray.remote(augment).options(scheduling_strategy="SPREAD")

    def report(epoch: int, saves: bool) -> None:
        with torch.no_grad():
            scores = model(held_out[0])
        metrics = {
            "epoch": epoch,
            "val_loss": loss_of(scores, held_out[1]).item(),
            "val_accuracy": (scores.argmax(1) == held_out[1]).float().mean().item(),
        }
        if not saves:
            tune.report(metrics)
            return
        state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        with tempfile.TemporaryDirectory() as folder:
            torch.save(state, Path(folder, STATE))
            Path(folder, "params.json").write_text(json.dumps(settings, indent=2) + "\n")
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))

    done = 0
    if restore:
        state = torch.load(Path(restore, STATE), map_location=device, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        for group in optimizer.param_groups:  # another run's checkpoint has that run's values
            group.update(lr=config["lr"], momentum=config["momentum"])
        done = state["epoch"]
        report(done, saves=True)  # it may be the last, or have been saved but never printed
    last, save_every = settings["training"]["epochs"], settings["training"]["save_every"]
    for epoch in range(done + 1, last + 1):
        noise, copies = settings["augment"]["noise"], range(settings["augment"]["copies"])
        fed = ray.get([task.remote(*training, noise, [settings["seed"], epoch, n]) for n in copies])
        for arrays in fed:
            images, labels = (torch.tensor(a, device=device) for a in arrays)
            for batch in torch.split(torch.arange(len(labels)), config["batch_size"]):
                optimizer.zero_grad()
                loss_of(model(images[batch]), labels[batch]).backward()
                optimizer.step()
        report(epoch, saves=epoch == last or epoch % save_every == 0)


class PrintMetrics(tune.Callback):  # type: ignore[misc]
    """From the driver: what a Ray worker prints comes late, and its last lines may not come."""

    def on_trial_result(self, *, result: dict[str, Any], **_: Any) -> None:
        pairs = (f"{name}={result[name]:.6g}" for name in ("epoch", "val_loss", "val_accuracy"))
        sys.stdout.write(" ".join(pairs) + "\n")  # in one piece, since Ray prints from a thread


def load_digits() -> tuple[Any, Any]:
    from sklearn import datasets

    images, labels = datasets.load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return (images[order] / 16).astype("float32"), labels[order]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output-dir", type=Path, required=True)
    parser.add_argument("--restore", type=Path, help="a checkpoint_N folder, or a run's `final`")
    parser.add_argument("overrides", nargs="*", metavar="dotted.name=value")
    arguments = parser.parse_intermixed_args()
    try:
        settings = overridden(DEFAULTS, arguments.overrides)
    except ValueError as error:
        parser.error(str(error))
    if min(settings["training"]["epochs"], settings["training"]["save_every"]) < 1:
        parser.error("`training.epochs` and `training.save_every` must be at least 1")
    if arguments.restore and not (arguments.restore / STATE).is_file():
        parser.error(f"--restore: {arguments.restore} holds no {STATE}")
    output = arguments.output_dir.resolve()
    restore = arguments.restore and str(arguments.restore.resolve())

    # Tune's event files would repeat the metrics, and a dozen timers, under other names.
    os.environ.setdefault("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    os.environ.setdefault("TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S", "0")
    ray.init()  # joins RAY_ADDRESS
    on_head = "node:__internal_head__"
    (head,) = (node["Resources"] for node in ray.nodes() if on_head in node["Resources"])
    # It books no core, or its tasks would have none on a machine that has only one.
    place = tune.PlacementGroupFactory([{on_head: 0.01, "GPU": min(1, head.get("GPU", 0))}])
    learner = tune.with_parameters(learn, data=load_digits(), restore=restore)
    (result,) = tune.Tuner(
        tune.with_resources(learner, place),
        param_space=settings,
        run_config=tune.RunConfig(
            # Tune numbers its checkpoints from 0 at each start, so each gets a folder of its own.
            name=f"run-{os.urandom(4).hex()}",
            storage_path=str(output),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=3),
            callbacks=[PrintMetrics(), JsonLoggerCallback()],
            verbose=0,
        ),
    ).fit()
    if result.error or (result.metrics or {}).get("epoch", 0) < settings["training"]["epochs"]:
        sys.exit(f"Training did not finish: {result.error or 'it was interrupted'}")
    shutil.copytree(result.checkpoint.path, output / "final", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
