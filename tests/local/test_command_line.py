"""`fab` and the `clustertool` program."""

import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from clustertool import ClusterToolError, tasks
from tests.support.helpers import FAB, Terminal, states, wait_until_started

PROGRAM = Path(sys.executable).with_name("clustertool")
COMMANDS = [name.replace("_", "-") for name in tasks.__all__]


def test_both_programs_offer_every_command(project):
    listings = [
        project.fab("--list").stdout,
        subprocess.check_output([PROGRAM, "--list"], text=True),
    ]
    for command in COMMANDS:
        assert all(f"  {command} " in listing for listing in listings)


@pytest.mark.parametrize("command", ["kill-python", "launch", "run-command"])
@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_help_never_runs_the_task(project, command, flag):
    assert "--cluster" in project.fab(command, flag).stdout
    assert not project.state.exists()


def test_a_dry_run_fills_in_the_commands_and_contacts_no_node(project):
    project.write("s.yaml", "command: t.py --lr {{lr}} '{{tag}}' {{trial}}\nparameters: {lr: 1e-2}")
    words = ["run-grid-search", "--sweep", "s.yaml", "--set", 'tag="it\'s"', "--dry-run"]
    (row,) = project.json(*words)
    assert row["params"] == {"lr": 0.01, "tag": "it's"}
    assert row["command"] == f"t.py --lr 1e-2 'it'\\''s' {row['trial']}"
    assert "Would add master,worker-[1-2]" in project.fab("--dry", "launch").stdout
    assert not project.state.exists()


def test_run_command_folds_streams_and_gives_json(project):
    project.local(3).launch()
    command = "echo {{role}}; printf warn >&2; [ {{rank}} != 3 ]"
    folded = project.fab("run-command", "--command", command, expect=1).stdout
    assert folded == "--- master\nmaster\n--- worker-[1-2]\nworker\n--- worker-3 (exit 1)\nworker\n"
    streamed = project.fab("-H", "worker-[1,2]", "run-command", "--command", command, "--stream")
    assert sorted(streamed.stdout.splitlines()) == ["worker-1: worker", "worker-2: worker"]
    assert sorted(streamed.stderr.splitlines()) == ["worker-1: warn", "worker-2: warn"]
    (row,) = project.json("run-command", "--command", command, "--hosts", "worker-3", expect=1)
    expected = {
        "node": "worker-3",
        "exit": 1,
        "stdout": "worker\n",
        "stderr": "warn",
        "error": None,
    }
    assert expected.items() <= row.items()


def test_tasks_chain_and_a_users_own_task_can_call_ours(project):
    project.write(
        "fabfile.py",
        """
        from fabric import task
        from clustertool.tasks import *

        @task
        def mine(c):
            run_command(c, command="echo at {{node}}")
        """,
    )
    assert (
        "--- master,worker-[1-2]\nhi\n"
        in project.fab("launch", "run-command", "--command", "echo hi").stdout
    )
    assert project.fab("-H", "worker-2", "mine").stdout == "--- worker-2\nat worker-2\n"
    twice = ["run-command", "--command", "echo 1", "run-command", "--command", "echo 2"]
    assert project.fab("-H", "master,worker-1", *twice).stdout.split()[2::3] == ["1", "2"]


def test_commands_at_the_same_time_share_one_cluster_and_one_sweep(project):
    ran = project.gate.with_name("ran")
    sweep = {"command": f"echo {{{{n}}}} >> '{ran}'", "parameters": {"n": list(range(9))}}
    project.write("grid-search.yaml", sweep)
    runs = [
        subprocess.Popen([FAB, command], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        for command in ("run-grid-search", "launch", "run-grid-search")
    ]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert sorted(ran.read_text().split()) == list("012345678")


@pytest.mark.parametrize("command", ["shutdown", "cancel", "clean-launch-and-run"])
def test_stopping_running_work_asks_first_on_a_terminal(project, command):
    project.write("grid-search.yaml", project.waiting_sweep(1))
    sweep = project.local(0).submit("grid-search.yaml")
    wait_until_started(sweep, 1)
    terminal = Terminal(command)
    terminal.expect(r"Stop 1 \w+ trial.*\[y/N\]")
    terminal.type("\n")
    assert (terminal.exit_status(), states(sweep)) == (1, ["running"])


def test_state_of_another_format_is_refused(project):
    cluster = project.local(0)
    cluster.launch()
    cluster.shutdown()
    folder = project.state / "clusters/test"
    with sqlite3.connect(folder / "store.sqlite") as store:
        store.execute("PRAGMA user_version = 99")
        with pytest.raises(ClusterToolError, match="newer clustertool"):
            cluster.sweeps()
        store.execute("PRAGMA user_version = 2")
        with pytest.raises(ClusterToolError, match="from before clustertool's first release"):
            cluster.sweeps()
        assert store.execute("PRAGMA user_version").fetchone() == (2,)
        store.execute("PRAGMA user_version = 3")
    saved = (folder / "cluster.json").read_text()
    project.write(folder / "cluster.json", json.loads(saved) | {"format": 2})
    assert "newer clustertool" in project.fab("launch", expect=1).stderr
    (folder / "cluster.json").write_text(saved)


def test_text_that_the_terminal_cannot_show_is_escaped(project, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    shown = project.fab("run-grid-search", "--command", "echo Zoë", "--dry-run")
    assert "echo Zo\\xeb" in shown.stdout
