"""Make the cluster match its file."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

import msgspec

from clustertool.errors import InputError
from clustertool.model.node import Node
from clustertool.model.outcomes import LaunchPlan
from clustertool.model.readiness import Readiness
from clustertool.nodes.ship.data_versions import list_without_keys
from clustertool.nodes.ship.workdir import Entry, left_at_home, list_workdir
from clustertool.providers.context import POLL_S, Control
from clustertool.providers.mount import with_sharing_checked
from clustertool.providers.slurm import try_a_job
from clustertool.supervisor import protocol as r

OnReadiness = Callable[[Readiness], None]


def check_inputs(control: Control) -> list[Entry]:
    """All that can be refused before anything starts. Returns the files to ship."""
    config = control.config
    control.check_provider()
    _check_no_orphans(control)
    for name in config.secrets:
        if name not in control.hosting.secrets():
            raise InputError(f"{config.file}: `secrets` names {name}, which is not set. Export it.")
    for data in config.data:
        # A running cluster on `aws` has its copy, and a colleague may have no other.
        is_needed = data.is_here and not (config.cloud and control.is_launched)
        if is_needed and not os.path.exists(data.source):
            raise InputError(
                f"{data.where}: {data.source} does not exist on this machine. "
                "For a folder on the nodes, write node:/folder."
            )
        if is_needed and config.provider != "local" and not control.is_launched:
            list_without_keys(data, config)  # as each upload does, but before anything is rented
    files = list_workdir(config)
    for link in (entry for entry in files if entry.kind == "link"):
        for data in config.data:
            if data.path.startswith(f"{link.path}/"):
                raise InputError(
                    f"{data.where}: `{data.path}` lies behind the link `{link.path}` in the "
                    "workdir. Name that link in .gitignore, or give another path."
                )
    return files


def _check_no_orphans(control: Control) -> None:
    """Other nodes refuse a second cluster by their records. On `local`, those go with our state."""
    if control.config.provider != "local" or _was_launched(control):
        return
    from clustertool.providers.local.direct import busy_nodes

    if busy_nodes(control.state) and not _was_launched(control):  # as by a command beside this one
        raise InputError(
            f"`{control.config.name}` still runs, but its state in {control.state.path} is lost. "
            "Stop it first: fab shutdown"
        )


def _was_launched(control: Control) -> bool:
    known = control.state.read()
    return bool(known and (known.origin or known.launched or known.code))


def plan_launch(control: Control, workers: int | None) -> LaunchPlan:
    entries = check_inputs(control)
    files = [entry for entry in entries if entry.kind != "folder"]
    wanted = [node.name for node in control.provider.plan(workers)]
    known = control.state.read()
    present = [node.name for node in known.nodes] if known and known.launched else []
    removed = [name for name in present if name not in wanted]
    with control.store() as store:
        moved = sum(not set(attempt.nodes).isdisjoint(removed) for attempt in store.running())
    added = [name for name in wanted if name not in present]
    size, notes = sum(file.size for file in files), left_at_home(control.config, entries)
    return LaunchPlan(wanted, added, removed, moved, len(files), size, notes=notes)


def launch(control: Control, workers: int | None, on_change: OnReadiness) -> list[Readiness]:
    files = check_inputs(control)
    control.provider.plan(workers)
    with control.state.locked():
        code = control.hosting.snapshots.take(control.config, files, None)
        deployment = control.hosting.next_deployment(code, None, update_data=True)
        leaving = control.deploy(deployment, control.provider.create(workers), keeps_agents=False)
    problems = _retire(control, leaving)
    log_in_where_needed(control)
    nodes = _wait_for_nodes(control, lambda node: node.settled, on_change)
    if control.config.slurm and nodes[0].ready:
        is_taken, words = try_a_job(control.config, control.node_group().agent(control.nodes()[0]))
        if not is_taken:
            return [msgspec.structs.replace(nodes[0], stage=words, ready=False)]
    return with_sharing_checked(control, nodes) + problems


def log_in_where_needed(control: Control) -> None:
    """The supervisor cannot prompt, so we log in here and hand it what the user typed."""
    if not control.pool.keyring.can_ask or control.config.cloud:
        return
    settled = _wait_for_nodes(control, lambda node: node.settled or node.connected, lambda _: None)
    refused = {node.node for node in settled if node.needs_login}
    if refused:
        group = control.node_group()
        nodes = [node for node in control.deployment().nodes if node.name in refused]
        if any(result.value for result in group.each(nodes, group.link)):
            control.hosting.client.tell(r.Configure())


def _retire(control: Control, leaving: list[Node]) -> list[Readiness]:
    """Stop what runs on nodes that have left. One that cannot be reached is left to `shutdown`."""
    with control.store() as store:
        leaving = [node for node in leaving if node.name in store.reached()]
    if not leaving:
        return []
    names = {node.name for node in leaving}
    control.wait_until_stopped(lambda attempt: not set(attempt.nodes).isdisjoint(names))
    control.hosting.client.tell(r.Configure())  # now it lets go of them
    with control.provider.visit(leaving) as nodes:
        problems = control.clean(nodes, [])
    return [
        Readiness(name, f"removed; `shutdown` will try to clean it: {problem}", removed=True)
        for name, problem in problems.items()
    ]


def _wait_for_nodes(
    control: Control, is_done: Callable[[Readiness], bool], on_change: OnReadiness
) -> list[Readiness]:
    """Each step of a node has a deadline of its own, so this wait ends."""
    stages: dict[str, str] = {}
    done: dict[str, Readiness] = {}
    while True:
        nodes = control.hosting.client.ask(r.GetNodes(), list[Readiness])
        for node in nodes:
            if node.node not in done and stages.get(node.node) != node.stage:
                stages[node.node] = node.stage
                on_change(node)
            if is_done(node):
                done.setdefault(node.node, node)
        if all(node.node in done for node in nodes):
            return [node if is_done(node) else done[node.node] for node in nodes]
        time.sleep(POLL_S)
