"""Whether failures are a node's fault. They are if it fails trial after trial while others work."""

from __future__ import annotations

from clustertool.model.sweeps import FailureStreak, Trial
from clustertool.scheduler.state import NodeState, SchedulerState, SweepState

MAX_REFUNDS = 3
RETRY_SET_ASIDE_S = 600.0


def note_failure(sweep: SweepState, node: str, trial: Trial, signature: str) -> None:
    streaks = sweep.record.streaks
    # It fails in the same way on a node that is known to work, so the fault is its own.
    cleared = [
        name
        for name, streak in streaks.items()
        if name != node and node in sweep.proven and streak.failures.get(trial.id) == signature
    ]
    for name in cleared:
        del streaks[name]
        trial.refunds = MAX_REFUNDS
    if trial.refunds < MAX_REFUNDS and sweep.record.plan.pause_after:
        streak = streaks.setdefault(node, FailureStreak())
        streak.failures[trial.id] = signature
        streak.owed = list(dict.fromkeys([*streak.owed, trial.id]))


def is_at_fault(scheduler: SchedulerState, sweep: SweepState, node: str) -> bool:
    streak, least = sweep.record.streaks[node], sweep.record.plan.pause_after
    signatures = list(streak.failures.values())
    is_alike = len(signatures) >= least and len(set(signatures[-least:])) == 1
    is_long = is_alike or len(signatures) >= 2 * least or streak.aside_at is not None
    return bool(streak.owed) and is_long and others_run_it_well(scheduler, sweep, node)


def others_run_it_well(scheduler: SchedulerState, sweep: SweepState, node: str) -> bool:
    """Other nodes run this sweep well, and are enough to take over."""
    streaks = sweep.record.streaks
    own = set(streaks[node].failures.values())
    healthy = sum(
        scheduler.can_serve(scheduler.nodes[name], sweep)
        and not (name in streaks and own & set(streaks[name].failures.values()))
        for name in (sweep.proven - {node}) & scheduler.nodes.keys()
    )
    return healthy >= (sweep.gang.nodes if sweep.gang else 1)


def is_due_for_retry(
    scheduler: SchedulerState, sweep: SweepState, node: NodeState, now: float
) -> bool:
    """A node that was set aside is tried with one trial now and then: disks get emptied."""
    aside_at = sweep.record.streaks[node.name].aside_at
    is_busy = any(attempt.sweep == sweep.record.name for attempt in node.attempts.values())
    is_due = aside_at is not None and now - aside_at >= RETRY_SET_ASIDE_S
    return is_due and not is_busy and others_run_it_well(scheduler, sweep, node.name)
