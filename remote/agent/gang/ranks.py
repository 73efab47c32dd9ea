"""The runners of an attempt on several nodes, once they have met: one stops, and all stop.

They talk to each other, so that this needs no supervisor. The lead ends last, for all of them.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Mapping

from ..attempt.role import PEER, Halt, RankRole
from ..crashes.watch import tail_at_crash
from ..files import tail_of
from . import ray_cluster, torchrun
from .failure import joint_end
from .membership import GangMembership, log_name
from .wire import Wire, await_any

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec

POLL_S = 0.2
STOP_MARGIN_S = 30.0


class _Rank(RankRole):
    def __init__(self, spec: AttemptSpec, membership: GangMembership, folder: Path) -> None:
        self._spec, self._membership, self._folder = spec, membership, folder
        assert spec["gang"]
        self._gang, self._launcher = spec["gang"], spec["gang"]["launcher"]
        self._halt: Halt | None = None
        self.log = str(folder / log_name(spec["number"], membership.first_rank(membership.rank)))

    def launched(self, script: str) -> str:
        if self._launcher == "torchrun":
            return torchrun.wrap(script, self._membership, self._spec, self._gang["python"])
        if self._launcher == "ray":
            gang = self._gang
            return ray_cluster.wrap(script, self._membership, gang["python"], gang["needs_token"])
        return script

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        return self._membership.variables(self._launcher, given)

    def _signed(self, end: AttemptEnd) -> AttemptEnd:
        membership = self._membership
        number, crashed_rank = self._spec["number"], end.get("rank")
        end = {"tail": tail_of(self.log), **end, "rank": membership.first_rank(membership.rank)}
        if self._launcher == "torchrun" and crashed_rank is not None:
            log = str(self._folder / log_name(number, crashed_rank))
            end.update({"rank": crashed_rank, "tail": tail_at_crash(log)})
        elif self._launcher == "torchrun" and end.get("exit") and not end.get("stopped"):
            end.update(torchrun.failure(self._folder, membership, number))
        return {**end, "node": membership.names[membership.rank]}


class Lead(_Rank):
    def __init__(
        self, spec: AttemptSpec, membership: GangMembership, folder: Path, wires: dict[int, Wire]
    ) -> None:
        super().__init__(spec, membership, folder)
        self._wires = wires  # of those that have not ended
        self._ends: dict[int, AttemptEnd] = {}
        self._order: list[int] = []  # in which they stopped
        self._is_at_rest = True
        self._has_moved = False
        self._chores = 0

    def halted(self) -> Halt | None:
        self._listen(0)
        return self._halt

    def halt(self, why: Halt) -> None:
        self._listen(0)
        self._note_halt(0, why)

    def exchange_progress(self, events: int, chores: int) -> bool:
        if chores != self._chores:
            self._chores = chores
            for wire in self._wires.values():
                wire.say(is_busy=True)
        has_moved, self._has_moved = self._has_moved, False
        return has_moved

    def may_end(self, wait_s: float) -> bool:
        if self._wires and not self._is_served:
            self._listen(wait_s)
        return self._is_served or not self._wires

    def settle(self, end: AttemptEnd, is_at_rest: bool) -> tuple[AttemptEnd, bool]:
        ray_cluster.remove_scratch(self._membership.folder)
        self._note_halt(0, (PEER, ""))
        self._spread()
        # Once for a save that is under way, and once after the signal.
        deadline = time.monotonic() + 2 * self._spec["stop_grace_s"] + STOP_MARGIN_S
        while self._wires and time.monotonic() < deadline:
            self._listen(POLL_S)
        for rank in list(self._wires):
            self._lose(rank)
        ends = {0: self._signed(end), **self._ends}
        in_order = {rank: ends[rank] for rank in [*self._order, *ends]}
        return joint_end(in_order, self._is_served), is_at_rest and self._is_at_rest

    @property
    def _is_served(self) -> bool:
        """The others run none of the user's command, and stay for as long as it does."""
        return bool(self._launcher == "ray")

    def _listen(self, wait_s: float) -> None:
        await_any(self._wires.values(), wait_s)
        for rank, wire in list(self._wires.items()):
            while message := wire.hear():
                self._has_moved |= "moved" in message
                if "halt" in message:
                    self._note_halt(rank, tuple(message["halt"]))
                if "end" in message:
                    self._ends[rank] = message["end"]
                    self._is_at_rest &= message["is_at_rest"]
                    self._wires.pop(rank).close()
            if not wire.is_open and rank in self._wires:
                self._lose(rank)

    def _lose(self, rank: int) -> None:
        self._wires.pop(rank).close()
        node, self._is_at_rest = self._membership.names[rank], False
        self._ends[rank] = {"lost": f"{node} stopped answering", "survivors": True, "node": node}
        self._note_halt(rank, (PEER, ""))

    def _note_halt(self, rank: int, why: Halt) -> None:
        self._order.append(rank)
        if not self._halt:
            self._halt = why
            if not self._is_served:
                self._spread()

    def _spread(self) -> None:
        for wire in self._wires.values():
            wire.say(halt=self._halt)


class Follower(_Rank):
    leads = False

    def __init__(
        self,
        spec: AttemptSpec,
        membership: GangMembership,
        folder: Path,
        wire: Wire,
        is_apart: bool,
    ) -> None:
        super().__init__(spec, membership, folder)
        self.keeps_folder = is_apart
        self._wire = wire
        self._events = 0
        self._is_lead_busy = False

    def halted(self) -> Halt | None:
        while message := self._wire.hear():
            self._is_lead_busy |= "is_busy" in message
            if "halt" in message:
                self._halt = self._halt or tuple(message["halt"])
        return self._halt or (None if self._wire.is_open else (PEER, ""))

    def halt(self, why: Halt) -> None:
        self._wire.say(halt=why)

    def exchange_progress(self, events: int, chores: int) -> bool:
        if events != self._events:
            self._events = events
            self._wire.say(moved=True)
        is_busy, self._is_lead_busy = self._is_lead_busy, False
        return is_busy

    def settle(self, end: AttemptEnd, is_at_rest: bool) -> tuple[AttemptEnd, bool]:
        ray_cluster.remove_scratch(self._membership.folder)
        self._wire.say(end=self._signed(end), is_at_rest=is_at_rest)
        self.halted()  # closing with something unread would reset the line, and might lose that
        self._wire.close()
        return end, is_at_rest
