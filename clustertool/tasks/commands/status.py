"""Commands that show what the nodes and sweeps are doing."""

from __future__ import annotations

import importlib
import sys
import threading
from typing import TYPE_CHECKING

from clustertool.errors import InputError
from clustertool.model.text import plain, problem
from clustertool.tasks.commands.nodes import note_released
from clustertool.tasks.decorator import command
from clustertool.tasks.flags import or_all
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import note, tell

if TYPE_CHECKING:
    from clustertool.model.node import NodeStatus


@command()
def list_running_instances(run: Invocation, hosts: str | None = None, json: bool = False) -> bool:
    """List the nodes, each as idle, busy or unreachable."""
    _print_nodes(run, run.cluster.nodes(or_all(hosts)), json)
    note_released(run, hosts)
    return True


@command()
def list_idle_instances(run: Invocation, hosts: str | None = None, json: bool = False) -> bool:
    """List the nodes on which nobody trains or computes, by looking at their processes."""
    run.cluster.require("list-idle-instances")
    nodes = run.cluster.nodes(or_all(hosts))
    idle = [node for node in nodes if node.state == "idle"]
    if nodes and not idle and not json:
        tell("No node is idle. To see why: fab status")
    else:
        _print_nodes(run, idle, json)
    for node in nodes:
        if node.state == "unreachable":
            note(problem(node.name, f"unreachable: {node.error}"))
    return True


@command(
    name="Only this sweep. Default: the unfinished ones and the latest.",
    watch="Keep a live view until Ctrl-C; without a terminal, print it until the sweeps end.",
    again="Begin with the last news once more, and with all that has happened since.",
)
def status(
    run: Invocation,
    name: str | None = None,
    json: bool = False,
    watch: bool = False,
    again: bool = False,
) -> bool:
    """Show what happened since you last looked, the nodes, and the sweeps' progress."""
    if watch and (json or again):
        other = "--json" if json else "--again"
        raise InputError(f"--watch and {other} are both given. Keep one of them.")
    cluster = run.cluster
    if watch:
        from clustertool.tasks.terminal import live_view

        live_view.watch(cluster, None if name is None else run.sweep(name).name, sys.stdout)
        return True
    # Slow to import, so that happens while the nodes are inspected.
    threading.Thread(target=importlib.import_module, args=["tabulate"]).start()
    found = cluster.status(None if name is None else run.sweep(name), again=again)

    from clustertool.report.status import cluster_json, cluster_text
    from clustertool.report.sweeps import stale_text

    if found.cost_error:
        note(plain(found.cost_error))
    if json:
        print(cluster_json(found))
    else:
        tell(cluster_text(found, cluster.capabilities))
    if found.stale:
        note(stale_text(found.stale))
    # Only now that it is printed, and never for a script that polls.
    if not (json or again or cluster.mark_seen(found.news)) and found.news:
        note("The state folder cannot be written, so this news will be shown again.")
    return True


def _print_nodes(run: Invocation, nodes: list[NodeStatus], as_json: bool) -> None:
    from clustertool.report.nodes import node_table
    from clustertool.results.export import to_json

    if as_json:
        print(to_json(nodes))
    elif nodes:
        print(node_table(nodes))
    else:
        tell(f"`{run.cluster.name}` has no nodes. To start them: fab launch")
