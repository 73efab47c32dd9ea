"""What `launch`, `attach` and `shutdown` ask of a provider whose machines exist already."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Sequence

from clustertool.model.node import Node
from clustertool.nodes.access import Access, OverSsh
from clustertool.nodes.agent import PATIENCE_S
from clustertool.providers.base import Provider
from clustertool.providers.hosts.context import HostsContext
from clustertool.providers.hosts.discovery import NO_ID
from clustertool.providers.hosts.resolve import listed_nodes
from clustertool.store.cluster_state import Deployment


class HostSet(Provider):
    """The defaults are for machines that the cluster file lists under `hosts`."""

    context: HostsContext
    stop_patience_s = PATIENCE_S  # for a node to stop its work, beyond the grace period

    @abstractmethod
    def plan_nodes(self, workers: int | None) -> list[Node]:
        """The nodes that `create_nodes` would give, the master first. It starts nothing."""

    @abstractmethod
    def location(self, path: str) -> str:
        """A path on the nodes, as the user would look for it."""

    def create_nodes(self, workers: int | None) -> list[Node]:
        return self.plan_nodes(workers)

    def running_nodes(self, known: Deployment | None) -> list[Node]:
        return listed_nodes(self.context, known)

    def serving(self, nodes: list[Node]) -> contextlib.AbstractContextManager[list[Node]]:
        """While open, these nodes take SSH logins, even after a shutdown."""
        return contextlib.nullcontext(nodes)

    def stop_serving(self) -> dict[str, str]:
        """End any server of our own. Returns why it may still run, by its name."""
        return {}

    def delete_nodes(self) -> None:
        """Those that we made, with their files."""

    def access(self, nodes: list[Node], has_agent: bool) -> Sequence[Access]:
        """The way to all that may have records, with no need of our state."""
        context = self.context
        deployment = Deployment(id=NO_ID, config=context.config)
        return [OverSsh(context.pool, deployment, node, has_agent) for node in nodes]

    def busy_finder(self, nodes: list[Node], has_agent: bool) -> Callable[[], Sequence[Access]]:
        """Each call gives the way to all that may have processes by then."""
        every = self.access(nodes, has_agent)  # once: each remembers whether its agent works
        return lambda: every
