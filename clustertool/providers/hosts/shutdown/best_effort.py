"""Steps that must not hold a shutdown back. Each has a deadline, and its failure is a warning."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from clustertool.errors import ClusterToolError, DamagedStateError
from clustertool.providers.context import Context
from clustertool.util import deadline

T = TypeVar("T")


class BestEffort:
    """Each method returns what the work does, or None if it failed."""

    def __init__(self, context: Context) -> None:
        self._timeouts, self._folder = context.config.timeouts, context.state.path
        self.warnings: list[str] = []  # any of them keeps the storage
        self.notes: list[str] = []
        self.is_state_hung = False  # it is then not waited for again
        self.is_state_damaged = False

    def within(
        self, seconds: float, failure: str, work: Callable[[], T], stall_s: float = math.inf
    ) -> T | None:
        try:
            return deadline.within(seconds, "it", work, stall_s)
        except Exception as error:  # whatever it is, the rest must go on
            self._warn(failure, error)
        return None

    def on_nodes(self, failure: str, work: Callable[[], T]) -> T | None:
        timeouts = self._timeouts
        stall_s = timeouts.connect_s + timeouts.silence_s + deadline.FILE_S
        return self.within(timeouts.launch_s, failure, work, stall_s)

    def on_state(self, failure: str, work: Callable[[], T]) -> T | None:
        if self.is_state_hung:
            return None
        try:
            return deadline.within(self._timeouts.launch_s, self._folder, work, deadline.FILE_S)
        except Exception as error:
            self.is_state_hung = isinstance(error, deadline.HungError)
            self._warn(failure, error)
        return None

    def _warn(self, failure: str, error: Exception) -> None:
        self.is_state_damaged |= isinstance(error, DamagedStateError)
        self.warnings.append(failure_text(failure, error))


def failure_text(failure: str, error: Exception) -> str:
    if isinstance(error, DamagedStateError):
        return error.summary
    return f"{failure}: {error if isinstance(error, ClusterToolError | OSError) else repr(error)}"
