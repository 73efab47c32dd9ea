"""Which sweep gets a node's free slots: the one that holds the fewest, then the longest waiting.

A sweep whose turn it is may be unable to start yet. It may lack some of a trial's GPUs, or a
setting that is still to be drawn. The slots are then reserved, or others would always get them.
"""

from __future__ import annotations

from clustertool.scheduler.placement import has_enough_gpus, may_serve, next_trial, pick_slots
from clustertool.scheduler.state import NodeState, SchedulerState, SweepState
from clustertool.scheduler.transitions import Transitions


def release_reserved(scheduler: SchedulerState, node: NodeState) -> list[str]:
    """Reservations are decided anew at each step. Returns the sweeps that had them."""
    reserved, node.reserved = node.reserved, []
    for name, slot in reserved:
        scheduler.sweeps[name].reserved.discard((node.name, slot))
    return [name for name, _ in reserved]


def assign_slots(
    transitions: Transitions,
    node: NodeState,
    free: list[int],
    sweeps: list[SweepState],
    reserved_for: list[str],
) -> None:
    """Those in `reserved_for` come first: slots that stood idle for one must not go to another."""
    by_name = {sweep.record.name: sweep for sweep in sweeps}
    owed = [by_name[name] for name in reserved_for if name in by_name]
    may_reserve = True
    while free and by_name:
        sweep = owed.pop(0) if owed else min(by_name.values(), key=_usage)
        slots = pick_slots(node, free, sweep.width)
        is_whole = len(slots) == sweep.width
        is_worth_it = is_whole or (slots and may_reserve and has_enough_gpus(node, sweep.width))
        if is_worth_it and _take(transitions, node, sweep, slots):
            free = [slot for slot in free if slot not in slots]
            # Beside a trial that has only just begun, the slots would stand idle for longest.
            may_reserve = False
        else:
            by_name.pop(sweep.record.name, None)


def _usage(sweep: SweepState) -> tuple[int, int]:
    return sweep.slots_held, sweep.last_turn


def _take(transitions: Transitions, node: NodeState, sweep: SweepState, slots: list[int]) -> bool:
    """Start a trial on the slots, or reserve them for one."""
    if sweep.is_at_limit or not may_serve(transitions.scheduler, sweep, node, transitions.now):
        return False
    trial = next_trial(transitions.scheduler, sweep, node, transitions.now)
    if trial and len(slots) == sweep.width and not sweep.awaits_target_check:
        transitions.start(sweep, trial, [(node, slots)])
        return True
    has_room = not 0 < sweep.record.plan.max_parallel <= len(sweep.running) + len(sweep.reserved)
    if has_room and len(sweep.reserved) < (sweep.waiting if trial else sweep.undrawn):
        sweep.reserved.add((node.name, slots[0]))
        node.reserved.append((sweep.record.name, slots[0]))
        return True
    return False
