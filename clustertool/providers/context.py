"""What every operation on a cluster needs, on any provider: state, connections, supervisor."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.model.node import Node, NodeStatus
from clustertool.model.slots import statuses
from clustertool.model.sweeps import Attempt
from clustertool.nodes.exec import ExecClient
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.ship.data_versions import Source
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment
from clustertool.store.records import Store, opened
from clustertool.supervisor.hosting.base import Hosting
from clustertool.supervisor.protocol import PROTOCOL

POLL_S = 0.1
STOP_MARGIN_S = 30.0

OpenBucket = Callable[[str], Source]


def open_pool(config: ClusterConfig, keyring: Keyring) -> Pool:
    keyring.secrets.update(config.secrets_here())
    return Pool(keyring, config.timeouts.connect_s, config.timeouts.silence_s)


class Context:
    def __init__(self, hosting: Hosting, pool: Pool) -> None:
        self.config, self.state = hosting.config, hosting.state
        self.hosting, self.pool = hosting, pool

    @property
    def is_launched(self) -> bool:
        deployment = self.state.read()
        return bool(deployment and deployment.launched)

    def store(self) -> contextlib.AbstractContextManager[Store]:
        """As it was at the last `hosting.refresh()`."""
        return opened(self.state.store)

    def check_provider(self) -> None:
        known = self.state.read()
        if known and known.launched and known.config.provider != self.config.provider:
            raise InputError(
                f"A cluster named `{self.config.name}` is running on `{known.config.provider}`. "
                "Run fab shutdown first, or give this one another `name`."
            )

    def deployment(self) -> Deployment:
        return self.hosting.deployment()

    def node_group(self) -> NodeGroup:
        deployment = self.deployment()
        exec_client = (
            functools.partial(ExecClient, self.hosting.client.connect, PROTOCOL)
            if deployment.launched
            else None
        )
        return NodeGroup(self.pool, deployment, exec_client)

    def statuses(self, nodes: list[Node]) -> list[NodeStatus]:
        return statuses(self.node_group().inspect(nodes)) if nodes else []

    def wait_until_stopped(self, matters: Callable[[Attempt], bool]) -> list[Attempt]:
        """Wait for those that were told to stop. Returns any that outlast their grace period."""
        with self.store() as store:
            grace_s = max((sweep.plan.stop_grace_s for sweep in store.sweeps()), default=0)
        # Once for a save that is under way, and once after the signal.
        deadline = time.monotonic() + 2 * grace_s + self.config.timeouts.silence_s + STOP_MARGIN_S
        while True:
            self.hosting.refresh()
            with self.store() as store:
                left = [a for a in store.running() if a.stopping and matters(a)]
            if not left or time.monotonic() > deadline:
                return left
            time.sleep(POLL_S)
