"""`Control` for `aws`, where the supervisor is on the master and the store here is a copy."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.model.host_ranges import names_in
from clustertool.model.node import Node, name_of, role_of
from clustertool.model.ssh_target import Target
from clustertool.model.sweeps import Code, DataEntry
from clustertool.nodes.selection import Hosts, select
from clustertool.providers import open_bucket
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master_locator import CloudLocator
from clustertool.providers.context import Control
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.hosting.on_node import HostedOnNode
from clustertool.supervisor.hosting.protocol import (
    HandoverError,
    NoMasterError,
)


class AwsControl(Control):
    hosting: HostedOnNode

    def __init__(
        self, config: ClusterConfig, keyring: Keyring, state: StateFolder | None = None
    ) -> None:
        super().__init__(config, keyring, state)
        self.account = Account(Aws, config, self.state)
        self.master = CloudLocator(self.account, self.state)
        self.hosting = HostedOnNode(config, self.state, self.pool, self.master, open_bucket)
        self.visited: list[Node] = []  # a master that is up only to give us its files

    def use_master(self, machine: CloudInstance | None) -> None:
        """Forget all that was learned. With None, the master is looked for again."""
        self.hosting.client.reset()
        self.master.use(machine)

    def survey(self, is_use: bool = False) -> q.Survey:
        survey = self.hosting.client.ask(q.GetSurvey(is_use), q.Survey)
        self.account.update_cache(spec=survey.spec, is_current=False)  # trials may run from now on
        return survey

    def worker_count(self) -> int:
        """`launch --workers` outranks the file."""
        cache = self.account.cache if self.account.is_launched else None
        return cache.spec.count if cache and cache.spec else self.config.worker_count

    def rented_gpus(self, node: Node) -> int | None:
        spec = self.account.cache.spec if self.account.cache else None
        counts = {k.name: k.gpus for k in spec.master.types + spec.workers.types} if spec else {}
        return counts.get(node.instance.type) if node.instance else None

    def unapplied(self) -> str:
        spec, config = self.survey().spec, self.config
        differs = {
            "`limits`": spec.limits != config.limits,
            "`master`": spec.master.machines != config.master.machines,
            "`workers`": spec.workers.machines != config.workers.machines,
        }
        keys = " and ".join(key for key, has_changed in differs.items() if has_changed)
        return keys and f"The changes to {keys} are not in force. To apply them: fab launch"

    def nodes(self, is_use: bool = False) -> list[Node]:
        self.check_provider()
        if not self.account.is_launched:
            return []
        try:
            workers = [seat.machine for seat in self.survey(is_use).workers if seat.secured]
            machines = [self.master.machine(), *filter(None, workers)]
        except NotLaunchedError as error:
            listed = self.account.cloud.list_instances(self.account.identity)
            listed.sort(key=lambda machine: -machine.launched)  # a replacement may still boot
            running = {m.rank: m for m in listed if m.state == "running"}
            if isinstance(error, HandoverError):
                running.pop(0, None)
            machines = [running[rank] for rank in sorted(running)]
        return [self.master.node(machine) for machine in machines]

    def select(self, hosts: Hosts) -> list[Node]:
        nodes = self.nodes(is_use=True)
        if not nodes:
            raise self.not_launched()
        return select(hosts, nodes, lambda: self.statuses(nodes))

    def check_names(self, hosts: Hosts) -> None:
        """Ids and addresses are known only to the cloud, so they pass here."""
        words = names_in(hosts if isinstance(hosts, str) else ",".join(hosts))
        unknowable = rf"{self.account.terms.instance_id}|[0-9.]+|worker-[1-9][0-9]*"
        words = ["all" if re.fullmatch(unknowable, word) else word for word in words]
        nodes = [
            Node(name=name_of(n), role=role_of(n), rank=n, address="", target=Target(""))
            for n in range(max(1, self.config.worker_count) + 1)
        ]
        select(words, nodes, None)

    def not_launched(self) -> NotLaunchedError:
        return self.hosting.why_not_running()

    @contextlib.contextmanager
    def visit(self) -> Iterator[list[Node]]:
        nodes = self.visited or self.nodes(is_use=True)
        if not nodes:
            raise NoMasterError(
                "The trials' files are on the shared storage, and no node runs. "
                "To start the master alone for a moment, add: --collect"
            )
        yield nodes

    def hand_over(self, code: Code) -> tuple[DataEntry, ...]:
        """Give the supervisor today's files. What is rented stays as it is."""
        self.check_unmoved()
        deployment = self.hosting.deployment_for_work(code)
        self.hosting.deploy(deployment, keeps_agents=True)
        return deployment.data or ()

    def check_unmoved(self) -> None:
        known, cache = self.state.read(), self.account.cache
        if not (known and known.launched and cache):
            return
        was, now = known.config, self.config
        groups = set(was.cloud.security_groups if was.cloud else ())
        moved = {
            f"{now.provider}.region": self.account.options.region not in (None, cache.region),
            # The master would stay in the old ones, and could not reach new workers.
            f"{now.provider}.security_groups": groups != set(self.account.options.security_groups),
            "shared": (was.shared, was.file_system, was.nfs)
            != (now.shared, now.file_system, now.nfs),
        }
        for key in (key for key, has_moved in moved.items() if has_moved):
            raise InputError(
                f"{now.file}: `{key}` has changed since `{now.name}` was launched. "
                "Change it back, or run fab shutdown first."
            )
