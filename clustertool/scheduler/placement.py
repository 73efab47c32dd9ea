"""Which queued trial a node should take."""

from __future__ import annotations

from clustertool.model.sweeps import Trial
from clustertool.scheduler.node_health import is_due_for_retry
from clustertool.scheduler.state import NodeState, SchedulerState, SweepState

SUSPECT_LOSSES = 2


def may_serve(scheduler: SchedulerState, sweep: SweepState, node: NodeState, now: float) -> bool:
    if not sweep.wants(node.name) or scheduler.yields_to_gpu_nodes(node, sweep, or_may=True):
        return False
    if node.is_too_small(sweep):
        return False
    return not sweep.has_set_aside(node.name) or is_due_for_retry(scheduler, sweep, node, now)


def pick_slots(node: NodeState, free: list[int], width: int) -> list[int]:
    """Up to `width` of the free slots, each on a GPU of its own, the least shared first."""
    if width == 1:
        return free[:1]
    by_gpu: dict[int, list[int]] = {}
    for slot in free:
        if (gpu := (node.slots or [])[slot].gpu) is not None:
            by_gpu.setdefault(gpu, []).append(slot)
    return sorted(slots[0] for slots in sorted(by_gpu.values(), key=len, reverse=True)[:width])


def has_enough_gpus(node: NodeState, width: int) -> bool:
    """Once our own trials there have ended. Someone else's process may never end."""
    return len({slot.gpu for slot in node.slots or () if not slot.blocker}) >= width


def next_trial(
    scheduler: SchedulerState, sweep: SweepState, node: NodeState, now: float
) -> Trial | None:
    queued = (sweep.trials[trial] for trial in sweep.queue)
    return next((trial for trial in queued if _fits(scheduler, sweep, trial, node, now)), None)


def _fits(
    scheduler: SchedulerState, sweep: SweepState, trial: Trial, node: NodeState, now: float
) -> bool:
    if trial.home and trial.home != node.name and not sweep.record.shared:
        home = scheduler.nodes.get(trial.home)
        if home and scheduler.may_serve_soon(home, sweep, now):
            return False  # it waits for the node that has its checkpoints
    if sweep.has_set_aside(node.name) and trial.id in sweep.record.streaks[node.name].failures:
        return False
    if trial.avoid == node.name and sweep.record.shared:
        others = (other for other in scheduler.nodes.values() if other is not node)
        if any(scheduler.can_serve(other, sweep) and other.has_room() for other in others):
            return False
    # Of two that keep going down with their node, only one may be the cause.
    return trial.losses < SUSPECT_LOSSES or not any(
        scheduler.sweeps[attempt.sweep].trials[attempt.trial].losses >= SUSPECT_LOSSES
        for attempt in node.attempts.values()
        if not attempt.is_over
    )
