"""Apply a search's decisions to its sweep: add trials, prune them, or end it."""

from __future__ import annotations

from clustertool.model.plan import SweepPlan
from clustertool.model.search_method import SearchMethod
from clustertool.model.space import Setting, texts
from clustertool.model.sweeps import REASON_TEXT, SkipCause, StopReason, TrialState
from clustertool.scheduler import events as e
from clustertool.scheduler.state import SweepState
from clustertool.scheduler.transitions import Transitions

NOT_NEEDED = "not run, as the target was reached"
RAN_OUT = "its parameters have no other settings"


def apply_search_update(transitions: Transitions, update: e.SearchUpdated) -> None:
    """The update is a little behind: a trial may have ended, or the sweep been cancelled."""
    sweep = transitions.scheduler.sweeps[update.sweep]
    record, search = sweep.record, sweep.record.search
    sweep.checked_successes = max(sweep.checked_successes, update.successes)
    for trial_id in update.drawn:
        if sweep.undrawn and trial_id not in sweep.trials:
            search.undrawn -= 1
            transitions.add_trial(sweep, trial_id)
    for trial_id, values in update.rungs.items():
        if trial_at_rung := sweep.trials.get(
            trial_id
        ):  # not a draw that was past the cap, or too late
            trial_at_rung.rungs = values
            transitions.record(trial_at_rung)
    for trial_id, why in update.pruned.items():
        attempt = sweep.running.get(trial_id)
        if attempt and attempt.stopping in (None, StopReason.MOVED):
            transitions.stop(attempt, StopReason.PRUNED, why)
        elif trial_id in sweep.queue:
            reason = f"{REASON_TEXT[StopReason.PRUNED]}: {why}"
            transitions.move(sweep.trials[trial_id], TrialState.PRUNED, reason)
    if update.target:
        needed = set(update.needed)
        for trial in [sweep.trials[trial] for trial in sweep.queue if trial not in needed]:
            if not trial.attempts:
                transitions.move(
                    trial, TrialState.PRUNED, NOT_NEEDED, skipped=SkipCause.TARGET_REACHED
                )
        search.undrawn, search.ended, search.reached = 0, update.target, record.plan.metric
        search.is_exhausted = False
    elif update.is_exhausted and sweep.undrawn:
        search.undrawn, search.ended, search.is_exhausted = 0, RAN_OUT, True
    if update.problem and sweep.is_unfinished:
        record.paused = update.problem
    if update.drawn or update.target or update.is_exhausted or update.problem:
        transitions.record(record)


def apply_resubmission(
    transitions: Transitions,
    sweep: SweepState,
    former: SweepPlan,
    undrawn: int,
    submitted: list[str],
) -> None:
    """The sweep is submitted again. What was decided by rules that are gone is undone."""
    plan, search = sweep.record.plan, sweep.record.search
    if _pruning_keys(former) != _pruning_keys(plan):
        forget_rungs(transitions, sweep)
    has_same_bases = former.method.bases == plan.method.bases
    # More repeats make another mean, which may miss the target.
    has_same_trials = has_same_bases and sweep.trials.keys() >= set(submitted)
    is_settled = search.reached and search.reached == plan.metric and has_same_trials
    for trial in filter(None, map(sweep.trials.get, submitted)):
        is_upheld = is_settled or (
            plan.method.halving and trial.skipped is not SkipCause.TARGET_REACHED
        )
        if trial.state is TrialState.PRUNED and not is_upheld:
            transitions.move(trial, TrialState.QUEUED, "")
    if search.withheld is StopReason.SHUTDOWN or undrawn > search.undrawn:
        search.withheld = None
    has_run_out = search.is_exhausted and has_same_bases
    if not (is_settled or has_run_out):
        search.undrawn, search.ended, search.reached = undrawn, "", None
        search.is_exhausted = False
    sweep.successes += 1  # nothing starts until the target is looked at again


def forget_rungs(transitions: Transitions, sweep: SweepState) -> None:
    """The next updates find them again in the curves."""
    for trial in sweep.trials.values():
        if trial.rungs:
            trial.rungs = ()
            transitions.record(trial)


def drawn_for(method: SearchMethod, known: dict[str, Setting]) -> dict[str, Setting]:
    """The trials that count against `run_cap`: not those of a repeat that is no longer listed."""
    bases = [texts(base) for base in method.bases]
    return {
        trial: setting
        for trial, setting in known.items()
        if {n: text for n, text in texts(setting).items() if n not in method.distributions} in bases
    }


def _pruning_keys(plan: SweepPlan) -> object:
    metric = plan.metric
    return metric and (
        metric.name,
        metric.goal,
        metric.pattern,
        plan.repeat_over,
        plan.method.halving,
    )
