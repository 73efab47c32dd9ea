"""What the user's commands do to sweeps: submit, resume, cancel and kill."""

from __future__ import annotations

import math

from clustertool.model.sweeps import (
    FINAL,
    RAN_WELL,
    RESUMABLE,
    SkipCause,
    StopReason,
    SweepStage,
    Trial,
    TrialState,
)
from clustertool.scheduler import events as e
from clustertool.scheduler.search_updates import apply_resubmission
from clustertool.scheduler.state import SweepState
from clustertool.scheduler.transitions import Transitions


def apply_command(
    transitions: Transitions,
    event: e.SweepSubmitted | e.SweepResumed | e.SweepCancelled | e.NodesKilled,
) -> None:
    match event:
        case e.SweepSubmitted():
            _submit(transitions, event)
        case e.SweepResumed():
            _resume(transitions, event)
        case e.SweepCancelled():
            _cancel(transitions, event)
        case e.NodesKilled():
            _kill(transitions, event)


def _submit(transitions: Transitions, event: e.SweepSubmitted) -> None:
    record = event.sweep
    sweep = transitions.scheduler.sweeps.setdefault(record.name, SweepState(record))
    known, sweep.takes_jobs = sweep.record, transitions.scheduler.takes_jobs
    has_new_hooks = record.plan.finish.hooks != known.plan.finish.hooks
    former = known.plan
    known.plan, known.hosts, known.submitted = record.plan, record.hosts, record.submitted
    known.output = record.output
    known.ending.shuts_down &= record.plan.finish.shutdown
    has_more = record.search.undrawn > known.search.undrawn
    if not sweep.is_unfinished and (has_more or set(event.trials) - sweep.trials.keys()):
        known.held = ()  # a hold is on the trials that were waiting at the time
    apply_resubmission(transitions, sweep, former, record.search.undrawn, event.trials)
    transitions.record(known)
    for trial_id in event.trials:
        trial = sweep.trials.get(trial_id)
        if trial is None:
            transitions.add_trial(sweep, trial_id)
        elif trial.skipped is SkipCause.SHUTDOWN:
            transitions.move(trial, TrialState.QUEUED, "")
    _reopen(transitions, sweep, has_new_hooks)


def _resume(transitions: Transitions, event: e.SweepResumed) -> None:
    sweep = transitions.scheduler.sweeps[event.sweep]
    record = sweep.record
    has_worked = any(trial.state in RAN_WELL for trial in sweep.trials.values())
    record.held, record.paused = (), ""
    record.early_failures = None if has_worked and not event.code else {}
    record.code, record.files_deleted = event.code or record.code, False
    if event.code:
        sweep.proven.clear()
    if event.trials is None:
        record.search.withheld = None
    transitions.record(record)
    # Those that never ran go first: the others may only fail again.
    afresh = set(event.afresh)
    for trial in sorted(_chosen(sweep, event.trials), key=lambda t: t.attempts > 0):
        if trial.id in afresh and trial.state in (*RESUMABLE, *FINAL):
            trial.start_over()
            transitions.move(trial, TrialState.QUEUED, "")
        elif trial.state in RESUMABLE:
            trial.reset_counts()
            transitions.move(trial, TrialState.QUEUED, "")
    _reopen(transitions, sweep, has_new_hooks=False)


def _reopen(transitions: Transitions, sweep: SweepState, has_new_hooks: bool) -> None:
    record, ending = sweep.record, sweep.record.ending
    record.streaks = {}
    sweep.came_at_turn, sweep.reserved_nodes = transitions.scheduler.turns, ()
    for node in transitions.scheduler.nodes.values():
        node.inspected_at = -math.inf
        node.prepared.pop(record.name, None)
    if transitions.has_requeued or sweep.undrawn or has_new_hooks:
        ending.stage, ending.failures, ending.shuts_down = SweepStage.TRIALS, {}, False
    elif ending.failures and ending.stage is SweepStage.OVER:  # only those run again
        ending.stage, ending.shuts_down = SweepStage.TRIALS, False


def _cancel(transitions: Transitions, event: e.SweepCancelled) -> None:
    for sweep in transitions.scheduler.sweeps.values():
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
                transitions.cancel(trial, event.reason)
            elif trial.state is TrialState.RUNNING:
                transitions.stop(sweep.running[trial.id], event.reason)
        if not sweep.waiting:
            record.paused, record.held, record.early_failures = "", (), {}
            transitions.record(record)


def _kill(transitions: Transitions, event: e.NodesKilled) -> None:
    for sweep in transitions.scheduler.sweeps.values():
        if not event.signalled and sweep.is_unfinished:
            sweep.record.held = tuple(dict.fromkeys([*sweep.record.held, *event.nodes]))
            transitions.record(sweep.record)
        for attempt in [a for a in sweep.running.values() if set(a.nodes) & set(event.nodes)]:
            if not event.signalled and not attempt.stopping:
                attempt.stopping = StopReason.KILLED
                transitions.record(attempt)
            elif event.signalled and attempt.stopping:
                transitions.stop(attempt, attempt.stopping)


def _chosen(sweep: SweepState, ids: list[str] | None) -> list[Trial]:
    return list(sweep.trials.values()) if ids is None else [sweep.trials[i] for i in ids]
