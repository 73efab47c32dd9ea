"""A copy of the master's store on the shared storage, with all else that the next master needs.

The storage can hang, so it is touched only in threads that no one waits for without a limit.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import sqlite3
from collections.abc import Collection
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.master.actions import CopyStore, StoreCopy, UploadBackup
from clustertool.providers.cloud.master.backup.schedule import LostStoreError
from clustertool.providers.cloud.master.backup.signatures import check_and_strip, sign
from clustertool.providers.cloud.master.settings import BackupMetadata
from clustertool.providers.cloud.repair_state import is_sound
from clustertool.store import replica
from clustertool.store.cluster_state import FORMAT, Deployment, StateFolder, newer_format
from clustertool.store.records import opened
from clustertool.store.result_tables import write_tables
from clustertool.supervisor.hosting.install import KIT, SNAPSHOTS, link_snapshots, supervisor_folder
from clustertool.util.deadline import HungError, within
from clustertool.util.files import copy_atomically

STORE = "store.sqlite"
_COPY = "backup"
RESTORE_S = 120.0


class RefusedBackupError(ClusterToolError):
    def __init__(self, path: str, why: str) -> None:
        super().__init__(
            f"The backup of the results, {path}, is not used: {why}.\n"
            "To go on from this machine's copy and the trials' own records: "
            "fab launch --backup discard. If you know who wrote it: fab launch --backup trust"
        )


def open_backup(copy: Path, path: str, signers: Collection[str] | None) -> BackupMetadata | None:
    """Make a store of the `copy` of the backup at `path`, unless that is not ours or not whole."""
    try:
        why = check_and_strip(copy, signers) or "it is damaged" * (not is_sound(copy))
        if not why:
            return _take_metadata(copy)
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        why = f"it is damaged ({error})"
    copy.unlink()
    raise RefusedBackupError(path, why)


def restore(
    state: StateFolder, place: str, signers: Collection[str] | None
) -> BackupMetadata | None:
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
    metadata = open_backup(copy, f"{place}/{STORE}", signers)
    with contextlib.closing(sqlite3.connect(copy)) as db:
        db.execute(f"PRAGMA application_id = {secrets.randbits(31)}")  # a replica starts anew
    for ending in ("-wal", "-shm"):
        Path(f"{state.store}{ending}").unlink(missing_ok=True)
    copy.replace(state.store)
    return metadata


def is_damaged(store: Path) -> bool:
    """Of a master's, which exists from the moment that it takes over."""
    try:
        return not (store.stat().st_size and is_sound(store))
    except FileNotFoundError:
        return True
    except (OSError, ClusterToolError):
        return False


def copy_store(state: StateFolder, action: CopyStore, key: Ed25519PrivateKey) -> StoreCopy | None:
    """Signed, and on the master's own disk. A store that is damaged is never backed up."""
    try:
        return _copy_store(state, action, key)
    except (OSError, sqlite3.Error, ClusterToolError) as error:
        if is_damaged(state.store):
            raise LostStoreError("the store is damaged") from error
        raise


def _copy_store(state: StateFolder, action: CopyStore, key: Ed25519PrivateKey) -> StoreCopy | None:
    def read_metadata() -> BackupMetadata:
        deployment = state.read()
        assert deployment
        return BackupMetadata(spec=action.spec, deployment=deployment, instances=action.instances)

    position, metadata, last = replica.position_of(state.store), read_metadata(), action.last
    if last and (last.position, last.metadata) == (position, msgspec.json.encode(metadata)):
        return None
    if last and last.position["sweeps"] and not position["sweeps"]:
        raise LostStoreError("the store has been emptied")
    whole = state.path / _COPY
    while True:  # again if the nodes changed meanwhile
        replica.copy_whole(state.store, whole)
        before, metadata = metadata, read_metadata()
        if metadata.deployment.nodes == before.deployment.nodes:
            break
    if not is_sound(whole):
        raise LostStoreError("the store is damaged")
    encoded = msgspec.json.encode(metadata)
    with contextlib.closing(sqlite3.connect(whole)) as db, db:
        db.execute("CREATE TABLE estate AS SELECT ? AS json", (encoded,))
    sign(whole, key)
    return StoreCopy(position, encoded, whole.stat().st_size / 1e6)


def upload_kit(state: StateFolder, deployment: Deployment) -> None:
    copy_atomically(state.path / KIT, Path(supervisor_folder(deployment), KIT).expanduser())


def upload(state: StateFolder, action: UploadBackup) -> None:
    folder = Path(supervisor_folder(action.deployment)).expanduser()
    if action.copy:
        copy_atomically(state.path / _COPY, folder / STORE)
    if action.with_tables and folder.exists():
        with opened(state.store) as store:
            tables = [store.ranking(sweep.name) for sweep in store.sweeps()]
        sweeps = Path(action.deployment.storage).expanduser() / "sweeps"
        for results in tables:
            with contextlib.suppress(OSError):
                write_tables(results, sweeps / results.sweep)


def _take_metadata(copy: Path) -> BackupMetadata | None:
    """A copy that `launch` has seeded has none."""
    with contextlib.closing(sqlite3.connect(copy)) as db, db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'estate'").fetchone():
            return None
        (encoded,) = db.execute("SELECT json FROM estate").fetchone()
        db.execute("DROP TABLE estate")
    if msgspec.json.decode(encoded)["format"] > FORMAT:
        raise newer_format(Path(STORE))
    return msgspec.json.decode(encoded, type=BackupMetadata)
