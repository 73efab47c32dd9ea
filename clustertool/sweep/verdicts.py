"""What an attempt's end means for its trial, and for its sweep."""

from __future__ import annotations

import re
import signal

from clustertool.sweep.model import (
    REASON_TEXT,
    STATE_AFTER_STOP,
    Attempt,
    End,
    StopReason,
    Trial,
    TrialState,
)

MAX_LOSSES = 5
AT_ONCE_S = 60  # long enough for heavy imports on a slow network disk


def is_own_failure(attempt: Attempt, end: End) -> bool:
    return not (attempt.stopping or end.stopped or end.lost or end.fault or _succeeded(end))


def judge(trial: Trial, attempt: Attempt, end: End, retries: int) -> tuple[TrialState, str]:
    """The trial's next state and the reason. Its counts already include this attempt."""
    if _succeeded(end) and not end.stopped:
        return TrialState.SUCCEEDED, ""
    if attempt.stopping or end.stopped:
        # With no record of ours, the stop came from a kill-python that ran without us.
        reason = attempt.stopping or StopReason.KILLED
        return STATE_AFTER_STOP[reason], REASON_TEXT[reason]
    if end.fault:
        return TrialState.QUEUED, end.fault
    if end.lost:
        if trial.losses >= MAX_LOSSES:
            return TrialState.FAILED, f"lost {trial.losses} times; the last time, {end.lost}"
        return TrialState.QUEUED, end.lost
    state = TrialState.QUEUED if trial.failures <= retries else TrialState.FAILED
    cause = end.error or f"{_exit_text(end.exit)} after {end.seconds:.0f}s"
    return state, f"{cause} (try {trial.failures} of {retries + 1})"


def failure_signature(end: End) -> str:
    """Equal for failures of the same kind."""
    last_line = end.error or end.tail.rpartition("\n")[2]
    return f"{end.exit} {blurred(last_line)}"


def blurred(line: str) -> str:
    """Without the numbers and trial ids that set two reports of one error apart."""
    return re.sub(r"[0-9a-f]{12}|[0-9][0-9.e-]*", "#", line)


def _succeeded(end: End) -> bool:
    return end.exit == 0 and not end.error


def _exit_text(status: int | None) -> str:
    names = {128 + number: number.name for number in signal.Signals if number <= signal.SIGTERM}
    if status in names:
        hint = ", often out of memory" if status == 128 + signal.SIGKILL else ""
        return f"exit {status} ({names[status]}{hint})"
    return f"exit {status}"
