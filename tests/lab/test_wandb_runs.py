"""A script that was written for Weights & Biases, with the real wandb and no network."""

import json
import sys

import pytest

from tests.support import lab
from tests.support.helpers import log_of

SCRIPT = """
import json, os, sys
import wandb

run = wandb.init(project="p", config={"epochs": 99, "opt": {"lr": 7}, "own": 1})
print("config", json.dumps(dict(wandb.config)))
for epoch in range(wandb.config.epochs):
    sys.stderr.write("a bar with no end of line")
    loss = wandb.config.opt["lr"] / (epoch + 1)
    wandb.log({"val": {"loss": loss}, "note": "text", "h": wandb.Histogram([1, 2])}, step=epoch)
    print(f"val.loss: {loss:.1f}")  # rounded, so it must not count
run.summary["best"] = 0.5
"""
SWEEP = """
program: train.py
method: grid
metric: {name: val.loss}
parameters:
  epochs: {value: 2}
  opt:
    parameters:
      lr: {values: [3e-5, 1e-5]}
  odd: {value: ["no", "1e3", "é: '", null]}
stall_after: 1h
"""


@pytest.mark.parametrize("mode", ["", "disabled"])
def test_wandb_config_and_wandb_log_work_with_no_account(project, monkeypatch, mode):
    if reason := lab.why_not_isolated():
        pytest.skip(reason)
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    project.write("train.py", SCRIPT)
    project.write("sweep.yaml", SWEEP)
    cluster = project.local(workers=0, env={"WANDB_MODE": mode} if mode else {})
    sweep = cluster.submit("sweep.yaml", trials=1 if mode else None)
    sweep.wait()
    results = list(sweep.results())
    assert [r.metrics["val.loss"] for r in results] == ([1.5e-5] if mode else [5e-6, 1.5e-5])
    assert mode or results[0].metrics["best"] == 0.5
    log = log_of(sweep, results[-1].trial)
    (line,) = (line for line in log.splitlines() if line.startswith("config "))
    assert json.loads(line.removeprefix("config ")) == {
        "epochs": 2,
        "opt": {"lr": 3e-5},
        "own": 1,
        "odd": ["no", "1e3", "é: '", None],
    }


def test_wandb_log_gives_a_value_to_our_own_sweep_file_and_stays_out_of_the_logs_tail(project):
    if reason := lab.why_not_isolated():
        pytest.skip(reason)
    script = "import wandb\nwandb.init()\nprint('loss=2')\nwandb.log({'loss': 1, 'f1': 0.5})\n"
    project.write("train.py", script + "raise SystemExit(3)\n")
    cluster = project.local(workers=0, env={"WANDB_MODE": "disabled"})
    metric = {"name": "f1", "goal": "maximize"}
    (result,) = cluster.submit({"command": f"{sys.executable} train.py", "metric": metric}).wait()
    assert (result.reading.value, result.metrics["loss"]) == (0.5, 2)
    assert result.log_tail.endswith("loss=2")


def test_every_value_of_a_long_wandb_log_keeps_its_step(project):
    if reason := lab.why_not_isolated():
        pytest.skip(reason)
    row = "{'global_step': 7, **{f'norm{n}': n for n in range(70)}, 'f1': 0.5}"
    project.write("train.py", f"import wandb\nwandb.init()\nwandb.log({row})\n")
    cluster = project.local(workers=0, env={"WANDB_MODE": "disabled"})
    metric = {"name": "f1", "goal": "maximize"}
    (result,) = cluster.submit({"command": f"{sys.executable} train.py", "metric": metric}).wait()
    assert (result.reading.value, result.reading.at) == (0.5, {"global_step": 7})
