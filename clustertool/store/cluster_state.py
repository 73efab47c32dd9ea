"""A cluster's folder on this machine. One object owns its paths."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, DamagedStateError
from clustertool.model.node import Node
from clustertool.model.sweeps import Code, DataEntry
from clustertool.store.origin import Origin, OriginRecord, origin_of
from clustertool.util.files import (
    damaged_copy_path,
    lock_file,
    make_private_folder,
    write_atomically,
)
from clustertool.util.home import state_home

T = TypeVar("T")

FORMAT = 1
RESULTS_FOLDER = "clustertool-results"
MAX_SOCKET_PATH_BYTES = 100  # Linux allows 107, and macOS 103


class Deployment(Struct, kw_only=True):
    """What was last launched. It outlives `shutdown`, as the trials' files do."""

    format: int = FORMAT
    id: str
    config: ClusterConfig
    launched: bool = False
    nodes: list[Node] = []
    former: list[Node] = []  # no longer in the cluster, but they may hold trials' files
    code: Code | None = None
    data: tuple[DataEntry, ...] | None = None  # the versions that nodes get as they are set up
    data_round: int = 0  # a node that has had this round of uploads is not checked again
    file_text: str = ""  # the cluster file, for whoever attaches without it
    origin: Origin | None = None  # None in what an earlier release stored
    takeovers: int = 0  # how often `attach` has claimed the nodes
    # On machines that exist already. Only `launch` changes these, whatever the file says.
    supervisor_node: Node | None = None  # where the supervisor is installed; None is here
    former_masters: list[Node] = []  # out of reach when they were replaced

    @property
    def hosted_on(self) -> Node | None:
        """The node of whose store the one here is a replica, if it is one."""
        return self.supervisor_node if self.launched else None

    @property
    def was_ever_launched(self) -> bool:
        """Else a command has only looked at it, and its id means nothing."""
        return bool(self.origin or self.launched or self.code)

    @property
    def label(self) -> str:
        """Marks the cluster's folders and processes on the nodes."""
        return f"{self.config.name}-{self.id}"

    @property
    def home(self) -> str:
        return f"~/.clustertool/{self.label}"

    @property
    def supervisor_folder(self) -> str:
        """The state folder on `supervisor_node`."""
        return f"{self.home}/supervisor"

    @property
    def workdir(self) -> str:
        return f"{self.home}/code"

    @property
    def code_copies(self) -> list[str]:
        """Where else a node may have the code, and an environment may point."""
        return [self.workdir, self.config.workdir]

    @property
    def storage(self) -> str:
        return f"{self.config.shared}/{self.label}" if self.config.shared else self.home

    def node_named(self, name: str) -> Node | None:
        return next((node for node in self.nodes + self.former if node.name == name), None)

    def record_for_nodes(self, state: StateFolder) -> OriginRecord:
        names = tuple(node.name for node in self.nodes)
        origin = self.origin or origin_of(self.config)
        master = self.supervisor_node.name if self.supervisor_node else ""
        folder = "" if master else str(state.path)  # only a supervisor beside `fab` has one there
        return OriginRecord(origin, self.takeovers, folder, names, master)


class _Format(Struct):
    format: int


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = path / "store.sqlite"
        self.backup = path / "backup.sqlite"
        self.snapshots = path / "snapshots"
        self.data = path / "data"
        self.local = path / "local"
        self._deployment = path / "cluster.json"
        self._stopped = path / "stopped"

    @classmethod
    def of(cls, name: str) -> StateFolder:
        return cls(state_home() / "clusters" / name)

    @property
    def socket(self) -> Path:
        inside = self.path / "socket"
        if len(os.fsencode(inside)) <= MAX_SOCKET_PATH_BYTES:
            return inside
        # Not $TMPDIR: it differs between logins, and is itself long on a Mac.
        folder = Path(f"/tmp/clustertool-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.getuid() or status.st_mode != stat.S_IFDIR | 0o700:
            raise ClusterToolError(f"{folder} is not yours alone. Set a shorter CLUSTERTOOL_HOME.")
        return folder / hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]

    def read(self) -> Deployment | None:
        deployment = read_stored(self._deployment, Deployment)
        if deployment and deployment.launched and self._stopped.exists():
            deployment.launched = False
        return deployment

    def check_not_lost(self) -> None:
        """A new one would have another id, and so know nothing of the store's trials."""
        had_one = (self.path / "id.lock").exists()  # a store that was brought here alone opens
        if had_one and self.store.exists() and not self._deployment.exists():
            raise DamagedStateError(self._deployment, "it is missing")

    def set_aside(self) -> Path | None:
        """Make way for a new deployment. Returns where the old file is now."""
        exists = os.path.lexists(self._deployment)
        return self._deployment.rename(damaged_copy_path(self._deployment)) if exists else None

    def mark_stopped(self, deployment: Deployment) -> None:
        """No command starts its supervisor again. An empty file fits on a disk that is full."""
        deployment.launched = False
        try:
            self.write(deployment)
        except OSError:
            self._stopped.touch()

    def read_or_create(self, config: ClusterConfig) -> Deployment:
        if deployment := self.read():
            return deployment
        with self.locked("id"):
            deployment = self.read() or Deployment(id=secrets.token_hex(4), config=config)
            self.write(deployment)
            return deployment

    def write(self, deployment: Deployment) -> None:
        write_atomically(self._deployment, msgspec.json.encode(deployment), mode=0o600)
        self._stopped.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self, purpose: str = "change", wait_s: float = 120) -> Iterator[None]:
        make_private_folder(self.path)
        if self.path.stat().st_mode & 0o077:  # as after a copy, or a restored backup
            self.path.chmod(0o700)
        with (self.path / f"{purpose}.lock").open("a") as lock:
            if not lock_file(lock.fileno(), wait_s):
                raise ClusterToolError(
                    f"Another command has been changing `{self.path.name}` for {wait_s:g}s. "
                    "Let it finish, then try again."
                )
            yield


def read_stored(path: Path, kind: type[T]) -> T | None:
    """A JSON file of the state, which carries its `format`."""
    try:
        data = path.read_bytes()
        if msgspec.json.decode(data, type=_Format).format > FORMAT:
            raise newer_format(path)
        return msgspec.json.decode(data, type=kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise DamagedStateError(path, error) from None


def known_clusters() -> list[StateFolder]:
    return [StateFolder(path) for path in sorted(state_home().glob("clusters/*"))]


def newer_format(path: Path) -> ClusterToolError:
    return ClusterToolError(f"{path} was written by a newer clustertool. Upgrade this one.")
