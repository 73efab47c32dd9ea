"""`sync`: bring the nodes' copies of the workdir up to date, by the shortest way there is."""

from __future__ import annotations

from clustertool.model.node import Node
from clustertool.model.node_results import NodeResult, Shipped
from clustertool.model.sweeps import Code
from clustertool.nodes.protocol import ApplyPatch, CopySnapshot, Patch, Receive
from clustertool.nodes.selection import Hosts
from clustertool.nodes.ship.mirror import from_files, mirror, patch_between
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.providers.base import Provider
from clustertool.providers.context import Context

COPY_PATIENCE_S = 3600.0


def sync(provider: Provider, hosts: Hosts) -> list[NodeResult[Shipped]]:
    context = provider.context
    files, nodes = list_workdir(context.config), provider.select(hosts)
    with context.state.locked():
        before = context.deployment().code
        code = context.hosting.snapshots.take(context.config, files, None)
        if folder := context.hosting.send_code(code):
            results = _from_shared_storage(context, nodes, code, folder)
            context.hosting.set_code(code)  # last, or the master would be shipping it too
            return results
        context.hosting.set_code(code)
    return _from_here(context, nodes, before, code)


def _from_here(
    context: Context, nodes: list[Node], before: Code | None, code: Code
) -> list[NodeResult[Shipped]]:
    """A node that holds the last snapshot, untouched, needs only the difference."""
    snapshots, group, workdir = (
        context.hosting.snapshots,
        context.node_group(),
        context.deployment().workdir,
    )
    entries, read = snapshots.read(code).entries, from_files(snapshots.content)
    patch = Patch(code.snapshot, code.snapshot)
    if before and before != code and snapshots.has(before):
        old = snapshots.read(before).entries
        patch = patch_between(before.snapshot, old, code.snapshot, entries, read) or patch
    return group.ask_each(
        nodes,
        ApplyPatch(workdir, patch),
        lambda node: mirror(group.agent(node), Receive(workdir, patch), entries, read),
    )


def _from_shared_storage(
    context: Context, nodes: list[Node], code: Code, folder: str
) -> list[NodeResult[Shipped]]:
    snapshots, group, workdir = (
        context.hosting.snapshots,
        context.node_group(),
        context.deployment().workdir,
    )

    name = code.snapshot
    call = CopySnapshot(workdir, folder, name)

    def copy(node: Node) -> Shipped:
        agent = group.agent(node)
        if copied := agent.call(call, COPY_PATIENCE_S):
            return copied
        # It has not mounted the storage yet.
        entries, read = snapshots.read(code).entries, from_files(snapshots.content)
        return mirror(agent, Receive(workdir, Patch(name, name)), entries, read)

    return group.ask_each(nodes, call, copy, COPY_PATIENCE_S)
