"""Steps that must not hold a shutdown back. Each has a deadline, and its failure is a warning."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from clustertool.errors import ClusterToolError, DamagedStateError
from clustertool.providers.context import Context
from clustertool.util import deadline

T = TypeVar("T")


class ShutdownSteps(deadline.BestEffort):
    """Any of its warnings keeps the storage."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._timeouts, self._folder = context.config.timeouts, context.state.path
        self.notes: list[str] = []
        self.is_state_hung = False  # it is then not waited for again
        self.is_state_damaged = False

    def on_nodes(self, failure: str, work: Callable[[], T]) -> T | None:
        timeouts = self._timeouts
        stall_s = timeouts.connect_s + timeouts.silence_s + deadline.FILE_S
        return self.within(timeouts.launch_s, failure, work, stall_s)

    def on_state(self, failure: str, work: Callable[[], T]) -> T | None:
        if self.is_state_hung:
            return None
        result = self.within(self._timeouts.launch_s, failure, work, deadline.FILE_S, self._folder)
        self.is_state_hung = isinstance(self.last_error, deadline.HungError)
        return result

    def warn(self, consequence: str, error: Exception) -> None:
        self.is_state_damaged |= isinstance(error, DamagedStateError)
        self.warnings.append(failure_text(consequence, error))


def failure_text(failure: str, error: Exception) -> str:
    if isinstance(error, DamagedStateError):
        return error.summary
    return f"{failure}: {error if isinstance(error, ClusterToolError | OSError) else repr(error)}"
