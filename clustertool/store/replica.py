"""Keep a copy of a store on another machine, by asking only for what has changed.

Every write to a store gives its row the table's highest rowid. So the copy's own highest rowids
say where it stands.
"""

from __future__ import annotations

import contextlib
import sqlite3
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from clustertool.errors import ClusterToolError
from clustertool.model.sweeps import Code
from clustertool.store.records import Store
from clustertool.store.schema import BUSY_S, LATER_TABLES, add_later_tables, tables_in

PAGE_ROWS = 5000
_TABLES = ("sweeps", "settings", "trials", "attempts", "points", "journal", *LATER_TABLES)

Position = dict[str, int]


class Page(Struct):
    rows: dict[str, list[list[Any]]]  # by table; each starts with its rowid
    is_last: bool
    epoch: int = 0  # changes when the original is restored, and its rowids start anew


class _Named(Struct):
    name: str
    code: Code


def position_of(path: Path) -> Position:
    with _connect(path) as db:
        return _position(db)


def page_after(path: Path, position: Position) -> Page:
    with _connect(path) as db:
        db.execute("BEGIN")  # one moment's view of all the tables
        missing = LATER_TABLES.keys() - tables_in(db)  # the first release has and asks for none
        rows = {
            table: db.execute(
                f"SELECT rowid, * FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {PAGE_ROWS}",
                (position[table],),
            ).fetchall()
            for table in _TABLES
            if table in position and table not in missing
        }
        epoch = db.execute("PRAGMA application_id").fetchone()[0]
    return Page(rows, all(len(page) < PAGE_ROWS for page in rows.values()), epoch)


def catch_up(path: Path, source: str, next_page: Callable[[Position], Page]) -> None:
    """`source` names the original. A copy of another one is replaced, all at once."""
    with _connect(path) as db, db:
        db.execute("BEGIN IMMEDIATE")
        add_later_tables(db)
        saved_logs: dict[str, str | None] = {}
        while True:
            position = _position(db)
            page = next_page(position)
            mark = zlib.crc32(source.encode(), page.epoch) >> 1
            if db.execute("PRAGMA application_id").fetchone()[0] != mark:
                saved_logs |= dict(db.execute("SELECT key, saved_log FROM attempts").fetchall())
                for table in _TABLES:
                    db.execute(f"DELETE FROM {table}")
                db.execute(f"PRAGMA application_id = {mark}")
                if any(position.values()):
                    continue
            for row in page.rows["sweeps"]:
                _check_names(msgspec.json.decode(row[-1], type=_Named))
            for row in page.rows["attempts"]:  # where a log was saved is this machine's to know
                known = db.execute("SELECT saved_log FROM attempts WHERE key = ?", row[1:2])
                saved_logs.update((row[1], log) for (log,) in known if log)
            page.rows["attempts"] = [[*row[:-1], None] for row in page.rows["attempts"]]
            for table in _TABLES:
                _insert(db, table, page.rows.get(table, []))
            if page.is_last:
                break
        db.executemany(
            "UPDATE attempts SET saved_log = ? WHERE key = ?",
            [(v, k) for k, v in saved_logs.items()],
        )


def copy_whole(path: Path, target: Path) -> None:
    """Into one file that needs no other beside it."""
    target.unlink(missing_ok=True)
    with _connect(path) as db, contextlib.closing(sqlite3.connect(target)) as copy:
        db.backup(copy)
        copy.execute("UPDATE attempts SET saved_log = NULL WHERE saved_log IS NOT NULL")
        copy.commit()


def _check_names(sweep: _Named) -> None:
    """Files and folders here are named after them."""
    for name in (sweep.name, sweep.code.snapshot):
        if name == ".." or "/" in name:
            raise ClusterToolError(f"The master's store has a path where a name belongs: {name!r}")


def _connect(path: Path) -> contextlib.closing[sqlite3.Connection]:
    Store(path).close()  # which makes the tables, and refuses another format
    return contextlib.closing(sqlite3.connect(path, timeout=BUSY_S, isolation_level=None))


def _position(db: sqlite3.Connection) -> Position:
    def end_of(table: str) -> int:
        return db.execute(f"SELECT max(rowid) FROM {table}").fetchone()[0] or 0

    missing = LATER_TABLES.keys() - tables_in(db)
    return {table: 0 if table in missing else end_of(table) for table in _TABLES}


def _insert(db: sqlite3.Connection, table: str, rows: list[list[Any]]) -> None:
    if rows:
        names = ["rowid", *(column[1] for column in db.execute(f"PRAGMA table_info({table})"))]
        marks = ", ".join("?" * len(names))
        db.executemany(f"REPLACE INTO {table} ({', '.join(names)}) VALUES ({marks})", rows)
