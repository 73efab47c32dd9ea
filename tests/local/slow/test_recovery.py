"""Trials that are stopped, lost, stalled and resumed, on `local` nodes."""

import json
import os
import signal
import zipfile

import pytest

from tests.support.counter import steps_of, story, trial_folder
from tests.support.helpers import is_alive, log_of, said, wait_until, wait_until_started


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
