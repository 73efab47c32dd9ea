"""Scripts for `init` to read, and a way to run it."""

import sys
from pathlib import Path

import pytest

from clustertool.api.init.files import plan_files, write_new
from clustertool.config.sweep_file import read_sweep

ARGPARSE = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--data", required=True)
print(parser.parse_args().lr)
"""


@pytest.fixture
def init(project):
    def run(files, provider=None):
        (project.folder / "waiter.py").unlink()
        for name, text in files.items():
            project.write(name, text)
        start = plan_files(project.folder / "cluster.yaml", provider, None, None, None)
        for path, text in start.files.items():
            write_new(path, text)
        lacks = {key: text for keys in start.to_edit.values() for key, text in keys.items()}
        return read_sweep("grid-search.yaml"), lacks

    return run


PROGRAM = Path(sys.executable).with_name("clustertool")
SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("-l", "--learning_rate", type=float, default=0.1)
parser.add_argument("--test-batch-size", type=int, default=1000)
parser.add_argument("-b", "--batch-size", type=int, default=1)
args = parser.parse_args()
print("Epoch {} train_loss: {:.3f}".format(1, 9))
print(f"Held-out test: score_loss={abs(args.learning_rate - 0.3):.4f}")
"""
