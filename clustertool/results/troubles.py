"""What has gone wrong in a sweep: its failures by cause, and its interruptions. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Enum

from msgspec import Struct

from clustertool.model.sweeps import Attempt, AttemptEnd, StopReason, Trial, TrialState
from clustertool.model.text import clipped, log_text, without_numbers

FAILURES = (TrialState.FAILED, TrialState.STALLED, TrialState.DIVERGED)
MAX_CAUSES = 20
LATEST = 20
CAUSE_CHARACTERS, COMPARED_CHARACTERS = 200, 60
_EXCEPTION = re.compile(r"(?m)^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)(?:: .+)?)$")
_SIGNALLED = 128


class Failures(Struct, frozen=True):
    """The trials of a sweep that ended in the same way."""

    state: TrialState
    cause: str
    count: int
    trial: str  # the one that `cause` is quoted from
    end: AttemptEnd | None  # of that trial, if its program failed
    latest: list[str]  # the last attempts to end so, by which a reader knows of any new one


class InterruptionKind(str, Enum):
    RECLAIMED = "reclaimed"  # by the cloud
    PREEMPTED = "preempted"  # by Slurm
    LOST = "lost"


class Interruption(Struct, frozen=True, array_like=True):
    trial: str
    attempt: int
    kind: InterruptionKind
    node: str
    cause: str


class Troubles(Struct, frozen=True):
    failures: list[Failures] = []  # the commonest first
    interruptions: list[Interruption] = []


def failures_of(failed: Iterable[tuple[Trial, AttemptEnd | None]]) -> list[Failures]:
    """From the trials in the order of their ends, each with its end if its program failed."""
    alike: dict[object, list[tuple[Trial, AttemptEnd | None, str]]] = {}
    for trial, end in failed:
        cause = _cause(trial, end)
        # Not by the whole line, whose end often quotes the trial's own setting.
        key = trial.state, end and end.exit, without_numbers(cause)[:COMPARED_CHARACTERS]
        alike.setdefault(key, []).append((trial, end, cause))
    groups = sorted(alike.values(), key=len, reverse=True)
    if others := [(one[0], None, "other causes") for rare in groups[MAX_CAUSES:] for one in rare]:
        groups[MAX_CAUSES:] = [[*others]]
    found = []
    for group in groups:
        trial, end, cause = group[-1]
        latest = [f"{one.id}.{one.attempts}" for one, _, _ in group[-LATEST:]]
        found.append(Failures(trial.state, cause, len(group), trial.id, end, latest))
    return found


def interruption_of(attempt: Attempt) -> Interruption | None:
    """None unless it ended by something that happened to its node."""
    end = attempt.end or AttemptEnd()
    if attempt.was_reclaimed or end.cause is StopReason.NOTICED:
        kind = InterruptionKind.RECLAIMED
    elif end.cause is StopReason.PREEMPTED:
        kind = InterruptionKind.PREEMPTED
    elif (end.lost or attempt.abandoned) and not attempt.stopping:
        kind = InterruptionKind.LOST
    else:
        return None
    # An attempt that was given up has no end, so only its outcome names the node of a gang.
    named = (word for word in re.findall(r"[\w.-]+", attempt.outcome) if word in attempt.hosts)
    node = end.node or next(named, attempt.hosts[0])
    return Interruption(attempt.trial, attempt.number, kind, node, attempt.outcome)


def _cause(trial: Trial, end: AttemptEnd | None) -> str:
    said = ""
    if end and not end.error and (end.exit or 0) <= _SIGNALLED:  # else it had no last word
        tail = log_text(end.tail)
        raised = [line for line in _EXCEPTION.findall(tail) if "ChildFailedError" not in line]
        said = (raised or tail.splitlines() or [""])[-1].strip()
    return clipped(said or trial.reason.partition("\n")[0], CAUSE_CHARACTERS)
