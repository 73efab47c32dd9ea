"""On the login node: one squeue for all our jobs, then whatever each attempt needs.

Until `poll` has passed since the last squeue, a round does only what the records alone can justify.
A round keeps nothing in memory, so it may be killed at any instant.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterator

from .. import AgentError
from ..deadline import DISK_S, try_within
from ..files import make_private, node_path, refresh
from ..scope import Scope
from . import commands, rate_limit
from .commands import Job, SlurmError
from .job_end import MADE_WAY, ending_text, final_end_of, final_state_of, is_hopeless, is_plain
from .records import OUTPUT, JobRecord, Submission, job_records

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, CheckSbatch

DOUBT_POLLS = 3  # for a job to show up that sbatch gave no answer about, or that squeue left out
MAX_FAILED_JOBS = 3  # jobs of one attempt that end before they start it
STOP_MARGIN_S = 20.0
LEAVING_S = 2.0  # for a job that has done its last to leave the queue
COMPLETING_S = 300.0  # a job on a dead node stays so until someone attends to the node
DISMISS_S = 120.0
_REQUEUED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD")
_SUPERVISORS_REASONS = ("cancelled", "shutdown", "moved", "pruned", "killed")


def make_round(scope: Scope, keys: list[str], poll_s: float, may_list: bool = True) -> str | None:
    """Returns why Slurm could not be asked, if it could not. None if it was too soon to ask."""
    with _turn(scope) as lock:
        if lock is None:
            return None
        try:
            if not may_list or rate_limit.wait_s(scope, poll_s, time.time()):
                _Round(scope, poll_s, lock).run_unlisted(keys)
                return None
            _Round(scope, poll_s, lock).run(keys)
        except SlurmError as error:
            if commands.is_installed():
                return str(error)
            for key in keys:
                _refuse_unsubmitted(JobRecord(scope, key), str(error))
    return ""


def rehearse(scope: Scope, request: CheckSbatch) -> str:
    """What sbatch says of such a job, unless it refuses it."""
    answer = commands.submit(["--test-only", *request["arguments"]], "#!/bin/sh\n", False, ())
    if answer.kind == commands.REFUSED:
        raise AgentError(_refusal(answer.words))
    return answer.words


def dismiss_jobs(scope: Scope, poll_s: float) -> None:
    """Cancel every job of the cluster, and see each one gone, even if the disk is of no use."""
    give_up = time.monotonic() + DISMISS_S + poll_s
    records: list[JobRecord] = []
    unended: list[str] = []
    waits = [0.0]
    turns: list[bool] = []

    def withdraw() -> None:
        records.extend(job_records(scope))
        unended.extend(record.key for record in records if record.may_have_job())
        waits.append(rate_limit.wait_s(scope, poll_s, time.time()))
        for record in records:
            record.ask_to_stop("shutdown")  # which needs no controller
            record.withdraw({"stopped": True, "cause": "shutdown"})

    def try_turn() -> None:
        with _turn(scope) as lock:
            turns.append(lock is not None)

    def cancel_unended() -> None:
        for key in unended:
            if not commands.cancel_named(commands.job_name(scope.cluster, key)):
                return

    def note_listing() -> None:
        rate_limit.note_listing(scope, time.time())

    try_within(withdraw, DISK_S)
    list_at = time.monotonic() + waits[-1]
    try_within(cancel_unended, commands.ANSWER_S)  # which does not wait for squeue's turn
    list_at = max(list_at, time.monotonic() + LEAVING_S * bool(unended))
    while records or commands.is_installed():
        time.sleep(max(0.0, list_at - time.monotonic()))
        is_submitting = bool(records) and try_within(try_turn, DISK_S) and not turns[-1]
        try:
            left = [job.id for job in commands.list_jobs(scope.cluster) if job.is_live]
        except SlurmError as error:
            raise AgentError(f"its jobs could not be checked: {error}") from None
        finally:
            list_at = time.monotonic() + poll_s
            try_within(note_listing, DISK_S)
        if not (left or is_submitting):
            return
        commands.cancel(left)
        if time.monotonic() > give_up:
            raise AgentError(f"Slurm still has job {', '.join(left) or 'submissions under way'}")


def batch_script(scope: Scope, key: str) -> str:
    """It holds nothing of the trial, since others may read it."""
    agent = shlex.join(["-I", str(Path(__file__).parents[2]), "job", *scope])
    return (
        "#!/bin/sh\n"
        "trap '' USR1\n"  # which would end Python before it can listen for it
        f"python={shlex.quote(sys.executable)}\n"
        '[ -x "$python" ] || python=python3\n'
        f"exec \"$python\" {agent} >/dev/null <<'END'\n{json.dumps({'key': key})}\nEND\n"
    )


class _Round:
    def __init__(self, scope: Scope, poll_s: float, lock: int) -> None:
        self._scope, self._poll_s, self._lock = scope, poll_s, lock
        self._jobs: dict[str, list[Job]] = {}
        self._has_jobs = True  # without a listing, a limit that sbatch does not name may be a count
        self._unwanted: set[str] = set()
        self._spare: set[str] = set()  # second jobs and second runs, which would find no spec
        self._refusals: dict[tuple[str, ...], commands.SbatchAnswer] = {}  # by sbatch's arguments

    def run(self, keys: list[str]) -> None:
        rate_limit.note_listing(self._scope, time.time())  # also first, in case we are killed
        try:
            # Before any record is read: what a job has written by its end is then there.
            for job in commands.list_jobs(self._scope.cluster):
                self._jobs.setdefault(job.key, []).append(job)
        finally:
            rate_limit.note_listing(self._scope, time.time())
        self._has_jobs = any(job.is_live for jobs in self._jobs.values() for job in jobs)
        self._visit(keys, self._advance)
        commands.cancel(self._unwanted | self._orphans(keys))
        commands.cancel(self._spare, "--state=PENDING")  # or it has only just started

    def run_unlisted(self, keys: list[str]) -> None:
        self._visit(keys, self._advance_unlisted)
        commands.cancel(self._unwanted)

    def _visit(
        self, keys: list[str], advance: Callable[[JobRecord, Submission], AttemptEnd | None]
    ) -> None:
        for key in keys:
            record = JobRecord(self._scope, key)
            refresh(Path(record.folder))
            if os.path.isdir(record.folder) and not record.final_end():
                submission = record.submission()
                before = dict(submission)
                end = advance(record, submission)
                if submission != before:
                    record.write_submission(submission)
                if end:
                    _look_afresh(submission)
                    record.write_final_end(end)

    def _advance_unlisted(self, record: JobRecord, submission: Submission) -> AttemptEnd | None:
        allocation, end, now = record.allocation(), record.end(), time.time()
        if not (submission or allocation):  # no job of it has ever been tried
            return end or self._submit(record, submission)
        if not end or (allocation and not record.is_undisturbed()):
            return None
        if not allocation and submission.get("tried_at"):
            return None  # sbatch gave no answer, so its job may be yet to come
        if not allocation and submission.get("id") and "left_at" not in submission:
            if submission.get("state"):
                self._unwanted.add(submission["id"])
            else:  # no listing has confirmed the number
                commands.cancel_named(commands.job_name(self._scope.cluster, record.key))
        if now < submission.setdefault("left_at", now) + LEAVING_S:
            return None
        if not allocation:  # it was withdrawn
            return end
        job, output = Job(allocation["id"], ""), record.slurm_output()
        is_clear = is_plain(end) and not final_state_of(job, output)
        return final_end_of(job, output, end, record.stop_request()) if is_clear else None

    def _orphans(self, keys: list[str]) -> set[str]:
        """Jobs that turn up after their attempt has been judged and forgotten."""
        found = {
            job.id: JobRecord(self._scope, key)
            for key in self._jobs.keys() - keys
            for job in filter(_is_going, self._jobs[key])
        }
        if found:
            refresh(self._scope.folder / "attempts")
        return {job for job, record in found.items() if record.is_gone() or record.final_end()}

    def _advance(self, record: JobRecord, submission: Submission) -> AttemptEnd | None:
        """Returns the attempt's end, once no job of it is left."""
        allocation, now = record.allocation(), time.time()
        failed_jobs = set(submission.get("duds", ())) - {allocation and allocation["id"]}
        jobs = [
            j for j in self._jobs.get(record.key, ()) if j.id not in failed_jobs or _is_going(j)
        ]
        is_listed = any(job.id == submission.get("id") for job in jobs)
        live = [job for job in jobs if job.is_live]
        if allocation:
            submission["id"] = allocation["id"]
        elif not is_listed and (live or (jobs and submission.get("tried_at"))):
            # The name counts, not a number that we may have read off a site's banner.
            # Not any that has ended: Slurm also lists some that it has refused.
            submission["id"] = (live or jobs)[0].id
        number = submission.get("id", "")
        job = next((job for job in jobs if job.id == number), Job(number, ""))
        self._spare |= {other.id for other in live if other is not job}
        if job.is_preempted and (
            submission.get("suspended") == number or commands.was_suspended(number)
        ):
            # With select/linear, preemption also marks a job that it only suspends.
            submission["suspended"], job = number, job._replace(is_preempted=False)
        if job.state:
            submission.pop("missed_at", None)

        if job.state and job.is_live:
            if job.state != submission.get("state"):
                submission.update({"state": job.state, "since": now})
                _look_afresh(submission)
            submission["note"] = _note_of(job)
            self._watch(record, submission, job, now)
            if job.state != "COMPLETING" or now - submission["since"] < COMPLETING_S:
                return None
        elif not number and now < submission.get("tried_at", 0) + DOUBT_POLLS * self._poll_s:
            return None

        end, output = record.end(), record.slurm_output()
        # Slurm may have forgotten it, but a site's squeue may also answer from a cache.
        is_missed = number and not (end or final_state_of(job, output))
        if is_missed and now < submission.setdefault("missed_at", now) + DOUBT_POLLS * self._poll_s:
            return None
        if allocation:
            return final_end_of(job, output, end, record.stop_request())
        if end:  # it was withdrawn
            return end
        if number:
            if final_state_of(job, output) == "CANCELLED":
                return final_end_of(job, output, {"survivors": False}, None)
            submission.pop("missed_at", None)
            submission.update(
                {"id": "", "tried_at": 0, "duds": [*submission.get("duds", ()), number]}
            )
            if len(submission["duds"]) >= MAX_FAILED_JOBS:
                return {"fault": _failed_jobs_text(job, output)}
        return self._submit(record, submission)

    def _watch(self, record: JobRecord, submission: Submission, job: Job, now: float) -> None:
        if is_hopeless(job):
            record.withdraw({"fault": _refusal(f"job {job.id} could never start: {job.reason}")})
        if job.is_preempted and job.state == "RUNNING" and record.allocation():
            # Its `GraceTime` has begun, of which Slurm tells only srun's steps.
            record.ask_to_stop("preempted", detail=f"job {job.id} {MADE_WAY}")
        request = record.stop_request()
        if record.end() and not record.allocation():
            self._unwanted.add(job.id)
        elif job.state in _REQUEUED and record.allocation():
            self._spare.add(job.id)
        elif request and request["reason"] in _SUPERVISORS_REASONS and not record.end():
            patience_s = 2 * submission.get("stop_grace_s", 0) + STOP_MARGIN_S
            is_overdue = now > submission.setdefault("asked_at", now) + patience_s
            if is_overdue or job.state in ("SUSPENDED", "STOPPED"):
                self._unwanted.add(job.id)

    def _submit(self, record: JobRecord, submission: Submission) -> AttemptEnd | None:
        spec = record.spec()
        if not spec:
            return {"lost": "its job's order is gone", "is_blameless": True}
        arguments = tuple(spec["sbatch"])
        answer = self._refusals.get(arguments)
        if not answer:
            # First, so that whoever comes after us looks for the job before submitting another.
            submission.update({"tried_at": time.time(), "state": "", "folder": spec["folder"]})
            submission["stop_grace_s"] = spec["stop_grace_s"]
            record.write_submission(submission)
            ours = [
                f"--job-name={commands.job_name(self._scope.cluster, record.key)}",
                f"--chdir={record.folder}",
                f"--output={OUTPUT}",
                "--open-mode=append",
                "--no-requeue",
            ]
            script = batch_script(self._scope, record.key)
            # Ours first, since a user's option that lacks its value takes the next for it.
            answer = commands.submit([*ours, *arguments], script, self._has_jobs, [self._lock])
            submission["tried_at"] = time.time() if answer.kind == commands.UNANSWERED else 0
        if answer.kind == commands.ACCEPTED:
            self._has_jobs = True
            submission.update({"id": answer.job, "note": ""})
            return None
        self._refusals[arguments] = answer
        submission["note"] = answer.words
        return {"fault": _refusal(answer.words)} if answer.kind == commands.REFUSED else None


def _is_going(job: Job) -> bool:
    return job.is_live and job.state != "COMPLETING"


def _note_of(job: Job) -> str:
    if job.state == "PENDING":
        return job.reason
    return "" if job.state in ("RUNNING", "COMPLETING") else job.state.lower()


def _refusal(words: str) -> str:
    return f"Slurm refuses the job: {words.rstrip('.')}. Fix `slurm` in the cluster file"


def _failed_jobs_text(job: Job, output: str) -> str:
    return (
        f"{MAX_FAILED_JOBS} jobs in a row ended before their trial began; job {job.id} "
        f"{ending_text(job, output)}. The compute nodes need your home folder, and Python 3.8+"
    )


def _refuse_unsubmitted(record: JobRecord, problem: str) -> None:
    if os.path.isdir(record.folder) and not record.submission():
        record.write_final_end({"fault": problem})


def _look_afresh(submission: Submission) -> None:
    """Whoever asked for the log too early has taught NFS that it is not there."""
    if "folder" in submission:
        folder = node_path(submission["folder"])
        for place in (folder.parents[2], folder.parents[1], folder.parent, folder):
            refresh(place)


@contextlib.contextmanager
def _turn(scope: Scope) -> Iterator[int | None]:
    """None while another round is under way, or the sbatch of one that was killed."""
    make_private(scope.folder)
    with open(scope.folder / "slurm.lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
            return
        except OSError:
            pass  # some cluster file systems have no locks
        yield lock.fileno()
