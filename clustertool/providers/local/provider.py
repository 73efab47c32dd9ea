"""The `local` provider: nodes on this machine, reached over SSH like any others.

One server on a loopback port serves them all, and the login name says which node is meant.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from clustertool.config.cluster_file import MAX_LOCAL_WORKERS, ClusterConfig
from clustertool.errors import InputError, NodeError
from clustertool.model.node import Node, name_of, role_of
from clustertool.model.ssh_target import Target
from clustertool.model.visible_gpus import CUDA, HIP, ROCR, hides_all
from clustertool.ssh.link import Link, Stream
from clustertool.ssh.openssh import ProcessChannel
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of
from clustertool.supervisor.daemon import Daemon
from clustertool.util.files import lock_file, make_private_folder, write_atomically

ADDRESS = "127.0.0.1"
HOST_KEY_ALIAS = "clustertool-local"
TOKEN_VARIABLE = "CLUSTERTOOL_NODE_TOKEN"
ORIGIN_VARIABLE = "CLUSTERTOOL_ORIGIN"
_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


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


class LocalProvider:
    def __init__(self, config: ClusterConfig, state: StateFolder) -> None:
        self._config = config
        self._state = state
        self._folder = LocalFolder(state)

    def plan(self, workers: int | None) -> list[Node]:
        count = self._config.worker_count if workers is None else workers
        if not 0 <= count <= MAX_LOCAL_WORKERS:
            raise InputError(f"--workers must be from 0 to {MAX_LOCAL_WORKERS} on `local`.")
        # The GPUs are dealt to the nodes that have slots, workers first.
        dealt = [rank for rank in [*range(1, count + 1), 0] if self._config.slots_for(rank) != 0]
        chosen = {name: os.environ[name] for name in (CUDA, HIP, ROCR) if name in os.environ}
        return [
            Node(
                name=name_of(rank),
                role=role_of(rank),
                rank=rank,
                address=ADDRESS,
                target=Target(ADDRESS),
                slots=self._config.slots_for(rank),
                gpus=None if rank in dealt and not hides_all(chosen) else (),
                gpu_variables=tuple(chosen.items()),
                gpu_share=(dealt.index(rank), len(dealt)) if rank in dealt else (0, 1),
            )
            for rank in range(count + 1)
        ]

    def create(self, workers: int | None) -> list[Node]:
        if self._config.shared:
            Path(self._config.shared).mkdir(parents=True, exist_ok=True)
        return self._serve(self.plan(workers))

    def running(self, deployment: Deployment | None) -> list[Node]:
        return self._serve(deployment.nodes) if deployment and deployment.launched else []

    @contextlib.contextmanager
    def visit(self, nodes: list[Node]) -> Iterator[list[Node]]:
        """After `shutdown`, the last visitor to leave stops the server."""
        make_private_folder(self._folder.path)
        with self._folder.visitors.open("a") as visitors:
            fcntl.flock(visitors, fcntl.LOCK_SH)
            try:
                yield self._serve(nodes) if nodes else []
            finally:
                fcntl.flock(visitors, fcntl.LOCK_UN)
                deployment = self._state.read()
                if not (deployment and deployment.launched) and lock_file(visitors.fileno(), 0):
                    self._folder.daemon.stop()

    def release(self, delete_storage: bool) -> None:
        self._folder.daemon.stop()
        if delete_storage and self._folder.nodes.exists():
            shutil.rmtree(self._folder.nodes)

    def location(self, path: str) -> str:
        return path.replace("~", str(self._folder.home("*")), 1) if path[0] == "~" else path

    def _serve(self, nodes: list[Node]) -> list[Node]:
        folder = self._folder
        for node in nodes:
            make_private_folder(folder.home(node.name))
            token = folder.token(node.name)
            # With an empty one, the node's agent would take all of the user's processes for its.
            if not (token.is_file() and re.fullmatch(rb"[0-9a-f]{32}", token.read_bytes())):
                write_atomically(token, secrets.token_hex(16).encode(), mode=0o600)
        # The nodes' own record of it is in the state folder, and may be lost with that.
        origin = msgspec.json.encode(origin_of(self._config)).decode()
        folder.daemon.start({**_node_environment(self._config), ORIGIN_VARIABLE: origin})
        port = int(folder.port.read_text())

        def target(node: Node) -> Target:
            return Target(
                ADDRESS,
                node.name,
                port,
                str(folder.client_key),
                known_hosts=str(folder.known_hosts),
                host_key_alias=HOST_KEY_ALIAS,
            )

        return [msgspec.structs.replace(node, target=target(node)) for node in nodes]


@contextlib.contextmanager
def stand_in_node(config: ClusterConfig) -> Iterator[Link]:
    """Runs commands as a new node would, with no server and no state."""
    with tempfile.TemporaryDirectory() as home:
        yield OwnShell({**_node_environment(config), "HOME": home})


class OwnShell:
    name, is_alive = "this machine", True

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env

    def execute(self, command: str) -> ProcessChannel:
        return ProcessChannel(["/bin/sh", "-c", command], self._env)

    def tunnel(self, host: str, port: int) -> Stream:
        raise NodeError("this machine needs no tunnel to itself")

    def close(self) -> None:
        pass


def _node_environment(config: ClusterConfig) -> dict[str, str]:
    """The user's, adjusted for nodes that have homes of their own on a shared machine."""
    defaults = dict.fromkeys(_ONE_THREAD, "1")
    defaults |= {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("CLUSTERTOOL_", "SSH_")) and name not in config.secrets
    }
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    # Without SPT_NOENV, setproctitle wipes the environment, and the node's token with it.
    return {**defaults, **inherited, "PATH": path, "SPT_NOENV": "1"}
