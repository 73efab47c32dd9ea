"""`attach`: make a cluster this project's, and rebuild what this machine has lost of it."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from clustertool.errors import ClusterToolError, DamagedStateError, InputError
from clustertool.model.node import Node
from clustertool.model.outcomes import Attached
from clustertool.model.text import counted, problem
from clustertool.nodes.access import Access, OverSsh, call
from clustertool.nodes.agent import PATIENCE_S
from clustertool.providers.context import Control
from clustertool.providers.hosts.discovery import NO_ID, Namesake, find_namesakes, on_each
from clustertool.providers.hosts.rebuild_store import read_history, take_in
from clustertool.providers.local.direct import all_nodes
from clustertool.store import backup, schema
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of, project_folder
from clustertool.store.ownership import other_owner
from clustertool.store.records import Store, opened
from clustertool.supervisor import protocol as r
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.offline import cancel_the_rest, cancel_waiting


def take_from_folder(control: Control) -> Attached | None:
    """If the cluster here belongs to another folder, it is this one's from now on."""
    try:
        if not other_owner(control.state.read(), control.config):
            return None
    except DamagedStateError:
        return None
    with control.state.locked():
        known = control.state.read_or_create(control.config)
        before = known.origin or origin_of(known.config)
        control.state.write(_relocated(known, control))
    state = "running" if known.launched else "stopped"
    notes = [f"It no longer belongs to {before.folder}."]
    return Attached(
        known.id, str(before), "", state, len(known.nodes) * known.launched, notes=notes
    )


def _relocated(known: Deployment, control: Control) -> Deployment:
    """Files that lay in the project, such as an SSH key, have come along."""
    config, old = control.config, Path(known.config.file or known.config.workdir).parent

    def moved(path: str | None) -> str | None:
        if path and Path(path).is_relative_to(old):
            new = Path(project_folder(config), Path(path).relative_to(old))
            return str(new) if new.exists() else path
        return path

    def node(one: Node) -> Node:
        target = replace(one.target, key=moved(one.target.key), config=moved(one.target.config))
        return one if known.config.provider == "local" else replace(one, target=target)

    ssh = known.config.ssh
    ssh = replace(ssh, key=moved(ssh.key), config=moved(ssh.config))
    return replace(
        known,
        config=replace(known.config, file=config.file, workdir=config.workdir, ssh=ssh),
        nodes=list(map(node, known.nodes)),
        former=list(map(node, known.former)),
        origin=origin_of(config),
    )


def attach(control: Control, cluster_id: str | None) -> Attached:
    """On `local`, `ssh` and `slurm`. It is safe to repeat."""
    known = _readable(control)
    is_intact = known and cluster_id in (None, known.id) and _is_whole(control)
    if is_intact and (moved := take_from_folder(control)):
        if control.is_launched:
            control.hosting.client.tell(r.Configure())  # which tells the nodes
        return moved
    with control.state.locked():
        known = _readable(control)
        if known:
            control.check_provider()
        nodes, access = _nodes_of(control, known)
        found, problems = find_namesakes(control.config, access)
        _check_answered(control, nodes, problems)
        chosen = _choose(control, known, found, cluster_id)
        supervisor_daemon(control.state).stop()  # its trials run on, and the next one adopts them
        dropped = _drop_refused(control) if _id_in_store(control) not in (None, chosen.id) else []
        deployment, notes = _bind(control, known, chosen, nodes)
        notes += dropped + _mend_store(control, deployment)
        access = [node for node in access if node.name not in problems]
        with opened(control.state.store) as store:
            notes += _catch_up(control, store, deployment, chosen, access)
        backup.back_up(control.state)
        record = msgspec.to_builtins(deployment.record_for_nodes(control.state))
        _, refusals = on_each(
            control.config,
            access,
            lambda node: call(node, chosen.id, "take_over", PATIENCE_S, record=record),
        )
        notes += [problem(node, why) for node, why in (problems | refusals).items()]
    if deployment.launched:
        control.nodes()  # brings back a `local` server that has died
        control.hosting.client.tell(r.Configure())
    elif chosen.running_on:
        notes.append("To go on: fab launch. To stop it: fab shutdown")
    is_running = bool(deployment.launched or chosen.running_on)
    owner = str(chosen.record.origin) if chosen.record else "unknown origin"
    state = "running" if is_running else "stopped"
    return Attached(chosen.id, owner, "", state, len(deployment.nodes) * is_running, notes=notes)


def _readable(control: Control) -> Deployment | None:
    """None also for one that was only looked at: its id means nothing."""
    with contextlib.suppress(DamagedStateError):
        known = control.state.read()
        return known if known and (known.origin or known.launched or known.code) else None
    return None


def _is_whole(control: Control) -> bool:
    try:
        with opened(control.state.store) as store:
            store.verify()
            store.scheduler_state(0)
            for sweep in store.sweeps():  # SQLite does not look inside a record
                for result in store.results(sweep.name):
                    store.curve(sweep.name, result)
    except DamagedStateError:
        return False
    return True


def _nodes_of(control: Control, known: Deployment | None) -> tuple[list[Node], Sequence[Access]]:
    """Those of the cluster file, and the way to all that may have records."""
    nodes = control.provider.plan(None)
    if control.config.provider == "local":
        return nodes, all_nodes(control.state)
    stored = known.former + known.nodes if known else []
    every = {node.name: node for node in stored + nodes}.values()
    deployment = Deployment(id=NO_ID, config=control.config)
    return nodes, [OverSsh(control.pool, deployment, node, bool(known)) for node in every]


def _check_answered(control: Control, nodes: list[Node], problems: dict[str, str]) -> None:
    """Or the trials that finished on a silent node would be run again."""
    if silent := [problem(n.name, problems[n.name]) for n in nodes if n.name in problems]:
        advice = f"If a node is gone for good, take it out of {control.config.file}."
        raise ClusterToolError("\n".join([*silent, f"Nothing was changed. {advice}"]))


def _choose(
    control: Control, known: Deployment | None, found: list[Namesake], cluster_id: str | None
) -> Namesake:
    name, origin, stored = control.config.name, origin_of(control.config), _id_in_store(control)
    here = known.id if known else stored
    if here and here not in {one.id for one in found}:
        found = [*found, Namesake(here)]  # its storage was deleted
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
    if is_replaced and not (known and _was_refused(control, known, found, fitting[0])):
        raise InputError(
            f"This machine has another `{name}` (id {here}), whose results would be replaced. "
            "Attach under another CLUSTERTOOL_HOME."
        )
    return fitting[0]


def _was_refused(
    control: Control, known: Deployment, found: list[Namesake], chosen: Namesake
) -> bool:
    """It was launched after the state was lost, and no node let it in beside the `chosen` one."""
    was_let_in = any(one.record for one in found if one.id == known.id)
    if was_let_in or not chosen.is_ours(origin_of(control.config), None):
        return False
    with opened(control.state.store) as store:
        return not any(store.attempts(sweep.name) for sweep in store.sweeps())


def _drop_refused(control: Control) -> list[str]:
    with opened(control.state.store) as store:
        names = ", ".join(sweep.name for sweep in store.sweeps())
    control.state.backup.unlink(missing_ok=True)
    schema.set_aside(control.state.store)
    return [f"Nothing began of what was submitted after the state was lost. Run it again: {names}"]


def _id_in_store(control: Control) -> str | None:
    for path in (control.state.store, control.state.backup):
        with contextlib.suppress(DamagedStateError), opened(path) as store:
            for sweep in store.sweeps():
                return sweep.storage.rpartition("-")[2]
    return None


def _bind(
    control: Control, known: Deployment | None, chosen: Namesake, nodes: list[Node]
) -> tuple[Deployment, list[str]]:
    notes = []
    try:
        control.state.read()
    except DamagedStateError:
        notes.append(f"The damaged file is kept as {control.state.set_aside()}")
    if known and known.id == chosen.id:
        deployment = _relocated(known, control)
    else:
        origin = origin_of(control.config)
        deployment = Deployment(id=chosen.id, config=control.config, nodes=nodes, origin=origin)
    theirs = chosen.record.takeovers if chosen.record else 0
    deployment.takeovers = max(deployment.takeovers, theirs) + 1
    control.state.write(deployment)
    return deployment, notes


def _mend_store(control: Control, deployment: Deployment) -> list[str]:
    state, notes = control.state, []
    if not (state.store.exists() and _is_whole(control)):
        if aside := schema.set_aside(state.store):
            notes.append(f"The damaged store is kept as {aside}")
        if backup.restore(state):
            notes.append("The store was restored from its backup.")
        Store(state.store).close()
    return notes


def _catch_up(
    control: Control,
    store: Store,
    deployment: Deployment,
    chosen: Namesake,
    access: Sequence[Access],
) -> list[str]:
    history = read_history(store, deployment, access)
    taken = take_in(store, history)
    for node in access:
        store.mark_reached(node.name)
    if not (deployment.launched or chosen.running_on):
        cancel_the_rest(store)
    for sweep in store.sweeps():
        if not control.hosting.snapshots.is_whole(sweep.code):  # running it again brings the code
            cancel_waiting(store, sweep.name)
    notes = [f"Took in {counted(taken.attempts, 'attempt')} from the nodes' records."]
    for name in taken.sweeps:
        notes.append(
            f"Only the nodes knew {name}, so its trials that had not begun are missing. "
            "Run the sweep again to queue them."
        )
    for name in taken.unknown:
        notes.append(
            f"The nodes have files of {name}, but no record of the sweep. "
            "Run it again, unchanged: a node takes in the results that it has."
        )
    for name, why in history.problems.items():
        notes.append(problem(name, f"its records were not read, so run this again: {why}"))
    return notes
