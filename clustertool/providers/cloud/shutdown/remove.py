"""Remove what carries one cluster's tags, until the cloud itself says that nothing is left."""

from __future__ import annotations

import contextlib
import time

from clustertool.config.cluster_file import ClusterConfig
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.shutdown.leftovers import Leftovers
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.util.deadline import attempt
from clustertool.util.progress import progress
from clustertool.util.waiting import rounds

IN_USE_S = 120.0  # a firewall can stay in use for a while after its last user has gone


def remove_cluster(
    cloud: Cloud,
    identity: ClusterIdentity,
    config: ClusterConfig,
    spec: ClusterSpec | None,
    tracker: InstanceTracker,
    delete_storage: bool,
) -> tuple[dict[str, str], Ledger | None]:
    """Returns the leftovers with their causes, and the bill if the secret store had it."""
    store, timeouts = cloud.secret_store(identity), config.timeouts
    limit_s, watch_until = timeouts.silence_s + timeouts.connect_s, 0.0
    if ledger := attempt(limit_s, store.ledger)[0]:
        tracker.expect(ledger.masters)
        # Up to then, a master that no one knows of may yet turn up in the listings.
        watch_until = min(spend.successor_may_hide_until(ledger), time.time() + spend.UNLISTED_S)

    progress.begin(
        f"terminating the instances, and waiting until {cloud.terms.cloud} lists nothing"
    )
    clean_rounds, blocked_since = 0, None
    for _ in rounds(timeouts.launch_s, longest_pause_s=3):
        left = Leftovers()
        cloud.cancel_requests(identity, left)
        _terminate_all(tracker, left)
        if not left.causes:  # the rest is what a living instance needs, to be reached or to end
            cloud.remove_resources(config, identity, spec, delete_storage, left)
        clean_rounds = 0 if left.causes or time.time() < watch_until else clean_rounds + 1
        blocked_since = None if left.is_moving else blocked_since or time.monotonic()
        patience_s = min(IN_USE_S, timeouts.launch_s) if left.is_in_use else 0
        is_stuck = left.causes and blocked_since and time.monotonic() - blocked_since >= patience_s
        if clean_rounds == 2 or is_stuck:  # twice, because listings lag
            break

    ledger = attempt(limit_s, store.ledger)[0]
    bill = spend.advance(ledger, tracker.machines(), {}, time.time()) if ledger else None
    with left.noting(f"{cloud.terms.secrets} parameters"):
        if left.causes:  # the key is how the next `shutdown` finds the cluster
            store.delete_secrets()
        else:
            store.delete()
            left.going(store.names(), "it is still there")
    return left.causes, bill


def _terminate_all(tracker: InstanceTracker, left: Leftovers) -> None:
    with contextlib.suppress(CloudError):
        tracker.settle()
    with left.noting("instances"):  # those that are known are ended all the same
        tracker.refresh()
    refusal = None
    for role in ("master", "worker"):  # the master first, or it would replace the others
        try:
            tracker.terminate(
                [m.id for m in tracker.machines() if m.role == role and not m.is_ending]
            )
        except CloudError as error:
            refusal = error
    for machine in tracker.machines():
        label = f"{machine.id} ({machine.name})"
        if refusal and not machine.is_ending:
            left.causes[label] = f"it still runs, and bills: {refusal}"
            left.is_moving |= refusal.may_pass
        elif machine.state != "terminated":
            left.going([label], f"it is still {machine.state}")
