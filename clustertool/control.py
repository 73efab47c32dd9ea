"""What every operation on a cluster needs: its state, connections, provider and supervisor."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import msgspec

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.nodes.fleet import Fleet, problem_of
from clustertool.nodes.node import Node, NodeStatus, statuses
from clustertool.nodes.selection import Hosts, select
from clustertool.nodes.snapshots import Snapshots
from clustertool.providers import provider_for
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.state import Deployment, StateFolder
from clustertool.supervisor.client import NotLaunchedError, SupervisorClient
from clustertool.supervisor.store import Store, opened
from clustertool.sweep.model import Attempt

POLL_S = 0.1
STOP_MARGIN_S = 30.0


class Control:
    def __init__(self, config: ClusterConfig, keyring: Keyring) -> None:
        self.config = config
        self.state = StateFolder.of(config.name)
        self.snapshots = Snapshots(self.state.snapshots)
        self.pool = Pool(keyring, config.timeouts.connect_s, config.timeouts.silence_s)
        self.provider = provider_for(config, self.state, self.pool)
        self.supervisor = SupervisorClient(self.state, keyring, config.secrets)

    @property
    def is_launched(self) -> bool:
        deployment = self.state.read()
        return bool(deployment and deployment.launched)

    def store(self) -> contextlib.AbstractContextManager[Store]:
        return opened(self.state.store)

    def check_provider(self) -> None:
        known = self.state.read()
        if known and known.launched and known.config.provider != self.config.provider:
            raise InputError(
                f"A cluster named `{self.config.name}` is running on `{known.config.provider}`. "
                "Run fab shutdown first, or give this one another `name`."
            )

    def deployment(self) -> Deployment:
        """The stored one, as the cluster file now describes it."""
        return msgspec.structs.replace(self.state.read_or_create(self.config), config=self.config)

    def fleet(self) -> Fleet:
        return Fleet(self.pool, self.deployment())

    def nodes(self) -> list[Node]:
        self.check_provider()
        return self.provider.running(self.state.read())

    def statuses(self, nodes: list[Node]) -> list[NodeStatus]:
        return statuses(self.fleet().inspect(nodes)) if nodes else []

    def select(self, hosts: Hosts) -> list[Node]:
        nodes = self.nodes()
        if not nodes:
            select(hosts, self.provider.plan(None), None)  # a wrong name is the first thing to say
            raise NotLaunchedError(f"`{self.config.name}` is not launched. Run: fab launch")
        return select(hosts, nodes, lambda: self.statuses(nodes))

    def clean(self, nodes: list[Node], delete: list[str]) -> dict[str, str]:
        """Stop all that the cluster runs on the nodes, and record it. Returns the problems."""
        fleet = self.fleet()
        problems = {result.node: problem_of(result) for result in fleet.clean(nodes, [])}
        if delete:  # only now, because nodes may share the folders that their processes write in
            stopped = [node for node in nodes if not problems[node.name]]
            problems |= {result.node: problem_of(result) for result in fleet.clean(stopped, delete)}
        with self.store() as store:
            for name in [name for name, problem in problems.items() if not problem]:
                store.mark_cleaned(name)
        return {name: problem for name, problem in problems.items() if problem}

    def wait_until_stopped(self, matters: Callable[[Attempt], bool]) -> list[Attempt]:
        """Wait for those that were told to stop. Returns any that outlast their grace period."""
        with self.store() as store:
            grace_s = max((sweep.plan.stop_grace_s for sweep in store.sweeps()), default=0)
            deadline = time.monotonic() + grace_s + self.config.timeouts.silence_s + STOP_MARGIN_S
            while True:
                left = [a for a in store.running() if a.stopping and matters(a)]
                if not left or time.monotonic() > deadline:
                    return left
                time.sleep(POLL_S)
