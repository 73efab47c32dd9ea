"""The store's file: its tables, its version and its transactions."""

from __future__ import annotations

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from clustertool.errors import ClusterToolError, DamagedStoreError
from clustertool.store.cluster_state import newer_format
from clustertool.util.files import damaged_copy_path, lock_file

T = TypeVar("T")

FORMAT = 3
BUSY_S = 60
_NETWORK_DISKS = ("nfs", "cifs", "smb", "afs", "lustre", "gpfs", "ceph", "beegfs", "fuse", "9p")
_SIGNS_OF_DAMAGE = ("no such ", "Could not decode", "unsupported file format", "malformed")

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS sweeps (name TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS settings (id TEXT, sweep TEXT, setting TEXT, PRIMARY KEY (sweep, id));
CREATE TABLE IF NOT EXISTS trials (
    sweep TEXT, id TEXT, state TEXT, attempts INTEGER, record TEXT, PRIMARY KEY (sweep, id)
);
CREATE INDEX IF NOT EXISTS trials_by_state ON trials (sweep, state);
CREATE TABLE IF NOT EXISTS attempts (
    key TEXT PRIMARY KEY, sweep TEXT, trial TEXT, number INTEGER, is_open INTEGER, record TEXT,
    metrics TEXT NOT NULL DEFAULT '{{}}', points_read INTEGER NOT NULL DEFAULT 0, saved_log TEXT
);
CREATE INDEX IF NOT EXISTS attempts_by_trial ON attempts (sweep, trial, number);
CREATE TABLE IF NOT EXISTS points (attempt TEXT, rows TEXT);
CREATE INDEX IF NOT EXISTS points_by_attempt ON points (attempt);
CREATE TABLE IF NOT EXISTS journal (id INTEGER PRIMARY KEY, sweep TEXT, note TEXT);
CREATE TABLE IF NOT EXISTS reached (node TEXT PRIMARY KEY);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Added since format 3 was released, whose programs pass them over. Whoever writes one makes them.
LATER_TABLES = {
    "events": "key TEXT PRIMARY KEY, at REAL, record TEXT",
    "deliveries": "name TEXT PRIMARY KEY, record TEXT",
}
# A changed row goes to the end of its table, as with REPLACE. A replica relies on that.
TO_THE_END = "rowid = (SELECT max(rowid) + 1 FROM attempts)"


class Database:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, timeout=BUSY_S)
        try:
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise newer_format(path)
            if 0 < version < FORMAT:
                raise ClusterToolError(
                    f"{path} has format {version}, from before clustertool's first release, and "
                    "cannot be read. The trials' files are not affected.\n"
                    f"To start anew: fab shutdown, then move {path.parent} away."
                )
            if version == 0:
                _create(self._db, path)
            self._db.execute("PRAGMA synchronous = FULL")
        except BaseException:
            self._db.close()
            raise

    def verify(self) -> None:
        """Read every page. A damaged one otherwise shows only when a query comes to it."""
        (verdict,) = self._db.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict.splitlines()[-1])

    def copy_to(self, target: Path) -> None:
        # So that losing the log would cost only what the nodes can tell again.
        self._db.execute("PRAGMA wal_checkpoint")
        with contextlib.closing(sqlite3.connect(target)) as copy:
            self._db.backup(copy)

    def commit(self) -> None:
        self._db.commit()

    def roll_back(self) -> None:
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def _all(self, kind: type[T], query: str, *arguments: str) -> list[T]:
        rows = self._db.execute(query, arguments)
        return [msgspec.json.decode(text, type=kind) for (text,) in rows]


def tables_in(db: sqlite3.Connection) -> set[str]:
    return {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


def add_later_tables(db: sqlite3.Connection) -> None:
    """As part of the caller's transaction, so that a reader finds all or none."""
    if not db.in_transaction:
        db.execute("BEGIN IMMEDIATE")
    for table, columns in LATER_TABLES.items():
        db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what SQLite and the decoders raise into words for the user."""
    try:
        yield
    except (sqlite3.Error, msgspec.DecodeError, json.JSONDecodeError) as error:
        # Those are the disk's troubles, such as being full, and pass when it is fixed.
        is_passing = isinstance(error, sqlite3.OperationalError)
        if is_passing and not str(error).startswith(_SIGNS_OF_DAMAGE):
            raise ClusterToolError(f"Cannot use the store {path}: {error}") from None
        raise DamagedStoreError(path, error) from None


def check_not_lost(path: Path) -> None:
    """SQLite takes a missing or emptied file for a new one. Its lock file says that it is not."""
    try:
        lock = path.with_suffix(".lock").stat()
    except FileNotFoundError:
        return
    if not path.exists():
        raise DamagedStoreError(path, "it is missing")
    # An earlier release left no mark, so there only time tells that it is not being created.
    was_created = lock.st_size or time.time() - lock.st_mtime > BUSY_S
    if was_created and not path.stat().st_size:
        raise DamagedStoreError(path, "it is empty")


def mark_created(path: Path) -> None:
    with path.with_suffix(".lock").open("a") as lock:
        lock.write("created\n")


def set_aside(path: Path) -> Path | None:
    """Make way for a new store. Returns where the old one is now, if there was one."""
    aside = damaged_copy_path(path)
    for ending in ("-wal", "-shm", "-journal", ""):
        with contextlib.suppress(FileNotFoundError):
            Path(f"{path}{ending}").rename(f"{aside}{ending}")
    path.with_suffix(".lock").unlink(missing_ok=True)
    return aside if aside.exists() else None


def _create(db: sqlite3.Connection, path: Path) -> None:
    if path.name == ":memory:":
        db.executescript(_SCHEMA)
        return
    # In turn: of two that switch to WAL at once, SQLite fails one without waiting.
    with path.with_suffix(".lock").open("a") as lock:
        lock_file(lock.fileno(), BUSY_S)
        if not _is_on_network(path):  # WAL needs memory that every client shares
            db.execute("PRAGMA journal_mode = WAL")
        db.executescript(_SCHEMA)
        # Or the loss of the log would leave a store without tables, which passes for a new one.
        db.execute("PRAGMA wal_checkpoint")
    mark_created(path)


def _is_on_network(path: Path) -> bool:
    import psutil

    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_DISKS)
