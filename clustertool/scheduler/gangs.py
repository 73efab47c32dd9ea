"""Which nodes a trial on several of them gets, and when.

They seldom come free at once. So when it is such a sweep's turn, its nodes are reserved: they
finish what they run, and take nothing new.
"""

from __future__ import annotations

from clustertool.model.sweeps import Trial
from clustertool.scheduler.placement import may_serve, pick_slots
from clustertool.scheduler.state import NodePhase, NodeState, SchedulerState, SweepState
from clustertool.scheduler.transitions import Transitions


def reserve_nodes(transitions: Transitions, waiting: list[SweepState]) -> set[str]:
    """Before other trials are placed: serve the gangs that are due. Returns the reserved nodes."""
    reserved: set[str] = set()
    gangs = [sweep for sweep in waiting if sweep.gang]
    for sweep in sorted(gangs, key=lambda sweep: (sweep.slots_held, sweep.waits_since)):
        former, sweep.reserved_nodes, sweep.lacks_setting = sweep.reserved_nodes, (), False
        while former or _is_due(transitions, sweep, waiting):
            if not _place(transitions, sweep, reserved, former, may_wait=True):
                break
            former = ()
    return reserved


def use_leftovers(transitions: Transitions, waiting: list[SweepState], reserved: set[str]) -> None:
    """After them: gangs may have what nobody else has taken."""
    for sweep in waiting:
        while (
            sweep.gang
            and not sweep.reserved_nodes
            and _place(transitions, sweep, reserved, (), False)
        ):
            pass


def _is_due(transitions: Transitions, sweep: SweepState, waiting: list[SweepState]) -> bool:
    assert sweep.gang
    nodes = [
        node
        for node in transitions.scheduler.nodes.values()
        if transitions.scheduler.can_serve(node, sweep)
    ]
    rivals = [
        other
        for other in waiting
        if other is not sweep
        and not other.is_at_limit
        and any(_could_use(transitions, other, node) for node in nodes)
    ]
    if sweep.running:  # one more only from a sweep that would still have as much
        more = sweep.slots_held + sweep.slots_held // len(sweep.running)
        return any(other.slots_held >= more for other in rivals)
    # A gang that was before it has reserved its nodes already.
    idle = (other for other in rivals if not (other.running or other.gang))
    return not any(other.waits_since <= sweep.waits_since for other in idle)


def _could_use(transitions: Transitions, sweep: SweepState, node: NodeState) -> bool:
    scheduler = transitions.scheduler
    is_willing = may_serve(scheduler, sweep, node, transitions.now) and scheduler.can_serve(
        node, sweep
    )
    return is_willing and bool(_slots_for(sweep, node, node.unblocked_slots(), leads=False))


def _place(
    transitions: Transitions,
    sweep: SweepState,
    reserved: set[str],
    former: tuple[str, ...],
    may_wait: bool,
) -> bool:
    """Start a trial, and return True. Or else reserve nodes for one."""
    if not sweep.waiting or sweep.is_at_limit:
        return False
    trial = sweep.trials[next(iter(sweep.queue))] if sweep.queue else None
    nodes = _choose(transitions, sweep, trial, reserved, former)
    slots = [_free_slots(transitions, sweep, node, not rank) for rank, node in enumerate(nodes)]
    is_free = bool(nodes) and all(slots)
    if is_free and trial and not sweep.awaits_target_check:
        transitions.start(sweep, trial, list(zip(nodes, slots, strict=True)))
        return True
    if is_free or may_wait:
        sweep.reserved_nodes = tuple(node.name for node in nodes)
        sweep.lacks_setting = is_free and not trial
        reserved.update(sweep.reserved_nodes)
    return False


def _choose(
    transitions: Transitions,
    sweep: SweepState,
    trial: Trial | None,
    reserved: set[str],
    former: tuple[str, ...],
) -> list[NodeState]:
    """The lead first. None at all if too few could serve, even once our own trials have ended."""
    assert sweep.gang
    scheduler, avoid = transitions.scheduler, trial.avoid if trial else ""

    def wait_for(node: NodeState) -> tuple[bool, ...]:
        is_busy = not _free_slots(transitions, sweep, node, leads=False)
        return is_busy, node.name == avoid, node.name not in former, bool(node.attempts)

    pool = [
        n
        for n in scheduler.nodes.values()
        if n.name not in reserved and _could_use(transitions, sweep, n)
    ]
    pool.sort(key=lambda node: (*wait_for(node), node.is_spare))
    leads = [node for node in pool if _may_lead(scheduler, sweep, node)]
    home = scheduler.nodes.get(trial.home) if trial and not sweep.record.shared else None
    if home and scheduler.may_serve_soon(home, sweep, transitions.now):
        leads = [node for node in leads if node is home]  # only it has the checkpoints
    if not leads or len(pool) < sweep.gang.nodes:
        return []
    chosen = [leads[0], *(node for node in pool if node is not leads[0])][: sweep.gang.nodes]
    # In the cluster's order, so that the same nodes have the same ranks each time.
    order = {name: place for place, name in enumerate(scheduler.nodes)}
    chosen.sort(key=lambda node: order[node.name])
    lead = next(node for node in chosen if node in leads)
    return [lead, *(node for node in chosen if node is not lead)]


def _may_lead(scheduler: SchedulerState, sweep: SweepState, node: NodeState) -> bool:
    wants_gpus = sweep.record.plan.gpus and any(
        (other.has_gpus and other.slots != []) or other.phase is NodePhase.CONNECTING
        for other in scheduler.nodes.values()
        if not other.removed and sweep.allows(other.name)
    )
    is_fit = _slots_for(sweep, node, node.unblocked_slots(), leads=True)
    return bool(is_fit) and (node.has_gpus or not wants_gpus)


def _free_slots(
    transitions: Transitions, sweep: SweepState, node: NodeState, leads: bool
) -> list[int]:
    is_ready = node.prepared.get(sweep.record.name) == "" and not node.reserved
    return _slots_for(sweep, node, node.free_slots(transitions.now), leads) if is_ready else []


def _slots_for(sweep: SweepState, node: NodeState, free: list[int], leads: bool) -> list[int]:
    """What a trial would take of these; nothing if they are too few."""
    gang, width = sweep.gang, sweep.width
    if gang and gang.takes_whole_nodes:
        return free if len(free) == len(node.slots or ()) else []
    if gang and gang.is_served and not leads:
        width = max(1, min(width, node.gpu_count()))
    slots = pick_slots(node, free, width)
    return slots if len(slots) == width else []
