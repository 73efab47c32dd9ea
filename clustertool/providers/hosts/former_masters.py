"""Take a supervisor's service, secrets, store and key off the hosts that no longer run it.

A host is on record before it has any of these, and until it has none. So whatever cuts a move
short, the next `launch` or `shutdown` cleans up.
"""

from __future__ import annotations

from collections.abc import Collection

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.node import Node
from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.nodes.scripts import run_script
from clustertool.providers.hosts.context import HostsContext
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting import secrets_file, store_transfer
from clustertool.supervisor.hosting.user_service import remove_service


def with_former_master(deployment: Deployment, node: Node) -> Deployment:
    others = without_former_master(deployment, node).former_masters
    return replace(deployment, former_masters=[*others, node])


def without_former_master(deployment: Deployment, node: Node) -> Deployment:
    others = [one for one in deployment.former_masters if one.name != node.name]
    return replace(deployment, former_masters=others)


def dismiss(link: Link, deployment: Deployment) -> list[str]:
    """End the supervisor there for good, and delete its secrets. Returns notes for the user."""
    try:
        return remove_service(link, deployment.label)
    finally:
        run_script(link, secrets_file.deletion_script(deployment.label), "delete the secrets")


def clean_former_masters(context: HostsContext, silent: Collection[str], has_next: bool) -> None:
    """With `has_next` a master follows, whose key takes the old one's place on the nodes."""
    known = context.state.read_or_create(context.config)
    for stored in known.former_masters:
        master = known.node_named(stored.name) or stored
        try:
            is_clean = master.name not in silent and _clean(context, known, master)
        except NodeError as error:
            context.notes.append(f"{master.name} was not cleaned of its supervisor: {error}")
            is_clean = False
        if not has_next:
            is_clean &= _revoke(context, known, master, silent)
        if is_clean:
            known = without_former_master(known, master)
            context.state.write(known)


def remove_masters_of(context: HostsContext, dropped: Deployment, silent: Collection[str]) -> None:
    """Before this machine forgets that deployment, after which no `shutdown` would find them."""
    nodes = [node for node in dropped.former + dropped.nodes if node.name not in silent]
    for master in [*dropped.former_masters, *filter(None, [dropped.supervisor_node])]:
        try:
            dismiss(context.pool.link(master.target), dropped)
        except NodeError as error:
            raise ClusterToolError(
                f"{master.name}: a second supervisor may be left there: {error}\n"
                "Once that is fixed, run this again."
            ) from None
        ClusterKey(context.pool, dropped, master).revoke(nodes)


def _clean(context: HostsContext, known: Deployment, master: Node) -> bool:
    link = context.pool.link(master.target)
    theirs = store_transfer.deployed_there(link, known)
    is_current = theirs and theirs.takeovers >= known.takeovers
    if theirs and is_current and theirs.launched:
        return False  # it shares its home with the present master
    context.notes += dismiss(link, known)
    if not is_current:  # the user's other machines may yet want a final store
        store_transfer.clear_there(link, known)
    if why := ClusterKey(context.pool, context.deployment(), master).delete():
        raise NodeError(why)
    return True


def _revoke(
    context: HostsContext, known: Deployment, master: Node, silent: Collection[str]
) -> bool:
    with context.store() as store:
        reached = store.reached()
    nodes = [node for node in known.former + known.nodes if node.name in reached]
    key = ClusterKey(context.pool, context.deployment(), master)
    problems = key.revoke([node for node in nodes if node.name not in silent])
    problems.pop(master.name, None)
    context.notes += [f"{node} keeps the cluster's key: {why}" for node, why in problems.items()]
    return not (problems or any(node.name in silent for node in nodes))
