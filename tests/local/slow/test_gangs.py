"""Trials on several nodes, with real processes."""

import os
import signal

import pytest

from tests.support.gangs import rank_log, wait_for_ranks
from tests.support.helpers import is_alive, said, wait_until


def test_a_request_that_can_never_fit_is_refused_and_nothing_starts(project):
    cluster = project.local(workers=2, master={"slots": 0})
    words = ["run-distributed", "--command", "true", "--nodes"]
    for extra in ([], ["--dry-run"]):
        refusal = said(project.fab(*words, "3", *extra, expect=2))
        assert "needs 3 nodes, and only 2 could serve (worker-[1-2]). master: no slots" in refusal
    assert not cluster.has_nodes
    assert "only 1 could" in said(project.fab(*words, "2", "--hosts", "worker-1", expect=2))
    assert not cluster.sweeps()


def test_a_failing_rank_stops_the_others_without_a_supervisor_and_is_named(project, ranks):
    cluster = project.local(workers=2)
    sweep = cluster.submit(ranks("waits", "waits", "fails"))
    pids = wait_for_ranks(sweep, 3)
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    project.gate.touch()
    wait_until(lambda: not any(map(is_alive, pids)))
    (result,) = sweep.wait()
    assert result.state == "failed", result.history
    assert result.reason.startswith("rank 2 on worker-2: exit 1")
    assert (result.log_tail.splitlines()[-1], result.log_rank) == ("out of patience", 2)
    sweep.resume()
    assert sweep.wait().ok
    assert "loaded from rank 0" in rank_log(sweep, 2)


@pytest.mark.parametrize("lead", ["works", "ends"])
def test_one_stalled_rank_stops_the_group_which_resumes(project, ranks, lead):
    keys = {"stall_after": "4s", "stall_startup": "60s", "on_stall": "retry"}
    (result,) = project.local().submit(ranks(lead, "waits", **keys)).wait()
    assert (result.state, result.attempts, result.metrics["loss"]) == ("succeeded", 2, 1)
    assert "it stalled" in result.history[0].outcome
    assert "rank 1 on worker-1" in result.history[0].outcome


def test_cancel_and_a_kill_on_one_node_stop_every_rank(project, ranks):
    cluster = project.local()
    sweep = cluster.submit(ranks("waits", "waits"), name="cancelled")
    pids = wait_for_ranks(sweep, 2)
    sweep.cancel()
    assert not any(map(is_alive, pids))
    sweep = cluster.submit(ranks("waits", "waits"), name="killed")
    pids = wait_for_ranks(sweep, 2)
    cluster.kill_python("worker-1")
    assert not any(map(is_alive, pids))
    assert [str(s.results()[0].state) for s in cluster.sweeps()] == ["cancelled", "killed"]
