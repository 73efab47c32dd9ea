"""`shutdown` stops the work whatever else is broken, and says what it could not save."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from clustertool.providers.hosts import shutdown
from clustertool.providers.hosts.discovery import Namesake
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import Origin, OriginRecord
from clustertool.util import deadline
from tests.helpers import is_alive, said, states, wait_until, wait_until_started
from tests.lab.slurm import Slurm
from tests.test_project_copies import config_in

FILL = "cat /dev/zero > {}/filler 2>/dev/null; true"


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
        self.monkeypatch.setattr(shutdown, "LOCK_S", 0.1)

    def suspend(self, *names):
        for name in names:
            os.kill(self.project.daemon_pid(name), signal.SIGSTOP)
        self.monkeypatch.setattr(shutdown, "SUPERVISOR_S", 1)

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


def fill_the_state_folder(scene):
    subprocess.run(FILL.format(scene.project.state), shell=True)


def freeze_the_state_folder(scene):
    scene.mount("--bind", "-o", "ro", scene.project.state, scene.project.state)


def hang_the_nodes_files(scene):
    scene.hurry()
    files = "origin.json descriptions/sweep.json"
    scene.on_node(f"cd .clustertool/test-*; rm {files}; mkfifo -m 666 {files}")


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
ON_LOCAL = {
    **{name: FAULTS[name] for name in ("cluster.json corrupt", "store and log corrupt")},
    "server suspended, its keys and tokens corrupt": (
        lambda s: (
            s.suspend("supervisor", "local-server"),
            s.spoil("local/*_key", "local/known_hosts", "local/*.token", "local/port"),
        ),
        "without the supervisor",
        True,
    ),
}
ON_SSH = {
    **FAULTS,
    "state folder full": (fill_the_state_folder, "Could not", True),
    "state folder read-only": (freeze_the_state_folder, "Could not record the shutdown", True),
    "results folder full": (
        lambda s: (
            s.mount("-t", "tmpfs", "-o", "size=4k", "results", s.project.results),
            subprocess.run(FILL.format("clustertool-results"), shell=True),
        ),
        "No space left",
        True,
    ),
    "node's disk full, supervisor suspended": (
        lambda s: (s.suspend("supervisor"), s.on_node(FILL.format(".clustertool"))),
        "without the supervisor",
        False,
    ),
    "node's disk read-only, its agent corrupt": (
        lambda s: s.on_node(
            "cd .clustertool; echo garbage > $(echo agent-*)/__main__.py; cd ..;"
            "mount --bind -o ro .clustertool .clustertool"
        ),
        "were not saved",
        True,
    ),
    "node's storage hung": (hang_the_nodes_files, "Could not read the nodes' records", True),
}


def check_shutdown(scene, fault, words, keeps_files):
    fault(scene)
    report = scene.cluster.shutdown(delete_storage=True)
    assert words in " ".join(report.warnings + report.notes), report
    assert set(report.leftovers) == ({"storage"} if keeps_files else set()), report
    assert not is_alive(scene.supervisor)
    wait_until(lambda: not scene.runs())
    assert bool(scene.trial_logs()) == keeps_files


@pytest.mark.parametrize("case", ON_SSH)
def test_on_ssh_the_work_stops_and_the_only_copy_stays(lab, scene, case):
    scene.lab = lab
    scene.start()
    check_shutdown(scene, *ON_SSH[case])


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_LOCAL)
def test_on_local_the_work_stops_and_the_only_copy_stays(scene, case):
    scene.start()
    check_shutdown(scene, *ON_LOCAL[case])


@pytest.mark.slow
def test_a_local_cluster_is_stopped_after_its_state_folder_is_deleted(project, scene):
    scene.start()
    scene.cluster.run(f"python3 -c 'import time; time.sleep(900)' {project.gate} >&- 2>&- &")
    scene.lose_state()
    assert "Stopped 1 unfinished trial" in said(project.fab("shutdown"))
    assert not scene.runs()
    assert not scene.state.exists()


def test_with_no_state_it_stops_its_own_and_lists_a_namesake(lab, project, scene, monkeypatch):
    scene.lab = lab
    scene.start()
    scene.lose_state()
    project.fab("run-command", "--command", "true")  # which makes a new state, with another id
    assert "launched from here" in said(project.fab("shutdown"))
    assert not scene.runs()

    theirs = project.write("../theirs/cluster.yaml", (project.folder / "cluster.yaml").read_text())
    with monkeypatch.context() as patch:
        patch.setenv("CLUSTERTOOL_HOME", str(project.state.with_name("their state")))
        namesake = project.load(theirs)
    wait_until_started(sweep := namesake.submit({"command": "echo started; sleep 907"}), 1)
    their_id = namesake._control.deployment().id

    shutil.rmtree(scene.state)
    words = said(project.fab("shutdown"))
    assert f"launched from {theirs.parent.resolve()}" in words
    assert f"fab attach --id {their_id}" in words
    assert scene.host.runs("sleep 907")

    project.fab("attach", "--id", their_id)
    wait_until(lambda: "was taken over" in str(sweep.status().waiting_for))
    project.fab("shutdown")
    assert not scene.host.runs("sleep 907")
    assert states(project.load().sweep()) == ["cancelled"]
    assert not namesake.shutdown(delete_storage=True).ok
    assert len(scene.trial_logs()) == 2


def test_what_cannot_be_verified_is_no_success(lab, project, scene):
    scene.lab = lab
    scene.start()
    scene.on_node("rm .clustertool/*/origin.json")  # as an earlier release left it
    scene.lose_state()
    assert "of unknown origin" in said(project.fab("shutdown", expect=1))
    scene.host.disconnect()
    assert "node1: " in said(project.fab("shutdown", expect=1))
    scene.host.reconnect()
    project.fab("attach")
    project.fab("shutdown")
    assert not scene.runs()


@pytest.mark.slow
def test_the_cluster_file_may_be_renamed_inside_or_gone(project):
    cluster = project.local(0)
    cluster.launch()
    project.local(0, name="other")
    assert "`test` was launched from this file too" in said(project.fab("shutdown", expect=1))
    (project.folder / "cluster.yaml").unlink()
    assert "`test` is shut down" in said(project.fab("shutdown"))
    assert not cluster.is_launched


def test_only_the_same_machine_and_folder_make_a_cluster_ours(tmp_path):
    here = Origin("machine", "/project", "laptop")
    known = Deployment(id="1", config=config_in(tmp_path), takeovers=1)

    def found(cluster_id, origin, takeovers=0):
        return Namesake(cluster_id, origin and OriginRecord(origin, takeovers))

    assert found("2", Origin("machine", "/project", "dhcp-17")).is_ours(here, None)
    assert not found("2", Origin("another", "/project", "laptop")).is_ours(here, known)
    assert not found("2", Origin("machine", "/copy", "laptop")).is_ours(here, None)
    assert not found("2", None).is_ours(here, None)
    assert found("1", here, 2).is_ours(here, known)
    assert found("1", None).is_ours(here, known)
    assert found("1", Origin("machine", "/before the move"), 1).is_ours(here, known)
    assert not found("1", Origin("another", "/project"), 2).is_ours(here, known)


def test_slurms_jobs_are_cancelled_with_no_state_and_a_read_only_home(lab, project):
    slurm = Slurm(lab)
    cluster = slurm.cluster(project, {"cpus": 3})
    wait_until_started(cluster.submit(project.waiting_sweep(3, "/srv/gate")), 2)
    wait_until(lambda: len(slurm.jobs()) == 3)
    supervisor = project.daemon_pid("supervisor")
    os.kill(supervisor, signal.SIGSTOP)
    shutil.rmtree(project.state)
    slurm.login.run("mount --bind -o ro /home /home", "root")
    assert "Stopped 3 unfinished trials" in said(project.fab("shutdown"))
    assert (slurm.jobs(), is_alive(supervisor)) == ({}, False)
