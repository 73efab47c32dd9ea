"""What a new membership of nodes means for the scheduler. No I/O."""

from __future__ import annotations

from clustertool.model.cluster_events import ClusterEvent, EventKind
from clustertool.model.node import Node
from clustertool.scheduler import events as e
from clustertool.scheduler.state import SchedulerState
from clustertool.supervisor.protocol import Membership


def events_of(
    membership: Membership, before: list[Node], scheduler: SchedulerState
) -> list[e.Event]:
    old = {node.name: node.instance for node in before}
    new = {node.name: node.instance for node in membership.nodes + membership.leaving}
    wanted = {node.name for node in membership.nodes} | membership.awaited.keys()
    events: list[e.Event] = []
    for name in dict.fromkeys([*old, *new, *membership.awaited]):
        was, node = old.get(name), scheduler.nodes.get(name)
        why = membership.awaited.get(name, ("", False))
        is_known = node and not node.removed and (node.problem, node.needs_user) == why
        if was != new.get(name) or (name in membership.awaited and not is_known):
            gone = was.id if was else ""
            events.append(
                e.NodeAwaited(name, *why, gone in membership.dead, gone in membership.reclaimed)
            )
            node = None
        if name not in wanted and not (node and node.removed):
            events.append(e.NodeRemoved(name))
    listed = wanted | old.keys() | new.keys()
    unwanted = (n.name for n in scheduler.nodes.values() if n.name not in listed and not n.removed)
    events += [e.NodeRemoved(name) for name in unwanted]
    plans = {
        name: e.NodePlan(node.expected, node.is_released, node.is_cordoned)
        for name, node in scheduler.nodes.items()
    }
    is_news = any(plan != membership.plans.get(name, e.NodePlan()) for name, plan in plans.items())
    if is_news or (events and membership.plans):
        events.append(e.NodesPlanned(membership.plans))
    return events


def reclaims_of(membership: Membership, before: list[Node], now: float) -> list[ClusterEvent]:
    """Of workers. An idle one leaves no other trace, since no attempt ends with it."""
    return [
        ClusterEvent(key=f"reclaimed {machine.id}", kind=EventKind.RECLAIMED, at=now, node=one.name)
        for one in before
        if one.rank and (machine := one.instance) and machine.id in membership.reclaimed
    ]
