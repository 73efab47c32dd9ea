"""The store's file: its tables, its version and its transactions."""

from __future__ import annotations

import sqlite3
from pathlib import Path
from typing import TypeVar

import msgspec

from clustertool.state import newer_format, take_lock

T = TypeVar("T")

FORMAT = 3
BUSY_S = 60
_NETWORK_DISKS = ("nfs", "cifs", "smb", "afs", "lustre", "gpfs", "ceph", "beegfs", "fuse", "9p")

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
# A changed row goes to the end of its table, as with REPLACE. A replica relies on that.
TO_THE_END = "rowid = (SELECT max(rowid) + 1 FROM attempts)"


class Database:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, timeout=BUSY_S)
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT:
            self._db.close()
            raise newer_format(path)
        if version == 0:
            _create(self._db, path)
        self._is_older = 0 < version < FORMAT
        self._db.execute("PRAGMA synchronous = FULL")

    def commit(self) -> None:
        # Older rows are read as they are. Only a write raises the format, because the older
        # release's supervisor may still be using the store.
        is_raised = self._is_older and self._db.in_transaction
        if is_raised:
            self._db.execute(f"PRAGMA user_version = {FORMAT}")
        self._db.commit()
        self._is_older &= not is_raised

    def roll_back(self) -> None:
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def _all(self, kind: type[T], query: str, *arguments: str) -> list[T]:
        rows = self._db.execute(query, arguments)
        return [msgspec.json.decode(text, type=kind) for (text,) in rows]


def _create(db: sqlite3.Connection, path: Path) -> None:
    if path.name == ":memory:":
        db.executescript(_SCHEMA)
        return
    # In turn: of two that switch to WAL at once, SQLite fails one without waiting.
    with path.with_suffix(".lock").open("a") as lock:
        take_lock(lock.fileno(), BUSY_S)
        if not _is_on_network(path):  # WAL needs memory that every client shares
            db.execute("PRAGMA journal_mode = WAL")
        db.executescript(_SCHEMA)


def _is_on_network(path: Path) -> bool:
    import psutil

    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_DISKS)
