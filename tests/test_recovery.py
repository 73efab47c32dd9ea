"""Trials that are stopped, lost, stalled and resumed, on real nodes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest

from clustertool.store import replica
from tests.helpers import is_alive, log_of, said, states, wait_until, wait_until_started

# Counts to --steps, and saves a zip after each. With --hold N it waits at step N for --gate.
COUNTER = """
import argparse, os, signal, sys, time, zipfile
parser = argparse.ArgumentParser()
for name in ("save", "resume", "gate", "amid", "poison"):
    parser.add_argument("--" + name, default="")
for name, default in (("steps", 6), ("hold", 0), ("pause", 0)):
    parser.add_argument("--" + name, type=float, default=default)
args = parser.parse_args()
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
is_first = os.environ["CLUSTERTOOL_ATTEMPT"] == "1"
assert args.resume == os.environ.get("CLUSTERTOOL_CHECKPOINT", "")
start = int(zipfile.ZipFile(args.resume).read("step")) if args.resume else 0
assert str(start) != args.poison, "cannot load it"

def hold(step):
    print("started", flush=True)
    while not os.path.exists(args.gate):
        time.sleep(0.05)

for step in range(start + 1, int(args.steps) + 1):
    time.sleep(args.pause)
    print(f"step={step} loss={1 / step}")
    with zipfile.ZipFile(args.save.format(step), "w") as archive:
        archive.writestr("step", str(step))
        if args.amid and is_first and step == args.hold + 1:
            archive.fp.flush()
            args.gate = args.amid
            print("saving", flush=True)
            hold(step)
    if is_first and step == args.hold:
        hold(step)
"""


@pytest.fixture
def counting(project):
    project.write("counter.py", COUNTER)

    def sweep(flags, **keys):
        return {
            "command": f"python3 counter.py {flags}",
            "resume_args": "--resume {{checkpoint}}",
            "metric": {"name": "loss", "goal": "minimize"},
            **keys,
        }

    return sweep


def steps_of(sweep):
    return [row["step"] for row in sweep.history() if "loss" in row]


def story(result):
    return [(attempt.node, attempt.checkpoint) for attempt in result.history]


def trial_folder(project):
    (folder,) = project.state.glob("**/sweeps/sweep/[0-9a-f]*")
    return folder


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


@pytest.mark.quick
def test_a_checkpoint_that_crashes_the_program_gives_way_to_the_one_before(project, counting):
    cluster = project.local(workers=2)
    flags = (
        f"--save {{{{checkpoint_dir}}}}/step-{{}}.pt --hold 4 --gate '{project.gate}' --poison 4"
    )
    sweep = cluster.submit(counting(flags, keep_checkpoints=2))
    wait_until_started(sweep, 1)
    sweep.cancel()
    sweep.resume()
    (result,) = sweep.wait()
    starts = [checkpoint for _, checkpoint in story(result)]
    assert starts == ["", "checkpoints/step-4.pt", "checkpoints/step-3.pt"]
    assert (result.state, steps_of(sweep)) == ("succeeded", [1, 2, 3, 4, 5, 6])
    folder = trial_folder(project)
    assert sorted(os.listdir(folder / "checkpoints")) == ["step-5.pt", "step-6.pt"]
    assert (folder / "set-aside/attempt-3/checkpoints/step-4.pt").exists()


def test_only_resume_from_gives_a_first_attempt_a_checkpoint(project, counting):
    with zipfile.ZipFile(project.folder / "old-1.pt", "w") as archive:
        archive.writestr("step", "4")
    cluster = project.local(workers=0)
    plain = cluster.submit(counting("--save new.pt", name="plain"))
    warm = counting("--save new.pt", resume_from="old-{{n}}.pt", parameters={"n": [1, 2]})
    found, missing = (sweep := cluster.submit(warm)).wait()
    assert (found.state, story(found), steps_of(sweep)) == (
        "succeeded",
        [("master", "old-1.pt")],
        [5, 6],
    )
    assert (missing.state, "old-2.pt does not exist" in missing.reason) == ("failed", True)
    assert story(plain.wait()[0]) == [("master", "")]


def test_slices_take_turns_and_add_up_to_one_run(project, counting):
    keys = {"time_slice": 2, "max_slices": 50, "parameters": {"n": [1, 2]}}
    sweep = project.local(workers=0).submit(
        counting("--save ckpt.pt --steps 15 --pause 0.3", **keys)
    )
    changes = [note for update in sweep.follow() for note, _ in update.changes]
    starts = [note.trial for note in changes if note.state == "running" and not note.reason]
    assert starts[:4] == starts[:2] * 2
    assert steps_of(sweep) == [*range(1, 16)] * 2
    for result in sweep.results():
        assert (result.state, result.history[0].outcome) == ("succeeded", "its time slice ended")


def test_the_timeout_counts_all_slices(project, counting):
    keys = {"time_slice": 1, "max_slices": 50, "timeout": 3, "retries": 2}
    sweep = project.local(workers=0).submit(
        counting("--save c.pt --steps 9999 --pause 0.1", **keys)
    )
    (result,) = sweep.wait()
    assert (result.state, result.reason) == ("failed", "it ran into its `timeout`")
    assert 1 < result.attempts <= 4


HANGER = """
import os, time
def all_reduce():
    while True:
        print("WARNING: still waiting for rank 1")
        time.sleep(0.1)
print("step=1 loss=0.5\\nstep=2 loss=0.4")
if int(os.environ["CLUSTERTOOL_ATTEMPT"]) < 2:
    all_reduce()
"""


def test_a_noisy_hang_is_stopped_with_its_stack_while_no_supervisor_runs(project):
    project.write("hang.py", HANGER)
    cluster = project.local(workers=0)
    command = f"python waiter.py '{project.gate}' >/dev/null; python hang.py"
    sweep = cluster.submit({"command": command, "stall_after": 1, "stall_startup": 200})
    wait_until(lambda: list(project.state.glob("**/attempt-1.log")))
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    project.gate.touch()
    wait_until((trial_folder(project) / "result-1.json").exists)
    (result,) = sweep.wait()
    assert (result.state, result.reason[:27]) == ("stalled", "it stalled: no progress for")
    assert "in all_reduce" in (trial_folder(project) / "stack-1.txt").read_text()
    assert "in all_reduce" in log_of(sweep)


def test_a_stall_can_be_retried_and_the_users_own_sitecustomize_still_runs(project):
    project.write("hang.py", HANGER)
    project.write("user/lib/python3.x/site-packages/sitecustomize.py", "print('mine')")
    command = "PYTHONPATH=$PYTHONPATH:user/lib/python3.x/site-packages python hang.py"
    keys = {"stall_after": 1, "stall_startup": 200, "on_stall": "retry"}
    sweep = project.local(workers=0).submit({"command": command, **keys})
    assert [(result.state, result.attempts) for result in sweep.wait()] == [("succeeded", 2)]
    assert log_of(sweep).count("mine\n") == 2


def test_status_flags_a_quiet_trial_until_it_speaks_again(project):
    wait = f"python waiter.py '{project.gate}'"
    command = f"for n in 1 2 3; do echo step=$n loss=$n; done; {wait}; sleep 9999"
    sweep = project.local(workers=0).submit({"command": command, "progress": "score"})
    wait_until(lambda: any(result.quiet_since for result in sweep.status().running))
    assert "is unusually quiet: no progress for" in project.fab("status").stdout
    project.gate.touch()
    wait_until(lambda: [result.quiet_since for result in sweep.status().running] == [None])


@pytest.mark.parametrize("then", ["sleep 9999", "exit 0"])
def test_a_metric_that_is_not_finite_three_times_running_ends_the_trial(project, then):
    command = f"printf 'loss=%s\\n' 1 nan inf nan; {then}"
    metric = {"name": "loss", "goal": "minimize"}
    sweep = project.local(workers=0).submit({"command": command, "metric": metric, "retries": 2})
    assert [(result.state, result.attempts) for result in sweep.wait()] == [("diverged", 1)]


def test_hooks_run_once_then_the_cluster_shuts_down_when_its_other_sweep_is_done(project):
    cluster, calls = project.local(workers=0, slots=2), project.folder.parent / "calls"
    other = cluster.submit(project.waiting_sweep(1, name="other"))
    hooks = [
        f"echo {{{{sweep}}}} >> '{calls}'; cp {{{{sweep_dir}}}}/results.json '{calls}.json'",
        f"echo no route to the bucket; test -e '{calls}.mended'",
        f"cat {{{{best_dir}}}}/work/model >> '{calls}'",
    ]
    keys = {"on_finish": hooks, "shutdown_when_done": True, "parameters": {"n": [1, 2]}}
    metric = {"name": "score", "goal": "maximize"}
    project.write(
        "grid-search.yaml", {"command": "echo score={{n}} | tee model", "metric": metric, **keys}
    )
    shown = said(project.fab("run-grid-search", expect=1))
    assert "`on_finish` failed, exit 1" in shown
    assert "no route to the bucket" in said(project.fab("status"))
    assert [row["state"] for row in json.loads(calls.with_suffix(".json").read_text())] == [
        "succeeded"
    ] * 2
    calls.with_suffix(".mended").touch()
    project.fab("resume")
    assert (calls.read_text(), cluster.is_launched) == ("grid-search\nscore=2\n", True)

    supervisor = project.daemon_pid("supervisor")
    project.gate.touch()
    wait_until(lambda: not cluster.is_launched and not is_alive(supervisor))
    wait_until(lambda: len(list(project.results.glob("*/*/attempt-1.log"))) == 3)
    assert other.results().ok
    again = cluster.submit({"command": "true"})
    assert again.wait().ok
    assert not cluster.sweep("grid-search").status().shuts_down


def test_a_hook_outlives_the_supervisor_and_is_not_repeated(project):
    calls = project.folder.parent / "calls"
    hook = f"echo once >> '{calls}'; python waiter.py '{project.gate}'"
    sweep = project.local(workers=0).submit({"command": "true", "on_finish": hook})
    wait_until(calls.exists)
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    wait_until(lambda: "running `on_finish`" in "".join(sweep.status().waiting_for))
    project.gate.touch()
    sweep.wait()
    assert (calls.read_text(), sweep.status().hook_failures) == ("once\n", [])


def test_a_hook_has_a_time_limit_and_a_cancelled_sweep_runs_none(project):
    cluster = project.local(workers=0)
    keys = {"on_finish": "sleep 9999", "on_finish_timeout": 1}
    sweep = cluster.submit(project.waiting_sweep(1, **keys))
    wait_until_started(sweep, 1)
    sweep.cancel()
    assert (sweep.status().finishing, sweep.status().hook_failures) == (False, [])
    project.gate.touch()
    sweep.resume()
    assert sweep.wait().ok
    assert "did not end within on_finish_timeout" in sweep.status().hook_failures[0]


def test_a_hook_for_the_best_trial_is_not_run_when_there_is_none(project):
    hook = f"echo {{{{best_dir}}}}/ > '{project.gate}'"
    keys = {"metric": {"name": "loss", "goal": "minimize"}, "on_finish": hook}
    sweep = project.local(workers=0).submit({"command": "false", **keys})
    sweep.wait()
    assert "no trial is best" in sweep.status().hook_failures[0]
    assert not project.gate.exists()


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
