"""What other accounts can see, where secrets go, and what commands at the same time do."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess

import psutil

from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import supervisor_daemon
from tests.support.helpers import FAB, log_of, said, states, wait_until, wait_until_started


def holders(text, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if text.encode() in path.read_bytes())


def at_once(*commands):
    runs = [
        subprocess.Popen(
            [FAB, *command.split()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0] * len(runs), outputs


def test_a_supervisor_that_lacks_a_secret_stores_nothing_of_a_log(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    waiting = project.waiting_sweep(1)
    waiting["command"] += "; echo refused $TOKEN; false"
    sweep = project.local(0, secrets=["TOKEN"]).submit(waiting)
    wait_until_started(sweep, 1)
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    monkeypatch.delenv("TOKEN")
    project.gate.touch()
    wait_until(lambda: not sweep.status().unfinished)
    assert states(sweep) == ["failed"]
    assert "hunter2" not in said(project.fab("status"))
    assert not [name for name in holders("hunter2", project.state) if name.startswith("store")]


def test_pairs_of_commands_at_once_corrupt_nothing(project):
    cluster, state = project.local(1), StateFolder.of("test")
    for name in "abc":
        command = "cat version; seq 200000 >numbers; echo n={{n}}"
        project.write(f"{name}.yaml", {"command": command, "parameters": {"n": [1, 2]}})
    project.write("version", "first\n")
    at_once("launch", "launch")
    project.write("version", "second\n")
    at_once("run-grid-search --sweep a.yaml", "sync", "run-grid-search --sweep b.yaml")
    for name in "ab":
        assert [(r.attempts, r.metrics["n"]) for r in cluster.sweep(name).results()] in (
            [(1, 1), (1, 2)],
            [(1, 2), (1, 1)],
        )
        assert log_of(cluster.sweep(name)).count("second") == 2
    assert [r.stdout for r in cluster.run("cat $CLUSTERTOOL_WORKDIR/version")] == ["second\n"] * 2

    # In either order, the trials are not left half-way, with or without a supervisor.
    at_once("run-grid-search --sweep c.yaml --detach", "shutdown")
    is_launched = state.read().launched
    assert supervisor_daemon(state).is_running() == is_launched
    ends = {str(result.state) for result in cluster.sweep("c").wait()}
    assert ends <= ({"succeeded"} if is_launched else {"succeeded", "cancelled"})
    assert cluster.shutdown().ok

    at_once("fetch --name a", "fetch --name a")
    copies = [path.read_text() for path in project.results.glob("a/*/work/numbers")]
    assert copies == ["".join(f"{n + 1}\n" for n in range(200000))] * 2
    assert not list(project.results.rglob(".clustertool-[0-9a-f]*"))
    assert len(json.loads((project.results / "a/results.json").read_text())) == 2
    with contextlib.closing(sqlite3.connect(state.store)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_visitor_to_a_stopped_local_cluster_leaves_the_server_to_another(project):
    cluster = project.local(0)
    project.gate.touch()
    sweep = cluster.submit(project.waiting_sweep(1))
    sweep.wait()
    cluster.shutdown()
    with cluster._provider.file_servers():
        server = psutil.Process(project.daemon_pid("local-server"))
        assert sweep.fetch()[0].files
        assert server.status() != psutil.STATUS_ZOMBIE
    wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
