"""Real Hugging Face and Lightning scripts, with no clustertool code, killed and resumed."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch

from tests.support.helpers import ROOT, log_of, states, wait_until

OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "OMP_NUM_THREADS": 1}

pytestmark = pytest.mark.timeout(900)


def run_whole_and_broken(lab, project, script, holds, flags="", **keys):
    """Starts two sweeps of the script. Returns the first finished, and the second running."""
    project.write("train.py", (ROOT / "tests/support/frameworks" / script).read_text())
    cluster = project.on(
        lab,
        activate=f"PATH={shlex.quote(str(Path(sys.prefix).resolve() / 'bin'))}:$PATH",
        env=OFFLINE,
        shared={"path": "/srv"},
        timeouts={"connect": 5, "node_lost": 10},
    )
    sweep = {"command": f"python train.py --holds /srv {flags}", **keys}
    whole = cluster.submit({"name": "whole", **sweep})
    assert whole.wait().ok, log_of(whole)
    for name in holds:
        (lab.shared / name).touch()
    return whole, cluster.submit({"name": "broken", **sweep})


def host_holding(lab, sweep, name):
    wait_until(lambda: not (lab.shared / name).exists() or not sweep.status().unfinished, 300)
    assert states(sweep) == ["running"], log_of(sweep)
    return next(host for host in lab.hosts if host.name == sweep.results()[0].node)


def files(lab, sweep, pattern):
    return sorted(lab.shared.glob(f"test-*/sweeps/{sweep.name}/*/{pattern}"))


def curve(sweep, name):
    return [(row["epoch"], row[name]) for row in sweep.history() if name in row]


def test_a_trainer_survives_a_power_cut_in_a_save_and_saves_when_it_is_stopped(lab, project):
    lab.start(2)
    whole, broken = run_whole_and_broken(
        lab,
        project,
        "hugging_face.py",
        ["save-24", "batch-29", "save-32"],
        "--output_dir {{checkpoint_dir}}",
        resume_args="--resume_from_checkpoint {{checkpoint}}",
        metric={"name": "eval_loss", "goal": "minimize"},
    )
    host_holding(lab, broken, "save-24").power_off()
    host_holding(lab, broken, "batch-29")
    broken.cancel()
    assert [result.state for result in broken.wait()] == ["cancelled"]
    broken.resume()
    host_holding(lab, broken, "save-32").reboot()

    (result,) = broken.wait()
    assert result.state == "succeeded", log_of(broken)
    resumed_from = [Path(attempt.checkpoint).name for attempt in result.history]
    assert resumed_from == ["", "checkpoint-16", "checkpoint-29", "checkpoint-29"]
    assert result.history[0].node != result.history[1].node
    (torn,) = files(lab, broken, "set-aside/**/checkpoint-32")
    assert (torn / "model.safetensors").exists()
    (expected,), (weights,) = (
        files(lab, sweep, "checkpoints/checkpoint-40/model.safetensors")
        for sweep in (whole, broken)
    )
    assert weights.read_bytes() == expected.read_bytes()
    assert result.metrics["eval_loss"] == whole.results()[0].metrics["eval_loss"]
    for name, count in [("loss", 40), ("eval_loss", 4)]:
        assert len(curve(whole, name)) == count
        assert curve(broken, name) == curve(whole, name)


def test_lightning_passes_over_a_torn_checkpoint_and_its_exit_0_on_term_is_no_success(lab, project):
    lab.start()
    whole, broken = run_whole_and_broken(
        lab,
        project,
        "lightning_module.py",
        ["batch-22", "batch-46"],
        resume_args="--ckpt_path {{checkpoint}}",
        metric={"name": "val_loss", "goal": "minimize"},
        stall_after=15,
        stall_startup="5m",
        on_stall="retry",
    )
    host = host_holding(lab, broken, "batch-22")
    (newest,) = files(lab, broken, "work/**/epoch=4-step=20.ckpt")
    os.truncate(newest, newest.stat().st_size // 2)
    host.reboot()

    (result,) = broken.wait()
    assert result.state == "succeeded", log_of(broken)
    (stalled,) = files(lab, broken, "result-2.json")
    assert json.loads(stalled.read_text())["exit"] == 0
    resumed_from = [Path(attempt.checkpoint).name for attempt in result.history]
    assert resumed_from == ["", "epoch=3-step=16.ckpt", "epoch=10-step=44.ckpt"]
    assert [path.name for path in files(lab, broken, "set-aside/**/*.ckpt")] == [newest.name]
    (expected,), (weights,) = (
        [torch.load(path)["state_dict"] for path in files(lab, sweep, "work/**/*step=56.ckpt")]
        for sweep in (whole, broken)
    )
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert [epoch for epoch, _ in curve(broken, "val_loss")] == list(range(14))
    assert curve(broken, "val_loss") == curve(whole, "val_loss")
