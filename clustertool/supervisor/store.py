"""The SQLite store: the only truth about sweeps. While a supervisor runs, only it writes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from clustertool.config.sweep_file import Metric
from clustertool.errors import ClusterToolError
from clustertool.state import newer_format, take_lock
from clustertool.sweep.board import Board
from clustertool.sweep.curves import Curve, Stretch, curve_of
from clustertool.sweep.events import Change
from clustertool.sweep.model import Attempt, Note, SweepRecord, Trial, TrialState
from clustertool.sweep.results import Results, TrialResult, result_of
from clustertool.sweep.space import Setting
from clustertool.sweep.tally import Row, Tally, best_of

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
_TO_THE_END = "rowid = (SELECT max(rowid) + 1 FROM attempts)"


class _Judging(msgspec.Struct):
    """The part of a plan that ranks, which is quick to decode whatever the rest holds."""

    metric: Metric | None = None
    repeat_over: str = ""


class _Judged(msgspec.Struct):
    plan: _Judging


class Store:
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

    def record(self, changes: Iterable[Change]) -> None:
        for change in changes:
            text = _encode(_without_secret(change))
            match change:
                case SweepRecord():
                    self._note_metric(change)
                    self._db.execute("REPLACE INTO sweeps VALUES (?, ?)", (change.name, text))
                case Trial():
                    self._db.execute(
                        "REPLACE INTO trials VALUES (?, ?, ?, ?, ?)",
                        (change.sweep, change.id, change.state.value, change.attempts, text),
                    )
                case Attempt():
                    self._db.execute(
                        "INSERT INTO attempts (key, sweep, trial, number, is_open, record)"
                        " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE"
                        f" SET is_open = excluded.is_open, record = excluded.record, {_TO_THE_END}",
                        (
                            change.key,
                            change.sweep,
                            change.trial,
                            change.number,
                            change.is_open,
                            text,
                        ),
                    )
                case Note():
                    self._db.execute(
                        "INSERT INTO journal VALUES (NULL, ?, ?)", (change.sweep, text)
                    )

    def add_settings(self, sweep: str, settings: dict[str, Setting]) -> None:
        rows = ((trial, sweep, _encode(setting)) for trial, setting in settings.items())
        self._db.executemany("INSERT OR IGNORE INTO settings VALUES (?, ?, ?)", rows)

    def add_points(self, key: str, sent: list[tuple[int, dict[str, Any]]], offset: int) -> None:
        """Each row comes with its offset, since a lost attempt's may come from two nodes."""
        query = "SELECT metrics, points_read FROM attempts WHERE key = ? AND points_read < ?"
        for known, read in self._db.execute(query, (key, offset)).fetchall():
            rows = [row for after, row in sent if after > read]
            tally = self._tally(key, known)
            tally.add(rows)
            self._append(key, [row for row in rows if not row.get("draft")])
            self._db.execute(
                f"UPDATE attempts SET metrics = ?, points_read = ?, {_TO_THE_END} WHERE key = ?",
                (tally.encode(), offset, key),
            )

    def read_again(self, sweep: SweepRecord, metric: Metric | None, rows: dict[str, str]) -> None:
        """Make it the sweep's metric. An attempt's first row names the sources it replaces."""
        if metric != sweep.plan.metric:
            sweep.plan = replace(sweep.plan, metric=metric)
            self.record([sweep])
        query = "SELECT metrics FROM attempts WHERE key = ?"
        for key, text in rows.items():
            for (known,) in self._db.execute(query, (key,)).fetchall():
                batch, read_as = json.loads(text), self._tally(key, known).read_as
                self._append(key, batch)
                read_as = None if "line" in batch[0]["replaces"] else read_as
                self._put_tally(key, replace(Tally.of(self.points(key)), read_as=read_as))

    def mark_reached(self, node: str) -> None:
        """Something of ours may run there, until `mark_cleaned`."""
        self._db.execute("INSERT OR IGNORE INTO reached VALUES (?)", (node,))

    def mark_cleaned(self, node: str) -> None:
        self._db.execute("DELETE FROM reached WHERE node = ?", (node,))

    def mark_saved(self, key: str, log: Path) -> None:
        self._db.execute("UPDATE attempts SET saved_log = ? WHERE key = ?", (str(log), key))

    def board(self, now: float) -> Board:
        return Board(
            self.sweeps(),
            self._all(Trial, "SELECT record FROM trials"),
            self._all(Attempt, "SELECT record FROM attempts WHERE is_open"),
            now,
        )

    def reached(self) -> set[str]:
        return {node for (node,) in self._db.execute("SELECT node FROM reached")}

    def sweeps(self) -> list[SweepRecord]:
        """The latest last."""
        return sorted(
            self._all(SweepRecord, "SELECT record FROM sweeps"), key=lambda s: s.submitted
        )

    def trial_ids(self, sweep: str) -> list[str]:
        query = "SELECT id FROM settings WHERE sweep = ? ORDER BY rowid"
        return [trial for (trial,) in self._db.execute(query, (sweep,))]

    def setting(self, sweep: str, trial: str) -> Setting:
        query = "SELECT setting FROM settings WHERE sweep = ? AND id = ?"
        return self._all(Setting, query, sweep, trial)[0]

    def counts(self, sweep: str) -> dict[TrialState, int]:
        """With the trials that a search has yet to draw."""
        found = self._counts("= ?", sweep)
        return {state: found[sweep, state] for state in TrialState if found[sweep, state]}

    def unfinished(self) -> dict[str, int]:
        unfinished = collections.Counter[str]()
        for (sweep, state), count in self._counts("NOT NULL").items():
            unfinished[sweep] += count * (state in (TrialState.QUEUED, TrialState.RUNNING))
        return dict(+unfinished)

    def settings(self, sweep: str) -> dict[str, Setting]:
        rows = self._db.execute("SELECT id, setting FROM settings WHERE sweep = ?", (sweep,))
        return {trial: msgspec.json.decode(setting, type=Setting) for trial, setting in rows}

    def changed_trials(
        self, sweep: str, after: tuple[int, int]
    ) -> tuple[tuple[int, int], list[tuple[Trial, Setting]]]:
        """Those that changed or reported since that position, and the position now."""
        ends = "SELECT (SELECT max(rowid) FROM trials), (SELECT max(rowid) FROM attempts)"
        trials_end, attempts_end = self._db.execute(ends).fetchone()
        rows = self._db.execute(  # the + keeps it from going through all of the sweep's rows
            "SELECT t.record, s.setting FROM (SELECT id FROM trials WHERE rowid > ? AND +sweep = ?"
            " UNION SELECT trial FROM attempts WHERE rowid > ? AND +sweep = ?) c"
            " CROSS JOIN trials t ON t.sweep = ? AND t.id = c.id"
            " CROSS JOIN settings s ON s.sweep = t.sweep AND s.id = t.id ORDER BY s.rowid",
            (after[0], sweep, after[1], sweep, sweep),
        ).fetchall()
        decode = msgspec.json.decode
        changed = [(decode(trial, type=Trial), decode(one, type=Setting)) for trial, one in rows]
        return (trials_end or 0, attempts_end or 0), changed

    def attempts(self, sweep: str, trial: str | None = None) -> list[Attempt]:
        if trial is None:
            return self._all(Attempt, "SELECT record FROM attempts WHERE sweep = ?", sweep)
        query = "SELECT record FROM attempts WHERE sweep = ? AND trial = ? ORDER BY number"
        return self._all(Attempt, query, sweep, trial)

    def running(self) -> list[Attempt]:
        opened = self._all(Attempt, "SELECT record FROM attempts WHERE is_open")
        return [attempt for attempt in opened if not attempt.is_over]

    def points_read(self, key: str) -> int:
        query = "SELECT points_read FROM attempts WHERE key = ?"
        return int(self._db.execute(query, (key,)).fetchone()[0])

    def saved_log(self, key: str) -> Path | None:
        query = "SELECT saved_log FROM attempts WHERE key = ?"
        path = self._db.execute(query, (key,)).fetchone()[0]
        return Path(path) if path and Path(path).exists() else None

    def points(self, key: str) -> list[dict[str, Any]]:
        query = "SELECT rows FROM points WHERE attempt = ? ORDER BY rowid"
        rows: list[Row] = []
        for (text,) in self._db.execute(query, (key,)):
            batch = json.loads(text)
            if batch and "replaces" in batch[0]:  # a replica would not notice a deletion
                replaced = batch.pop(0)["replaces"]
                rows = [row for row in rows if row.get("source", "line") not in replaced]
            rows += batch
        return rows

    def curve(self, sweep: str, result: TrialResult) -> Curve:
        attempts = self.attempts(sweep, result.trial)
        return curve_of(result, [Stretch(self.points(a.key), a.pulse, a.seconds) for a in attempts])

    def stale(self, sweep: str) -> tuple[list[Attempt], list[Attempt]]:
        """Of those that are over: whose logs were read for another metric, whose events not yet."""
        metric = self._judging(sweep).metric
        query = (
            "SELECT record, metrics FROM attempts WHERE sweep = ?"
            " AND (instr(metrics, 'read_as') OR instr(metrics, 'unread'))"
        )
        logs, events = [], []
        for record, known in self._db.execute(query, (sweep,)).fetchall():
            attempt = msgspec.json.decode(record, type=Attempt)
            if attempt.end or attempt.abandoned:
                tally = self._tally(attempt.key, known)
                logs += [attempt] * tally.is_stale(metric)
                events += [attempt] * bool(tally.unread)
        return logs, events

    def journal_end(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(id), 0) FROM journal").fetchone()[0])

    def notes(self, sweep: str, after: int) -> list[tuple[int, Note]]:
        query = "SELECT id, note FROM journal WHERE id > ? AND sweep = ? ORDER BY id"
        rows = self._db.execute(query, (after, sweep))
        return [(position, msgspec.json.decode(note, type=Note)) for position, note in rows]

    def results(
        self,
        sweep: str,
        trial: str | None = None,
        state: TrialState | None = None,
        eventful: bool = False,
        limit: int | None = None,
    ) -> list[TrialResult]:
        """In the order of submission. The `eventful` run, or their first try went wrong."""
        went_wrong = "t.attempts AND t.state NOT IN ('succeeded', 'pruned')"
        also = f" AND (t.attempts > 1 OR ({went_wrong}))" * eventful
        filters = {"t.sweep": sweep, "t.id": trial, "t.state": state and state.value}
        given = {column: value for column, value in filters.items() if value}
        rows = self._db.execute(
            "SELECT t.record, s.setting, a.record, a.metrics FROM trials t"
            " JOIN settings s ON s.sweep = t.sweep AND s.id = t.id"
            " LEFT JOIN attempts a ON a.sweep = t.sweep AND a.trial = t.id"
            f" WHERE {' AND '.join(f'{column} = ?' for column in given)}{also}"
            " ORDER BY s.rowid, a.number",
            list(given.values()),
        )
        decode, metric = msgspec.json.decode, self._judging(sweep).metric
        found = []
        by_trial = itertools.groupby(rows, key=lambda row: row[:2])
        for (record, setting), group in itertools.islice(by_trial, limit):
            stored = [(decode(a, type=Attempt), known) for *_, a, known in group if a]
            attempts = [(attempt, self._tally(attempt.key, known)) for attempt, known in stored]
            one = decode(record, type=Trial), decode(setting, type=Setting)
            result = result_of(*one, attempts, metric)
            if metric and attempts[1:] and result.state is not TrialState.RUNNING:
                result = self._joined(sweep, result, metric)
            found.append(result)
        rows.close()  # or, with a limit, later reads would see this one's moment
        return found

    def ranking(self, sweep: str) -> Results:
        judging = self._judging(sweep)
        return Results(sweep, judging.metric, self.results(sweep), judging.repeat_over)

    def close(self) -> None:
        self._db.close()

    def _joined(self, sweep: str, result: TrialResult, metric: Metric) -> TrialResult:
        """Only the curve knows which of an earlier attempt's values a later one went over."""
        reading = result.reading
        if not reading or (reading.at and metric.rank_by == "last"):
            return result
        joined = self.curve(sweep, result).readings(metric.name, reading.source) or [reading]
        is_best = metric.rank_by == "best"
        return replace(result, reading=best_of(joined, metric) if is_best else joined[-1])

    def _judging(self, sweep: str) -> _Judging:
        found = self._all(_Judged, "SELECT record FROM sweeps WHERE name = ?", sweep)
        return found[0].plan if found else _Judging()

    def _note_metric(self, sweep: SweepRecord) -> None:
        """Before it changes, the attempts so far are marked with what they were read for."""
        old, new = (
            (metric.name, metric.pattern) if metric else ("", "")
            for metric in (self._judging(sweep.name).metric, sweep.plan.metric)
        )
        query = "SELECT key, metrics FROM attempts WHERE sweep = ?"
        for key, known in self._db.execute(query, (sweep.name,)).fetchall() if old != new else ():
            tally = self._tally(key, known)
            self._put_tally(key, replace(tally, read_as=tally.read_as or old))

    def _tally(self, key: str, stored: str) -> Tally:
        return Tally.decode(stored) or Tally.of(self.points(key))

    def _put_tally(self, key: str, tally: Tally) -> None:
        query = f"UPDATE attempts SET metrics = ?, {_TO_THE_END} WHERE key = ?"
        self._db.execute(query, (tally.encode(), key))

    def _append(self, key: str, rows: list[Row]) -> None:
        if rows:  # in the standard library's JSON, which keeps NaN
            self._db.execute("INSERT INTO points VALUES (?, ?)", (key, json.dumps(rows)))

    def _counts(self, test: str, *sweep: str) -> collections.Counter[tuple[str, TrialState]]:
        """In one statement: between two, a trial might be drawn, and be counted by neither."""
        counts = collections.Counter[tuple[str, TrialState]]()
        for name, state, value in self._db.execute(
            f"SELECT sweep, state, count(*) FROM trials WHERE sweep {test} GROUP BY sweep, state"
            f" UNION ALL SELECT name, NULL, record FROM sweeps WHERE name {test}",
            sweep * 2,
        ):
            if state:
                counts[name, TrialState(state)] += value
            else:
                search = msgspec.json.decode(value, type=SweepRecord).search
                counts[name, search.state] += search.undrawn
        return counts

    def _all(self, kind: type[T], query: str, *arguments: str) -> list[T]:
        rows = self._db.execute(query, arguments)
        return [msgspec.json.decode(text, type=kind) for (text,) in rows]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Store]:
    """For a foreground command. With no store yet, it reads as an empty one."""
    try:
        with contextlib.closing(Store(path if path.exists() else Path(":memory:"))) as store:
            yield store
            store.commit()
    except sqlite3.Error as error:
        raise ClusterToolError(f"Cannot use the store {path}: {error}") from None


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


def _without_secret(change: Change) -> Change:
    """An invitation stays in memory. The lead repeats it to a supervisor that has restarted."""
    if isinstance(change, Attempt) and change.pulse and change.pulse.invitation:
        return replace(change, pulse=replace(change.pulse, invitation=None))
    return change


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _is_on_network(path: Path) -> bool:
    import psutil

    mounts = [
        m for m in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(m.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK_DISKS)
