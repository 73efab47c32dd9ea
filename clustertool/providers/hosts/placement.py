"""Put the supervisor where the cluster file wants it: here, or on the first host.

The store goes with it. Handing over and taking back make up a first launch, a launch after a
shutdown, and every move. Each takes effect with one write of `supervisor_node`, and all before
that write is safe to repeat. The caller holds the lock.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, InputError, NodeError, UnreachableError
from clustertool.model.check import FAILED
from clustertool.model.node import Node
from clustertool.model.sweeps import FINAL
from clustertool.model.text import problem
from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.discovery import NodeRecords
from clustertool.providers.hosts.former_masters import (
    clean_former_masters,
    dismiss,
    with_former_master,
    without_former_master,
)
from clustertool.providers.hosts.join import read_records
from clustertool.providers.hosts.recover import recover
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.store.records import Store
from clustertool.store.schema import check_not_lost
from clustertool.supervisor import protocol as r
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.hosting import store_transfer
from clustertool.supervisor.hosting.fetch_inputs import fetch_inputs
from clustertool.supervisor.hosting.user_service import (
    check_service,
    install_service,
    remove_service,
)
from clustertool.supervisor.offline import cancel_the_rest

Report = Callable[[str], None]


def place_supervisor(context: HostsContext, nodes: list[Node], report: Report) -> dict[str, str]:
    """A master then waits for its deployment. Returns why it cannot use a node, by name."""
    context.hosting.refresh()  # it may have shut itself down
    wanted = nodes[0] if context.config.supervisor == "master" else None
    known = context.state.read_or_create(context.config)
    if not (wanted or known.supervisor_node or known.former_masters or _may_be_shared(known)):
        return {}
    records = read_records(context, nodes, wanted)
    old = context.state.read_or_create(context.config).supervisor_node
    if old and not (wanted and wanted.name == old.name):
        _check_next_place(context, wanted)
        _take_back(context, nodes, records, report)
    clean_former_masters(context, records.problems, has_next=bool(wanted))
    if not wanted:
        return {}
    try:
        return _hand_over(context, wanted, nodes, records, report)
    except ClusterToolError as error:
        if context.master or not context.is_launched:
            raise
        context.hosting.client.ask(r.GetNodes())  # which starts one, if a master was dismissed
        raise ClusterToolError(f"{error}\nMeanwhile the supervisor runs on this machine.") from None


def hand_over(
    context: HostsContext, master: Node, nodes: list[Node], report: Report
) -> dict[str, str]:
    """One that is there already keeps its store, and is repaired or upgraded."""
    return _hand_over(context, master, nodes, read_records(context, nodes, master), report)


def authorize(context: HostsContext, master: Node, nodes: list[Node]) -> dict[str, str]:
    """Let the master log in to them. Returns why it cannot, with the fix, by node."""
    read_records(context, nodes, master)  # or a replaced master would lock its successor out
    return _authorize(context, master, nodes)


def _may_be_shared(known: Deployment) -> bool:
    """It may have had a master, and another machine may have launched it since the shutdown."""
    return known.config.capabilities.uses_own_logins and known.takeovers > 0 and not known.launched


def _hand_over(
    context: HostsContext, master: Node, nodes: list[Node], records: NodeRecords, report: Report
) -> dict[str, str]:
    state, known = context.state, context.state.read_or_create(context.config)
    link = _link_to(context, master)
    with errors_from(master):
        theirs = _current_there(link, known)
        is_at_work = bool(theirs and theirs.launched)
        takeovers = max(known.takeovers, records.takeovers, theirs.takeovers if theirs else 0)
        if not known.supervisor_node:
            state.write(with_former_master(known, master))
        if not is_at_work:
            remove_service(link, known.label)
            is_newer = theirs and (known.supervisor_node or theirs.takeovers > known.takeovers)
            if not (is_newer and _download(context, link, known)) and known.supervisor_node:
                takeovers = recover(context, nodes, records, link)
            store_transfer.clear_there(link, known)
        # Before the supervisor here is stopped, so that a failure leaves it at work.
        report("checking the supervisor" if is_at_work else "installing the supervisor")
        context.notes += install_service(link, context.deployment(), report).notes
        report("letting the master log in to the nodes")
        problems = _authorize(context, master, nodes)
        if known.launched and not known.supervisor_node:
            _check_none_is_cut_off(context, problems, records)
        if is_at_work and not known.hosted_on:
            store_transfer.distrust_replica(state)
        now = without_former_master(state.read_or_create(context.config), master)
        takeovers += not is_at_work
        state.write(replace(now, launched=True, supervisor_node=master, takeovers=takeovers))
        supervisor_daemon(state).stop()  # its trials run on, and the master adopts them
        context.on_master.client.reset()
        if not is_at_work:
            is_replica = bool(known.supervisor_node and not theirs)
            store_transfer.upload_store(link, known, state, is_replica)
            _send_what_sweeps_need(context, report)
    return problems


def _take_back(
    context: HostsContext, nodes: list[Node], records: NodeRecords, report: Report
) -> None:
    """Its trials run on. The store here is then the original, and the master a former one."""
    known = context.state.read_or_create(context.config)
    assert known.supervisor_node
    master = known.node_named(known.supervisor_node.name) or known.supervisor_node
    way = _way_to_store(context, master, nodes, records)
    report(f"taking the supervisor off {master.name}")
    with errors_from(way or master):
        link = context.pool.link(way.target) if way else None
        context.notes += dismiss(link, known) if link else []
        if link and (theirs := _current_there(link, known)) and _download(context, link, known):
            fetch_inputs(link, known, context.state)
            takeovers = max(theirs.takeovers, records.takeovers) + 1
            if not (known.launched and theirs.launched):  # a shutdown was cut short
                with context.store() as store:
                    cancel_the_rest(store)
        else:
            takeovers = recover(context, nodes, records, link)
    former = with_former_master(known, master)
    context.state.write(replace(former, supervisor_node=None, takeovers=takeovers))
    context.on_master.client.reset()
    if way != master:
        context.notes.append(
            f"If {master.name} comes back, the other nodes refuse it, and `launch` or `shutdown` "
            f"removes its supervisor. If it does not: fab shutdown --forget {master.name}"
        )


def _download(context: HostsContext, link: Link, known: Deployment) -> bool:
    """False if the master's store is damaged. The replica then stays as it is."""
    try:
        store_transfer.download_store(link, known, context.state)
    except store_transfer.DamagedThereError:
        return False
    return True


def _way_to_store(
    context: HostsContext, master: Node, nodes: list[Node], records: NodeRecords
) -> Node | None:
    """The master, or else a host that shares its home. None if it is gone for good."""
    if master.name not in records.problems:
        return master
    if any(node.name == master.name for node in nodes):
        raise _silent_master(master, records.problems[master.name])
    with contextlib.suppress(NodeError):
        if _current_there(context.pool.link(nodes[0].target), context.deployment()):
            return nodes[0]
    return None


def _current_there(link: Link, known: Deployment) -> Deployment | None:
    """Not one that was left there before the supervisor went elsewhere."""
    theirs = store_transfer.deployed_there(link, known)
    return theirs if theirs and theirs.takeovers >= known.takeovers else None


def _link_to(context: HostsContext, master: Node) -> Link:
    with errors_from(master):
        try:
            return context.pool.link(master.target)
        except UnreachableError as error:
            if context.master:
                raise _silent_master(master, str(error)) from None
            raise


def _silent_master(master: Node, why: str) -> ClusterToolError:
    return ClusterToolError(
        f"{problem(master.name, why)}\n"
        "It has the supervisor, and may still be running trials, so nothing was changed.\n"
        "If it is gone for good, take it out of `hosts`, then: fab launch"
    )


def _check_next_place(context: HostsContext, wanted: Node | None) -> None:
    """Before the master that works is dismissed, and its secrets with it."""
    config = context.config
    if wanted:
        with errors_from(wanted):
            checks = check_service(context.pool.link(wanted.target), context.deployment())
        for check in (one for one in checks if one.result == FAILED):
            raise ClusterToolError(f"{wanted.name}: {check.detail}. {check.fix}")
    elif missing := sorted(set(config.secret_names) - config.secrets_here().keys()):
        raise InputError(
            f"Only the master knows {', '.join(missing)}. To run the supervisor here, export "
            "that, then: fab launch"
        )


def _check_none_is_cut_off(
    context: HostsContext, problems: dict[str, str], records: NodeRecords
) -> None:
    """The master would take its trials for lost, and run them again."""
    with context.store() as store:
        busy = {name for attempt in store.running() for name in attempt.nodes}
    if cut_off := sorted(busy & problems.keys() - records.problems.keys()):
        raise ClusterToolError("\n".join(problem(name, problems[name]) for name in cut_off))


def _authorize(context: HostsContext, master: Node, nodes: list[Node]) -> dict[str, str]:
    # First on record, so that a shutdown visits them however this ends.
    known, group = context.state.read_or_create(context.config), context.node_group()
    if new := [node for node in nodes if not known.node_named(node.name)]:
        context.state.write(replace(known, former=known.former + new))
    if not context.state.store.exists():  # or the marks below would be kept in memory only
        check_not_lost(context.state.store)
        Store(context.state.store).close()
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
