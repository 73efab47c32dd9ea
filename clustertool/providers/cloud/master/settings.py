"""What a master has been told, as it keeps it on its own disk."""

from __future__ import annotations

import msgspec
from msgspec import Struct, field

from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.store.cluster_state import FORMAT, StateFolder, read_stored
from clustertool.util.files import write_atomically

SUMMONS = "summons.json"
_ORDERS = "orders.json"


class Orders(Struct, kw_only=True):
    """A master that has these is in office."""

    format: int = FORMAT
    spec: ClusterSpec = field(name="site")
    master: CloudInstance
    is_restored: bool = False  # its store began as a backup, which may have been behind

    @staticmethod
    def read(state: StateFolder) -> Orders | None:
        return read_stored(state.path / _ORDERS, Orders)

    def write(self, state: StateFolder) -> None:
        write_atomically(state.path / _ORDERS, msgspec.json.encode(self))

    @staticmethod
    def withdraw(state: StateFolder) -> None:
        (state.path / _ORDERS).unlink(missing_ok=True)


class Summons(Struct, kw_only=True):
    """From a successor's user data: enough to find itself, and all the rest."""

    format: int = FORMAT
    region: str
    identity: ClusterIdentity
    token: str  # of the request that started it
    folder: str  # with the backup

    @staticmethod
    def read(state: StateFolder) -> Summons | None:
        return read_stored(state.path / SUMMONS, Summons)

    def write(self, state: StateFolder) -> None:
        write_atomically(state.path / SUMMONS, msgspec.json.encode(self))
