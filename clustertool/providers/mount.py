"""The check that ends a launch: the nodes that we mounted the storage on do share it."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from clustertool.model.node import Node
from clustertool.model.readiness import Readiness
from clustertool.nodes import nfs
from clustertool.providers.context import Context


def with_sharing_checked(
    context: Context, nodes: list[Readiness], running: Callable[[], list[Node]]
) -> list[Readiness]:
    if not (context.config.nfs or context.config.file_system):
        return nodes
    ready = {node.node for node in nodes if node.ready}
    checked = [node for node in running() if node.name in ready]
    problems = nfs.check_sharing(context.node_group(), context.deployment(), checked)
    return [
        replace(n, stage=problems[n.node], ready=False) if n.node in problems else n for n in nodes
    ]
