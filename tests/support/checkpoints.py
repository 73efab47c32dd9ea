"""Real torch checkpoints, and the watcher that chooses among them."""

import io
import itertools
import os

import pytest
import torch

from agent.checkpoints.directory import CheckpointDirectory
from agent.checkpoints.resuming import resume
from agent.checkpoints.watcher import CheckpointWatcher

_times = itertools.count(1_700_000_000)


def saved(step=0, optimizer=True):
    buffer = io.BytesIO()
    torch.save(
        {"step": step, "w": torch.ones(999), **({"optimizer": {}} if optimizer else {})}, buffer
    )
    return buffer.getvalue()


def put(root, path, data=None):
    """Each file is later than the one before."""
    file = root / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(saved() if data is None else data)
    os.utime(file, (moment := next(_times), moment))
    return file


def chosen(root, rejected=(), pattern="", predecessors=(), number=2):
    found = resume(root, number, pattern, list(rejected), list(predecessors))
    return found.checkpoint and found.checkpoint.path


def new_watcher(root, keep=0, writing=()):
    return CheckpointWatcher(CheckpointDirectory(root), keep, lambda: writing, pytest.fail)


def step_in(path):
    return torch.load(path)["step"]


def resumed(root, moves, rejected=(), pattern=""):
    """The folder of the next attempt, and its checkpoint."""
    folder = root.with_name("t.1") if moves else root
    folder.mkdir(exist_ok=True)
    return folder, resume(folder, 2, pattern, list(rejected), [root] * moves)
