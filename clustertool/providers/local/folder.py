"""The files of a `local` cluster's nodes and of their server."""

from __future__ import annotations

from pathlib import Path

from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.daemon import Daemon

ADDRESS = "127.0.0.1"
HOST_KEY_ALIAS = "clustertool-local"
TOKEN_VARIABLE = "CLUSTERTOOL_NODE_TOKEN"
ORIGIN_VARIABLE = "CLUSTERTOOL_ORIGIN"


class LocalFolder:
    def __init__(self, state: StateFolder) -> None:
        self.daemon = Daemon(state, "local-server", "clustertool.providers.local.server")
        self.path = state.local
        self.port = self.path / "port"
        self.host_key = self.path / "host_key"
        self.client_key = self.path / "client_key"
        self.known_hosts = self.path / "known_hosts"
        self.nodes = self.path / "nodes"
        self.visitors = self.path / "visitors.lock"

    def home(self, node: str) -> Path:
        return self.nodes / node

    def token(self, node: str) -> Path:
        return self.path / f"{node}.token"
