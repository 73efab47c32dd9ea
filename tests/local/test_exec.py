"""Commands and listings on a launched cluster, which use the supervisor's connections."""

from tests.support.helpers import is_alive, wait_until


def test_a_runner_keeps_no_descriptor_of_a_trial(project):
    command = 'echo "runner=$PPID open=$(ls -l /proc/$PPID/fd | grep -c pipe:)" # {{n}}'
    sweep = project.local(workers=0).submit({"command": command, "parameters": {"n": [*range(20)]}})
    seen = [result.metrics for result in sweep.wait()]
    assert len({one["runner"] for one in seen}) <= 4
    assert max(one["open"] for one in seen) <= 4  # its own, and those that start it


def test_a_runner_takes_the_next_trial_clean_and_then_leaves(project):
    command = "echo runner=$PPID; [ {{n}} != 2 ] || setsid sleep 777 & [ {{n}} != 3 ]"
    sweep = project.local(workers=0).submit({"command": command, "parameters": {"n": [*range(6)]}})
    results = sorted(sweep.wait(), key=lambda result: result.params["n"])
    assert [result.state == "succeeded" for result in results] == [n != 3 for n in range(6)]
    assert ["left running" in result.log_tail for result in results] == [n == 2 for n in range(6)]
    runners = {int(result.metrics["runner"]) for result in results}
    assert len(runners) < 6
    wait_until(lambda: not any(map(is_alive, runners)))
