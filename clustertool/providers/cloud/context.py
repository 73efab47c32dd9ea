"""`Control` for `aws`, where the supervisor is on the master and the store here is a copy."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.text import read_text
from clustertool.errors import ClusterToolError, InputError, NodeError
from clustertool.model.host_ranges import names_in
from clustertool.model.node import Node, name_of, role_of
from clustertool.model.outcomes import Stale
from clustertool.model.ssh_target import Target
from clustertool.model.sweeps import Code, DataEntry
from clustertool.nodes.agent import Agent
from clustertool.nodes.scripts import run_script
from clustertool.nodes.selection import Hosts, select
from clustertool.nodes.ship.data import DataStager
from clustertool.nodes.ship.mirror import from_files, mirror
from clustertool.providers import open_bucket
from clustertool.providers.aws.resources import tags
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.client import (
    HandoverError,
    MasterClient,
    NoAnswerError,
    NoMasterError,
)
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.backup.archive import SNAPSHOTS
from clustertool.providers.cloud.master.settings import backup_folder
from clustertool.providers.context import Control
from clustertool.ssh.commands import remote_path
from clustertool.ssh.logins import Keyring
from clustertool.store import replica
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import Store, opened
from clustertool.store.schema import explained
from clustertool.supervisor.client import NotLaunchedError


class AwsControl(Control):
    def __init__(
        self, config: ClusterConfig, keyring: Keyring, state: StateFolder | None = None
    ) -> None:
        super().__init__(config, keyring, state)
        self.account = Account(config, self.state)
        self.master = MasterClient(self.account, self.state, self.pool)
        self.supervisor = self.master
        self.visited: list[Node] = []  # a master that is up only to give us its files

    def store(self) -> contextlib.AbstractContextManager[Store]:
        self.copy_store()
        return opened(self.state.store)

    def copy_store(self) -> NotLaunchedError | None:
        """Bring the copy here up to date. Returns why that cannot be done."""
        if self.visited:
            return None
        if not self.account.is_launched:
            return self.not_launched()

        def next_page(position: replica.Position) -> replica.Page:
            page = self.master.ask(q.GetRows(position), replica.Page)
            if self.master.machine().id != source:
                raise NoAnswerError("The master has just been replaced. Run this again.")
            return page

        try:
            source, cache = self.master.machine().id, self.account.cache
            with explained(self.state.store):
                replica.catch_up(self.state.store, f"{source} {cache and cache.edits}", next_page)
        except NotLaunchedError as error:
            return error
        self.account.update_cache(is_current=False)
        return None

    def line(self) -> socket.socket:
        return self.master.line()

    def staleness(self) -> Stale | None:
        failure, cache = self.copy_store(), self.account.cache
        is_gone = isinstance(failure, NoMasterError)
        if not failure or not cache or (is_gone and cache.is_current):
            return None
        cause = str(failure) if self.account.is_launched else "The master is gone."
        return Stale(cause, can_collect=is_gone)

    def survey(self, is_use: bool = False) -> q.Survey:
        survey = self.master.ask(q.GetSurvey(is_use), q.Survey)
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

    def secrets(self) -> Mapping[str, str]:
        """Whoever attaches need not know them: the cluster has them."""
        known = self.pool.keyring.secrets
        if self.account.is_launched and set(self.config.secrets) - known.keys():
            known.update(self.account.secret_store.secrets() | known)
        known.update({name: os.environ[name] for name in self.config.secrets if name in os.environ})
        return known

    def nodes(self, is_use: bool = False) -> list[Node]:
        self.check_provider()
        if not self.account.is_launched:
            return []
        try:
            workers = [seat.machine for seat in self.survey(is_use).workers if seat.secured]
            machines = [self.master.machine(), *filter(None, workers)]
        except NotLaunchedError as error:
            listed = tags.list_machines(self.account.api, self.account.identity)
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
        """Ids and addresses are known only to AWS, so they pass here."""
        words = names_in(hosts if isinstance(hosts, str) else ",".join(hosts))
        unknowable = r"i-[0-9a-f]+|[0-9.]+|worker-[1-9][0-9]*"
        words = ["all" if re.fullmatch(unknowable, word) else word for word in words]
        nodes = [
            Node(name=name_of(n), role=role_of(n), rank=n, address="", target=Target(""))
            for n in range(max(1, self.config.worker_count) + 1)
        ]
        select(words, nodes, None)

    def not_launched(self) -> NotLaunchedError:
        try:
            self.master.machine()
        except NotLaunchedError as error:
            return error
        return NoAnswerError(q.NOT_DEPLOYED)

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
        if failure := self.copy_store():
            raise failure
        with opened(self.state.store) as store:
            in_use = bool(store.unfinished())
        self.account.secret_store.write_secrets({n: self.secrets()[n] for n in self.config.secrets})
        deployment = self.next_deployment(code, self.deployed(), update_data=not in_use)
        with named_master():
            self.send_files(deployment)
        self.master.tell(q.Deploy(deployment, self.master.machine()))
        self.state.write(deployment)
        return deployment.data or ()

    def bucket_version(self, url: str) -> str:
        """The user may not be allowed to list what the master's role reads."""
        patience_s, self.master.patience_s = self.master.patience_s, self.config.timeouts.launch_s
        try:
            return self.master.ask(q.GetBucketVersion(url), str)
        finally:
            self.master.patience_s = patience_s

    def share(self, code: Code) -> str:
        with named_master():
            self.send_snapshots([code])
        return f"{backup_folder(self.deployment())}/{SNAPSHOTS}"

    def set_code(self, code: Code) -> None:
        """It must have been shared."""
        super().set_code(code)
        self.master.tell(q.Deploy(replace(self.deployed(), code=code), self.master.machine()))

    def differences(self, old: Code, new: Code) -> list[str]:
        if not self.snapshots.has(old):  # it was submitted from another machine
            path = f"{backup_folder(self.deployment())}/{SNAPSHOTS}/{old.snapshot}.json"
            with contextlib.suppress(NodeError):
                listing = run_script(self.master_agent().link, f"cat {remote_path(path)}", "read")
                self.snapshots.add_listing(old, listing.encode())
        return super().differences(old, new)

    def deployed(self) -> Deployment:
        """As the master has it; a colleague may have changed it."""
        return self.master.ask(q.GetDeployment(), Deployment)

    def next_deployment(self, code: Code, last: Deployment | None, update_data: bool) -> Deployment:
        """The master's supervisor must be running."""
        file = self.config.file
        return replace(
            self.deployment(),
            launched=True,
            code=code,
            data=self.take_data(last or self.state.read()),
            # By the clock, as several machines launch one cluster, and masters come and go.
            data_round=last.data_round if last and not update_data else time.time_ns(),
            file_text=read_text(Path(file)) if file and os.path.exists(file) else "",
        )

    def send_files(
        self, deployment: Deployment, report: Callable[[str], None] = lambda _: None
    ) -> None:
        assert deployment.code
        self.send_snapshots([deployment.code])
        stager = DataStager(deployment, self.data_versions, open_bucket)
        for data in stager.of(deployment.data):
            if not (data.on_node or data.is_in_s3):
                if os.path.exists(data.source):  # else the cluster's copy is only looked for
                    report(f"uploading {data.path}")
                stager.stage(self.master_agent(), data, report, repair=True)

    def send_snapshots(self, codes: list[Code]) -> None:
        agent, files = self.master_agent(), self.snapshots.files(codes)
        agent.call("mounted", path=self.config.shared)
        folder = f"{backup_folder(self.deployment())}/{SNAPSHOTS}"
        mirror(agent, folder, files, from_files(lambda e: self.state.snapshots / e.path), add=True)

    def master_agent(self) -> Agent:
        return self.node_group().agent(self.master.node(self.master.machine()))

    def check_unmoved(self) -> None:
        known, cache = self.state.read(), self.account.cache
        if not (known and known.launched and cache):
            return
        was, now = known.config, self.config
        groups = set(was.cloud.security_groups if was.cloud else ())
        moved = {
            "aws.region": self.account.options.region not in (None, cache.region),
            # The master would stay in the old ones, and could not reach new workers.
            "aws.security_groups": groups != set(self.account.options.security_groups),
            "shared": (was.shared, was.file_system, was.nfs)
            != (now.shared, now.file_system, now.nfs),
        }
        for key in (key for key, has_moved in moved.items() if has_moved):
            raise InputError(
                f"{now.file}: `{key}` has changed since `{now.name}` was launched. "
                "Change it back, or run fab shutdown first."
            )


@contextlib.contextmanager
def named_master() -> Iterator[None]:
    try:
        yield
    except NodeError as error:
        raise ClusterToolError(f"master: {error}") from None
