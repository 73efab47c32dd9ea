"""The supervisor on one of the user's own hosts, which may share no storage with the others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import DamagedStoreError, NodeError
from clustertool.model.sweeps import Code, SweepRecord
from clustertool.nodes import nfs
from clustertool.nodes.protocol import CheckStorage
from clustertool.nodes.ship.data import DataStager
from clustertool.nodes.ship.data_versions import Source, version_of_source
from clustertool.ssh.pool import Pool
from clustertool.store import schema
from clustertool.store.backup import back_up
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import opened
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.hosting.host_client import HostClient, StoredMaster
from clustertool.supervisor.hosting.leftovers import take_leftovers
from clustertool.supervisor.hosting.on_node import HostedOnNode, errors_from_master
from clustertool.supervisor.hosting.store_transfer import deployed_there, download_store
from clustertool.supervisor.offline import cancel_the_rest
from clustertool.supervisor.versions import fingerprint


class HostedOnHost(HostedOnNode):
    def __init__(
        self,
        config: ClusterConfig,
        state: StateFolder,
        pool: Pool,
        open_bucket: Callable[[str], Source],
        on_own_shutdown: Callable[[SweepRecord], None],
    ) -> None:
        """`on_own_shutdown` is given the sweep that asked for it, once its results are here."""
        super().__init__(config, state, pool, StoredMaster(state), open_bucket)
        self.client = HostClient(self._locator, state, pool)
        self._on_own_shutdown = on_own_shutdown
        self.secrets_path = ""  # on the master, once they have been sent

    def refresh(self) -> NotLaunchedError | None:
        """A cluster that was shut down from elsewhere is from then on known to be stopped."""
        try:
            failure = super().refresh()
        except DamagedStoreError:  # it is only a copy
            self.client.ask(h.GetDeployment())
            schema.set_aside(self.state.store)
            failure = super().refresh()
        if isinstance(failure, h.NotDeployedError):
            try:
                return None if self._take_final_store() else failure
            except NodeError as error:
                return h.NoAnswerError(f"The master's results cannot be read: {error}")
        return failure

    def runs_this_code(self) -> bool:
        """False also if it does not answer. One that does then waits for the work to come."""
        try:
            return self.client.ask(h.ExpectWork()) == fingerprint()
        except NotLaunchedError:
            return False

    def next_deployment(self, code: Code, last: Deployment | None, update_data: bool) -> Deployment:
        deployment = super().next_deployment(code, last, update_data)
        # Another of the user's machines may have launched it since.
        return replace(
            deployment, takeovers=max(deployment.takeovers, last.takeovers if last else 0)
        )

    def send_code(self, code: Code) -> None:
        with errors_from_master():
            self.send_snapshots([code])

    def set_code(self, code: Code) -> None:
        self.client.ask(h.SetCode(code))
        self.state.write(replace(self.state.read_or_create(self.config), code=code))

    def bucket_version(self, url: str) -> str:
        """With the user's credentials, which the master does not get."""
        return version_of_source(self._open_bucket(url))

    def send_secrets(self) -> None:
        known = self.secrets()
        secrets = {name: known[name] for name in self.config.secret_names}
        self.secrets_path = self.client.ask(h.SetSecrets(secrets, self.config.shared))

    def send_files(
        self, deployment: Deployment, report: Callable[[str], None] = lambda _: None
    ) -> None:
        """To the master alone, which passes them on to the nodes that lack them."""
        assert deployment.code
        self.send_snapshots([deployment.code])
        stager = DataStager(deployment, self.data_versions, self._open_bucket)
        if not (staged := [data for data in stager.of(deployment.data) if not data.on_node]):
            return
        agent = self.master_agent()
        if agent.node.nfs:
            nfs.mount(agent.link, deployment, agent.node, may_cover=False)
        if self.config.shared:
            agent.call(CheckStorage({self.config.shared: "`shared.path`"}, deployment.storage))
        for data in staged:
            stager.stage(agent, data, report, repair=True, leaves_listing=True)

    def _snapshots_folder(self) -> str:
        return f"{self.deployment().supervisor_folder}/snapshots"

    def _check_snapshots_folder(self) -> None:
        """It is in the home."""

    def _read_secrets(self) -> dict[str, str]:
        with contextlib.suppress(NotLaunchedError):
            return self.client.ask(h.GetSecrets())
        return {}

    def _take_final_store(self) -> bool:
        """False if the cluster has not been shut down."""
        with self.state.locked("final-store"):  # the caller may hold the usual lock, or may not
            known = self.state.read()
            if not (known and known.hosted_on):
                return True
            link = self._pool.link(self._locator.find().target)
            theirs = deployed_there(link, known)
            if not theirs or theirs.launched or theirs.takeovers < known.takeovers:
                return False
            take_leftovers(link, known, self.state)
            download_store(link, known, self.state)
            with opened(self.state.store) as store:
                asking = [sweep for sweep in store.sweeps() if sweep.ending.shuts_down]
                cancel_the_rest(store)
            self.state.mark_stopped(
                replace(known, supervisor_node=None, takeovers=theirs.takeovers)
            )
        self.client.reset()
        back_up(self.state)
        if asking:
            self._on_own_shutdown(asking[-1])
        return True
