"""Take a cluster off nodes that stay."""

from __future__ import annotations

from clustertool.model.node import Node
from clustertool.model.node_results import problem_of
from clustertool.providers.context import Context


def clean_nodes(
    context: Context, nodes: list[Node], delete: list[str] | None = None
) -> dict[str, str]:
    """Stop all that the cluster runs on them, and record it. Returns the problems, by node."""
    group = context.node_group()
    problems = {result.node: problem_of(result) for result in group.clean(nodes, [])}
    if delete:  # only now, because nodes may share the folders that their processes write in
        stopped = [node for node in nodes if not problems[node.name]]
        problems |= {one.node: problem_of(one) for one in group.clean(stopped, delete)}
    with context.store() as store:
        for name in [name for name, problem in problems.items() if not problem]:
            store.mark_cleaned(name)
    return {name: problem for name, problem in problems.items() if problem}
