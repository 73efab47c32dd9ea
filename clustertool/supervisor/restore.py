"""Bring a store up to date from the records that attempts leave, while no supervisor runs.

`scheduler/restore.py` says how far the records are trusted.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import subprocess
import time
from collections.abc import Callable, Iterable

import msgspec

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.space import Setting
from clustertool.model.sweeps import Attempt, AttemptEnd, Pulse
from clustertool.nodes import tensorboard_events
from clustertool.nodes.agent import Agent, stream_here
from clustertool.nodes.protocol import AttemptFound, ReadHistory
from clustertool.scheduler.restore import TicketReplay, may_be_outdated, take_attempt, take_draw
from clustertool.scheduler.state import SchedulerState, SweepState
from clustertool.scheduler.transitions import Transitions
from clustertool.store.records import Store
from clustertool.supervisor.executors.spec import version_of

READ_S = 240.0
# Files here are named after sweeps, trials and snapshots, so a node must not give a path for one.
PLAIN_NAME = re.compile(r"(?!\.\.?$)[^/\0]+")

Reader = Callable[[ReadHistory], Iterable[object]]


def rebuild_from_tickets(store: Store, found: Iterable[AttemptFound]) -> int:
    """For a store that was lost. Returns how many attempts have ended."""
    replay, ended = TicketReplay(store.scheduler_state(time.time()), time.time()), 0
    for one in sorted(found, key=lambda one: one.number):
        if one.key not in replay.scheduler.attempts and not _begin(store, replay, one):
            continue
        attempt, (pulse, end) = replay.scheduler.attempts[one.key], _result_of(one)
        if end and not attempt.is_over:
            replay.finish(attempt, pulse, end)
            ended += 1
        store.record(replay.outcome.changes)
        replay.outcome.changes.clear()
        _add_points(store, one)
    return ended


def catch_up_from_claims(store: Store, read: Reader, is_over: bool) -> None:
    """For a store that began as a backup. `is_over`: no machine is left that could run an attempt.

    An attempt that may still run is left for its node to tell of.
    """
    now = time.time()
    scheduler = store.scheduler_state(now)
    scheduler.is_retired = True
    found = _read_missing(scheduler, read)
    results = {one.key: _result_of(one) for one in found}

    def began(attempts: list[AttemptFound]) -> float:
        pulses = (results[one.key][0] for one in attempts)
        return min((pulse.began for pulse in pulses if pulse), default=now)

    by_trial = [list(its) for _, its in itertools.groupby(found, lambda a: (a.sweep, a.trial))]
    for attempts in sorted(by_trial, key=began):  # if the count has no room for all, the ended stay
        transitions, last = Transitions(scheduler, now), attempts[-1]
        if setting := take_draw(transitions, scheduler.sweeps[last.sweep], last):
            store.add_settings(last.sweep, {last.trial: setting})
        store.record(transitions.outcome.changes)
        for one in attempts:
            transitions, (pulse, end) = Transitions(scheduler, now), results[one.key]
            if not end and (is_over or one is not last):
                end = AttemptEnd(lost="it left no result", is_blameless=True)
            if end:
                take_attempt(transitions, one, pulse, end)
                store.record(transitions.outcome.changes)
                _add_points(store, one)


def read_here(request: ReadHistory) -> Iterable[object]:
    """For a machine that has the storage mounted."""
    try:
        return stream_here(request, READ_S)
    except subprocess.TimeoutExpired:
        raise ClusterToolError("the shared storage does not give the trials' records") from None
    except NodeError as error:
        raise ClusterToolError(f"the trials' records cannot be read: {error}") from None


def reader_on(agent: Agent) -> Reader:
    def read(request: ReadHistory) -> Iterable[object]:
        with agent.open(request, READ_S) as channel:
            return list(channel.read_stream(request))

    return read


def _read_missing(scheduler: SchedulerState, read: Reader) -> list[AttemptFound]:
    sweeps = {name: sweep for name, sweep in scheduler.sweeps.items() if _may_lack(sweep)}
    folders = [f"{sweep.record.storage}/sweeps/{name}" for name, sweep in sweeps.items()]
    # Of the others all attempts are read, since even one that has ended may lack its last reports.
    settled = [
        f"{trial.sweep}.{trial.id}"
        for sweep in sweeps.values()
        for trial in sweep.trials.values()
        if not may_be_outdated(trial)
    ]
    versions = {name: version_of(s.record.code, s.record.plan) for name, s in sweeps.items()}
    return [
        one
        for one in (read(ReadHistory([], folders, settled, [])) if sweeps else ())
        if isinstance(one, AttemptFound) and one.version == versions[one.sweep]
    ]


def _may_lack(sweep: SweepState) -> bool:
    record = sweep.record
    is_open = record.search.undrawn or any(map(may_be_outdated, sweep.trials.values()))
    return bool(record.shared and not record.files_deleted and is_open)


def _begin(store: Store, replay: TicketReplay, one: AttemptFound) -> bool:
    try:
        ticket, setting = msgspec.convert((one.ticket, one.setting), tuple[Attempt, Setting])
    except msgspec.ValidationError:
        return False
    is_sound = ticket.key == one.key and ticket.places and PLAIN_NAME.fullmatch(ticket.trial)
    if not is_sound or ticket.sweep not in replay.scheduler.sweeps:
        return False
    ticket.setting = None
    earlier = store.attempts(ticket.sweep, ticket.trial)
    store.add_settings(ticket.sweep, {ticket.trial: setting})
    return replay.begin(ticket, earlier[-1].code.version if earlier else "")


def _result_of(one: AttemptFound) -> tuple[Pulse | None, AttemptEnd | None]:
    """No end if it still runs, went with its machine, or left a damaged result."""
    with contextlib.suppress(msgspec.ValidationError):
        if one.result:
            pulse: Pulse | None = msgspec.convert(one.result.get("pulse") or None, Pulse | None)
            return pulse, msgspec.convert(one.result, AttemptEnd)
    return None, None


def _add_points(store: Store, one: AttemptFound) -> None:
    """Those that the store has are passed over. A trial may have written anything in their file."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        rows = [(at, row) for at, sent in one.rows for row in tensorboard_events.rows_of(sent)]
        store.add_points(one.key, rows, one.rows[-1][0])
