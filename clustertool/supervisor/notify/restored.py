"""Keep a store that is an older copy from sending its messages a second time."""

from __future__ import annotations

import time
from collections.abc import Collection

from clustertool.model.cluster_events import Delivery
from clustertool.store.records import Store
from clustertool.supervisor.notify.events import unrecorded_ends


def settle_restored(store: Store, unheard: Collection[str]) -> None:
    """Once it has caught up with the nodes, and before a supervisor starts.

    What has happened so far goes on record as told, unless the lost store cannot have sent it: the
    ends of the sweeps in `unheard`, which the next supervisor finds, and what waits for an address
    that was failing.
    """
    now = time.time()
    ends = unrecorded_ends(store.scheduler_state(now), now)
    store.add_events(end for end in ends if end.sweep not in unheard)
    if known := store.deliveries():
        told = Delivery(since=store.events_end())
        store.put_deliveries({name: one if one.problem else told for name, one in known.items()})
