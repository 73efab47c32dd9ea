"""Keep a store that is an older copy from sending its messages a second time."""

from __future__ import annotations

import time

from clustertool.model.cluster_events import Delivery
from clustertool.store.records import Store
from clustertool.supervisor.notify.events import unrecorded_ends


def settle_restored(store: Store) -> None:
    """Once it has caught up with the nodes, and before a supervisor starts.

    What has happened so far goes on record as told: the lost store may have sent it, and whoever
    restores one is at the terminal.
    """
    now = time.time()
    store.add_events(unrecorded_ends(store.scheduler_state(now), now))
    if names := list(store.deliveries()):
        store.put_deliveries(dict.fromkeys(names, Delivery(since=store.events_end())))
