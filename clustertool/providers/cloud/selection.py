"""`--hosts` on a cluster whose workers come and go. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from clustertool.errors import ClusterToolError
from clustertool.model.host_ranges import fold, names_in
from clustertool.model.node import Node, NodeStatus
from clustertool.model.ssh_target import Target
from clustertool.nodes.selection import Hosts, select

Inspect = Callable[[], list[NodeStatus]]


def words_of(hosts: Hosts) -> tuple[str, ...]:
    return tuple(names_in(hosts if isinstance(hosts, str) else ",".join(hosts)))


def select_with_absent(
    words: tuple[str, ...], nodes: list[Node], absent: Iterable[str], inspect: Inspect
) -> tuple[list[Node], list[str]]:
    """The chosen nodes, and the chosen workers that have no machine now. Those count as idle."""
    present = {node.name for node in nodes}
    others = [
        Node(name=name, role="worker", rank=0, address="", target=Target(""))
        for name in absent
        if name not in present
    ]
    idle = [NodeStatus(name=n.name, role=n.role, address="", state="idle") for n in others]
    chosen = select(words, nodes + others, lambda: inspect() + idle)
    return (
        [node for node in chosen if node.name in present],
        [node.name for node in chosen if node.name not in present],
    )


def select_present(
    words: tuple[str, ...], nodes: list[Node], released: list[str], inspect: Inspect
) -> list[Node]:
    """A group leaves released workers out. One that is named is an error."""
    chosen, gone = select_with_absent(words, nodes, released, inspect)
    if named := [name for name in gone if name in words or not chosen]:
        raise ClusterToolError(
            f"{fold(named)}: given back, for lack of work. To bring the workers back: fab launch"
        )
    return chosen
