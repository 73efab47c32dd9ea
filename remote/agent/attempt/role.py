"""A runner's part among the others of its attempt. This one is for an attempt on one node."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Tuple

if TYPE_CHECKING:
    from ..protocol import AttemptEnd

Halt = Tuple[str, str]  # the reason, and the details

PEER = "peer"  # a reason to stop: another rank has failed, or is gone


class RankRole:
    leads = True  # its metrics count, and it has the clocks
    keeps_folder = True  # it looks after the checkpoints there

    def launched(self, script: str) -> str:
        return script

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        return {}

    def halted(self) -> Halt | None:
        """Why the others want it to stop."""
        return None

    def halt(self, why: Halt) -> None:
        """It is stopping, or has failed."""

    def exchange_progress(self, events: int, chores: int) -> bool:
        """Given its own counts. True if, since the last call, the lead has heard of another
        rank's progress, or another rank of a chore of the lead's, which it may be waiting for.
        """
        return False

    def may_end(self, wait_s: float) -> bool:
        """Its own program has succeeded."""
        return True

    def settle(self, end: AttemptEnd, is_at_rest: bool) -> tuple[AttemptEnd, bool]:
        """Its processes are gone. Returns the same for the whole attempt."""
        return end, is_at_rest
