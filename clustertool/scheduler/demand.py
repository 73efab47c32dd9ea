"""Which nodes the waiting trials can use, of those that are there and those that could be."""

from __future__ import annotations

from collections import deque

from clustertool.scheduler.state import NodeState, SchedulerState, SweepState


def needed_nodes(scheduler: SchedulerState, now: float) -> dict[str, str]:
    """Each with a sweep that needs it. As few as will do, and those that bill already first."""
    waiting = [sweep for sweep in scheduler.sweeps.values() if sweep.waiting]
    if not waiting:
        return {}
    nodes = sorted((n for n in scheduler.nodes.values() if _may_come(scheduler, n, now)), key=_cost)
    pools = [
        (sweep, [n for n in nodes if sweep.wants(n.name) and _suits(scheduler, n, sweep)])
        for sweep in waiting
        if not sweep.is_at_limit
    ]
    pools = [(sweep, pool) for sweep, pool in pools if pool]
    room = {node.name: _room(node) for node in nodes}
    needed: dict[str, str] = {}
    # A sweep that is held to a few nodes must not find them counted for one that could go anywhere.
    for sweep, pool in sorted(pools, key=lambda pair: len(pair[1])):
        chosen = _for_gangs(sweep, pool, room, len(pools) > 1) if sweep.gang else None
        for node in _for_trials(sweep, pool, room) if chosen is None else chosen:
            needed.setdefault(node.name, sweep.record.name)
    return needed


def _may_come(scheduler: SchedulerState, node: NodeState, now: float) -> bool:
    """It takes trials, or will. More nodes are no cure for storage that hangs on all of them."""
    is_hung = scheduler.is_hung(node, now) and scheduler.has_storage()
    is_out = node.removed or node.notice or (node.needs_user and not node.awaited)
    return not (is_out or is_hung or scheduler.is_lost(node, now))


def _cost(node: NodeState) -> tuple[bool, ...]:
    is_idle = not (node.attempts or node.reserved or node.is_master)
    return node.is_released, node.needs_user, node.awaited, node.is_cordoned, is_idle


def _suits(scheduler: SchedulerState, node: NodeState, sweep: SweepState) -> bool:
    is_barred = sweep.has_set_aside(node.name) or node.prepared.get(sweep.record.name)
    is_unfit = not node.likely_slots or node.is_too_small(sweep)
    return not (is_barred or is_unfit or scheduler.yields_to_gpu_nodes(node, sweep))


def _room(node: NodeState) -> int:
    if node.slots is None:
        return max(0, len(node.likely_slots) - len(node.used_slots()))
    return sum(not node.slots[index].blocker for index in node.unused_slots())


def _startable(sweep: SweepState) -> int:
    most = sweep.record.plan.max_parallel
    return min(sweep.waiting, most - len(sweep.running)) if most else sweep.waiting


def _for_trials(sweep: SweepState, pool: list[NodeState], room: dict[str, int]) -> list[NodeState]:
    left, chosen = _startable(sweep), []
    for node in pool:
        if count := min(left, room[node.name] // sweep.width):
            chosen.append(node)
            if not node.needs_user:  # else it is still asked for, but not counted on
                room[node.name] -= count * sweep.width
                left -= count
    return chosen


def _for_gangs(
    sweep: SweepState, pool: list[NodeState], room: dict[str, int], has_rivals: bool
) -> list[NodeState]:
    assert sweep.gang
    size, takes_all = sweep.gang.nodes, sweep.gang.takes_whole_nodes

    def share(node: NodeState) -> int:
        slots = len(node.likely_slots)
        return slots if takes_all else min(sweep.width, slots)

    # Those that cannot be had are still asked for, but not counted on.
    refused, pool = [n for n in pool if n.needs_user], [n for n in pool if not n.needs_user]
    # Ray takes nodes of any kind, but its program needs its GPUs on one of them.
    gpus = sweep.record.plan.gpus if sweep.gang.is_served else 0
    leads, members = deque([node for node in pool if node.gpu_count() >= gpus] or pool), deque(pool)

    def first_with_room(nodes: deque[NodeState], count: int) -> list[NodeState]:
        """Those without are dropped, so that no later gang has to pass over them."""
        found: list[NodeState] = []
        while nodes and len(found) < count:
            if room[(node := nodes.popleft()).name] >= share(node):
                found.append(node)
        nodes.extendleft(reversed(found))
        return found

    chosen: list[NodeState] = []
    for _ in range(_startable(sweep)):
        lead = first_with_room(leads, 1)
        others = [
            node for node in first_with_room(members, size) if not lead or node is not lead[0]
        ]
        free = lead + others[: size - 1]
        if len(free) < size:
            if not (chosen or sweep.running) and len(pool) >= size:
                # It waits for busy nodes. Alone, it gets those anyway, and the rest return then.
                chosen = [node for node in free if has_rivals or not node.is_released]
            break
        chosen += free
        for node in free:
            room[node.name] -= share(node)
    return chosen + refused + [node for node in pool if node.name in sweep.reserved_nodes]
