"""The resident agent on Slurm's login node. It runs no attempt, but has each submitted as a job."""

from __future__ import annotations

import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..attempt.records import AttemptRecord
from ..files import read_json, refresh, send_message
from ..processes.children import Outcome
from ..scope import Scope
from ..slurm import rate_limit
from ..slurm.polling import make_round
from ..slurm.records import JobRecord
from .loop import AgentServer

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, SlurmJob

LOOK_S, LOOKS_A_POLL = 4.0, 5  # the records are read at whichever pace is quicker


class SlurmAgentServer(AgentServer):
    def __init__(self, scope: Scope, poll_s: float) -> None:
        super().__init__(scope)
        self._poll_s = poll_s
        self._round_at = self._listed_at = self._look_at = -math.inf  # when each last ended
        self._is_in_round = self._is_urgent = False
        self._outage = ""
        self._jobs: dict[str, SlurmJob] = {}
        self._holder = read_json(scope.folder / "agent")

    def _on_start(self, spec: AttemptSpec, offset: int) -> None:
        key = spec["key"]
        self._offsets.setdefault(key, offset)
        self._lost_attempts[key] = spec["unheard"]
        self._is_urgent = True
        try:
            JobRecord(self._scope, key).write_spec(spec)
        except OSError as error:
            self._report(key, str(error))

    def _on_stop(self, key: str, reason: str, offset: int) -> None:
        self._is_urgent = True
        super()._on_stop(key, reason, offset)

    def _signal_runner(self, record: AttemptRecord) -> None:
        """It is on another machine, and the request will be made again."""

    def _report_attempts(self) -> None:
        """Seldom, since each look goes to the file server."""
        now, soon_s = time.monotonic(), min(LOOK_S, self._poll_s / LOOKS_A_POLL)
        if now >= self._look_at + soon_s:
            if read_json(self._scope.folder / "agent") != self._holder:
                sys.exit()  # its successor is on another login node, and could not signal it
            for key in list(self._offsets):
                refresh(Path(JobRecord(self._scope, key).folder))
                self._report(key)
            self._look_at = time.monotonic()
        if not self._offsets or self._is_in_round or now < self._round_at + soon_s:
            return
        # By our own clock too, since a full disk keeps no note of the last squeue.
        may_list = now >= self._listed_at + self._poll_s
        if may_list and (wait_s := rate_limit.wait_s(self._scope, self._poll_s, time.time())):
            may_list, self._listed_at = False, now + wait_s - self._poll_s
        if may_list or (self._is_urgent and not self._outage):
            scope, keys = self._scope, list(self._offsets)
            self._is_in_round, self._is_urgent = True, False
            self._fork(lambda: make_round(scope, keys, self._poll_s, may_list), self._after_round)

    def _after_round(self, outcome: Outcome) -> None:
        self._is_in_round, self._round_at, self._look_at = False, time.monotonic(), -math.inf
        if outcome.get("result", "") is not None:
            self._listed_at = self._round_at
            self._outage = outcome.get("result") or outcome.get("error", "")

    def _state_of(self, key: str, failure: str) -> tuple[bool, AttemptEnd | None]:
        record = JobRecord(self._scope, key)
        end = record.final_end()
        job = record.job()
        if self._outage:
            job["note"] = f"Slurm cannot be asked: {self._outage}"
        if job != self._jobs.get(key) and key not in self._strays:
            self._jobs[key] = job
            send_message({"event": "job", "key": key, "job": job})
        if failure:
            end = {"fault": f"cannot submit jobs: {failure}"}
        elif record.is_gone():
            end = {"lost": "its record on the login node was deleted", "survivors": True}
        if end:
            self._jobs.pop(key, None)
        self._is_urgent |= not end and (record.is_about_to_end() or not record.submission())
        return True, end
