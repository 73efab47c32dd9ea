"""`--hosts`. An unknown or empty selection is an error, never "all"."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from clustertool.errors import InputError, suggest
from clustertool.model.host_ranges import fold, names_in
from clustertool.model.node import Node, NodeStatus

Hosts = str | Iterable[str]

STATES = ("idle", "busy")


def select(
    hosts: Hosts, nodes: list[Node], inspect: Callable[[], list[NodeStatus]] | None
) -> list[Node]:
    """In the cluster's order. `inspect` is called only for `idle` and `busy`.

    Without it, the names are only checked, and either word may stand for any node.
    """
    text = hosts if isinstance(hosts, str) else ",".join(hosts)
    words = names_in(text)
    if not words:
        raise InputError("--hosts is empty. Name nodes, or write --hosts all.")
    names = {node.name for node in nodes}
    states = {word for word in words if word in STATES and word not in names}
    chosen = set[str]()
    for word in words:
        if word not in states:
            chosen |= {word} if word in names else _named(word, nodes)
    if states:
        chosen |= {s.name for s in inspect() if s.state in states} if inspect else names
    if not chosen:
        raise InputError(f"--hosts {text} selects no node at the moment. See: fab status")
    return [node for node in nodes if node.name in chosen]


def _named(word: str, nodes: list[Node]) -> set[str]:
    if word in ("all", "master", "workers"):
        return {node.name for node in nodes if word == "all" or node.role == word.rstrip("s")}
    found = [
        node.name
        for node in nodes
        if word in (node.address, node.target.host, node.instance and node.instance.id)
    ]
    if len(found) > 1:
        raise InputError(f"--hosts: `{word}` could be any of {fold(found)}. Use their names.")
    if not found:
        choices = [*(node.name for node in nodes), "all", "workers", *STATES]
        raise InputError(f"--hosts: there is no node `{word}`. {suggest(word, choices)}")
    return set(found)
