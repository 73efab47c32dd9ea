"""An attempt's record on its node: how its runner and any agent, now or later, talk.

claim    whoever creates it owns the attempt, so it starts only once. The latest lines count:
  runner   that process's identity
  ticket   the supervisor's own record of it, for a supervisor whose store is behind
  pulse    what it resumed from, and how it fares
stacks   where its Pythons write their stacks when asked
trace    what its shell ran, and how that exited
ports    the ports that its programs asked for, and those that they got
stop     why it is to stop, and whether its processes have been signalled already
points   metric rows, one JSON line each; points-N are a lost predecessor's
end      how it ended; written once every process is gone
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from typing import TYPE_CHECKING, Any, TypedDict, cast

from ..files import make_private, read_bytes, read_json, remove_flat_folder, write_bytes, write_json
from ..processes.table import identity, is_alive
from ..scope import Scope
from ..workspace.set_up_times import note_trial

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, Opaque, Pulse, Row

POINTS_CHUNK_BYTES = 256 * 1024
SHORTEST_INSTALL_S = 1.0  # of a trial that runs pip


class StopRequest(TypedDict):
    reason: str
    signalled: bool
    detail: str
    gentle_until: float
    job_cause: str  # if a Slurm job asks it of its own runner


class AttemptRecord:
    def __init__(self, scope: Scope, key: str) -> None:
        self.key, self._scope = key, scope
        self.folder = f"{scope.folder}/attempts/{key}"
        self.points = f"{self.folder}/points"
        self.stacks = f"{self.folder}/stacks"
        self.trace = f"{self.folder}/trace"
        self.ports = f"{self.folder}/ports"
        self._claim = f"{self.folder}/claim"

    def claim(self) -> bool:
        make_private(self.folder)
        draft = f"{self._claim}.{os.getpid()}"
        write_bytes(draft, _line("runner", _own_identity(os.getpid())))
        try:
            os.link(draft, self._claim)
        except FileExistsError:
            return False
        finally:
            os.unlink(draft)
        return True

    def is_claimed(self) -> bool:
        return os.path.exists(self._claim)

    def runner(self) -> Any:
        return self._latest("runner")

    def runner_is_alive(self) -> bool:
        runner = self.runner()
        return bool(runner) and is_alive(**runner)

    def ask_to_stop(
        self,
        reason: str,
        signalled: bool = False,
        detail: str = "",
        gentle_until: float = 0,
        job_cause: str = "",
    ) -> None:
        if not self.stop_request():
            make_private(self.folder)
            request: StopRequest = {
                "reason": reason,
                "signalled": signalled,
                "detail": detail,
                "gentle_until": gentle_until,
                "job_cause": job_cause,
            }
            write_json(f"{self.folder}/stop", request)

    def stop_request(self) -> StopRequest | None:
        return cast("StopRequest | None", read_json(f"{self.folder}/stop"))

    def write_ticket(self, ticket: Opaque) -> None:
        write_bytes(self._claim, _line("ticket", ticket), os.O_APPEND)

    def ticket(self) -> Opaque | None:
        return cast("Opaque | None", self._latest("ticket"))

    def write_pulse(self, pulse: Pulse) -> None:
        write_bytes(self._claim, _line("pulse", pulse), os.O_APPEND)

    def pulse(self) -> Pulse | None:
        return cast("Pulse | None", self._latest("pulse"))

    def write_end(self, end: AttemptEnd) -> None:
        if end.get("seconds", 0) >= SHORTEST_INSTALL_S and "began" in (pulse := self.pulse() or {}):
            note_trial(self._scope, pulse["began"])
        write_json(f"{self.folder}/end", end)

    def end(self) -> AttemptEnd | None:
        return cast("AttemptEnd | None", read_json(f"{self.folder}/end"))

    def points_of(self, key: str) -> str:
        """Its own, or those of a lost predecessor."""
        return self.points if key == self.key else f"{self.points}-{key.rpartition('.')[2]}"

    def read_points(self, key: str, offset: int) -> tuple[list[tuple[int, Row]], int]:
        """Whole rows from `offset` on, each with the offset after it, and the offset after all."""
        try:
            with open(self.points_of(key), "rb") as file:
                file.seek(offset)
                lines = [line for line in file.readlines(POINTS_CHUNK_BYTES) if line[-1:] == b"\n"]
        except FileNotFoundError:
            return [], offset
        rows = []
        for line in lines:
            offset += len(line)
            with contextlib.suppress(ValueError):  # torn by a full disk or a power cut
                rows.append((offset, json.loads(line)))
        return rows, offset

    def forget(self) -> None:
        remove_flat_folder(self.folder)

    def _latest(self, kind: str) -> Any:
        for line in reversed(read_bytes(self._claim).split(f"\n{kind} ".encode())[1:]):
            with contextlib.suppress(ValueError):  # still being written, or torn
                return json.loads(line.partition(b"\n")[0])
        return None


def _line(kind: str, value: Any) -> bytes:
    return f"\n{kind} {json.dumps(value)}".encode()


_own_identity = functools.lru_cache(maxsize=1)(identity)


def all_records(scope: Scope) -> list[AttemptRecord]:
    return [AttemptRecord(scope, folder.name) for folder in (scope.folder / "attempts").glob("*")]


def live_attempts(scope: Scope) -> set[str]:
    return {record.key for record in all_records(scope) if not record.end()}
