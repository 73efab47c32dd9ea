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
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from clustertool.config.cluster_file import MAX_LOCAL_WORKERS, ClusterConfig
from clustertool.errors import InputError
from clustertool.model.node import Node, name_of, role_of
from clustertool.model.ssh_target import Target
from clustertool.model.visible_gpus import CUDA, HIP, ROCR, hides_all
from clustertool.nodes.access import Access
from clustertool.nodes.selection import Hosts, select
from clustertool.nodes.ship.workdir import Entry
from clustertool.providers.base import Template
from clustertool.providers.context import OpenBucket
from clustertool.providers.hosts.provider import HostsProvider
from clustertool.providers.hosts.shutdown.stop import stop_daemon
from clustertool.providers.local.direct import OwnShell, all_nodes, busy_nodes
from clustertool.providers.local.folder import ADDRESS, HOST_KEY_ALIAS, ORIGIN_VARIABLE, LocalFolder
from clustertool.ssh.link import Link
from clustertool.ssh.logins import Keyring
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of
from clustertool.util.files import lock_file, make_private_folder, write_atomically

_ONE_THREAD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


_CLUSTER_FILE = """\
# Three nodes on this machine. Trials use the Python that runs clustertool.
name: {name}
provider: local
workers: {{count: 2}}  # the master runs trials too
{activate}
# data: {{data: ~/datasets/mine}}  # appears as ./data in every trial
"""


class LocalProvider(HostsProvider):
    template = Template(_CLUSTER_FILE)

    def __init__(self, config: ClusterConfig, keyring: Keyring, open_bucket: OpenBucket) -> None:
        super().__init__(config, keyring, open_bucket)
        self._config, self._state = config, self.context.state
        self._folder = LocalFolder(self._state)

    def check_inputs(self) -> list[Entry]:
        """Other nodes refuse a second cluster by their records. Ours would go with our state."""
        # Asked twice, as a command beside this one may be launching it.
        if not self._was_launched() and busy_nodes(self._state) and not self._was_launched():
            raise InputError(
                f"`{self._config.name}` still runs, but its state in {self._state.path} is lost. "
                "Stop it first: fab shutdown"
            )
        return super().check_inputs()

    def check_names(self, hosts: Hosts) -> None:
        """`launch --workers` outranks the file."""
        known = self._state.read()
        is_running = known and known.launched and known.config.provider == self._config.provider
        select(hosts, known.nodes if known and is_running else self.plan_nodes(None), None)

    @contextlib.contextmanager
    def stand_in_node(self) -> Iterator[tuple[Node, Link]]:
        with tempfile.TemporaryDirectory() as home:
            shell = OwnShell({**_node_environment(self._config), "HOME": home})
            yield self.plan_nodes(None)[0], shell

    def plan_nodes(self, workers: int | None) -> list[Node]:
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

    def create_nodes(self, workers: int | None) -> list[Node]:
        if self._config.shared:
            Path(self._config.shared).mkdir(parents=True, exist_ok=True)
        return self._serve(self.plan_nodes(workers))

    def running_nodes(self, known: Deployment | None) -> list[Node]:
        return self._serve(known.nodes) if known and known.launched else []

    @contextlib.contextmanager
    def serving(self, nodes: list[Node]) -> Iterator[list[Node]]:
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

    def stop_serving(self) -> dict[str, str]:
        return stop_daemon(self._folder.daemon)

    def delete_nodes(self) -> None:
        self._folder.daemon.stop()
        if self._folder.nodes.exists():
            shutil.rmtree(self._folder.nodes)

    def access(self, nodes: list[Node], has_agent: bool) -> Sequence[Access]:
        return all_nodes(self._state)

    def busy_finder(self, nodes: list[Node], has_agent: bool) -> Callable[[], Sequence[Access]]:
        return lambda: busy_nodes(self._state)

    def location(self, path: str) -> str:
        return path.replace("~", str(self._folder.home("*")), 1) if path[0] == "~" else path

    def _was_launched(self) -> bool:
        known = self._state.read()
        return bool(known and known.was_ever_launched)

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
        if not name.startswith(("CLUSTERTOOL_", "SSH_")) and name not in config.secret_names
    }
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    # Without SPT_NOENV, setproctitle wipes the environment, and the node's token with it.
    return {**defaults, **inherited, "PATH": path, "SPT_NOENV": "1"}
