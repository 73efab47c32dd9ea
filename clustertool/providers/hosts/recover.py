"""Go on from the replica, when the master is gone for good or has lost its store."""

from __future__ import annotations

from clustertool.errors import ClusterToolError
from clustertool.model.node import Node
from clustertool.model.text import problem
from clustertool.nodes.access import OverSsh
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.discovery import NodeRecords, check_answered, take_over
from clustertool.providers.hosts.rebuild_store import (
    cancel_without_code,
    describe_import,
    import_history,
    read_history,
)
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.hosting import store_transfer
from clustertool.supervisor.hosting.fetch_inputs import fetch_inputs
from clustertool.supervisor.notify.restored import settle_restored
from clustertool.supervisor.offline import cancel_the_rest


def recover(
    context: HostsContext, nodes: list[Node], records: NodeRecords, master: Link | None
) -> int:
    """Make the store here the original. Returns the `takeovers` that the nodes now require.

    It stores no deployment, so until the caller has, the next `launch` does all this again.
    """
    state, known = context.state, context.deployment()
    assert known.supervisor_node
    supervisor_daemon(state).stop()  # a move may have been cut short before that
    # Else the nodes never heard from that master, and the store here is what it was to get.
    may_be_behind = not records.newest or records.takeovers >= known.takeovers
    if may_be_behind:
        check_answered(context.config, nodes, records.problems)
    every = {node.name: node for node in known.nodes + nodes}
    access = [
        OverSsh(context.pool, known, node, has_agent=True)
        for name, node in every.items()
        if name not in records.problems
    ]
    takeovers = max(known.takeovers, records.takeovers) + 1
    ours = Deployment(id=known.id, config=known.config, nodes=nodes, takeovers=takeovers)
    store_transfer.distrust_replica(state)
    # First, so that a master that only we cannot reach starts nothing after the records are read.
    problems = take_over(context.config, access, known.id, ours.record_for_nodes(state))
    with context.store() as store:
        history = read_history(store, known, access)
        if problems := problems | history.problems:
            lines = [problem(name, why) for name, why in problems.items()]
            raise ClusterToolError("\n".join([*lines, "Once that is fixed: fab launch"]))
        imported = import_history(store, history)
        for node in access:
            store.mark_reached(node.name)
    if master:
        fetch_inputs(master, known, state)
    with context.store() as store:
        if not known.launched:
            cancel_the_rest(store)
        cancelled = cancel_without_code(store, context.on_master.snapshots)
        if may_be_behind:
            settle_restored(store, history.unheard)
            cause = "has lost the store" if master else "is gone"
            context.notes += [
                f"{known.supervisor_node.name} {cause}, so the cluster goes on from the copy here.",
                *describe_import(imported),
            ]
    context.notes += cancelled
    return takeovers
