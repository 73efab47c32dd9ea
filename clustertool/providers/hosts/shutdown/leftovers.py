"""From what the nodes said to what is left, and whether files may be deleted. No I/O."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.host_ranges import fold
from clustertool.providers.hosts.shutdown.scope import ShutdownScope
from clustertool.providers.hosts.shutdown.stop import Stopped


def is_still_ours(scope: ShutdownScope, stopped: Stopped) -> bool:
    """Another machine may have taken over the cluster that our state knows."""
    return bool(scope.known and scope.known.id not in {one.id for one in stopped.others})


def may_delete(scope: ShutdownScope, stopped: Stopped) -> bool:
    may_still_write = stopped.failed or scope.reached & stopped.unreached.keys()
    # The files of a silent node would go on record as deleted, and later be deleted unsaved.
    return scope.delete_storage and not may_still_write and scope.used.isdisjoint(stopped.unreached)


def find_leftovers(
    config: ClusterConfig, scope: ShutdownScope, stopped: Stopped
) -> tuple[dict[str, str], list[str]]:
    """Why each node may still run something of ours, and notes on other clusters of this name."""
    notes = []
    leftovers = stopped.failed | {
        node: problem
        for node, problem in stopped.unreached.items()
        # If we never got in, nothing of ours is there.
        if node in scope.reached or scope.delete_storage or not scope.is_certain
    }
    visited = {node.name for node in scope.nodes} | scope.forget
    for one in stopped.ours:
        if one.running_on and not (scope.known and scope.known.id == one.id):
            notes.append(
                f"The nodes knew `{config.name}` (id {one.id}) as launched from here, so it was "
                f"stopped. Its files are kept. For its results: fab attach --id {one.id}"
            )
            # Nodes that no file lists are found by their processes, so none was missed.
            names = one.record.nodes if one.record and config.hosts else ()
            unlisted = "it was in the cluster, but the cluster file no longer lists it"
            leftovers |= {node: unlisted for node in names if node not in visited}
    for one in (one for one in stopped.others if one.running_on):
        text = f"{one.describe(config.name)}, and was left alone. "
        text += f"To take it over: fab attach --id {one.id}"
        if one.record or scope.is_certain:
            notes.append(text)
        else:  # an earlier release launched it, perhaps from here
            leftovers[fold(one.running_on)] = text
    return leftovers, notes


def why_not_deleted(scope: ShutdownScope, stopped: Stopped, leftovers: dict[str, str]) -> str:
    if stopped.unreached.keys() & leftovers:
        return "a node was not reached"
    if leftovers:
        return "trials may still write there"
    if is_still_ours(scope, stopped):
        return "not every log is saved yet"
    return "it is not known what it holds"
