"""Searches with a real supervisor, agents and programs."""

import os
import re
import signal

from tests.support.fake_gpus import Nvidia
from tests.support.helpers import log_of, wait_until, wait_until_started

# The first to report is the best, and the others run until they are stopped.
LAGGARD = """
import sys, time
x = float(sys.argv[1])
print(f"step=1 loss={x}", flush=True)
time.sleep(0 if x == 1 else 600)
"""
HELD = """
import os, sys, time
print("given", sys.argv[1], flush=True)
print("loss=" + sys.argv[1], flush=True)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.05)
"""
METRIC = {"name": "loss", "goal": "minimize"}
HALVING = {"type": "hyperband", "min_iter": 1, "eta": 4}
LR = {"lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 0.1}}


def test_searches_go_on_through_a_killed_supervisor_and_pruning_frees_the_slot(project):
    project.write("laggard.py", LAGGARD)
    project.write("held.py", HELD)
    cluster = project.local(workers=1)
    keys = {"name": "bayes", "command": f"python held.py {{{{lr}}}} '{project.gate}'"}
    keys |= {"method": "bayes", "run_cap": 14, "parameters": LR, "metric": METRIC}
    project.write("bayes.yaml", keys)
    planned = project.json("run-grid-search", "--sweep", "bayes.yaml", "--dry-run")
    sweep = cluster.submit("bayes.yaml")
    wait_until(lambda: log_of(sweep).count("given") == 2)
    assert sweep.status().counts == {"queued": 12, "running": 2}
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    project.gate.touch()
    results = sweep.wait()
    assert [(str(result.state), result.attempts) for result in results] == [("succeeded", 1)] * 14
    assert len({row["trial"] for row in planned} & {result.trial for result in results}) == 10
    assert f"given {results.best.params['lr']}\n" in log_of(sweep, results.best.trial)

    keys = {"command": "python laggard.py {{x}}", "parameters": {"x": [1, 2, 3]}}
    keys |= {"metric": METRIC, "early_terminate": HALVING, "max_parallel": 1}
    project.write("halving.yaml", keys)
    rows = project.json("run-grid-search", "--sweep", "halving.yaml")
    assert [row["state"] for row in rows] == ["succeeded", "pruned", "pruned"]

    keys = {"name": "easy", "command": "echo loss={{lr}}", "method": "random", "run_cap": 40}
    keys |= {"parameters": LR, "metric": METRIC | {"target": 1}, "max_parallel": 1}
    assert len(cluster.submit(keys).wait()) == 1
    assert cluster.submit(keys).notices[0].startswith("easy draws no more trials: trial ")

    project.write("wide.yaml", {"command": "true", "gpus": 2})
    done = project.fab("run-grid-search", "--sweep", "wide.yaml", expect=1)
    assert "has too few GPUs" in done.stdout + done.stderr


def test_a_trial_with_several_gpus_sees_them_and_has_them_to_itself(project, tmp_path, monkeypatch):
    Nvidia(tmp_path / "bin").show({}, {}, {}, {})
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    keys = project.waiting_sweep(3, gpus=2)
    keys["command"] = 'echo "sees $CUDA_VISIBLE_DEVICES"; ' + keys["command"]
    sweep = project.local(workers=0).submit(keys)
    wait_until_started(sweep, 2)
    assert sorted(re.findall("sees (.*)", log_of(sweep))) == ["0,1", "2,3"]
    assert sweep.status().counts == {"queued": 1, "running": 2}
    project.gate.touch()
    assert sweep.wait().ok
