"""Reach a node's agent with as little as possible: no supervisor, no state, no room on its disk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from msgspec.structs import replace

from clustertool.errors import LoginError, NodeError, UnreachableError
from clustertool.model.node import Node
from clustertool.nodes.agent import PATIENCE_S, Agent, AgentChannel
from clustertool.nodes.protocol import AgentRequest, Call
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import Origin
from clustertool.util import deadline

T = TypeVar("T")


class Access(Protocol):
    name: str
    origin: Origin | None  # as its processes have it, where its files go with our state

    def open(self, cluster_id: str, request: AgentRequest, patience_s: float) -> AgentChannel:
        """An agent that works for the cluster of that id."""


def call(node: Access, cluster_id: str, request: Call[T], patience_s: float) -> T:
    with node.open(cluster_id, request, patience_s) as channel:
        return channel.read_result(request)


class OverSsh:
    """With the agent that the node has. Failing that, with one that is uploaded for the moment."""

    origin: Origin | None = None

    def __init__(self, pool: Pool, deployment: Deployment, node: Node, has_agent: bool) -> None:
        self.name = node.name
        self._pool, self._deployment, self._node = pool, deployment, node
        self._has_agent = has_agent

    def open(self, cluster_id: str, request: AgentRequest, patience_s: float) -> AgentChannel:
        def opener(is_passing: bool) -> Callable[[], AgentChannel]:
            deployment = replace(self._deployment, id=cluster_id)
            agent = Agent(self._pool, deployment, self._node, is_passing)
            return lambda: agent.open(request, patience_s)

        self._pool.link(self._node.target)  # with no deadline of ours: it may ask for a password
        if self._has_agent:
            start_s = min(PATIENCE_S, self._pool.silence_s + deadline.FILE_S)
            try:
                return deadline.within(start_s, "its agent", opener(is_passing=False))
            except (UnreachableError, LoginError):
                raise
            except (NodeError, deadline.HungError):
                self._has_agent = False
        return opener(is_passing=True)()
