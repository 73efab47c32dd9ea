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

from tests.support.helpers import ROOT, wait_until

EXAMPLE = ROOT / "remote/examples/train_cnn.py"
TRAINING_DIGITS = 1438


def newest(folder):
    path = max(folder.glob("step-*.pt"), key=lambda path: int(path.stem.removeprefix("step-")))
    return torch.load(path, weights_only=True)


def cluster_with_example(lab, project, **keys):
    project.write("remote/examples/train_cnn.py", EXAMPLE.read_text())  # trialkit is not shipped
    activate = f"PATH={shlex.quote(str(Path(sys.prefix).resolve() / 'bin'))}:$PATH"
    return project.on(lab, activate=activate, env={"OMP_NUM_THREADS": 1}, **keys)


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
    (folder,) = project.results.glob("demo/digits-curves/*/checkpoints")
    assert newest(folder)["epoch"] == 30
    assert not list(project.state.glob("clusters/*"))


def test_a_pytorch_grid_search_runs_on_own_hosts(lab, project):
    lab.start(2)
    cluster_with_example(lab, project)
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


@pytest.mark.timeout(900)
def test_a_run_that_is_broken_off_mid_epoch_and_moved_ends_with_the_same_weights(lab, project):
    lab.start(2)
    timeouts = {"connect": 5, "node_lost": 10}
    cluster = cluster_with_example(lab, project, shared={"path": "/srv"}, timeouts=timeouts)
    command = "python remote/examples/train_cnn.py --lr 0.002 --batch-size 1 --epochs 6"
    whole, broken = (cluster.submit({"name": n, "command": command}) for n in ("whole", "broken"))

    def checkpoints(sweep):
        return sorted(lab.shared.glob(f"test-*/sweeps/{sweep.name}/*/checkpoints"))

    def freeze_after_epoch(epoch):
        """Suspends it early in the next one, so that a slow test cannot miss the moment."""
        name = f"step-{epoch * TRAINING_DIGITS}.pt"
        wait_until(lambda: any((folder / name).exists() for folder in checkpoints(broken)), 300)
        host = next(host for host in lab.hosts if host.name == broken.results()[0].node)
        pid = max(host.runs("train_cnn.py"))
        ticks = f"$(cut -d' ' -f14 /proc/{pid}/stat)"  # once it computes again, the save is over
        host.run(f"t={ticks}; until (({ticks} > t + 3)); do sleep 0.01; done; kill -STOP {pid}")
        return host

    freeze_after_epoch(1)
    broken.cancel()
    broken.wait()
    stopped = newest(*checkpoints(broken))
    assert 0 < len(stopped["remaining"]) < TRAINING_DIGITS
    assert whole.wait().ok
    broken.resume()
    freeze_after_epoch(stopped["epoch"] + 2).power_off()

    (result,) = broken.wait()
    assert result.state == "succeeded", result.log_tail
    _, second, third = result.history
    assert second.checkpoint == f"checkpoints/step-{stopped['step']}.pt"
    assert third.checkpoint
    assert third.node != second.node
    moved = max(map(newest, checkpoints(broken)), key=lambda saved: saved["step"])
    torch.testing.assert_close(moved["model"], newest(*checkpoints(whole))["model"], rtol=0, atol=0)
    expected, joined = ([values for _, values in s.curves()[0].points] for s in (whole, broken))
    assert [values["epoch"] for values in joined] == [1, 2, 3, 4, 5, 6]
    assert joined == expected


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
    assert json.loads(output.splitlines()[-1])["val_accuracy"] == 1
    assert newest(tmp_path / "checkpoints")["epoch"] == 3
