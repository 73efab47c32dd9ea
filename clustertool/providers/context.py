"""What every operation on a cluster needs: its state, connections, provider and supervisor."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Mapping

import msgspec

from clustertool.config.cluster_file import ClusterConfig, DataFolder
from clustertool.errors import InputError
from clustertool.model.node import Node, NodeStatus, statuses
from clustertool.model.node_results import problem_of
from clustertool.model.outcomes import Stale
from clustertool.model.sweeps import Attempt, Code, DataEntry
from clustertool.nodes.exec import ExecClient, line_to
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.selection import Hosts, select
from clustertool.nodes.ship.data import unversioned
from clustertool.nodes.ship.data_versions import DataVersions
from clustertool.nodes.ship.revision import commit_of
from clustertool.nodes.ship.snapshots import Snapshots
from clustertool.providers import Provider, bucket_version, provider_for
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of
from clustertool.store.ownership import check_owner
from clustertool.store.records import Store, opened
from clustertool.supervisor.client import Client, NotLaunchedError, SupervisorClient
from clustertool.supervisor.protocol import PROTOCOL, Configure

POLL_S = 0.1
STOP_MARGIN_S = 30.0


class Control:
    def __init__(
        self, config: ClusterConfig, keyring: Keyring, state: StateFolder | None = None
    ) -> None:
        self.config = config
        self.state = state or StateFolder.of(config.name)
        self.snapshots = Snapshots(self.state.snapshots)
        self.data_versions = DataVersions(self.state.data)
        self.pool = Pool(keyring, config.timeouts.connect_s, config.timeouts.silence_s)
        self.supervisor: Client = SupervisorClient(self.state, keyring, config.secrets)
        keyring.secrets.update({n: os.environ[n] for n in config.secrets if n in os.environ})

    @functools.cached_property
    def provider(self) -> Provider:
        return provider_for(self.config, self.state, self.pool)

    @property
    def is_launched(self) -> bool:
        deployment = self.state.read()
        return bool(deployment and deployment.launched)

    def store(self) -> contextlib.AbstractContextManager[Store]:
        return opened(self.state.store)

    def worker_count(self) -> int:
        """How many are wanted. Only on `aws` may some be still to come."""
        return self.config.worker_count

    def staleness(self) -> Stale | None:
        return None

    def rented_gpus(self, node: Node) -> int | None:
        """How many GPUs its instance type has, where nodes are rented."""
        return None

    def unapplied(self) -> str:
        """A warning, if the file asks for something that only `launch` applies."""
        return ""

    def secrets(self) -> Mapping[str, str]:
        return os.environ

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

    def node_group(self) -> NodeGroup:
        deployment = self.deployment()
        exec_client = (
            functools.partial(ExecClient, self.line, PROTOCOL) if deployment.launched else None
        )
        return NodeGroup(self.pool, deployment, exec_client)

    def line(self) -> socket.socket:
        """To the supervisor, for one exec request."""
        return line_to(self.state.socket)

    def nodes(self) -> list[Node]:
        self.check_provider()
        return self.provider.running(self.state.read())

    def deploy(
        self,
        nodes: list[Node],
        code: Code,
        data: tuple[DataEntry, ...],
        update_data: bool,
        keeps_agents: bool = False,
    ) -> list[Node]:
        """Returns the nodes that are no longer wanted."""
        old = self.state.read_or_create(self.config)
        check_owner(old, self.config)  # again, now that we hold the lock
        names = {node.name for node in nodes}
        earlier = old.former + old.nodes if old.config.provider == self.config.provider else []
        former = {node.name: node for node in earlier if node.name not in names}
        self.state.write(
            Deployment(
                id=old.id,
                config=self.config,
                launched=True,
                nodes=nodes,
                former=list(former.values()),
                code=code,
                data=data,
                data_round=old.data_round + update_data,
                origin=origin_of(self.config),
                takeovers=old.takeovers,
            )
        )
        self.supervisor.tell(Configure(keeps_agents=keeps_agents))
        return [node for node in old.nodes if node.name in former] if old.launched else []

    def hand_over(self, code: Code) -> tuple[DataEntry, ...]:
        """Give the supervisor today's files without waiting. The caller holds the lock.

        Returns today's data. A running cluster keeps its nodes: only `launch` removes any.
        """
        known, data = self.state.read(), self.take_data()
        nodes = self.nodes() or self.provider.create(None)
        names = {node.name for node in nodes}
        earlier = known.nodes if known and known.launched else []
        with self.store() as store:
            in_use = bool(store.unfinished())
        nodes = nodes + [node for node in earlier if node.name not in names]
        self.deploy(nodes, code, data, not in_use, keeps_agents=True)
        return data

    def take_data(self, last: Deployment | None = None) -> tuple[DataEntry, ...]:
        """The version of each source. One that is not on this machine stays as `last` has it."""
        kept = {data.path: data for data in (last and last.data) or () if not data.on_node}

        def take(data: DataFolder) -> DataEntry:
            if data.on_node:
                return unversioned(data)
            if not data.is_here:
                return DataEntry(data.path, data.source, version=self.bucket_version(data.source))
            if not os.path.exists(data.source):
                return kept.get(data.path) or unversioned(data)
            return self.data_versions.take(data, self.config)

        return tuple(map(take, self.config.data))

    def bucket_version(self, url: str) -> str:
        return bucket_version(url)

    def share(self, code: Code) -> str | None:
        """Where the nodes are far from here: upload it once, and return its folder there."""
        return None

    def set_code(self, code: Code) -> None:
        """What a node gets when it is next set up. The caller holds the lock."""
        stored = self.state.read_or_create(self.config)
        self.state.write(msgspec.structs.replace(stored, code=code))

    def with_commit(self, code: Code) -> Code:
        """For a sweep's record. The code must have been taken just now."""
        commit = commit_of(self.config.workdir, self.snapshots.read(code))
        return msgspec.structs.replace(code, commit=commit)

    def differences(self, old: Code, new: Code) -> list[str]:
        return self.snapshots.differences(old, new)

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
            with self.store() as store:
                left = [a for a in store.running() if a.stopping and matters(a)]
            if not left or time.monotonic() > deadline:
                return left
            time.sleep(POLL_S)
