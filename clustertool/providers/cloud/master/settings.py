"""What a master has been told, as it keeps it on its own disk and in the backup."""

from __future__ import annotations

import msgspec
from msgspec import Struct, field

from clustertool.providers.cloud.fleet.inventory import SavedInstances
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.store.cluster_state import FORMAT, Deployment, StateFolder, read_stored
from clustertool.util.files import write_atomically

SUCCESSOR_FILE = "summons.json"
_MASTER_FILE = "orders.json"


class MasterSettings(Struct, kw_only=True):
    """A master that has these has taken over."""

    format: int = FORMAT
    spec: ClusterSpec = field(name="site")
    master: CloudInstance
    is_restored: bool = False  # its store began as a backup, which may have been behind

    @staticmethod
    def read(state: StateFolder) -> MasterSettings | None:
        return read_stored(state.path / _MASTER_FILE, MasterSettings)

    def write(self, state: StateFolder) -> None:
        write_atomically(state.path / _MASTER_FILE, msgspec.json.encode(self))

    @staticmethod
    def delete(state: StateFolder) -> None:
        (state.path / _MASTER_FILE).unlink(missing_ok=True)


class SuccessorSettings(Struct, kw_only=True):
    """From a successor's user data: enough to find itself, and all the rest."""

    format: int = FORMAT
    region: str
    identity: ClusterIdentity
    token: str  # of the request that started it
    folder: str  # with the backup

    @staticmethod
    def read(state: StateFolder) -> SuccessorSettings | None:
        return read_stored(state.path / SUCCESSOR_FILE, SuccessorSettings)

    def write(self, state: StateFolder) -> None:
        write_atomically(state.path / SUCCESSOR_FILE, msgspec.json.encode(self))


class BackupMetadata(Struct, kw_only=True):
    """It travels inside the store's copy: an attempt must be read with the instance it ran on."""

    format: int = FORMAT
    spec: ClusterSpec = field(name="site")
    deployment: Deployment
    instances: SavedInstances = field(name="census")
