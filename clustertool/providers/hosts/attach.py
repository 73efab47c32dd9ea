"""`attach`: make a cluster this project's, and rebuild what this machine has lost of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from clustertool.errors import ClusterToolError, DamagedStateError, InputError
from clustertool.model.node import Node
from clustertool.model.outcomes import Attached
from clustertool.model.text import counted, problem
from clustertool.nodes.access import Access, call
from clustertool.nodes.agent import PATIENCE_S
from clustertool.nodes.protocol import TakeOver
from clustertool.providers.context import Context
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.discovery import SeenCluster, find_clusters, on_each
from clustertool.providers.hosts.rebuild_store import import_history, read_history
from clustertool.providers.relocate import relocated, take_from_folder
from clustertool.store import backup, schema
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of
from clustertool.store.records import Store, opened
from clustertool.supervisor import protocol as r
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.notify.restored import settle_restored
from clustertool.supervisor.offline import cancel_the_rest, cancel_waiting


def attach(provider: HostSet, cluster_id: str | None) -> Attached:
    """It is safe to repeat."""
    context = provider.context
    known = _launched_state(context)
    is_intact = known and cluster_id in (None, known.id) and _is_store_intact(context)
    if is_intact and (moved := take_from_folder(context)):
        if context.is_launched:
            context.hosting.client.ask(r.Configure())  # which tells the nodes
        return moved
    with context.state.locked():
        known = _launched_state(context)
        if known:
            context.check_provider()
        nodes, access = _nodes_of(provider, known)
        found, problems = find_clusters(context.config, access)
        _check_answered(context, nodes, problems)
        chosen = _choose(context, known, found, cluster_id)
        supervisor_daemon(context.state).stop()  # its trials run on, and the next one adopts them
        dropped = _drop_refused(context) if _id_in_store(context) not in (None, chosen.id) else []
        deployment, notes = _bind(context, known, chosen, nodes)
        notes += dropped + _repair_store(context, deployment)
        access = [node for node in access if node.name not in problems]
        with opened(context.state.store) as store:
            notes += _catch_up(context, store, deployment, chosen, access)
        backup.back_up(context.state)
        take_over = TakeOver(deployment.record_for_nodes(context.state))
        _, refusals = on_each(
            context.config,
            access,
            lambda node: call(node, chosen.id, take_over, PATIENCE_S),
        )
        notes += [problem(node, why) for node, why in (problems | refusals).items()]
    if deployment.launched:
        provider.nodes()  # brings back a server of ours that has died
        context.hosting.client.ask(r.Configure())
    elif chosen.running_on:
        notes.append("To go on: fab launch. To stop it: fab shutdown")
    is_running = bool(deployment.launched or chosen.running_on)
    owner = str(chosen.record.origin) if chosen.record else "unknown origin"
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


def _check_answered(context: Context, nodes: list[Node], problems: dict[str, str]) -> None:
    """Or the trials that finished on a silent node would be run again."""
    if silent := [problem(n.name, problems[n.name]) for n in nodes if n.name in problems]:
        advice = f"If a node is gone for good, take it out of {context.config.file}."
        raise ClusterToolError("\n".join([*silent, f"Nothing was changed. {advice}"]))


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
    notes = []
    try:
        context.state.read()
    except DamagedStateError:
        notes.append(f"The damaged file is kept as {context.state.set_aside()}")
    if known and known.id == chosen.id:
        deployment = relocated(known, context)
    else:
        origin = origin_of(context.config)
        deployment = Deployment(id=chosen.id, config=context.config, nodes=nodes, origin=origin)
    theirs = chosen.record.takeovers if chosen.record else 0
    deployment.takeovers = max(deployment.takeovers, theirs) + 1
    context.state.write(deployment)
    return deployment, notes


def _repair_store(context: Context, deployment: Deployment) -> list[str]:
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
    settle_restored(store)
    for node in access:
        store.mark_reached(node.name)
    if not (deployment.launched or chosen.running_on):
        cancel_the_rest(store)
    for sweep in store.sweeps():
        if not context.hosting.snapshots.is_whole(sweep.code):  # running it again brings the code
            cancel_waiting(store, sweep.name)
    notes = [f"Took in {counted(imported.attempts, 'attempt')} from the nodes' records."]
    for name in imported.sweeps:
        notes.append(
            f"Only the nodes knew {name}, so its trials that had not begun are missing. "
            "Run the sweep again to queue them."
        )
    for name in imported.unknown:
        notes.append(
            f"The nodes have files of {name}, but no record of the sweep. "
            "Run it again, unchanged: a node takes in the results that it has."
        )
    for name, why in history.problems.items():
        notes.append(problem(name, f"its records were not read, so run this again: {why}"))
    return notes
