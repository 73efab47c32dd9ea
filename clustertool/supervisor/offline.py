"""Bring a store up to date while no supervisor runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection

from clustertool.model.sweeps import StopReason
from clustertool.scheduler.events import Event, NodeAwaited, NodeDisconnected, SweepCancelled
from clustertool.scheduler.step import step
from clustertool.store.records import Store


def cancel_the_rest(store: Store) -> None:
    """After a shutdown, nothing may stay on record as queued or running."""
    cancel = SweepCancelled(None, reason=StopReason.SHUTDOWN)
    _apply(store, lambda node: NodeDisconnected(node, "shut down"), cancel)


def cancel_waiting(store: Store, sweep: str) -> int:
    """As a shutdown would, so that running the sweep again picks them up. Returns how many."""
    scheduler = store.scheduler_state(time.time())
    if queued := list(scheduler.sweeps[sweep].queue):
        scheduler.is_retired = True
        cancel = SweepCancelled(sweep, queued, StopReason.SHUTDOWN)
        store.record(step(scheduler, cancel, time.time()).changes)
    return len(queued)


def end_attempts(
    store: Store, why: str, confirmed_dead: bool, nodes: Collection[str] | None = None
) -> None:
    _apply(store, lambda node: NodeAwaited(node, why, confirmed_dead=confirmed_dead), nodes=nodes)


def _apply(
    store: Store,
    for_each_node: Callable[[str], Event],
    *then: Event,
    nodes: Collection[str] | None = None,
) -> None:
    now = time.time()
    scheduler = store.scheduler_state(now)
    scheduler.is_retired = True
    chosen = [name for name in scheduler.nodes if nodes is None or name in nodes]
    for event in [*map(for_each_node, chosen), *then]:
        store.record(step(scheduler, event, now).changes)
