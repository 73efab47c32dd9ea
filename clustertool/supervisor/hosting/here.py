"""The supervisor as a background process on this machine. It reads the same state folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.sweeps import Code
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor.client import LocalClient
from clustertool.supervisor.hosting.base import Hosting
from clustertool.supervisor.protocol import Configure


class HostedHere(Hosting):
    def __init__(
        self,
        config: ClusterConfig,
        state: StateFolder,
        keyring: Keyring,
        bucket_version: Callable[[str], str],
    ) -> None:
        super().__init__(config, state)
        self.client = LocalClient(state, keyring, config)
        self._bucket_version = bucket_version

    def refresh(self) -> None:
        """The store here is the supervisor's own."""

    def staleness(self) -> None:
        return None

    def deployed(self) -> Deployment:
        return self.state.read_or_create(self.config)

    def deploy(self, deployment: Deployment, keeps_agents: bool) -> None:
        self.state.write(deployment)
        self.client.ask(Configure(keeps_agents=keeps_agents))

    def send_code(self, code: Code) -> None:
        return None

    def secrets(self) -> Mapping[str, str]:
        return self.config.secrets_here()

    def bucket_version(self, url: str) -> str:
        return self._bucket_version(url)
