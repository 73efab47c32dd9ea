"""kill-python on `local` nodes."""

import subprocess
import sys

import psutil

from tests.support.helpers import (
    FAB,
    is_alive,
    log_of,
    states,
    wait_until,
    wait_until_started,
)

SLEEPER = "python3 -c 'import time; time.sleep(999)'"


def test_on_local_only_that_nodes_processes_die(project):
    cluster = project.local(workers=2)
    neighbour = project.local(workers=0, file="other.yaml", name="other")
    cluster.launch()
    neighbour.launch()
    start = f"{SLEEPER} >/dev/null & echo $!"
    master, first, second = (int(result.stdout) for result in cluster.run(start))
    theirs = int(neighbour.run(start)[0].stdout)
    bare = f"env -i {sys.executable} -c 'import time; time.sleep(999)' & echo $!; wait"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as users_own:
        words = [FAB, "run-command", "--stream", "--hosts", "worker-1", "--command", bare]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as running:
            cleared = int(running.stdout.readline().split()[1])
            wait_until(lambda: "python" in psutil.Process(cleared).name())
            project.fab("kill-python", "--hosts", "worker-1")
        assert [is_alive(pid) for pid in (first, cleared)] == [False, False]
        assert [is_alive(pid) for pid in (master, second, theirs, users_own.pid)] == [True] * 4
        assert [node.state for node in cluster.nodes()] == ["busy", "idle", "busy"]
        project.fab("kill-all-python")
        assert [is_alive(pid) for pid in (master, theirs, users_own.pid)] == [False, True, True]
        users_own.communicate(b"\n")


def test_the_hold_is_in_place_even_if_the_supervisor_was_down(project):
    cluster = project.local(workers=0)
    project.write("grid-search.yaml", project.waiting_sweep(3))
    project.fab("run-grid-search", "--detach")
    wait_until_started(cluster.sweep(), 1)
    psutil.Process(project.daemon_pid("supervisor")).kill()
    project.fab("kill-python", "--hosts", "master")
    assert "held since kill-python" in project.fab("run-grid-search", expect=1).stdout
    assert states(cluster.sweep()) == ["killed", "queued", "queued"]
    assert "started" in project.fab("logs", "--follow").stdout


def test_a_supervisor_that_cannot_start_keeps_nothing_alive(project):
    cluster = project.local(0)
    sweep = cluster.submit({"command": "echo started $$; exec sleep 999"})
    wait_until_started(sweep, 1)
    pid = int(log_of(sweep).split()[1])
    psutil.Process(project.daemon_pid("supervisor")).kill()
    log = project.state / "clusters/test/supervisor.log"
    log.unlink()
    log.mkdir()
    assert "the nodes are not held" in project.fab("kill-all-python", expect=1).stderr
    assert not is_alive(pid)
    log.rmdir()
    assert states(sweep) == ["running"]
    assert [result.state for result in sweep.wait()] == ["killed"]
