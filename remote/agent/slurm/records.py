"""The record of an attempt that runs as a Slurm job. Both sides see it in the home folder.

Beside what its runner keeps there:

order      the attempt's spec, secrets and all; owner-only, and removed when the job takes it
docket     what the login node knows of its submission
site       the job that took the order, and its nodes; whoever creates it runs the attempt
slurm.out  what Slurm said in the job
undisturbed  the job's last act, if Slurm had by then done nothing to end it
verdict    the runner's end, in the light of the job's; written once no job can run it any more
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import TYPE_CHECKING, Any, cast

from ..attempt.records import AttemptRecord, StopRequest
from ..files import make_private, read_bytes, read_json, write_bytes, write_json
from ..scope import Scope

if TYPE_CHECKING:
    from ..protocol import AttemptSpec, End, SlurmJob

OUTPUT = "slurm.out"
OUTPUT_BYTES = 8000
ENDING_S = 30.0
_STORED_CAUSES = (
    ("neared its time limit", "warned"),
    ("was told to end", "terminated"),
    ("its nodes did not meet", "unmet"),
)


class JobRecord(AttemptRecord):
    def place_order(self, spec: AttemptSpec) -> None:
        """Once: a job may be reading it."""
        if not (self.docket() or self.is_claimed()):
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

    def order(self) -> AttemptSpec | None:
        """One that an earlier release placed, and Slurm had no room for, lacks the newer keys."""
        if not (stored := read_json(f"{self.folder}/order")):
            return None
        spec = {"setting": None, "tty": False, "copies": [], "is_shared": True, **stored}
        if spec.get("gang"):
            spec["gang"].setdefault("needs_token", True)
        return cast("AttemptSpec", spec)

    def take_order(self, job: str, hosts: str) -> AttemptSpec | None:
        """None for a job that Slurm has started again, or that it had accepted without a word."""
        site = json.dumps({"id": job, "hosts": hosts}).encode()
        try:
            write_bytes(f"{self.folder}/site", site, os.O_EXCL)
        except (FileExistsError, FileNotFoundError):
            return None
        spec = self.order()
        self.drop_order()
        return spec

    def drop_order(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.folder}/order")

    def withdraw(self, end: End) -> None:
        """If it has not started, it now never will."""
        if self.claim():
            self.write_end(end)
            self.drop_order()

    def site(self) -> Any:
        return read_json(f"{self.folder}/site")

    def docket(self) -> dict[str, Any]:
        return read_json(f"{self.folder}/docket") or {}

    def write_docket(self, docket: dict[str, Any]) -> None:
        write_json(f"{self.folder}/docket", docket)

    def slurm_output(self) -> str:
        return read_bytes(f"{self.folder}/{OUTPUT}", OUTPUT_BYTES).decode(errors="replace")

    def mark_undisturbed(self) -> None:
        write_bytes(f"{self.folder}/undisturbed", b"")

    def is_undisturbed(self) -> bool:
        return os.path.exists(f"{self.folder}/undisturbed")

    def verdict(self) -> End | None:
        return cast("End | None", read_json(f"{self.folder}/verdict"))

    def write_verdict(self, end: End) -> None:
        self.drop_order()
        write_json(f"{self.folder}/verdict", end)

    def may_have_job(self) -> bool:
        """That waits or runs, as far as the files tell."""
        return bool(self.docket()) and not self.verdict() and not (self.site() and self.end())

    def is_about_to_end(self) -> bool:
        """Its runner has ended just now, so its job will."""
        try:
            return time.time() - os.stat(f"{self.folder}/end").st_mtime < ENDING_S
        except OSError:
            return False

    def job(self) -> SlurmJob:
        """As the supervisor is told of it."""
        docket, site = self.docket(), self.site() or {}
        return {
            "id": site.get("id") or docket.get("id", ""),
            "hosts": site.get("hosts", ""),
            "note": "" if site and docket.get("state") == "PENDING" else docket.get("note", ""),
        }


def job_records(scope: Scope) -> list[JobRecord]:
    return [JobRecord(scope, folder.name) for folder in (scope.folder / "attempts").glob("*")]
