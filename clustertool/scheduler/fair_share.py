"""Which sweep gets a node's free slots: the one that holds the fewest, then the longest waiting.

A sweep whose turn it is may be unable to start yet. It may lack some of a trial's GPUs, or a
setting that is still to be drawn. The slots are then kept for it, or others would always get them.
"""

from __future__ import annotations

from clustertool.scheduler.placement import can_gather, gather, may_serve, next_trial
from clustertool.scheduler.state import NodeState, SchedulerState, SweepState
from clustertool.scheduler.transitions import Transitions


def release(scheduler: SchedulerState, node: NodeState) -> list[str]:
    """What is kept is decided anew at each look. Returns the sweeps that it was kept for."""
    kept, node.kept = node.kept, []
    for name, slot in kept:
        scheduler.sweeps[name].kept.discard((node.name, slot))
    return [name for name, _ in kept]


def share_out(
    ledger: Transitions,
    node: NodeState,
    free: list[int],
    sweeps: list[SweepState],
    keepers: list[str],
) -> None:
    """The `keepers` come first: slots that stood idle for a trial must not go to another."""
    by_name = {sweep.record.name: sweep for sweep in sweeps}
    owed = [by_name[name] for name in keepers if name in by_name]
    may_gather = True
    while free and by_name:
        sweep = owed.pop(0) if owed else min(by_name.values(), key=_claim)
        slots = gather(node, free, sweep.width)
        is_whole = len(slots) == sweep.width
        is_worth_it = is_whole or (slots and may_gather and can_gather(node, sweep.width))
        if is_worth_it and _take(ledger, node, sweep, slots):
            free = [slot for slot in free if slot not in slots]
            # Beside a trial that has only just begun, the slots would stand idle for longest.
            may_gather = False
        else:
            by_name.pop(sweep.record.name, None)


def _claim(sweep: SweepState) -> tuple[int, int]:
    return sweep.slots_held, sweep.last_turn


def _take(ledger: Transitions, node: NodeState, sweep: SweepState, slots: list[int]) -> bool:
    """Start a trial on the slots, or keep them for one."""
    if sweep.is_at_limit or not may_serve(ledger.scheduler, sweep, node, ledger.now):
        return False
    trial = next_trial(ledger.scheduler, sweep, node, ledger.now)
    if trial and len(slots) == sweep.width and not sweep.awaits_review:
        ledger.start(sweep, trial, [(node, slots)])
        return True
    has_room = not 0 < sweep.record.plan.max_parallel <= len(sweep.running) + len(sweep.kept)
    if has_room and len(sweep.kept) < (sweep.waiting if trial else sweep.undrawn):
        sweep.kept.add((node.name, slots[0]))
        node.kept.append((sweep.record.name, slots[0]))
        return True
    return False
