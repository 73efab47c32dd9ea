"""The record of an attempt that runs as a Slurm job. Both sides see it in the home folder.

Beside what its runner keeps there:

order      the attempt's spec, secrets and all; owner-only, and removed when the job takes it
docket     what the login node knows of its submission
site       the job that took the spec, and its nodes; whoever creates it runs the attempt
slurm.out  what Slurm said in the job
undisturbed  the job's last act, if Slurm had by then done nothing to end it
verdict    the runner's end, in the light of the job's; written once no job can run it any more
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ..attempt.records import AttemptRecord, StopRequest
from ..files import make_private, read_bytes, read_json, write_bytes, write_json
from ..scope import Scope

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, SlurmJob

OUTPUT = "slurm.out"
OUTPUT_BYTES = 8000
ENDING_S = 30.0
_STORED_CAUSES = (
    ("neared its time limit", "warned"),
    ("was told to end", "terminated"),
    ("its nodes did not meet", "unmet"),
)


class Submission(TypedDict, total=False):
    id: str
    state: str  # as last listed
    since: float  # in that state
    note: str
    folder: str  # the trial's
    stop_grace_s: float
    tried_at: float  # set while sbatch has not answered
    missed_at: float  # when squeue first left it out
    left_at: float  # when it was first seen to have done its last
    asked_at: float  # when it was first seen to have been asked to stop
    suspended: str  # the job that preemption only suspended
    duds: list[str]  # earlier jobs, which ended before they began the attempt


class JobRecord(AttemptRecord):
    def write_spec(self, spec: AttemptSpec) -> None:
        """Once: a job may be reading it."""
        if not (self.submission() or self.is_claimed()):
            make_private(self.folder)
            mask = os.umask(0o077)
            try:
                write_json(f"{self.folder}/order", spec)
            finally:
                os.umask(mask)

    def stop_request(self) -> StopRequest | None:
        request = super().stop_request()
        if request and "job_cause" not in request:  # the first release stored only the words
            found = (code for words, code in _STORED_CAUSES if request["detail"].endswith(words))
            request["job_cause"] = next(found, "")
        return request

    def is_gone(self) -> bool:
        """Any other trouble of the file server says nothing of the record."""
        try:
            os.stat(self.folder)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def spec(self) -> AttemptSpec | None:
        """One that an earlier release placed, and Slurm had no room for, lacks the newer keys."""
        if not (stored := read_json(f"{self.folder}/order")):
            return None
        spec = {"setting": None, "tty": False, "copies": [], "is_shared": True, **stored}
        if spec.get("gang"):
            spec["gang"].setdefault("needs_token", True)
        return cast("AttemptSpec", spec)

    def take_spec(self, job: str, hosts: str) -> AttemptSpec | None:
        """None for a job that Slurm has started again, or that it had accepted without a word."""
        allocation = json.dumps({"id": job, "hosts": hosts}).encode()
        try:
            write_bytes(f"{self.folder}/site", allocation, os.O_EXCL)
        except (FileExistsError, FileNotFoundError):
            return None
        spec = self.spec()
        self.drop_spec()
        return spec

    def drop_spec(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.folder}/order")

    def withdraw(self, end: AttemptEnd) -> None:
        """If it has not started, it now never will."""
        if self.claim():
            self.write_end(end)
            self.drop_spec()

    def allocation(self) -> Any:
        return read_json(f"{self.folder}/site")

    def submission(self) -> Submission:
        return cast("Submission", read_json(f"{self.folder}/docket") or {})

    def write_submission(self, submission: Submission) -> None:
        write_json(f"{self.folder}/docket", submission)

    def slurm_output(self) -> str:
        return read_bytes(f"{self.folder}/{OUTPUT}", OUTPUT_BYTES).decode(errors="replace")

    def mark_undisturbed(self) -> None:
        write_bytes(f"{self.folder}/undisturbed", b"")

    def is_undisturbed(self) -> bool:
        return os.path.exists(f"{self.folder}/undisturbed")

    def final_end(self) -> AttemptEnd | None:
        return cast("AttemptEnd | None", read_json(f"{self.folder}/verdict"))

    def write_final_end(self, end: AttemptEnd) -> None:
        self.drop_spec()
        write_json(f"{self.folder}/verdict", end)

    def may_have_job(self) -> bool:
        """That waits or runs, as far as the files tell."""
        return (
            bool(self.submission())
            and not self.final_end()
            and not (self.allocation() and self.end())
        )

    def is_about_to_end(self) -> bool:
        """Its runner has ended just now, so its job will."""
        try:
            return time.time() - os.stat(f"{self.folder}/end").st_mtime < ENDING_S
        except OSError:
            return False

    def job(self) -> SlurmJob:
        """As the supervisor is told of it."""
        submission, allocation = self.submission(), self.allocation() or {}
        return {
            "id": allocation.get("id") or submission.get("id", ""),
            "hosts": allocation.get("hosts", ""),
            "note": ""
            if allocation and submission.get("state") == "PENDING"
            else submission.get("note", ""),
        }


def job_records(scope: Scope) -> list[JobRecord]:
    return [JobRecord(scope, folder.name) for folder in (scope.folder / "attempts").glob("*")]
