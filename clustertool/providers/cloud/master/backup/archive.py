"""A copy of the master's store on the shared storage, with all else that the next master needs.

The storage can hang, so it is touched only in threads that no one waits for without a limit.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import Struct, field

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.fleet.instances import SavedInstances
from clustertool.providers.cloud.master.backup.signatures import check_and_strip, sign
from clustertool.providers.cloud.master.settings import Orders
from clustertool.providers.cloud.repair_state import is_sound
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.store import replica
from clustertool.store.cluster_state import FORMAT, Deployment, StateFolder, newer_format
from clustertool.store.records import opened
from clustertool.store.result_tables import write_tables
from clustertool.supervisor.hosting.install import KIT, SNAPSHOTS, link_snapshots, supervisor_folder
from clustertool.util.deadline import HungError, within

STORE = "store.sqlite"
EVERY_S = 15.0  # for each megabyte of the store, since EFS bills for what is written
RAREST_S = 900.0
RESTORE_S = 120.0

log = logging.getLogger(__name__)


class Estate(Struct, kw_only=True):
    """It travels inside the store's copy: an attempt must be read with the instance it ran on."""

    format: int = FORMAT
    spec: ClusterSpec = field(name="site")
    deployment: Deployment
    tracker: SavedInstances = field(name="census")


class RefusedBackupError(ClusterToolError):
    def __init__(self, path: str, why: str) -> None:
        super().__init__(
            f"The backup of the results, {path}, is not used: {why}.\n"
            "To go on from this machine's copy and the trials' own records: "
            "fab launch --backup discard. If you know who wrote it: fab launch --backup trust"
        )


def open_backup(copy: Path, path: str, signers: Collection[str] | None) -> Estate | None:
    """Make a store of the `copy` of the backup at `path`, unless that is not ours or not whole."""
    try:
        why = check_and_strip(copy, signers) or "it is damaged" * (not is_sound(copy))
        if not why:
            return _take_estate(copy)
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        why = f"it is damaged ({error})"
    copy.unlink()
    raise RefusedBackupError(path, why)


def restore(state: StateFolder, place: str, signers: Collection[str] | None) -> Estate | None:
    """For a master that has not used its store yet. `place` is the backup's folder."""
    folder = Path(place).expanduser()
    link_snapshots(state, folder / SNAPSHOTS)
    # A name of its own, as an earlier try may wake up and write.
    copy = state.path / f"restored-{secrets.token_hex(4)}"

    def fetch() -> bool:
        return STORE in os.listdir(folder) and bool(shutil.copyfile(folder / STORE, copy))

    try:
        if not within(RESTORE_S, folder, fetch):
            return None
    except HungError:
        raise ClusterToolError(f"the shared storage does not give {folder / STORE}") from None
    estate = open_backup(copy, f"{place}/{STORE}", signers)
    with contextlib.closing(sqlite3.connect(copy)) as db:
        db.execute(f"PRAGMA application_id = {secrets.randbits(31)}")  # a replica starts anew
    for ending in ("-wal", "-shm"):
        Path(f"{state.store}{ending}").unlink(missing_ok=True)
    copy.replace(state.store)
    return estate


def is_damaged(store: Path) -> bool:
    """Of a master's, which exists from the moment that it takes office."""
    try:
        return not (store.stat().st_size and is_sound(store))
    except FileNotFoundError:
        return True
    except (OSError, ClusterToolError):
        return False


class _LostStoreError(ClusterToolError):
    pass


class Backup:
    def __init__(
        self,
        state: StateFolder,
        deployment: Deployment,
        key: Ed25519PrivateKey,
        on_damage: Callable[[], None],
    ) -> None:
        """`on_damage` is called when the store is damaged. That is never backed up."""
        self.current_at = (
            0.0  # all that was committed before then, by the monotonic clock, is in it
        )
        self.is_own_disk_at_fault = False  # for the last failure, rather than the storage
        self._key, self._on_damage = key, on_damage
        self.is_urgent = False  # the master may go at any moment, so every change is due
        self._state = state
        self._storage = Path(deployment.storage).expanduser()
        self._folder = Path(supervisor_folder(deployment)).expanduser()
        self._writing = threading.Lock()
        self._written: tuple[replica.Position, bytes] | None = None
        self._has_kit = False
        self._due_at = 0.0

    def write_if_due(self) -> None:
        if self.is_urgent or time.monotonic() >= self._due_at:
            self._write(tables=False)

    def write_within(self, limit_s: float, tables: bool = False) -> bool:
        try:
            return within(limit_s, self._folder, lambda: self._write(tables, limit_s))
        except HungError:
            return False

    def _write(self, tables: bool, patience_s: float = -1) -> bool:
        if not self._writing.acquire(timeout=patience_s):
            return False
        try:
            if not self._has_kit:
                self._publish(self._state.path / KIT, KIT)
                self._has_kit = True
            began = time.monotonic()
            self._write_store()
            self.current_at = began
            if tables:
                self._write_tables()
        except (OSError, sqlite3.Error, ClusterToolError) as error:
            log.warning("the store was not backed up: %s", error)
            if isinstance(error, _LostStoreError) or is_damaged(self._state.store):
                self._on_damage()
            self._due_at = time.monotonic() + EVERY_S
            return False
        finally:
            self._writing.release()
        return True

    def _write_store(self) -> None:
        self.is_own_disk_at_fault = True
        position, estate = replica.position_of(self._state.store), self._estate()
        if (position, msgspec.json.encode(estate)) == self._written:
            self.is_own_disk_at_fault = False
            return
        if self._written and self._written[0]["sweeps"] and not position["sweeps"]:
            raise _LostStoreError("it has been emptied")
        whole = self._state.path / "backup"
        while True:  # again if the nodes changed meanwhile
            replica.copy_whole(self._state.store, whole)
            before, estate = estate, self._estate()
            if estate.deployment.nodes == before.deployment.nodes:
                break
        if not is_sound(whole):
            raise _LostStoreError("it is damaged")
        encoded = msgspec.json.encode(estate)
        with contextlib.closing(sqlite3.connect(whole)) as db, db:
            db.execute("CREATE TABLE estate AS SELECT ? AS json", (encoded,))
        sign(whole, self._key)
        self.is_own_disk_at_fault = False
        self._publish(whole, STORE)
        megabytes = max(1, whole.stat().st_size / 1e6)
        self._written = position, encoded
        self._due_at = time.monotonic() + min(EVERY_S * megabytes, RAREST_S)

    def _estate(self) -> Estate:
        orders, deployment = Orders.read(self._state), self._state.read()
        assert orders
        assert deployment
        return Estate(
            spec=orders.spec, deployment=deployment, tracker=SavedInstances.read(self._state.path)
        )

    def _publish(self, path: Path, name: str) -> None:
        # The folder is never made here: if it is missing, the storage is not mounted.
        draft = self._folder / f".{name}.new"
        with path.open("rb") as source, draft.open("wb") as target:
            shutil.copyfileobj(source, target)
            target.flush()
            os.fsync(target.fileno())
        draft.replace(self._folder / name)

    def _write_tables(self) -> None:
        with opened(self._state.store) as store:
            tables = [store.ranking(s.name) for s in store.sweeps()]
        for results in tables if self._folder.exists() else ():
            with contextlib.suppress(OSError):
                write_tables(results, self._storage / "sweeps" / results.sweep)


def _take_estate(copy: Path) -> Estate | None:
    """A copy that `launch` has seeded has none."""
    with contextlib.closing(sqlite3.connect(copy)) as db, db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'estate'").fetchone():
            return None
        (encoded,) = db.execute("SELECT json FROM estate").fetchone()
        db.execute("DROP TABLE estate")
    if msgspec.json.decode(encoded)["format"] > FORMAT:
        raise newer_format(Path(STORE))
    return msgspec.json.decode(encoded, type=Estate)
