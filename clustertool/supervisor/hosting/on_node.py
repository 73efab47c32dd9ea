"""The supervisor as a service on the master. The store here is a replica of its store."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.notify import without_addresses
from clustertool.config.text import read_text
from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.outcomes import Stale
from clustertool.model.sweeps import Code
from clustertool.nodes.agent import Agent
from clustertool.nodes.protocol import CheckMount, Receive
from clustertool.nodes.scripts import run_script
from clustertool.nodes.ship.data import DataStager
from clustertool.nodes.ship.data_versions import Source
from clustertool.nodes.ship.mirror import from_files, mirror
from clustertool.ssh.commands import remote_path
from clustertool.ssh.pool import Pool
from clustertool.store import replica
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.schema import explained
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.hosting.base import Hosting
from clustertool.supervisor.hosting.install import snapshots_folder
from clustertool.supervisor.hosting.locator import MasterLocator, ReplicaStatus
from clustertool.supervisor.hosting.protocol import (
    Deploy,
    GetBucketVersion,
    GetDeployment,
    GetRows,
    NoAnswerError,
    NoMasterError,
    NotDeployedError,
)
from clustertool.supervisor.hosting.ssh_client import SshClient, id_of
from clustertool.supervisor.protocol import Configure


class HostedOnNode(Hosting):
    client: SshClient

    def __init__(
        self,
        config: ClusterConfig,
        state: StateFolder,
        pool: Pool,
        locator: MasterLocator,
        open_bucket: Callable[[str], Source],
    ) -> None:
        super().__init__(config, state)
        self.client = SshClient(locator, state, pool)
        self.is_replica_frozen = False  # while the master is up with no supervisor, for its files
        self._pool, self._locator, self._open_bucket = pool, locator, open_bucket

    def refresh(self) -> NotLaunchedError | None:
        if self.is_replica_frozen:
            return None
        if not self._is_launched():
            return self.why_not_running()

        def next_page(position: replica.Position) -> replica.Page:
            page = self.client.ask(GetRows(position))
            if id_of(self.client.master()) != master:
                raise NoAnswerError("The master has just been replaced. Run this again.")
            return page

        try:
            master = id_of(self.client.master())
            edits = (self._locator.replica_status() or ReplicaStatus()).edits
            with explained(self.state.store):
                replica.catch_up(self.state.store, f"{master} {edits}", next_page)
        except NotLaunchedError as error:
            return error
        self._locator.mark_replica_incomplete()
        return None

    def staleness(self) -> Stale | None:
        failure, status = self.refresh(), self._locator.replica_status()
        is_gone = isinstance(failure, NoMasterError)
        if not failure or not status or (is_gone and status.is_complete):
            return None
        return Stale(str(failure) if self._is_launched() else "The master is gone.", is_gone)

    def deployed(self) -> Deployment:
        return self.client.ask(GetDeployment())

    def next_deployment(self, code: Code, last: Deployment | None, update_data: bool) -> Deployment:
        """The master's supervisor must be running."""
        file = self.config.file
        text = without_addresses(read_text(Path(file))) if file and os.path.exists(file) else ""
        return replace(super().next_deployment(code, last, update_data), file_text=text)

    def deploy(self, deployment: Deployment, keeps_agents: bool) -> None:
        self.send_secrets()
        with errors_from_master():
            self.send_files(deployment)
        self.client.ask(Deploy(deployment))
        self.state.write(deployment)
        if not keeps_agents:
            self.client.ask(Configure())

    def send_code(self, code: Code) -> str | None:
        with errors_from_master():
            self.send_snapshots([code])
        return self._snapshots_folder()

    def set_code(self, code: Code) -> None:
        super().set_code(code)
        self.client.ask(Deploy(replace(self.deployed(), code=code)))

    def differences(self, old: Code, new: Code) -> list[str]:
        if not self.snapshots.has(old):  # it was submitted from another machine
            path = f"{self._snapshots_folder()}/{old.snapshot}.json"
            with contextlib.suppress(NodeError):
                listing = run_script(self.master_agent().link, f"cat {remote_path(path)}", "read")
                self.snapshots.add_listing(old, listing.encode())
        return super().differences(old, new)

    def secrets(self) -> Mapping[str, str]:
        """Whoever attaches need not know them: the cluster has them."""
        known, names = self._pool.keyring.secrets, self.config.secret_names
        if self._is_launched() and set(names) - known.keys():
            known.update(self._read_secrets() | known)
        known.update(self.config.secrets_here())
        return known

    def bucket_version(self, url: str) -> str:
        """The user may not be allowed to list what the master reads."""
        patience_s, self.client.patience_s = self.client.patience_s, self.config.timeouts.launch_s
        try:
            return self.client.ask(GetBucketVersion(url))
        finally:
            self.client.patience_s = patience_s

    def send_secrets(self) -> None:
        known = self.secrets()
        self._locator.write_secrets({name: known[name] for name in self.config.secret_names})

    def send_files(
        self, deployment: Deployment, report: Callable[[str], None] = lambda _: None
    ) -> None:
        assert deployment.code
        self.send_snapshots([deployment.code])
        stager = DataStager(deployment, self.data_versions, self._open_bucket)
        for data in stager.of(deployment.data):
            if not (data.on_node or data.is_in_s3):
                if os.path.exists(data.source):  # else the cluster's copy is only looked for
                    report(f"uploading {data.path}")
                stager.stage(self.master_agent(), data, report, repair=True)

    def send_snapshots(self, codes: list[Code]) -> None:
        agent, files = self.master_agent(), self.snapshots.files(codes)
        self._check_snapshots_folder()
        read = from_files(lambda entry: self.state.snapshots / entry.path)
        mirror(agent, Receive(self._snapshots_folder(), add=True), files, read)

    def why_not_running(self) -> NotLaunchedError:
        try:
            self.client.master()
        except NotLaunchedError as error:
            return error
        return NotDeployedError()

    def master_agent(self) -> Agent:
        return Agent(self._pool, self.deployment(), self.client.master())

    def _snapshots_folder(self) -> str:
        return snapshots_folder(self.deployment())

    def _check_snapshots_folder(self) -> None:
        if self.config.shared:
            self.master_agent().call(CheckMount(self.config.shared))

    def _read_secrets(self) -> dict[str, str]:
        return self._locator.read_secrets()

    def _is_launched(self) -> bool:
        known = self.state.read()
        return bool(known and known.launched and self._locator.replica_status())


@contextlib.contextmanager
def errors_from_master() -> Iterator[None]:
    """A `NodeError` does not name its node."""
    try:
        yield
    except NodeError as error:
        raise ClusterToolError(f"master: {error}") from None
