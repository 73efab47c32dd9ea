"""Make the cluster match its file."""

from __future__ import annotations

import time
from collections.abc import Callable

import msgspec

from clustertool.model.node import Node
from clustertool.model.outcomes import LaunchPlan
from clustertool.model.readiness import Readiness
from clustertool.model.sweeps import Code
from clustertool.nodes.ship.workdir import unshipped_notice
from clustertool.providers.base import OnReadiness
from clustertool.providers.context import POLL_S, Context
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.clean import clean_nodes
from clustertool.providers.mount import with_sharing_checked
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of
from clustertool.store.ownership import check_owner
from clustertool.supervisor import protocol as r


def plan_launch(provider: HostSet, workers: int | None) -> LaunchPlan:
    context = provider.context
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
    return LaunchPlan(wanted, added, removed, moved, len(files), size, notes=notes)


def launch(provider: HostSet, workers: int | None, on_change: OnReadiness) -> list[Readiness]:
    context = provider.context
    files = provider.check_inputs()
    provider.plan_nodes(workers)
    with context.state.locked():
        code = context.hosting.snapshots.take(context.config, files, None)
        deployment = context.hosting.next_deployment(code, None, update_data=True)
        leaving = _deploy(context, deployment, provider.create_nodes(workers), keeps_agents=False)
    problems = _retire(provider, leaving)
    log_in_where_needed(context)
    nodes = _wait_for_nodes(context, lambda node: node.settled, on_change)
    return with_sharing_checked(context, nodes, provider.nodes) + problems


def prepare_for_work(provider: HostSet, code: Code) -> Deployment:
    context = provider.context
    known, deployment = context.state.read(), context.hosting.deployment_for_work(code)
    nodes = provider.nodes() or provider.create_nodes(None)
    names = {node.name for node in nodes}
    earlier = known.nodes if known and known.launched else []
    nodes = nodes + [node for node in earlier if node.name not in names]
    _deploy(context, deployment, nodes, keeps_agents=True)
    return deployment


def _deploy(
    context: Context, deployment: Deployment, nodes: list[Node], keeps_agents: bool
) -> list[Node]:
    """Returns the nodes that are no longer wanted."""
    old = context.state.read_or_create(context.config)
    check_owner(old, context.config)  # again, now that we hold the lock
    names = {node.name for node in nodes}
    earlier = old.former + old.nodes if old.config.provider == context.config.provider else []
    former = {node.name: node for node in earlier if node.name not in names}
    deployment = msgspec.structs.replace(
        deployment, nodes=nodes, former=list(former.values()), origin=origin_of(context.config)
    )
    context.hosting.deploy(deployment, keeps_agents)
    return [node for node in old.nodes if node.name in former] if old.launched else []


def log_in_where_needed(context: Context) -> None:
    if not context.pool.keyring.can_ask:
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
    with context.store() as store:
        leaving = [node for node in leaving if node.name in store.reached()]
    if not leaving:
        return []
    names = {node.name for node in leaving}
    context.wait_until_stopped(lambda attempt: not set(attempt.nodes).isdisjoint(names))
    context.hosting.client.ask(r.Configure())  # now it lets go of them
    with provider.serving(leaving) as nodes:
        problems = clean_nodes(context, nodes)
    return [
        Readiness(name, f"removed; `shutdown` will try to clean it: {problem}", removed=True)
        for name, problem in problems.items()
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
