"""What every operation on a cluster needs: its state, connections, provider and supervisor."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable

import msgspec

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.model.node import Node, NodeStatus, statuses
from clustertool.model.node_results import problem_of
from clustertool.model.sweeps import Attempt, Code, DataEntry
from clustertool.nodes.exec import ExecClient
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.selection import Hosts, select
from clustertool.providers import Provider, bucket_version, provider_for
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of
from clustertool.store.ownership import check_owner
from clustertool.store.records import Store, opened
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.hosting.base import Hosting
from clustertool.supervisor.hosting.here import HostedHere
from clustertool.supervisor.protocol import PROTOCOL

POLL_S = 0.1
STOP_MARGIN_S = 30.0


class Control:
    def __init__(
        self, config: ClusterConfig, keyring: Keyring, state: StateFolder | None = None
    ) -> None:
        self.config = config
        self.state = state or StateFolder.of(config.name)
        self.pool = Pool(keyring, config.timeouts.connect_s, config.timeouts.silence_s)
        self.hosting: Hosting = HostedHere(config, self.state, keyring, bucket_version)
        keyring.secrets.update({n: os.environ[n] for n in config.secrets if n in os.environ})

    @functools.cached_property
    def provider(self) -> Provider:
        return provider_for(self.config, self.state, self.pool)

    @property
    def is_launched(self) -> bool:
        deployment = self.state.read()
        return bool(deployment and deployment.launched)

    def store(self) -> contextlib.AbstractContextManager[Store]:
        """As it was at the last `hosting.refresh()`."""
        return opened(self.state.store)

    def worker_count(self) -> int:
        """How many are wanted. Only on `aws` may some be still to come."""
        return self.config.worker_count

    def rented_gpus(self, node: Node) -> int | None:
        """How many GPUs its instance type has, where nodes are rented."""
        return None

    def unapplied(self) -> str:
        """A warning, if the file asks for something that only `launch` applies."""
        return ""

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

    def nodes(self) -> list[Node]:
        self.check_provider()
        return self.provider.running(self.state.read())

    def deploy(self, deployment: Deployment, nodes: list[Node], keeps_agents: bool) -> list[Node]:
        """Returns the nodes that are no longer wanted."""
        old = self.state.read_or_create(self.config)
        check_owner(old, self.config)  # again, now that we hold the lock
        names = {node.name for node in nodes}
        earlier = old.former + old.nodes if old.config.provider == self.config.provider else []
        former = {node.name: node for node in earlier if node.name not in names}
        deployment = msgspec.structs.replace(
            deployment, nodes=nodes, former=list(former.values()), origin=origin_of(self.config)
        )
        self.hosting.deploy(deployment, keeps_agents)
        return [node for node in old.nodes if node.name in former] if old.launched else []

    def hand_over(self, code: Code) -> tuple[DataEntry, ...]:
        """Give the supervisor today's files without waiting. The caller holds the lock.

        Returns today's data. A running cluster keeps its nodes: only `launch` removes any.
        """
        known, deployment = self.state.read(), self.hosting.deployment_for_work(code)
        nodes = self.nodes() or self.provider.create(None)
        names = {node.name for node in nodes}
        earlier = known.nodes if known and known.launched else []
        nodes = nodes + [node for node in earlier if node.name not in names]
        self.deploy(deployment, nodes, keeps_agents=True)
        return deployment.data or ()

    def statuses(self, nodes: list[Node]) -> list[NodeStatus]:
        return statuses(self.node_group().inspect(nodes)) if nodes else []

    def select(self, hosts: Hosts) -> list[Node]:
        nodes = self.nodes()
        if not nodes:
            self.check_names(hosts)  # a wrong name is the first thing to say
            raise self.not_launched()
        return select(hosts, nodes, lambda: self.statuses(nodes))

    def check_names(self, hosts: Hosts) -> None:
        """Refuse a wrong name without contacting any node."""
        known = self.state.read()
        is_local = known and known.launched and known.config.provider == "local"
        select(hosts, known.nodes if known and is_local else self.provider.plan(None), None)

    def not_launched(self) -> NotLaunchedError:
        return NotLaunchedError(f"`{self.config.name}` is not launched. Run: fab launch")

    def visit(self) -> contextlib.AbstractContextManager[list[Node]]:
        """Every node that may hold trials' files, even after `shutdown`."""
        deployment = self.deployment()
        known = {node.name: node for node in deployment.nodes + deployment.former + self.nodes()}
        return self.provider.visit(list(known.values()))

    def clean(self, nodes: list[Node], delete: list[str]) -> dict[str, str]:
        """Stop all that the cluster runs on the nodes, and record it. Returns the problems."""
        group = self.node_group()
        problems = {result.node: problem_of(result) for result in group.clean(nodes, [])}
        if delete:  # only now, because nodes may share the folders that their processes write in
            stopped = [node for node in nodes if not problems[node.name]]
            problems |= {one.node: problem_of(one) for one in group.clean(stopped, delete)}
        with self.store() as store:
            for name in [name for name, problem in problems.items() if not problem]:
                store.mark_cleaned(name)
        return {name: problem for name, problem in problems.items() if problem}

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
