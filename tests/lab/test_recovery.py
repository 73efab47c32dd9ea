"""Trials that are stopped, lost, stalled and resumed, on lab hosts."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest

from clustertool.store import replica
from tests.support.counter import steps_of, story
from tests.support.helpers import is_alive, log_of, said, states, wait_until, wait_until_started


def test_a_power_cut_during_a_save_resumes_elsewhere_from_the_last_whole_copy(
    lab, project, counting
):
    a, b = lab.start(2)
    timeouts = {"connect": 1, "silence": 2, "node_lost": 2}
    cluster = project.on(lab, timeouts=timeouts, shared={"path": "/srv"})
    sweep = cluster.submit(counting("--save ckpt.pt --hold 3 --gate /srv/go --amid /srv/never"))
    wait_until_started(sweep, 1)

    def copies():
        for copy in lab.shared.glob("test-*/sweeps/sweep/*/kept/*/work/ckpt.pt"):
            yield zipfile.ZipFile(copy).read("step")

    wait_until(lambda: b"3" in copies())
    (lab.shared / "go").touch()
    wait_until(lambda: "saving" in log_of(sweep) and 4 in steps_of(sweep))
    lost, other = (a, b) if a.runs("counter.py") else (b, a)
    lost.power_off()
    (result,) = sweep.wait()
    assert (result.state, story(result)) == (
        "succeeded",
        [(lost.name, ""), (other.name, "work/ckpt.pt")],
    )
    assert steps_of(sweep) == [1, 2, 3, 4, 5, 6]
    shown = said(project.fab("results"))
    assert f"1. {lost.name}, from the start" in shown
    assert f"{lost.name} stopped answering 2. {other.name}, from work/ckpt.pt" in shown
    assert project.json("status")["sweeps"][0]["trials"][0]["history"][1]["outcome"] == "succeeded"


def test_what_a_cut_off_node_reported_reaches_the_curve_once(lab, project, counting):
    a, b = lab.start(2)
    timeouts = {"connect": 1, "silence": 2, "node_lost": 2}
    cluster = project.on(lab, timeouts=timeouts, shared={"path": "/srv"})
    sweep = cluster.submit(counting("--save step-{}.pt --hold 2 --gate /srv/go"))
    wait_until(lambda: 2 in steps_of(sweep))
    lost = a if a.runs("counter.py") else b
    lost.disconnect()
    (lab.shared / "go").touch()
    (result,) = sweep.wait()
    assert (result.attempts, result.metrics["step"]) == (2, 6)
    assert steps_of(sweep) == [1, 2, 3, 4, 5, 6]
    lost.reconnect()
    wait_until(lambda: not list(lost.home.glob(".clustertool/*/nodes/*/attempts/*")))
    assert (list(sweep.results()), steps_of(sweep)) == ([result], [1, 2, 3, 4, 5, 6])


def test_a_trial_that_finished_just_before_its_node_went_down_is_not_run_again(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab, timeouts={"silence": 2}, shared={"path": "/srv"})
    sweep = cluster.submit({"command": "echo run >> /srv/runs; python3 waiter.py /srv/go"})
    wait_until_started(sweep, 1)
    host.disconnect()
    (lab.shared / "go").touch()
    (end,) = wait_until(lambda: list(host.home.glob(".clustertool/*/nodes/*/attempts/*/end")))
    host.power_off()
    end.unlink()  # as if it had not reached the disk
    host.reboot()
    wait_until(lambda: not sweep.status().unfinished)
    (result,) = sweep.results()
    assert (result.state, result.metrics) == ("succeeded", {"score": 1})
    assert (lab.shared / "runs").read_text() == "run\n"


def test_with_no_shared_folder_a_moved_trial_starts_over_and_says_so(lab, project, counting):
    a, b = lab.start(2)
    cluster = project.on(lab, timeouts={"connect": 1, "silence": 2, "node_lost": 2})
    sweep = cluster.submit(counting("--save step-{}.pt --hold 3 --gate /srv/go"))
    wait_until(lambda: 3 in steps_of(sweep))
    lost = a if a.runs("counter.py") else b
    lost.power_off()
    (result,) = sweep.wait()
    assert result.history[1].notes == (
        f"it starts over: {lost.name} shares no folder with this node",
    )
    assert (result.state, steps_of(sweep)) == ("succeeded", [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("how", ["cancel", "kill-python"])
def test_our_signal_waits_for_the_save_and_exit_0_after_it_is_no_success(
    lab, project, counting, how
):
    (host,) = lab.start()
    cluster = project.on(lab)
    flags = "--save ckpt.pt --hold 2 --gate /srv --amid /srv/go --steps 9999 --pause 0.2"
    sweep = cluster.submit(counting(flags, stop_grace=80))
    wait_until(lambda: "saving" in log_of(sweep))
    script = {"cancel": "sweep().cancel()", "kill-python": "kill_python('all', grace_s=80)"}[how]
    code = f"import clustertool; clustertool.Cluster.load().{script}"
    stopper = subprocess.Popen([sys.executable, "-c", code])
    wait_until(lambda: list(host.home.glob(".clustertool/**/stop")) or host.runs(" kill test-"))
    for _ in range(5):
        assert cluster.nodes()[0].state == "busy"
    (lab.shared / "go").touch()
    assert stopper.wait() == 0
    assert states(sweep) == ["cancelled" if how == "cancel" else "killed"]
    (file,) = host.home.glob(".clustertool/*/sweeps/sweep/*/work/ckpt.pt")
    assert int(zipfile.ZipFile(file).read("step")) >= 3


def test_a_pickle_that_is_saved_on_kill_pythons_signal_is_resumed_from(lab, project):
    lab.start()
    script = """
        import os, pickle, signal, sys, time
        def save(*_):
            with open("state.pkl", "wb") as file:
                pickle.dump(1, file)
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        print("started")
        time.sleep(0 if "CLUSTERTOOL_CHECKPOINT" in os.environ else 999)
    """
    project.write("saver.py", script)
    cluster = project.on(lab)
    wait_until_started(sweep := cluster.submit({"command": "python3 saver.py"}), 1)
    cluster.kill_python("all", grace_s=60)
    sweep.resume()
    assert story(sweep.wait(60)[0])[1] == ("node1", "work/state.pkl")


def test_a_store_that_is_behind_starts_nothing_twice(lab, project):
    lab.start(2)
    cluster = project.on(lab, shared={"path": "/srv"})
    command = "echo {{n}} >> /srv/starts; python3 waiter.py /srv/go-{{n}}"
    sweep = cluster.submit({"command": command, "parameters": {"n": list(range(7))}})
    wait_until_started(sweep, 2)
    store, copy = project.state / "clusters/test/store.sqlite", project.state / "copy"
    replica.copy_whole(store, copy)
    for n in range(4):
        (lab.shared / f"go-{n}").touch()
    wait_until_started(sweep, 6)
    os.kill(supervisor := project.daemon_pid("supervisor"), signal.SIGKILL)
    wait_until(lambda: not is_alive(supervisor))
    for file in store.parent.glob("store.sqlite*"):
        file.unlink()
    shutil.copy(copy, store)
    wait_until(lambda: len([r for r in sweep.status().running if r.params["n"] > 3]) == 2)
    for n in range(4, 7):
        (lab.shared / f"go-{n}").touch()
    assert [(r.state, r.attempts, r.metrics) for r in sweep.wait()] == [
        ("succeeded", 1, {"score": 1})
    ] * 7
    assert sorted((lab.shared / "starts").read_text().split()) == list("0123456")


def test_a_supervisor_with_a_full_disk_acts_on_nothing_and_then_catches_up(lab, project):
    (host,) = lab.start()
    disk = project.state / "clusters"
    disk.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    sweep = project.on(lab).submit(project.waiting_sweep(3, "/srv/go"))
    wait_until_started(sweep, 1)
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(9 << 20))
    (lab.shared / "go").touch()
    wait_until(lambda: sweep.status().stuck)
    assert "stuck: the supervisor cannot write" in project.fab("status").stdout
    assert "Nothing was changed" in project.fab("cancel", expect=1).stderr
    assert len(list(host.home.glob(".clustertool/*/sweeps/sweep/*/attempt-*.log"))) == 1
    (disk / "filler").unlink()
    assert [(result.state, result.attempts) for result in sweep.wait()] == [("succeeded", 1)] * 3


def test_trials_are_adopted_after_the_supervisors_machine_has_slept(lab, project):
    hosts = lab.start(2)
    cluster = project.on(lab, timeouts={"connect": 1, "silence": 2, "node_lost": 2})
    sweep = cluster.submit(project.waiting_sweep(2, "/srv/go"))
    wait_until_started(sweep, 2)
    for host in hosts:
        host.disconnect()
    wait_until(lambda: sweep.status().stuck)  # longer than node_lost
    os.kill(supervisor := project.daemon_pid("supervisor"), signal.SIGSTOP)
    (lab.shared / "go").touch()
    wait_until(lambda: not any(host.runs("waiter.py") for host in hosts))
    for host in hosts:
        host.reconnect()
    os.kill(supervisor, signal.SIGCONT)
    wait_until(lambda: not sweep.status().unfinished)
    assert [(result.state, result.attempts) for result in sweep.results()] == [("succeeded", 1)] * 2


def test_an_agent_refuses_an_older_generation(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab)
    cluster.launch()
    host.run("cd .clustertool/test-*/nodes/node1; echo 2 > generation")
    host.run(f"kill {host.runs(' serve test-')[0]}")
    sweep = cluster.submit({"command": "true"})
    wait_until(lambda: "newer master" in "".join(sweep.status().waiting_for))
    assert states(sweep) == ["queued"]
