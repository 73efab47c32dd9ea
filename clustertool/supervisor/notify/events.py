"""Which of the scheduler's changes and states are events. No I/O, no clock."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from clustertool.model.cluster_events import ClusterEvent, EventKind
from clustertool.model.sweeps import (
    Attempt,
    JournalEntry,
    StopReason,
    SweepRecord,
    SweepStage,
    TrialState,
)
from clustertool.model.text import log_text
from clustertool.scheduler import events as e
from clustertool.scheduler.state import SchedulerState, SweepState
from clustertool.scheduler.wait_reasons import wait_status
from clustertool.util.masking import HIDDEN

LASTING_S = 10.0  # a restart, or a `fab` that is about to bring a password, is no news
REPEAT_S = 3600.0  # a login is asked for once in this time, however often it is lost
TAIL_LINES = 3
WHEN_DONE = "its sweeps were done, and one had shutdown_when_done"
WENT_WRONG = (TrialState.FAILED, TrialState.STALLED, TrialState.DIVERGED)
# The last lines of a log may lack the first of a key, by which it is otherwise known.
_END_OF_KEY = re.compile(r"(?m)(?:^[A-Za-z0-9+/=]+\n)+(?=-----END [A-Z ]*PRIVATE KEY)")


class _Seen(NamedTuple):
    stage: SweepStage = SweepStage.TRIALS
    round: int = 0
    paused: str = ""


class EventFinder:
    """What is so already when it is made is no event."""

    def __init__(self, scheduler: SchedulerState) -> None:
        self._scheduler = scheduler
        # The scheduler changes its records in place, so a change does not tell what was before.
        self._seen = {name: _seen(sweep.record) for name, sweep in scheduler.sweeps.items()}
        self._troubled_since: dict[tuple[EventKind, str], float] = {}
        self._told: set[tuple[EventKind, str]] = set()

    def in_step(self, cause: e.Event, changes: list[e.Change], now: float) -> list[ClusterEvent]:
        found: list[ClusterEvent] = []
        ended: dict[tuple[str, str], Attempt] = {}
        sweeps: dict[str, None] = {}
        for change in changes:
            if isinstance(change, Attempt):
                ended[change.sweep, change.trial] = change
            elif isinstance(change, SweepRecord):
                sweeps[change.name] = None
            elif isinstance(change, JournalEntry) and change.state is not TrialState.RUNNING:
                found += self._of_trial(change, ended.get((change.sweep, change.trial)), now)
        for name in sweeps:
            last = next((one for one in ended.values() if one.sweep == name), None)
            found += self._of_sweep(self._scheduler.sweeps[name], cause, last, now)
        return found

    def lasting(self, watched: float, now: float) -> list[ClusterEvent]:
        """Troubles that are states rather than changes. `watched` is the scheduler's clock."""
        troubles = dict(self._troubles(watched))
        self._troubled_since = {one: self._troubled_since.get(one, watched) for one in troubles}
        self._told &= troubles.keys()
        found = []
        for (kind, name), cause in troubles.items():
            since = self._troubled_since[kind, name]
            if (kind, name) in self._told or watched - since < LASTING_S:
                continue
            self._told.add((kind, name))
            if kind is EventKind.NEEDS_LOGIN:
                key = f"login {name} {now // REPEAT_S:.0f}"
                found.append(ClusterEvent(key=key, kind=kind, at=now, node=name, cause=cause))
            else:
                key = f"stuck {_progress(self._scheduler.sweeps[name])}"
                found.append(ClusterEvent(key=key, kind=kind, at=now, sweep=name, cause=cause))
        return found

    def _troubles(self, watched: float) -> Iterator[tuple[tuple[EventKind, str], str]]:
        scheduler = self._scheduler
        sweeps = [
            sweep.record
            for sweep in scheduler.sweeps.values()
            if sweep.is_unfinished or sweep.record.ending.stage is SweepStage.HOOKS
        ]
        if not sweeps:
            return
        nodes = [node for node in scheduler.nodes.values() if not (node.removed or node.awaited)]
        locked_out = [node for node in nodes if node.needs_user and not node.connected]
        for node in locked_out:
            yield (EventKind.NEEDS_LOGIN, node.name), node.problem
        if scheduler.is_retired or scheduler.is_reconciling:
            return
        for record in sweeps:
            is_known = record.paused or record.held  # the latter by the user's own kill-python
            if is_known or not (status := wait_status(scheduler, record.name, watched)).stuck:
                continue
            cause = "\n".join(status.waiting_for)
            if not any(node.problem in cause for node in locked_out):  # else that is the news
                yield (EventKind.STALLED, record.name), cause

    def _of_trial(
        self, note: JournalEntry, attempt: Attempt | None, now: float
    ) -> Iterator[ClusterEvent]:
        end = attempt.end if attempt else None
        has_stalled = note.state is TrialState.STALLED or (end and end.cause is StopReason.STALLED)
        # Its node may have been found at fault in the same step, and the trial queued again.
        state = self._scheduler.sweeps[note.sweep].trials[note.trial].state
        if has_stalled or note.state is state is TrialState.FAILED:
            kind = EventKind.STALLED if has_stalled else EventKind.FAILED
            yield ClusterEvent(
                key=f"{kind} {note.sweep}.{note.trial}.{note.attempt}",
                kind=kind,
                at=now,
                sweep=note.sweep,
                trial=note.trial,
                node=note.node,
                cause=with_tail(note.reason, end.tail if end else ""),
            )

    def _of_sweep(
        self, sweep: SweepState, cause: e.Event, last: Attempt | None, now: float
    ) -> Iterator[ClusterEvent]:
        record, ending = sweep.record, sweep.record.ending
        before, self._seen[record.name] = self._seen.get(record.name, _Seen()), _seen(record)
        if record.paused and not before.paused:
            yield ClusterEvent(
                key=f"paused {_progress(sweep)}",
                kind=EventKind.PAUSED,
                at=now,
                sweep=record.name,
                trial=last.trial if last else "",
                node=last.hosts[0] if last else "",
                cause=with_tail(record.paused, last.end.tail if last and last.end else ""),
            )
        # Only one that ends by itself goes through its hooks, though it may have none.
        had_hooks_due = before.stage is SweepStage.HOOKS or ending.round > before.round
        is_cancelled = (
            isinstance(cause, e.SweepCancelled)
            and cause.trials is None
            and cause.sweep in (None, record.name)
        )
        if ending.stage is SweepStage.OVER and had_hooks_due and not is_cancelled:
            if ending.failures:
                yield ClusterEvent(
                    key=f"hooks {record.name} {ending.round}",
                    kind=EventKind.FAILED,
                    at=now,
                    sweep=record.name,
                    cause="\n".join(dict.fromkeys(ending.failures.values())),
                )
            yield end_of(sweep, ending.round, now)


def end_of(sweep: SweepState, round: int, now: float) -> ClusterEvent:
    counts = collections.Counter(trial.state for trial in sweep.trials.values())
    has_failed = not counts[TrialState.SUCCEEDED] and any(counts[state] for state in WENT_WRONG)
    return ClusterEvent(
        key=f"end {_progress(sweep)} {round}",
        kind=EventKind.FAILED if has_failed else EventKind.DONE,
        at=now,
        sweep=sweep.record.name,
        ends_sweep=True,
        counts={state: counts[state] for state in TrialState if counts[state]},
    )


def unrecorded_ends(scheduler: SchedulerState, now: float) -> Iterator[ClusterEvent]:
    """Of the sweeps that a supervisor would find finished as soon as it started."""
    for sweep in scheduler.sweeps.values():
        ending = sweep.record.ending
        if not sweep.is_unfinished and ending.stage is not SweepStage.OVER:
            yield end_of(sweep, ending.round + (ending.stage is SweepStage.TRIALS), now)


def shutdown_events(why: str, now: float, is_out_of_budget: bool = False) -> list[ClusterEvent]:
    """`why` follows "because"."""
    kinds = [EventKind.BUDGET] * is_out_of_budget + [EventKind.SHUTDOWN]
    return [
        ClusterEvent(key=f"{kind} {now}", kind=kind, at=now, cause=why, ends_cluster=True)
        for kind in kinds
    ]


def with_tail(reason: str, tail: str) -> str:
    """In whole lines, so that a message can find the secrets in them before it cuts one."""
    lines = _END_OF_KEY.sub(f"{HIDDEN}\n", log_text(tail)).splitlines()
    return "\n".join([reason, *[line for line in lines if line.strip(" ^~")][-TAIL_LINES:]])


def _seen(record: SweepRecord) -> _Seen:
    return _Seen(record.ending.stage, record.ending.round, record.paused)


def _progress(sweep: SweepState) -> str:
    """The same after a restart, and another once a trial has begun or been queued."""
    attempts = sum(trial.attempts for trial in sweep.trials.values())
    return f"{sweep.record.name} {attempts} {sweep.next_position}"
