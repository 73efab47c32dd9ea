"""What the library needs of a supervisor, wherever that runs."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig, DataFolder
from clustertool.model.outcomes import Stale
from clustertool.model.sweeps import Code, DataEntry
from clustertool.nodes.ship.data import unversioned
from clustertool.nodes.ship.data_versions import DataVersions
from clustertool.nodes.ship.snapshots import Snapshots
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.records import opened
from clustertool.supervisor.client import Client, NotLaunchedError


class Hosting(ABC):
    """The store in `state` is the supervisor's own, or a replica. Reading it uses no network."""

    client: Client

    def __init__(self, config: ClusterConfig, state: StateFolder) -> None:
        self.config, self.state = config, state
        self.snapshots = Snapshots(state.snapshots)
        self.data_versions = DataVersions(state.data)

    @abstractmethod
    def refresh(self) -> NotLaunchedError | None:
        """Bring the store here up to date. Returns why that cannot be done."""

    @abstractmethod
    def staleness(self) -> Stale | None:
        """Refresh, and tell if the store here may still lack results."""

    @abstractmethod
    def deployed(self) -> Deployment:
        """As the supervisor has it; a colleague may have changed it."""

    @abstractmethod
    def deploy(self, deployment: Deployment, keeps_agents: bool) -> None:
        """Give it to the supervisor, with its files and secrets. The caller holds the lock."""

    @abstractmethod
    def send_code(self, code: Code) -> str | None:
        """Returns the folder from which nodes can copy the snapshot, if there is one."""

    @abstractmethod
    def secrets(self) -> Mapping[str, str]: ...

    @abstractmethod
    def bucket_version(self, url: str) -> str:
        """As whoever will read the bucket sees it."""

    def set_code(self, code: Code) -> None:
        """What a node gets when it is next set up. After `send_code`, and under the lock."""
        self.state.write(replace(self.state.read_or_create(self.config), code=code))

    def differences(self, old: Code, new: Code) -> list[str]:
        return self.snapshots.differences(old, new)

    def deployment(self) -> Deployment:
        """The one that is stored here, as the cluster file now describes it."""
        return replace(self.state.read_or_create(self.config), config=self.config)

    def next_deployment(self, code: Code, last: Deployment | None, update_data: bool) -> Deployment:
        """With this code and today's data. `last` is the supervisor's, if it has one."""
        stored = self.deployment()
        kept = {data.path: data for data in (last or stored).data or () if not data.on_node}
        return replace(
            stored,
            launched=True,
            code=code,
            data=tuple(self._version_of(data, kept.get(data.path)) for data in self.config.data),
            # By the clock, as several machines launch one cluster, and masters come and go.
            data_round=last.data_round if last and not update_data else time.time_ns(),
        )

    def deployment_for_work(self, code: Code) -> Deployment:
        """The next one for a submission. Data that trials are using is not checked again."""
        if failure := self.refresh():
            raise failure
        with opened(self.state.store) as store:
            in_use = bool(store.unfinished())
        return self.next_deployment(code, self.deployed(), update_data=not in_use)

    def _version_of(self, data: DataFolder, last: DataEntry | None) -> DataEntry:
        if data.on_node:
            return unversioned(data)
        if not data.is_here:
            return DataEntry(data.path, data.source, version=self.bucket_version(data.source))
        if not os.path.exists(data.source):  # the cluster was launched from another machine
            return last or unversioned(data)
        return self.data_versions.take(data, self.config)
