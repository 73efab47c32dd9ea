"""Ways to break a running cluster, and what `shutdown` must still do."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from clustertool.api import shutdown
from clustertool.providers.hosts.shutdown import scope, steps
from clustertool.util import deadline
from tests.support.helpers import is_alive, wait_until, wait_until_started


class Scene:
    """A cluster with a trial that runs and one that waits, and ways to break what it has."""

    def __init__(self, project, undo, monkeypatch, lab=None):
        self.project, self.undo, self.monkeypatch, self.lab = project, undo, monkeypatch, lab
        self.state = project.state / "clusters/test"

    def start(self, **keys):
        timeouts = {"connect": 3, "silence": 3}
        if self.lab:
            (self.host,) = self.lab.start()
            self.mount("-t", "tmpfs", "-o", "size=8m", "state", self.project.state)
            self.on_node("mkdir .clustertool; mount -t tmpfs -o size=16m,uid=2000 t .clustertool")
            self.cluster = self.project.on(self.lab, timeouts=timeouts, **keys)
        else:
            self.cluster = self.project.local(0, timeouts=timeouts, **keys)
        self.sweep = self.cluster.submit(self.project.waiting_sweep(2, stop_grace=1))
        wait_until_started(self.sweep, 1)
        self.supervisor = self.project.daemon_pid("supervisor")

    def mount(self, *words):
        words[-1].mkdir(exist_ok=True)
        subprocess.run(["mount", *words], check=True)
        self.undo.callback(subprocess.run, ["umount", "--lazy", words[-1]], check=True)

    def on_node(self, command):
        self.host.run(f"cd /home/ubuntu; {command}", "root")

    def hurry(self):
        self.monkeypatch.setattr(deadline, "FILE_S", 2)
        self.monkeypatch.setattr(scope, "LOCK_S", 0.1)

    def suspend(self, *names):
        for name in names:
            os.kill(self.project.daemon_pid(name), signal.SIGSTOP)
        self.monkeypatch.setattr(steps, "SUPERVISOR_S", 1)
        self.monkeypatch.setattr(shutdown, "PLAN_S", 1)

    def spoil(self, *patterns):
        for path in (path for pattern in patterns for path in self.state.glob(pattern)):
            path.unlink()
            path.write_bytes(b"\xff1 garbage" * 500)

    def hang(self, path):
        """Whoever opens a FIFO waits for its other end."""
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        self.undo.callback(path.unlink, missing_ok=True)
        self.hurry()

    def hold(self, *names):
        for name in names:
            fcntl.flock(self.undo.enter_context((self.state / name).open("a")), fcntl.LOCK_EX)
        self.hurry()

    def lose_state(self):
        """The supervisor is suspended, or it would notice and end by itself."""
        os.kill(self.supervisor, signal.SIGSTOP)
        shutil.rmtree(self.state)

    def runs(self):
        """The lab's hosts are inside our PID namespace, so their processes show too."""
        gate, state, found = str(self.project.gate), str(self.state), []
        for process in psutil.process_iter(["cmdline"]):
            words = process.info["cmdline"] or []
            found += [words] * (gate in words or state in words)
        return found + (self.host.runs("clustertool") if self.lab else [])

    def trial_logs(self):
        if self.lab:
            return self.host.run("find .clustertool /srv -name 'attempt-*.log'").split()
        return list(self.state.glob("local/nodes/*/.clustertool/*/sweeps/*/*/attempt-*.log"))


@pytest.fixture
def scene(project, monkeypatch):
    with contextlib.ExitStack() as undo:
        yield Scene(project, undo, monkeypatch)
        shutil.rmtree(project.state / "clusters", ignore_errors=True)


def spoil_the_store(scene):
    scene.suspend("supervisor")
    scene.spoil("store.sqlite*")


# What breaks; words of the report; whether --delete-storage must keep the files.
FAULTS = {
    "cluster.json corrupt": (lambda s: s.spoil("cluster.json"), "cluster.json is damaged", True),
    "cluster.json missing": (lambda s: (s.state / "cluster.json").unlink(), "it is missing", True),
    "cluster.json hung": (lambda s: s.hang(s.state / "cluster.json"), "gave no answer", True),
    "store and log corrupt": (spoil_the_store, "store.sqlite is damaged", True),
    "locks held": (lambda s: s.hold("change.lock", "supervisor.lock"), "without the lock", True),
    "supervisor suspended, its pid file and socket corrupt": (
        lambda s: (s.suspend("supervisor"), s.spoil("*.pid", "socket")),
        "",
        False,
    ),
    "results folder is a file": (lambda s: s.project.results.touch(), "Could not write", True),
}


def check_shutdown(scene, fault, words, keeps_files):
    fault(scene)
    report = scene.cluster.shutdown(delete_storage=True)
    assert words in " ".join(report.warnings + report.notes), report
    assert set(report.leftovers) == ({"storage"} if keeps_files else set()), report
    assert not is_alive(scene.supervisor)
    wait_until(lambda: not scene.runs())
    assert bool(scene.trial_logs()) == keeps_files
