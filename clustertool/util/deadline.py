"""Give up on work that hangs. A call into a dead file server cannot be broken off, only left."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from clustertool.errors import ClusterToolError
from clustertool.util.fanout import WIND_UP_S, interrupt_on
from clustertool.util.progress import progress

T = TypeVar("T")

FILE_S = 10.0  # for a small file on this machine
_LOOK_S = 0.25
_COMPUTING = 0.1  # of a core


class HungError(ClusterToolError):
    pass


def within(seconds: float, what: object, work: Callable[[], T], stall_s: float = math.inf) -> T:
    """Its result or its error. With `stall_s`, it must also keep computing or transferring."""
    results: list[T] = []
    errors: list[BaseException] = []
    given_up = threading.Event()

    def run() -> None:
        interrupt_on(given_up)
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    began = moved_at = time.monotonic()
    try:
        while thread.is_alive():
            if time.monotonic() - began > seconds or time.monotonic() - moved_at > stall_s:
                raise HungError(f"{what} gave no answer in {time.monotonic() - began:.0f}s.")
            transferred, computed_s = progress.bytes, time.process_time()
            thread.join(_LOOK_S)
            is_computing = time.process_time() - computed_s > _COMPUTING * _LOOK_S
            if is_computing or progress.bytes != transferred:
                moved_at = time.monotonic()
    except KeyboardInterrupt:
        given_up.set()
        thread.join(WIND_UP_S)
        raise
    finally:
        given_up.set()
    if errors:
        raise errors[0]
    return results[0]


def from_disk(path: object, work: Callable[[], T]) -> T:
    return within(FILE_S, path, work)


def attempt(
    limit_s: float, work: Callable[[], T], stall_s: float = math.inf
) -> tuple[T | None, str]:
    """For a step that must not hold up those after it: its result, or else why there is none."""
    result, error = _outcome(limit_s, "it", work, stall_s)
    return result, _cause_of(error) if error else ""


class BestEffort:
    """A series of such steps, with a warning for each that fails."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.last_error: Exception | None = None  # of the latest step

    def within(
        self,
        seconds: float,
        consequence: str,
        work: Callable[[], T],
        stall_s: float = math.inf,
        what: object = "it",
    ) -> T | None:
        """None if it failed."""
        result, self.last_error = _outcome(seconds, what, work, stall_s)
        if self.last_error:
            self.warn(consequence, self.last_error)
        return result

    def warn(self, consequence: str, error: Exception) -> None:
        self.warnings.append(f"{consequence}: {_cause_of(error)}.")


def _outcome(
    seconds: float, what: object, work: Callable[[], T], stall_s: float
) -> tuple[T | None, Exception | None]:
    try:
        return within(seconds, what, work, stall_s), None
    except Exception as error:  # whatever it is, the rest must go on
        return None, error


def _cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error).partition("\n")[0].rstrip(".") or repr(error)
