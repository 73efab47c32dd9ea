"""`attach`: make a cluster this project's, and rebuild what this machine has lost of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, DamagedStateError, InputError
from clustertool.model.node import Node
from clustertool.model.outcomes import Attached
from clustertool.model.text import plain, problem
from clustertool.nodes.access import Access
from clustertool.providers.context import Context
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.discovery import (
    SeenCluster,
    check_answered,
    find_clusters,
    take_over,
)
from clustertool.providers.hosts.former_masters import remove_masters_of, with_former_master
from clustertool.providers.hosts.join import join, read_master
from clustertool.providers.hosts.rebuild_store import (
    cancel_without_code,
    describe_import,
    import_history,
    read_history,
)
from clustertool.providers.relocate import relocated, take_from_folder
from clustertool.store import backup, schema
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of
from clustertool.store.records import Store, opened
from clustertool.supervisor import protocol as r
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.notify.restored import settle_restored
from clustertool.supervisor.offline import cancel_the_rest


def attach(provider: HostSet, cluster_id: str | None) -> Attached:
    """It is safe to repeat."""
    context = provider.context
    known = _launched_state(context)
    is_intact = known and cluster_id in (None, known.id) and _is_store_intact(context)
    if is_intact and (moved := take_from_folder(context)):
        if context.is_launched and not context.master:
            context.hosting.client.ask(r.Configure())  # which tells the nodes
        return moved
    with context.state.locked():
        known = _launched_state(context)
        if known:
            context.check_provider()
        nodes, access = _nodes_of(provider, known)
        found, problems = find_clusters(context.config, access)
        if not any(one.record and one.record.master for one in found):
            check_answered(context.config, nodes, problems)
        chosen = _choose(context, known, found, cluster_id)
        owner = str(chosen.record.origin) if chosen.record else "unknown origin"
        theirs = _on_master(context, known, chosen, nodes, is_named=bool(cluster_id))
        if not theirs:
            check_answered(context.config, nodes, problems)
        supervisor_daemon(context.state).stop()  # its trials run on, and the next one adopts them
        if known and known.id != chosen.id:
            remove_masters_of(context, known, problems)
        dropped = _drop_refused(context) if _id_in_store(context) not in (None, chosen.id) else []
        if theirs:
            return _join(context, known, theirs, owner, dropped)
        deployment, notes = _bind(context, known, chosen, nodes)
        notes += dropped + _repair_store(context)
        access = [node for node in access if node.name not in problems]
        with opened(context.state.store) as store:
            notes += _catch_up(context, store, deployment, chosen, access)
        backup.back_up(context.state)
        record = deployment.record_for_nodes(context.state)
        refusals = take_over(context.config, access, chosen.id, record)
        notes += [problem(node, why) for node, why in (problems | refusals).items()]
    if deployment.launched:
        provider.nodes()  # brings back a server of ours that has died
        context.hosting.client.ask(r.Configure())
    elif chosen.running_on:
        notes.append("To go on: fab launch. To stop it: fab shutdown")
    is_running = bool(deployment.launched or chosen.running_on)
    state = "running" if is_running else "stopped"
    return Attached(chosen.id, owner, "", state, len(deployment.nodes) * is_running, notes=notes)


def _launched_state(context: Context) -> Deployment | None:
    with contextlib.suppress(DamagedStateError):
        known = context.state.read()
        return known if known and known.was_ever_launched else None
    return None


def _is_store_intact(context: Context) -> bool:
    try:
        with opened(context.state.store) as store:
            store.verify()
            store.scheduler_state(0)
            for sweep in store.sweeps():  # SQLite does not look inside a record
                for result in store.results(sweep.name):
                    store.curve(sweep.name, result)
    except DamagedStateError:
        return False
    return True


def _nodes_of(provider: HostSet, known: Deployment | None) -> tuple[list[Node], Sequence[Access]]:
    """Those of the cluster file, and the way to all that may have records."""
    nodes = provider.plan_nodes(None)
    stored = known.former + known.nodes if known else []
    every = {node.name: node for node in stored + nodes}.values()
    return nodes, provider.access(list(every), has_agent=bool(known))


def _on_master(
    context: HostsContext,
    known: Deployment | None,
    chosen: SeenCluster,
    nodes: list[Node],
    is_named: bool,
) -> Deployment | None:
    """As its master has it. None if it has no master, or one that is gone or has lost it."""
    if not (record := chosen.record) or not record.master:
        return None
    if known and known.id == chosen.id and known.takeovers > record.takeovers:
        return None  # the supervisor has been taken from there since
    if any(node.name == record.master for node in nodes):
        return read_master(context, chosen.id, record, nodes)
    if is_named:
        return None
    raise ClusterToolError(
        f"The supervisor of `{context.config.name}` is on {plain(record.master)}, which "
        f"{context.config.file} does not list. Nothing was changed.\n"
        "Put it first under `hosts`, then: fab attach\n"
        f"If it is gone for good, take the cluster over: fab attach --id {chosen.id}"
    )


def _join(
    context: HostsContext,
    known: Deployment | None,
    theirs: Deployment,
    owner: str,
    notes: list[str],
) -> Attached:
    notes = notes + _set_aside_if_damaged(context)
    is_ours = known and (known.id, known.takeovers) == (theirs.id, theirs.takeovers)
    was_stopped_here = bool(is_ours and known and not (known.launched or known.supervisor_node))
    has_final_store = was_stopped_here and not theirs.launched and _is_store_intact(context)
    _repair_store(context)  # with no note, since the master's takes its place
    attached = join(context, theirs, owner, has_final_store)
    return replace(attached, notes=notes + attached.notes)


def _choose(
    context: Context, known: Deployment | None, found: list[SeenCluster], cluster_id: str | None
) -> SeenCluster:
    name, origin, stored = context.config.name, origin_of(context.config), _id_in_store(context)
    here = known.id if known else stored
    if here and here not in {one.id for one in found}:
        found = [*found, SeenCluster(here)]  # its storage was deleted
    if not found:
        raise ClusterToolError(f"No node knows a cluster `{name}`. To start one: fab launch")
    if wanted := cluster_id or here:
        fitting = [one for one in found if one.id == wanted]
    else:
        fitting = [one for one in found if one.is_ours(origin, None)] or found
        fitting = [one for one in fitting if one.running_on] or fitting
    if len(fitting) != 1:
        listing = "".join(f"\n  {one.describe(name)}" for one in found)
        raise InputError(f"Say which `{name}` with --id:{listing}")
    is_replaced = here not in (None, fitting[0].id) and (stored or (known and known.launched))
    if is_replaced and not (known and _was_refused(context, known, found, fitting[0])):
        raise InputError(
            f"This machine has another `{name}` (id {here}), whose results would be replaced. "
            "Attach under another CLUSTERTOOL_HOME."
        )
    return fitting[0]


def _was_refused(
    context: Context, known: Deployment, found: list[SeenCluster], chosen: SeenCluster
) -> bool:
    """It was launched after the state was lost, and no node let it in beside the `chosen` one."""
    was_let_in = any(one.record for one in found if one.id == known.id)
    if was_let_in or not chosen.is_ours(origin_of(context.config), None):
        return False
    with opened(context.state.store) as store:
        return not any(store.attempts(sweep.name) for sweep in store.sweeps())


def _drop_refused(context: Context) -> list[str]:
    with opened(context.state.store) as store:
        names = ", ".join(sweep.name for sweep in store.sweeps())
    context.state.backup.unlink(missing_ok=True)
    schema.set_aside(context.state.store)
    return [f"Nothing began of what was submitted after the state was lost. Run it again: {names}"]


def _id_in_store(context: Context) -> str | None:
    for path in (context.state.store, context.state.backup):
        with contextlib.suppress(DamagedStateError), opened(path) as store:
            for sweep in store.sweeps():
                return sweep.storage.rpartition("-")[2]
    return None


def _bind(
    context: Context, known: Deployment | None, chosen: SeenCluster, nodes: list[Node]
) -> tuple[Deployment, list[str]]:
    notes = _set_aside_if_damaged(context)
    if known and known.id == chosen.id:
        deployment = relocated(known, context)
    else:
        origin = origin_of(context.config)
        deployment = Deployment(id=chosen.id, config=context.config, nodes=nodes, origin=origin)
    on_record = deployment.node_named(chosen.record.master) if chosen.record else None
    for master in filter(None, [deployment.supervisor_node, on_record]):
        deployment = with_former_master(replace(deployment, supervisor_node=None), master)
    theirs = chosen.record.takeovers if chosen.record else 0
    deployment.takeovers = max(deployment.takeovers, theirs) + 1
    context.state.write(deployment)
    return deployment, notes


def _set_aside_if_damaged(context: Context) -> list[str]:
    try:
        context.state.read()
    except DamagedStateError:
        return [f"The damaged file is kept as {context.state.set_aside()}"]
    return []


def _repair_store(context: Context) -> list[str]:
    state, notes = context.state, []
    if not (state.store.exists() and _is_store_intact(context)):
        if aside := schema.set_aside(state.store):
            notes.append(f"The damaged store is kept as {aside}")
        if backup.restore(state):
            notes.append("The store was restored from its backup.")
        Store(state.store).close()
    return notes


def _catch_up(
    context: Context,
    store: Store,
    deployment: Deployment,
    chosen: SeenCluster,
    access: Sequence[Access],
) -> list[str]:
    history = read_history(store, deployment, access)
    imported = import_history(store, history)
    settle_restored(store, history.unheard)
    for node in access:
        store.mark_reached(node.name)
    if not (deployment.launched or chosen.running_on):
        cancel_the_rest(store)
    notes = describe_import(imported) + cancel_without_code(store, context.hosting.snapshots)
    for name, why in history.problems.items():
        notes.append(problem(name, f"its records were not read, so run this again: {why}"))
    return notes
