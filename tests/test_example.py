"""The PyTorch example, alone, on lab hosts and in the demo."""

import gzip
import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch

from tests.helpers import ROOT

EXAMPLE = ROOT / "remote/examples/train_cnn.py"


@pytest.mark.timeout(900)
def test_the_demo_finds_a_good_setting_draws_the_curves_and_leaves_nothing(project):
    project.write("cluster.yaml", "this file is: not the demo's")
    output = project.fab("demo").stdout
    search = json.loads((project.results / "demo/digits/results.json").read_text())
    assert [row["state"] for row in search] == ["succeeded"] * 9
    assert search[0]["metrics"]["val_accuracy"] > 0.95
    assert f"1    {search[0]['trial']}" in output
    curves = json.loads((project.results / "demo/digits-curves/results.json").read_text())
    for row in curves:
        size = row["params"]["batch_size"]
        winner = next(other for other in search if other["params"]["batch_size"] == size)
        assert row["params"] == winner["params"] | {"epochs": 30}
    assert len(curves) == 3
    assert Path(output.split()[-1]).read_bytes().startswith(b"\x89PNG")
    (checkpoint,) = project.results.glob("demo/digits-curves/*/checkpoints/model.pt")
    assert torch.load(checkpoint, weights_only=True)["epoch"] == 30
    assert not list(project.state.glob("clusters/*"))


def test_a_pytorch_grid_search_runs_on_own_hosts(lab, project):
    lab.start(2)
    project.write("remote/examples/train_cnn.py", EXAMPLE.read_text())
    activate = f"PATH={shlex.quote(str(Path(sys.prefix).resolve() / 'bin'))}:$PATH"
    project.on(lab, activate=activate, env={"OMP_NUM_THREADS": 1})
    sweep = [
        "--sweep",
        str(ROOT / "configs/grid-search.yaml"),
        "--set",
        "lr=1e-3,0.03 batch_size=64",
    ]
    rows = project.json("run-grid-search", *sweep)
    assert [row["params"]["lr"] for row in rows] == [0.03, 0.001]
    assert rows[0]["metrics"]["val_accuracy"] > 0.95
    assert {row["node"] for row in rows} == {"node1", "node2"}


@pytest.mark.parametrize("layout", ["idx.gz", "cifar-python", "cifar-binary"])
def test_it_learns_from_a_folder_in_each_datasets_own_format(tmp_path, layout):
    labels = numpy.arange(200, dtype=numpy.uint8) % 2
    folder = tmp_path / "data/unpacked"
    folder.mkdir(parents=True)
    pixels = numpy.repeat(labels[:, None] * 200, 28 * 28 if layout == "idx.gz" else 3072, axis=1)
    if layout == "idx.gz":
        (folder / "train-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + pixels.tobytes())
        )
        (folder / "train-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(bytes(8) + labels.tobytes())
        )
    elif layout == "cifar-python":
        (folder / "data_batch_1").write_bytes(
            pickle.dumps({b"data": pixels, b"labels": list(labels)})
        )
    else:
        (folder / "data_batch_1.bin").write_bytes(numpy.column_stack([labels, pixels]).tobytes())
    dataset = "fashion-mnist" if layout == "idx.gz" else "cifar10"
    flags = ["--dataset", dataset, "--data-dir", "data", "--epochs", "3", "--batch-size", "16"]
    output = subprocess.check_output([sys.executable, EXAMPLE, *flags], cwd=tmp_path, text=True)
    assert output.split()[-1] == "val_accuracy=1.0000"
    assert (tmp_path / "model.pt").exists()
