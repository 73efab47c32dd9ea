"""What the user's commands do to sweeps: submit, resume, cancel and kill."""

from __future__ import annotations

import math

from clustertool.model.sweeps import (
    FINAL,
    RAN_WELL,
    REASON_TEXT,
    RESUMABLE,
    StopReason,
    SweepStage,
    Trial,
    TrialState,
)
from clustertool.scheduler import events as e
from clustertool.scheduler.search_updates import reconsider
from clustertool.scheduler.state import SweepState
from clustertool.scheduler.transitions import Transitions


def obey(
    ledger: Transitions, event: e.SweepSubmitted | e.Resumed | e.Cancelled | e.NodesKilled
) -> None:
    match event:
        case e.SweepSubmitted():
            _submit(ledger, event)
        case e.Resumed():
            _resume(ledger, event)
        case e.Cancelled():
            _cancel(ledger, event)
        case e.NodesKilled():
            _kill(ledger, event)


def _submit(ledger: Transitions, event: e.SweepSubmitted) -> None:
    record = event.sweep
    sweep = ledger.scheduler.sweeps.setdefault(record.name, SweepState(record))
    known, sweep.takes_jobs = sweep.record, ledger.scheduler.takes_jobs
    has_new_hooks = record.plan.finish.hooks != known.plan.finish.hooks
    former = known.plan
    known.plan, known.hosts, known.submitted = record.plan, record.hosts, record.submitted
    known.output = record.output
    known.ending.shuts_down &= record.plan.finish.shutdown
    has_more = record.search.undrawn > known.search.undrawn
    if not sweep.is_unfinished and (has_more or set(event.trials) - sweep.trials.keys()):
        known.held = ()  # a hold is on the trials that were waiting at the time
    reconsider(ledger, sweep, former, record.search.undrawn, event.trials)
    ledger.record(known)
    for trial_id in event.trials:
        trial = sweep.trials.get(trial_id)
        if trial is None:
            ledger.add_trial(sweep, trial_id)
        elif trial.reason == REASON_TEXT[StopReason.SHUTDOWN]:
            ledger.move(trial, TrialState.QUEUED, "")
    _reopen(ledger, sweep, has_new_hooks)


def _resume(ledger: Transitions, event: e.Resumed) -> None:
    sweep = ledger.scheduler.sweeps[event.sweep]
    record = sweep.record
    has_worked = any(trial.state in RAN_WELL for trial in sweep.trials.values())
    record.held, record.paused = (), ""
    record.early_failures = None if has_worked and not event.code else {}
    record.code, record.files_deleted = event.code or record.code, False
    if event.code:
        sweep.proven.clear()
    if event.trials is None:
        record.search.withheld = None
    ledger.record(record)
    # Those that never ran go first: the others may only fail again.
    afresh = set(event.afresh)
    for trial in sorted(_chosen(sweep, event.trials), key=lambda t: t.attempts > 0):
        if trial.id in afresh and trial.state in (*RESUMABLE, *FINAL):
            trial.start_over()
            ledger.move(trial, TrialState.QUEUED, "")
        elif trial.state in RESUMABLE:
            trial.forgive()
            ledger.move(trial, TrialState.QUEUED, "")
    _reopen(ledger, sweep, has_new_hooks=False)


def _reopen(ledger: Transitions, sweep: SweepState, has_new_hooks: bool) -> None:
    record, ending = sweep.record, sweep.record.ending
    record.streaks = {}
    sweep.came_at_turn, sweep.gathering = ledger.scheduler.turns, ()
    for node in ledger.scheduler.nodes.values():
        node.inspected_at = -math.inf
        node.prepared.pop(record.name, None)
    if ledger.has_requeued or sweep.undrawn or has_new_hooks:
        ending.stage, ending.failures, ending.shuts_down = SweepStage.TRIALS, {}, False
    elif ending.failures and ending.stage is SweepStage.OVER:  # only those run again
        ending.stage, ending.shuts_down = SweepStage.TRIALS, False


def _cancel(ledger: Transitions, event: e.Cancelled) -> None:
    for sweep in ledger.scheduler.sweeps.values():
        record, ending = sweep.record, sweep.record.ending
        if event.sweep not in (None, record.name):
            continue
        if event.trials is None:
            if ending.stage is SweepStage.HOOKS and event.reason is StopReason.SHUTDOWN:
                cut = "`on_finish` was cut short by a shutdown: "
                ending.failures = {hook.text: cut + hook.text for hook in record.hooks_due}
            ending.stage, ending.shuts_down, record.streaks = SweepStage.OVER, False, {}
            if sweep.undrawn:
                record.search.withheld = event.reason
        for trial in _chosen(sweep, event.trials):
            if trial.state is TrialState.QUEUED:
                ledger.move(trial, TrialState.CANCELLED, REASON_TEXT[event.reason])
            elif trial.state is TrialState.RUNNING:
                ledger.stop(sweep.running[trial.id], event.reason)
        if not sweep.waiting:
            record.paused, record.held, record.early_failures = "", (), {}
            ledger.record(record)


def _kill(ledger: Transitions, event: e.NodesKilled) -> None:
    for sweep in ledger.scheduler.sweeps.values():
        if not event.signalled and sweep.is_unfinished:
            sweep.record.held = tuple(dict.fromkeys([*sweep.record.held, *event.nodes]))
            ledger.record(sweep.record)
        for attempt in [a for a in sweep.running.values() if set(a.nodes) & set(event.nodes)]:
            if not event.signalled and not attempt.stopping:
                attempt.stopping = StopReason.KILLED
                ledger.record(attempt)
            elif event.signalled and attempt.stopping:
                ledger.stop(attempt, attempt.stopping)


def _chosen(sweep: SweepState, ids: list[str] | None) -> list[Trial]:
    return list(sweep.trials.values()) if ids is None else [sweep.trials[i] for i in ids]
