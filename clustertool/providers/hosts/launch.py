"""Make the cluster match its file."""

from __future__ import annotations

import time
from collections.abc import Callable

from msgspec.structs import replace

from clustertool.model.node import Node
from clustertool.model.outcomes import LaunchPlan
from clustertool.model.readiness import Readiness, SetUpStep
from clustertool.model.sweeps import Code
from clustertool.model.text import problem
from clustertool.nodes.cluster_key.key import ClusterKey
from clustertool.nodes.ship.workdir import unshipped_notice
from clustertool.providers.base import OnReadiness
from clustertool.providers.context import POLL_S, Context
from clustertool.providers.hosts import placement
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.clean import clean_nodes
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.join import find_supervisor
from clustertool.providers.mount import with_sharing_checked
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of
from clustertool.store.ownership import check_owner
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting.protocol import NotDeployedError
from clustertool.util.progress import progress


def plan_launch(provider: HostSet, workers: int | None) -> LaunchPlan:
    context = provider.context
    is_silent = find_supervisor(context, lambda: provider.plan_nodes(workers))
    entries = provider.check_inputs()
    files = [entry for entry in entries if entry.kind != "folder"]
    wanted = [node.name for node in provider.plan_nodes(workers)]
    known = context.state.read()
    present = [node.name for node in known.nodes] if known and known.launched else []
    removed = [name for name in present if name not in wanted]
    with context.store() as store:
        moved = sum(not set(attempt.nodes).isdisjoint(removed) for attempt in store.running())
    added = [name for name in wanted if name not in present]
    size, notes = sum(file.size for file in files), unshipped_notice(context.config, entries)
    notes += _planned_move(context, removed, is_silent)
    return LaunchPlan(wanted, added, removed, moved, len(files), size, notes=notes)


def launch(provider: HostSet, workers: int | None, on_change: OnReadiness) -> list[Readiness]:
    context = provider.context
    find_supervisor(context, lambda: provider.plan_nodes(workers))
    files = provider.check_inputs()
    provider.plan_nodes(workers)
    with context.state.locked():
        code = context.hosting.snapshots.take(context.config, files, None)
        wanted = provider.create_nodes(workers)

        def report(text: str) -> None:
            step = SetUpStep("upload", text, is_percentage="%" in text)
            on_change(Readiness(wanted[0].name, text, settled=False, step=step))

        check_owner(context.state.read(), context.config)  # again, now that we hold the lock
        barred = placement.place_supervisor(context, wanted, report)
        deployment = context.hosting.next_deployment(code, None, update_data=True)
        leaving = _deploy(context, deployment, wanted, keeps_agents=False, report=report)
        _note_secrets(context)
    problems = _retire(provider, leaving)
    log_in_where_needed(context)
    nodes = _wait_for_nodes(context, lambda node: node.settled, on_change)
    # The master knows only that it was refused, and we know why.
    nodes = [n if n.ready else replace(n, stage=barred.get(n.node, n.stage)) for n in nodes]
    nodes[0] = replace(nodes[0], notes=tuple(provider.launch_notes()))
    return with_sharing_checked(context, nodes, provider.nodes) + problems


def prepare_for_work(provider: HostSet, code: Code) -> Deployment:
    context = provider.context
    is_served = not context.master or context.on_master.runs_this_code()
    failure = None if is_served else context.hosting.refresh()  # it may have shut itself down
    if failure and not isinstance(failure, NotDeployedError):
        raise failure
    known = context.state.read()
    check_owner(known, context.config)  # again, now that we hold the lock
    nodes = provider.nodes() or provider.create_nodes(None)
    names = {node.name for node in nodes}
    earlier = known.nodes if known and known.launched else []
    nodes = nodes + [node for node in earlier if node.name not in names]
    doing = progress.doing
    barred = _prepare_supervisor(context, nodes, is_served)
    if progress.doing != doing:
        progress.begin(doing)
    context.notes += [problem(name, why) for name, why in barred.items()]
    if context.master and isinstance(context.hosting.refresh(), NotDeployedError):
        deployment = context.hosting.next_deployment(code, None, update_data=True)
    else:
        deployment = context.hosting.deployment_for_work(code)
    _deploy(context, deployment, nodes, keeps_agents=True, report=progress.begin)
    if not (known and known.launched):
        _note_secrets(context)
    return deployment


def unapplied_move(context: HostsContext) -> str:
    if not (move := _wanted_move(context)):
        return ""
    return f"The supervisor still runs on {move[0]}. To move it to {move[1]}: fab launch"


def _planned_move(context: HostsContext, removed: list[str], is_silent: bool) -> list[str]:
    if not (move := _wanted_move(context)):
        return []
    if is_silent and move[0] in removed:
        return [
            f"{move[0]} has the supervisor, but does not answer and is no longer listed. It is "
            f"taken to be gone for good, and the supervisor starts anew on {move[1]}."
        ]
    return [f"The supervisor moves from {move[0]} to {move[1]}."]


def _wanted_move(context: HostsContext) -> tuple[str, str] | None:
    """From where to where, if the file wants the supervisor elsewhere."""
    master, config, here = context.master, context.config, "this machine"
    now = master.name if master else here
    wanted = config.hosts[0].name if config.supervisor == "master" else here
    return (now, wanted) if context.is_launched and now != wanted else None


def _prepare_supervisor(
    context: HostsContext, nodes: list[Node], is_served: bool
) -> dict[str, str]:
    """A running cluster keeps it where it is. Returns why a master cannot use a node, by name."""
    if not context.is_launched:
        return placement.place_supervisor(context, nodes, progress.begin)
    if not context.master:
        return {}
    master = next((n for n in nodes if n.name == context.master.name), context.master)
    if not is_served:
        return placement.hand_over(context, master, nodes, progress.begin)
    is_changed = [n.target for n in nodes] != [n.target for n in context.deployment().nodes]
    if is_changed or any(node.needs_login for node in context.hosting.client.ask(r.GetNodes())):
        return placement.authorize(context, master, nodes)
    return {}


def _note_secrets(context: HostsContext) -> None:
    if (master := context.master) and (path := context.on_master.secrets_path):
        context.notes.append(
            f"To outlast a reboot, the secrets are kept in {path} on {master.name}, which only "
            "you can read. `shutdown` deletes it."
        )


def _deploy(
    context: HostsContext,
    deployment: Deployment,
    nodes: list[Node],
    keeps_agents: bool,
    report: placement.Report,
) -> list[Node]:
    """Returns the nodes that are no longer wanted."""
    old = context.state.read_or_create(context.config)
    names = {node.name for node in nodes}
    earlier = old.former + old.nodes if old.config.provider == context.config.provider else []
    former = {node.name: node for node in earlier if node.name not in names}
    deployment = replace(
        deployment, nodes=nodes, former=list(former.values()), origin=origin_of(context.config)
    )
    if (master := context.master) and deployment.data:  # as `deploy` would, but not in silence
        with placement.errors_from(master):
            context.on_master.send_files(deployment, report)
    context.hosting.deploy(deployment, keeps_agents)
    return [node for node in old.nodes if node.name in former] if old.launched else []


def log_in_where_needed(context: HostsContext) -> None:
    if context.master or not context.pool.keyring.can_ask:  # a master has a key of its own
        return
    settled = _wait_for_nodes(context, lambda node: node.settled or node.connected, lambda _: None)
    refused = {node.node for node in settled if node.needs_login}
    if refused:
        group = context.node_group()
        nodes = [node for node in context.deployment().nodes if node.name in refused]
        if any(result.value for result in group.each(nodes, group.link)):
            context.hosting.client.ask(r.Configure())


def _retire(provider: HostSet, leaving: list[Node]) -> list[Readiness]:
    """Stop what runs on nodes that have left. One that cannot be reached is left to `shutdown`."""
    context = provider.context
    with context.store() as store:  # a replica does not know which nodes the master has reached
        leaving = [node for node in leaving if context.master or node.name in store.reached()]
    if not leaving:
        return []
    names = {node.name for node in leaving}
    context.wait_until_stopped(lambda attempt: not set(attempt.nodes).isdisjoint(names))
    context.hosting.client.ask(r.Configure())  # now it lets go of them
    with provider.serving(leaving) as nodes:
        problems = clean_nodes(context, nodes)
    if master := context.master:
        keyed = ClusterKey(context.pool, context.deployment(), master).remove_nodes(leaving)
        with context.store() as store:
            for name in keyed.keys() - problems.keys():
                store.mark_reached(name)
            problems = {n: why for n, why in (keyed | problems).items() if n in store.reached()}
    gone = {node.name for node in context.deployment().former_masters}  # as the notes have said
    return [
        Readiness(name, f"removed; `shutdown` will try to clean it: {why}", removed=True)
        for name, why in problems.items()
        if name not in gone
    ]


def _wait_for_nodes(
    context: Context, is_done: Callable[[Readiness], bool], on_change: OnReadiness
) -> list[Readiness]:
    """Each step of a node has a deadline of its own, so this wait ends."""
    stages: dict[str, str] = {}
    done: dict[str, Readiness] = {}
    while True:
        nodes = context.hosting.client.ask(r.GetNodes())
        for node in nodes:
            if node.node not in done and stages.get(node.node) != node.stage:
                stages[node.node] = node.stage
                on_change(node)
            if is_done(node):
                done.setdefault(node.node, node)
        if all(node.node in done for node in nodes):
            return [node if is_done(node) else done[node.node] for node in nodes]
        time.sleep(POLL_S)
