"""Bring a store that began as a backup up to date from the trials' records on shared storage."""

from __future__ import annotations

import contextlib
import itertools
import subprocess
import time
from collections.abc import Callable, Iterable

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.sweeps import AttemptEnd
from clustertool.nodes import tensorboard_events
from clustertool.nodes.agent import Agent, stream_here
from clustertool.nodes.protocol import PastAttempt, ReadPastAttempts, SweepQuery
from clustertool.scheduler.restore import may_be_outdated, take_attempt, take_draw
from clustertool.scheduler.state import SweepState
from clustertool.scheduler.transitions import Transitions
from clustertool.store.records import Store
from clustertool.supervisor.executors.spec import version_of

READ_S = 240.0

Reader = Callable[[ReadPastAttempts], Iterable[PastAttempt]]


def take_in_past_attempts(store: Store, read: Reader, is_over: bool) -> None:
    """While no supervisor runs. `is_over`: no machine is left that could still run an attempt.

    An attempt that may still run is left for its node to tell of.
    """
    now = time.time()
    scheduler = store.scheduler_state(now)
    scheduler.is_retired = True
    asked = [_question(sweep) for sweep in scheduler.sweeps.values() if _may_lack(sweep)]
    found = read(ReadPastAttempts(asked)) if asked else ()
    found = [one for one in found if one.version == _version(scheduler.sweeps[one.sweep])]
    by_trial = [list(its) for _, its in itertools.groupby(found, lambda a: (a.sweep, a.trial))]
    # In the order in which they began. If the count has no room for all, those that ended stay.
    by_trial.sort(key=lambda its: min((a.pulse.began for a in its if a.pulse), default=now))
    for attempts in by_trial:
        transitions, last = Transitions(scheduler, now), attempts[-1]
        if setting := take_draw(transitions, scheduler.sweeps[last.sweep], last):
            store.add_settings(last.sweep, {last.trial: setting})
        store.record(transitions.outcome.changes)
        for recorded in attempts:
            transitions, end = Transitions(scheduler, now), recorded.end
            if not end and (is_over or recorded is not last):
                end = AttemptEnd(lost="it left no result", is_blameless=True)
            if end:
                take_attempt(transitions, recorded, end)
                store.record(transitions.outcome.changes)
            if end and (rows := recorded.rows):  # those that the store has are passed over
                key = f"{last.sweep}.{last.trial}.{recorded.number}"
                with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                    sent = [
                        (after, row)
                        for after, one in rows
                        for row in tensorboard_events.rows_of(one)
                    ]
                    store.add_points(key, sent, rows[-1][0])


def read_here(request: ReadPastAttempts) -> list[PastAttempt]:
    """For a machine that has the storage mounted."""
    try:
        return stream_here(request, READ_S)
    except subprocess.TimeoutExpired:
        raise ClusterToolError("the shared storage does not give the trials' records") from None
    except NodeError as error:
        raise ClusterToolError(f"the trials' records cannot be read: {error}") from None


def reader_on(agent: Agent) -> Reader:
    def read(request: ReadPastAttempts) -> list[PastAttempt]:
        with agent.open(request, READ_S) as channel:
            return list(channel.read_stream(request))

    return read


def _may_lack(sweep: SweepState) -> bool:
    record = sweep.record
    is_open = record.search.undrawn or any(map(may_be_outdated, sweep.trials.values()))
    return bool(record.shared and not record.files_deleted and is_open)


def _question(sweep: SweepState) -> SweepQuery:
    record = sweep.record
    # Of the others all attempts are read, since even one that has ended may lack its last reports.
    settled = [trial.id for trial in sweep.trials.values() if not may_be_outdated(trial)]
    folder = f"{record.storage}/sweeps/{record.name}"
    return SweepQuery(record.name, folder, settled)


def _version(sweep: SweepState) -> str:
    return version_of(sweep.record.code, sweep.record.plan)
