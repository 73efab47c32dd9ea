"""Bring a store that began as a backup up to date from the trials' records on shared storage."""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from clustertool.bundled import bundled
from clustertool.errors import ClusterToolError
from clustertool.model.sweeps import AttemptEnd
from clustertool.nodes import tensorboard_events
from clustertool.nodes.agent import Agent
from clustertool.scheduler.restore import RecordedAttempt, is_unsettled, take_attempt, take_draw
from clustertool.scheduler.state import SweepState
from clustertool.scheduler.transitions import Transitions
from clustertool.store.records import Store
from clustertool.supervisor.executors.spec import version_of

READ_S = 240.0

Message = dict[str, Any]
Reader = Callable[[list[Message]], Iterable[Message]]


def take_in_past_attempts(store: Store, read: Reader, is_over: bool) -> None:
    """While no supervisor runs. `is_over`: no machine is left that could still run an attempt.

    An attempt that may still run is left for its node to tell of.
    """
    now = time.time()
    scheduler = store.scheduler_state(now)
    scheduler.is_retired = True
    asked = [_question(sweep) for sweep in scheduler.sweeps.values() if _may_lack(sweep)]
    told = []
    for message in read(asked) if asked else ():
        with contextlib.suppress(msgspec.ValidationError):
            told.append((msgspec.convert(message, RecordedAttempt), message["rows"]))
    told = [t for t in told if t[0].version == _version(scheduler.sweeps[t[0].sweep])]
    by_trial = [list(g) for _, g in itertools.groupby(told, lambda t: (t[0].sweep, t[0].trial))]
    # In the order in which they began. If the count has no room for all, those that ended stay.
    by_trial.sort(key=lambda its: min((r.pulse.began for r, _ in its if r.pulse), default=now))
    for attempts in by_trial:
        ledger, last = Transitions(scheduler, now), attempts[-1][0]
        if setting := take_draw(ledger, scheduler.sweeps[last.sweep], last):
            store.add_settings(last.sweep, {last.trial: setting})
        store.record(ledger.outcome.changes)
        for recorded, rows in attempts:
            ledger, end = Transitions(scheduler, now), recorded.end
            if not end and (is_over or recorded is not last):
                end = AttemptEnd(lost="it left no result", is_blameless=True)
            if end:
                take_attempt(ledger, recorded, end)
                store.record(ledger.outcome.changes)
            if end and rows:  # those that the store has are passed over
                key = f"{last.sweep}.{last.trial}.{recorded.number}"
                with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                    sent = [
                        (after, row)
                        for after, one in rows
                        for row in tensorboard_events.rows_of(one)
                    ]
                    store.add_points(key, sent, rows[-1][0])


def read_here(sweeps: list[Message]) -> list[Message]:
    """For a machine that has the storage mounted."""
    try:
        done = subprocess.run(
            [sys.executable, "-ISB", str(bundled("remote")), "past_attempts", "", ""],
            input=json.dumps({"sweeps": sweeps}).encode() + b"\n",
            capture_output=True,
            timeout=READ_S,
        )
    except subprocess.TimeoutExpired:
        raise ClusterToolError("the shared storage does not give the trials' records") from None
    if done.returncode:
        words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ClusterToolError(f"the trials' records cannot be read: {words}")
    return [one for one in map(json.loads, done.stdout.splitlines()) if "trial" in one]


def reader_on(agent: Agent) -> Reader:
    def read(sweeps: list[Message]) -> list[Message]:
        with agent.open("past_attempts", READ_S, sweeps=sweeps) as channel:
            return list(
                itertools.takewhile(lambda one: "trial" in one, iter(channel.read_message, None))
            )

    return read


def _may_lack(sweep: SweepState) -> bool:
    record = sweep.record
    is_open = record.search.undrawn or any(map(is_unsettled, sweep.trials.values()))
    return bool(record.shared and not record.files_deleted and is_open)


def _question(sweep: SweepState) -> Message:
    record = sweep.record
    # Of the others all attempts are read, since even one that has ended may lack its last reports.
    settled = [trial.id for trial in sweep.trials.values() if not is_unsettled(trial)]
    folder = f"{record.storage}/sweeps/{record.name}"
    return {"name": record.name, "folder": folder, "settled": settled}


def _version(sweep: SweepState) -> str:
    return version_of(sweep.record.code, sweep.record.plan)
