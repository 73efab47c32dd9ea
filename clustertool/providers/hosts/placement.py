"""Put the supervisor where the cluster file wants it: here, or on the first host.

The store goes with it. Handing over and taking back make up a first launch, a launch after a
shutdown, and every move. The caller holds the lock.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.node import Node
from clustertool.model.sweeps import FINAL
from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.nodes.scripts import run_script
from clustertool.providers.hosts.context import HostsContext
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.hosting import secrets_file, store_transfer
from clustertool.supervisor.hosting.user_service import install_service, remove_service

Report = Callable[[str], None]


def place_supervisor(context: HostsContext, nodes: list[Node], report: Report) -> dict[str, str]:
    """A master then waits for its deployment. Returns why it cannot use a node, by name."""
    context.hosting.refresh()  # it may have shut itself down
    wanted = nodes[0] if context.config.supervisor == "master" else None
    known = context.state.read_or_create(context.config)
    if (old := known.supervisor_node) and not (wanted and wanted.name == old.name):
        take_back(context, known.node_named(old.name) or old, is_last=not wanted)
    return hand_over(context, wanted, nodes, report) if wanted else {}


def hand_over(
    context: HostsContext, master: Node, nodes: list[Node], report: Report
) -> dict[str, str]:
    """One that is there already keeps its store, and is repaired or upgraded."""
    state = context.state
    with errors_from(master):
        link, known = context.pool.link(master.target), state.read_or_create(context.config)
        theirs = store_transfer.deployed_there(link, known)
        is_current = bool(theirs and theirs.takeovers >= known.takeovers)
        is_at_work = is_current and bool(theirs and theirs.launched)
        if not is_at_work and (theirs or known.supervisor_node):
            remove_service(link, known.label)
            if (
                theirs
                and is_current
                and (known.supervisor_node or theirs.takeovers > known.takeovers)
            ):
                store_transfer.download_store(link, known, state)
        if not is_at_work:
            store_transfer.clear_there(link, known)
        # Before the supervisor here is stopped, so that a failure leaves it at work.
        context.notes += install_service(link, context.deployment(), report).notes
        problems = authorize(context, master, nodes)
        if is_at_work and not known.hosted_on:
            store_transfer.distrust_replica(state)
        takeovers = max(known.takeovers, theirs.takeovers if theirs else 0) + (not is_at_work)
        now = state.read_or_create(context.config)
        state.write(replace(now, launched=True, supervisor_node=master, takeovers=takeovers))
        supervisor_daemon(state).stop()  # its trials run on, and the master adopts them
        context.on_master.client.reset()
        if not is_at_work:
            is_replica = bool(known.supervisor_node and not is_current)
            store_transfer.upload_store(link, known, state, is_replica)
            _send_what_sweeps_need(context, report)
    return problems


def take_back(context: HostsContext, master: Node, is_last: bool) -> None:
    """Its trials run on. With `is_last` no other master follows, so the nodes lose the key."""
    known = context.state.read_or_create(context.config)
    with errors_from(master):
        link = context.pool.link(master.target)
        context.notes += dismiss(link, known)
        if theirs := store_transfer.deployed_there(link, known):
            store_transfer.download_store(link, known, context.state)
        takeovers = max(known.takeovers, theirs.takeovers if theirs else 0) + 1
        context.state.write(replace(known, supervisor_node=None, takeovers=takeovers))
        context.on_master.client.reset()
        store_transfer.clear_there(link, known)
        key = ClusterKey(context.pool, context.deployment(), master)
        if not is_last:
            key.delete()
            return
    with context.store() as store:
        reached = store.reached()
    problems = key.revoke([node for node in known.former + known.nodes if node.name in reached])
    context.notes += [f"{node} keeps the cluster's key: {why}" for node, why in problems.items()]


def dismiss(link: Link, deployment: Deployment) -> list[str]:
    """End the supervisor there for good, and delete its secrets. Returns notes for the user."""
    try:
        return remove_service(link, deployment.label)
    finally:
        run_script(link, secrets_file.deletion_script(deployment.label), "delete the secrets")


def authorize(context: HostsContext, master: Node, nodes: list[Node]) -> dict[str, str]:
    """Let the master log in to them. Returns why it cannot, with the fix, by node."""
    # First on record, so that a shutdown visits them however this ends.
    known, group = context.state.read_or_create(context.config), context.node_group()
    if new := [node for node in nodes if not known.node_named(node.name)]:
        context.state.write(replace(known, former=known.former + new))
    reached = [result.node for result in group.each(nodes, group.link) if result.value]
    with context.store() as store:
        for name in reached:
            store.mark_reached(name)
    with errors_from(master):
        checks = ClusterKey(context.pool, context.deployment(), master).authorize(nodes)
    return {name: f"{check.detail}. {check.fix}".strip() for name, check in checks.items()}


@contextlib.contextmanager
def errors_from(node: Node) -> Iterator[None]:
    """A `NodeError` does not name its node."""
    try:
        yield
    except NodeError as error:
        raise ClusterToolError(f"{node.name}: {error}") from None


def _send_what_sweeps_need(context: HostsContext, report: Report) -> None:
    """As far as this machine has it. The master may have the rest from an earlier launch."""
    hosting = context.on_master
    with context.store() as store:
        sweeps = [sweep for sweep in store.sweeps() if hosting.snapshots.is_whole(sweep.code)]
        may_run = [s for s in sweeps if store.counts(s.name).keys() - set(FINAL)]
    if sweeps:
        hosting.send_snapshots([sweep.code for sweep in sweeps])
    for code in {sweep.code for sweep in may_run if sweep.code.data and not sweep.files_deleted}:
        # A round of its own, or a copy that the master had as a worker would get no listing.
        deployment = replace(context.deployment(), code=code, data=code.data, data_round=-1)
        with contextlib.suppress(NodeError):  # a node that lacks it will say what to do
            hosting.send_files(deployment, report)
