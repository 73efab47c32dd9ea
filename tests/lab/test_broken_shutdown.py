"""`shutdown` stops the work whatever else is broken, and says what it could not save."""

import os
import shutil
import signal
import subprocess

import pytest

from tests.support.broken_shutdown import FAULTS, check_shutdown
from tests.support.helpers import is_alive, said, states, wait_until, wait_until_started
from tests.support.lab.slurm import Slurm

FILL = "cat /dev/zero > {}/filler 2>/dev/null; true"
LEASE = """
import fcntl, glob, os, signal
(path,) = glob.glob("/home/ubuntu/.clustertool/test-*/descriptions/sweep.json")
signal.signal(signal.SIGIO, signal.SIG_IGN)
fcntl.fcntl(os.open(path, os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
open("/home/ubuntu/leased", "w")
signal.pause()
"""


def fill_the_state_folder(scene):
    subprocess.run(FILL.format(scene.project.state), shell=True)


def freeze_the_state_folder(scene):
    scene.mount("--bind", "-o", "ro", scene.project.state, scene.project.state)


def hang_the_nodes_files(scene):
    scene.hurry()
    scene.on_node("cd .clustertool/test-*; rm origin.json; mkfifo -m 666 origin.json")
    # The agent reads only plain files here. Opening one waits while another holds its lease.
    (scene.host.home / "lease.py").write_text(LEASE)
    scene.host.spawn("python3 /home/ubuntu/lease.py", "root")
    wait_until(lambda: (scene.host.home / "leased").exists())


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


@pytest.mark.parametrize("case", ON_SSH)
def test_on_ssh_the_work_stops_and_the_only_copy_stays(lab, scene, case):
    scene.lab = lab
    scene.start()
    check_shutdown(scene, *ON_SSH[case])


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
    their_id = namesake._context.deployment().id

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
