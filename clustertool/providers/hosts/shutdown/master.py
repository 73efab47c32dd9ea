"""The part of a shutdown that takes the supervisor off a host, with its secrets and its key."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import NodeError
from clustertool.model.node import Node
from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.discovery import SeenCluster
from clustertool.providers.hosts.former_masters import dismiss
from clustertool.providers.hosts.shutdown.best_effort import ShutdownSteps, failure_text
from clustertool.providers.hosts.shutdown.scope import ShutdownScope, with_store
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting import store_transfer
from clustertool.util import deadline
from clustertool.util.progress import progress

REMOVAL_S = 120.0


class Master(Struct, frozen=True):
    """A node that has, or may once have had, the supervisor of that deployment."""

    node: Node
    deployment: Deployment


def find_masters(
    config: ClusterConfig, scope: ShutdownScope, ours: list[SeenCluster], ids: Collection[str]
) -> list[Master]:
    """By our state, by the nodes' records and by the file, since any of them may be lost."""
    known, masters = scope.known, []
    nodes = {node.name: node for node in scope.nodes}
    for cluster_id in sorted(ids):
        is_known = known and known.id == cluster_id
        deployment = known if known and is_known else Deployment(id=cluster_id, config=config)
        stored = [*filter(None, [deployment.supervisor_node]), *deployment.former_masters]
        names = [node.name for node in stored]
        names += [one.record.master for one in ours if one.id == cluster_id and one.record]
        # A launch that was cut short leaves no other sign, nor does `shutdown_when_done`.
        asking = [one for one in (deployment.config, config) if one.asks_for_master]
        names += [host.name for one in asking for host in one.hosts[:1]]
        candidates = {node.name: node for node in stored} | nodes
        masters += [
            Master(candidates[name], deployment)
            for name in dict.fromkeys(names)
            if name in candidates
        ]
    return masters


def stop_masters(
    context: HostsContext, masters: list[Master], skipped: Collection[str], notes: list[str]
) -> dict[str, str]:
    """Returns why a supervisor may still run, by its node."""
    problems = {}
    for master in (one for one in masters if one.node.name not in skipped):
        progress.begin(f"stopping the supervisor on {master.node.name}")

        def stop(master: Master = master) -> None:
            link = context.pool.link(master.node.target)
            notes.extend(dismiss(link, master.deployment))
            with contextlib.suppress(NodeError):  # a full disk only keeps it from other machines
                store_transfer.mark_stopped_there(link, master.deployment)

        try:
            deadline.within(REMOVAL_S, "it", stop)
        except Exception as error:
            problems[master.node.name] = failure_text("the supervisor was not removed", error)
    return problems


def revoke_keys(context: HostsContext, masters: list[Master], nodes: list[Node]) -> dict[str, str]:
    """Returns why the cluster's key may still be there, by node."""
    problems: dict[str, str] = {}
    names = {node.name for node in nodes}
    for master in masters:
        progress.begin("removing the cluster's key")
        key = ClusterKey(context.pool, master.deployment, master.node)
        left, why = deadline.attempt(REMOVAL_S, lambda key=key: key.revoke(nodes))  # type: ignore[misc]
        problems |= dict.fromkeys(names, f"the cluster's key may be left: {why}") if why else {}
        problems |= {name: text for name, text in (left or {}).items() if name in names}
    return problems


def take_final_store(
    context: HostsContext, steps: ShutdownSteps, scope: ShutdownScope, troubled: Collection[str]
) -> ShutdownScope:
    """With that, the store here is the original. Returns the scope as this store tells it."""
    known = scope.known
    if not (known and (master := known.supervisor_node)) or master.name in troubled:
        return scope
    node = next((one for one in scope.nodes if one.name == master.name), master)

    def take() -> ShutdownScope:
        if master.name not in scope.forget:
            link = context.pool.link(node.target)
            theirs = store_transfer.deployed_there(link, known)
            if theirs and theirs.takeovers >= known.takeovers:
                store_transfer.download_store(link, known, context.state)
        stored = replace(context.state.read() or known, supervisor_node=None)
        context.state.mark_stopped(stored)
        now = with_store(context, scope)
        return replace(
            now, unfinished=max(now.unfinished, scope.unfinished * (not scope.is_replica_stale))
        )

    progress.begin(f"reading the results from {master.name}")
    return steps.on_nodes(f"The last results were not read from {master.name}", take) or scope
