"""What is shipped to nodes, under the oldest Python that a node may have."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support import pythons
from tests.support.counter import COUNTER
from tests.support.helpers import ROOT, log_of, wait_until

OLDEST = "3.8"
REPORTER = "import sys, trialkit; trialkit.report(minor=sys.version_info[1], n=int(sys.argv[1]))"


@pytest.fixture(scope="module")
def python():
    return pythons.find(OLDEST) or pytest.skip(pythons.why_not_found(OLDEST))


@pytest.fixture
def cluster(project, python):
    return project.local(workers=1, python=python, env={"OLDEST": python})


def test_every_file_compiles_and_every_module_imports(python):
    files = sorted((ROOT / "remote").rglob("*.py"))
    names = [path.relative_to(ROOT / "remote").with_suffix("").parts for path in files]
    modules = [".".join(parts) for parts in names if parts[0] in ("agent", "trialkit")]
    assert "agent.attempt.runner" in modules
    check = """if True:
        import importlib, json, sys
        files, modules, folder = json.load(sys.stdin)
        for path in files:
            compile(open(path, "rb").read(), path, "exec")
        sys.path.insert(0, folder)
        for module in modules:
            importlib.import_module(module)
    """
    given = json.dumps([list(map(str, files)), modules, str(ROOT / "remote")])
    subprocess.run([python, "-ISB", "-c", check], input=given, text=True, check=True)


def test_a_sweep_a_command_a_kill_and_a_fetch(project, cluster):
    project.write("reporter.py", REPORTER)
    sweep = cluster.submit({"command": "$OLDEST reporter.py {{n}}", "parameters": {"n": [1, 2]}})
    reported = sorted((result.metrics["n"], result.metrics["minor"]) for result in sweep.wait())
    assert reported == [(1, 8), (2, 8)]
    project.fab("fetch")
    assert [row["stdout"] for row in project.json("run-command", "--command", "echo hi")] == [
        "hi\n"
    ] * 2
    waiting = cluster.submit(project.waiting_sweep(1, name="waiting"))
    wait_until(lambda: "started" in log_of(waiting))
    project.fab("kill-all-python")
    assert [result.state for result in waiting.wait()] == ["killed"]


def test_a_trial_resumes_after_its_runner_is_killed(project, cluster, python):
    project.write("counter.py", COUNTER)
    flags = f"--save step-{{}}.pt --hold 4 --gate '{project.gate}'"
    command = f"echo runner $PPID; exec $OLDEST counter.py {flags}"
    sweep = cluster.submit({"command": command, "resume_args": "--resume {{checkpoint}}"})
    wait_until(lambda: "started" in log_of(sweep))
    runner = int(log_of(sweep).split("runner ")[1].split()[0])
    assert psutil.Process(runner).exe() == os.path.realpath(python)
    os.kill(runner, signal.SIGKILL)
    (result,) = sweep.wait()
    assert result.state == "succeeded", result.log_tail
    assert [attempt.checkpoint for attempt in result.history] == ["", "work/step-4.pt"]


def test_a_trial_on_two_nodes(project, cluster):
    project.write("reporter.py", REPORTER)
    (result,) = cluster.submit({"command": "$OLDEST reporter.py $WORLD_SIZE", "nodes": 2}).wait()
    assert result.state == "succeeded", result.log_tail
    assert (result.metrics["n"], result.metrics["minor"]) == (2, 8)
