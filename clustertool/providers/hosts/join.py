"""Use a cluster from several machines: find its master, and follow it. Nothing there changes."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.node import Node
from clustertool.model.outcomes import Attached
from clustertool.model.text import plain
from clustertool.nodes.access import OverSsh
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.discovery import NodeRecords, find_clusters, has_gone_on
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import OriginRecord, origin_of
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.hosting import store_transfer
from clustertool.supervisor.hosting.protocol import NotDeployedError


def find_supervisor(context: HostsContext, plan_nodes: Callable[[], list[Node]]) -> bool:
    """Refresh, from the master that now has it. Returns whether that one cannot be asked."""
    failure = context.hosting.refresh()
    if not isinstance(failure, NotDeployedError):
        return bool(failure)
    nodes = plan_nodes()
    with context.state.locked():
        read_records(context, nodes, nodes[0] if context.config.supervisor == "master" else None)
    return False


def last_master(known: Deployment | None) -> Node | None:
    """Of a cluster that is stopped here, and that another machine may have launched again."""
    if not known or known.launched or known.supervisor_node or not known.config.asks_for_master:
        return None
    return next((node for node in known.nodes if node.role == "master"), None)


def follow_relaunch(context: HostsContext) -> None:
    """The caller holds the lock."""
    known = context.state.read()
    if known and (master := last_master(known)):
        theirs = store_transfer.deployed_there(context.pool.link(master.target), known)
        if theirs and theirs.takeovers > known.takeovers:
            follow(context, replace(known, supervisor_node=master))


def read_records(context: HostsContext, nodes: list[Node], wanted: Node | None) -> NodeRecords:
    """Before a change of the master, which must not undo what another machine has done since.

    If that machine has put the supervisor where it is `wanted`, this one follows it there.
    """
    known = context.deployment()
    if not known.was_ever_launched:
        return NodeRecords()
    stored = [*known.former_masters, *filter(None, [known.supervisor_node])]
    every = {node.name: node for node in stored + known.nodes * known.launched + nodes}.values()
    access = [OverSsh(context.pool, known, node, has_agent=True) for node in every]
    found, problems = find_clusters(context.config, access)
    record = next((one.record for one in found if one.id == known.id), None)
    here = OriginRecord(origin_of(context.config), state=str(context.state.path))
    is_followed = record and known.supervisor_node and record.master == known.supervisor_node.name
    if record and not is_followed and has_gone_on(record, known, here):
        if not (wanted and wanted.name == record.master):
            place = f"on {record.master}" if record.master else f"in {record.origin}"
            raise ClusterToolError(
                plain(f"`{known.config.name}` has since been launched with its supervisor {place}.")
                + f" Nothing was changed.\nTo {'join' if record.master else 'take'} it: fab attach"
            )
        follow(context, replace(known, supervisor_node=wanted))
    return NodeRecords(record, problems)


def read_master(
    context: HostsContext, cluster_id: str, record: OriginRecord, nodes: list[Node]
) -> Deployment | None:
    """Its deployment, with this machine's ways to the nodes. None if it has no current one.

    The master that the `record` names is among the `nodes`.
    """
    config, ours = context.config, {node.name: node for node in nodes}
    try:
        link = context.pool.link(ours[record.master].target)
        theirs = store_transfer.deployed_there(link, Deployment(id=cluster_id, config=config))
    except NodeError as error:
        raise ClusterToolError(
            f"{record.master}: {error}\nNothing was changed. It has the supervisor. If it is gone "
            f"for good, take it out of {config.file}, then: fab attach --id {cluster_id}"
        ) from None
    if not theirs or theirs.takeovers < record.takeovers:
        return None

    def from_here(node: Node) -> Node:
        target = replace(node.target, key=config.ssh.key, config=config.ssh.config)
        return replace(node, target=ours[node.name].target if node.name in ours else target)

    return replace(
        theirs,
        config=config,
        origin=origin_of(config),
        nodes=list(map(from_here, theirs.nodes)),
        former=list(map(from_here, theirs.former)),
        former_masters=list(map(from_here, theirs.former_masters)),
        supervisor_node=ours[record.master],
    )


def follow(context: HostsContext, deployment: Deployment) -> str:
    """The store here becomes a replica of its master's. Returns why it is not up to date.

    If the cluster has been shut down, it becomes the final store, and the state says so.
    """
    context.state.write(replace(deployment, launched=True))
    supervisor_daemon(context.state).stop()
    store_transfer.distrust_replica(context.state)
    context.on_master.client.reset()
    return str(context.on_master.refresh() or "")


def join(context: HostsContext, theirs: Deployment, owner: str, has_final_store: bool) -> Attached:
    """With `has_final_store`, the one here stays: it may have been changed since the shutdown."""
    assert theirs.supervisor_node
    if has_final_store:
        context.state.write(replace(theirs, supervisor_node=None))
    failure = "" if has_final_store else follow(context, theirs)
    if not context.is_launched:
        return Attached(theirs.id, owner, "", "stopped", 0, notes=[])
    note = (
        f"Its supervisor stays on {theirs.supervisor_node.name}, and your other machines can "
        "still use it."
    )
    return Attached(theirs.id, owner, "", "running", len(theirs.nodes), notes=[failure or note])
