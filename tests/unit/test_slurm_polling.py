"""Rounds on real records, with listings that the lab's Slurm cannot be made to give on cue."""

from pathlib import Path

import pytest

from agent.files import write_json
from agent.protocol import AttemptSpec, GangSpec
from agent.scope import Scope
from agent.slurm import commands as slurm
from agent.slurm import polling as slurm_rounds
from agent.slurm.commands import Job
from agent.slurm.records import JobRecord

KEY, POLL_S = "grid.a.1", 20


class Site:
    def __init__(self, monkeypatch):
        self.scope = Scope("lab-1f", "login")
        self.record = JobRecord(self.scope, KEY)
        self.record.write_spec({"sbatch": [], "folder": "a/b/c/d", "stop_grace_s": 1})
        self.now, self.submitted = 1e9, 0
        monkeypatch.setattr(slurm_rounds, "time", self)
        monkeypatch.setattr(slurm, "list_jobs", lambda _: self._listing)
        monkeypatch.setattr(slurm, "submit", self._submit)
        monkeypatch.setattr(slurm, "cancel", lambda jobs, *_: self._cancelled.extend(jobs))
        self.poll()

    def time(self):
        return self.now

    def _submit(self, *_):
        self.submitted += 1
        return slurm.SbatchAnswer(slurm.ACCEPTED, "", str(self.submitted))

    def poll(self, *states, keys=(KEY,)):
        """With jobs 1, 2 and so on in those states. Returns the ones that it cancels."""
        self._listing = [Job(str(n), state, key=KEY) for n, state in enumerate(states, 1)]
        self._cancelled = []
        self.now += POLL_S
        assert slurm_rounds.make_round(self.scope, list(keys), POLL_S) == ""
        return self._cancelled


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return Site(monkeypatch)


def test_a_job_that_a_few_listings_lack_is_neither_doubled_nor_given_up(site):
    for state in ("PENDING", "RUNNING", "RUNNING"):
        if state == "RUNNING":
            site.record.take_spec("1", "node2")
        assert site.poll() + site.poll() + site.poll(state) == []
    assert (site.submitted, site.record.final_end()) == (1, None)
    for _ in range(4):
        site.poll()
    assert site.record.final_end()["lost"] == "job 1 left Slurm's queue"


def test_a_job_that_starts_after_it_was_written_off_runs_the_trial(site):
    for _ in range(4):
        site.poll()
    assert site.poll("PENDING", "PENDING") == ["1"]
    site.record.take_spec("1", "node2")  # before scancel got there
    assert site.poll("RUNNING", "PENDING") == ["2"]
    assert (site.submitted, site.record.final_end()) == (2, None)


def test_a_job_is_cancelled_once_its_attempt_is_forgotten_and_no_sooner(site):
    assert site.poll("RUNNING", keys=[]) == []  # the supervisor has not yet spoken of it
    site.record.forget()
    assert site.poll("RUNNING", "COMPLETED", keys=[]) == ["1"]


def test_a_job_that_was_requeued_and_held_does_not_hold_its_trial(site):
    site.record.take_spec("1", "node2")
    assert site.poll("REQUEUE_HOLD") == ["1"]


def test_a_record_that_cannot_be_reached_is_not_gone(site):
    attempts = site.scope.folder / "attempts"
    attempts.rename(site.scope.folder / "away")
    assert site.record.is_gone()
    attempts.symlink_to(attempts)  # an error that even root gets
    assert not site.record.is_gone()


def between_polls(site, keys=(KEY,)):
    """Returns the jobs that it cancels."""
    site._listing, site._cancelled = None, []  # so that a call of squeue would fail
    site.now += 3
    assert slurm_rounds.make_round(site.scope, list(keys), POLL_S) is None
    return site._cancelled


def test_between_polls_a_new_attempt_is_submitted_and_no_other(site):
    second = JobRecord(site.scope, "grid.b.1")
    second.write_spec(site.record.spec())
    for _ in range(3):
        between_polls(site, [KEY, second.key])
    assert (site.submitted, second.job()["id"]) == (2, "2")


@pytest.mark.parametrize(
    ("end", "is_undisturbed", "output", "is_judged"),
    [
        ({"exit": 0}, True, "", True),
        ({"exit": 0, "stopped": True, "cause": "sliced"}, True, "", True),
        ({"exit": 0}, False, "", False),
        ({"exit": 0}, True, "*** JOB 1 ON node2 CANCELLED AT 10:00 DUE TO PREEMPTION ***", False),
        ({"exit": 0, "survivors": True}, True, "", False),
        ({"exit": 1}, True, "", False),  # only Slurm knows whether it ran out of memory
    ],
)
def test_between_polls_only_an_end_that_slurm_had_no_part_in_is_judged(
    site, end, is_undisturbed, output, is_judged
):
    site.record.take_spec("1", "node2")
    site.record.claim()
    site.record.write_end(end)
    Path(site.record.folder, "slurm.out").write_text(output)
    if is_undisturbed:
        site.record.mark_undisturbed()
    assert between_polls(site) + between_polls(site) == []
    assert site.record.final_end() == (end if is_judged else None)


def test_between_polls_a_waiting_job_is_cancelled(site):
    site.poll("PENDING")
    site.record.withdraw({"stopped": True, "cause": "cancelled"})
    assert between_polls(site) + between_polls(site) == ["1"]
    assert site.record.final_end()["cause"] == "cancelled"


def test_an_order_that_the_last_release_placed_has_all_that_a_runner_reads(site):
    added_since = {"setting", "tty", "copies", "is_shared"}
    order = dict.fromkeys(AttemptSpec.__annotations__.keys() - added_since)
    order["gang"] = dict.fromkeys(GangSpec.__annotations__.keys() - {"needs_token"})
    write_json(f"{site.record.folder}/order", order)
    taken = site.record.take_spec("1", "node2")
    assert taken.keys() == AttemptSpec.__annotations__.keys()
    assert taken["gang"]["needs_token"]


@pytest.mark.parametrize(
    ("detail", "cause"), [("job 1 was told to end", "terminated"), ("job 1 had to make way", "")]
)
def test_a_stop_that_a_job_of_the_last_release_asked_for_is_known_as_the_jobs(site, detail, cause):
    write_json(f"{site.record.folder}/stop", {"reason": "preempted", "detail": detail})
    assert site.record.stop_request()["job_cause"] == cause
