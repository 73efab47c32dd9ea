"""The SQLite store: the only truth about sweeps. While a supervisor runs, only it writes."""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from clustertool.model.plan import Metric
from clustertool.model.space import Setting
from clustertool.model.sweeps import (
    FINAL,
    Attempt,
    DataEntry,
    JournalEntry,
    SweepRecord,
    Trial,
    TrialState,
)
from clustertool.results.summary import MetricSummary
from clustertool.scheduler.events import Change
from clustertool.scheduler.state import SchedulerState
from clustertool.store.cluster_state import StateFolder
from clustertool.store.events import EventStore
from clustertool.store.metrics import MetricStore
from clustertool.store.schema import TO_THE_END, check_not_lost, explained
from clustertool.store.troubles import TroubleStore


class Store(MetricStore, EventStore, TroubleStore):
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
                        f" SET is_open = excluded.is_open, record = excluded.record, {TO_THE_END}",
                        (
                            change.key,
                            change.sweep,
                            change.trial,
                            change.number,
                            change.is_open,
                            text,
                        ),
                    )
                case JournalEntry():
                    self._db.execute(
                        "INSERT INTO journal VALUES (NULL, ?, ?)", (change.sweep, text)
                    )

    def add_settings(self, sweep: str, settings: dict[str, Setting]) -> None:
        rows = ((trial, sweep, _encode(setting)) for trial, setting in settings.items())
        self._db.executemany("INSERT OR IGNORE INTO settings VALUES (?, ?, ?)", rows)

    def read_again(self, sweep: SweepRecord, metric: Metric | None, rows: dict[str, str]) -> None:
        """Make it the sweep's metric. An attempt's first row names the sources it replaces."""
        if metric != sweep.plan.metric:
            sweep.plan = replace(sweep.plan, metric=metric)
            self.record([sweep])
        if metric and not rows:
            self._note_merged_series(sweep.name, metric)
        query = "SELECT metrics FROM attempts WHERE key = ?"
        for key, text in rows.items():
            for (known,) in self._db.execute(query, (key,)).fetchall():
                batch, read_as = json.loads(text), MetricSummary.decode(known).read_as
                self._append(key, batch)
                read_as = None if "line" in batch[0]["replaces"] else read_as
                self._put_summary(key, replace(MetricSummary.of(self.points(key)), read_as=read_as))

    def mark_reached(self, node: str) -> None:
        """Something of ours may run there, until `mark_cleaned`."""
        self._db.execute("INSERT OR IGNORE INTO reached VALUES (?)", (node,))

    def mark_cleaned(self, node: str) -> None:
        self._db.execute("DELETE FROM reached WHERE node = ?", (node,))

    def mark_saved(self, key: str, log: Path) -> None:
        self._db.execute("UPDATE attempts SET saved_log = ? WHERE key = ?", (str(log), key))

    def scheduler_state(self, now: float) -> SchedulerState:
        return SchedulerState(
            self.sweeps(),
            self._all(Trial, "SELECT record FROM trials"),
            self._all(Attempt, "SELECT record FROM attempts WHERE is_open"),
            now,
        )

    def reached(self) -> set[str]:
        return {node for (node,) in self._db.execute("SELECT node FROM reached")}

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

    def running(self) -> list[Attempt]:
        opened = self._all(Attempt, "SELECT record FROM attempts WHERE is_open")
        return [attempt for attempt in opened if not attempt.is_over]

    def saved_log(self, key: str) -> Path | None:
        query = "SELECT saved_log FROM attempts WHERE key = ?"
        path = self._db.execute(query, (key,)).fetchone()[0]
        return Path(path) if path and Path(path).exists() else None

    def journal_end(self) -> int:
        return int(self._db.execute("SELECT coalesce(max(id), 0) FROM journal").fetchone()[0])

    def notes(self, sweep: str, after: int) -> list[tuple[int, JournalEntry]]:
        query = "SELECT id, note FROM journal WHERE id > ? AND sweep = ? ORDER BY id"
        rows = self._db.execute(query, (after, sweep))
        return [(position, msgspec.json.decode(note, type=JournalEntry)) for position, note in rows]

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


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Store]:
    """For a foreground command. With no store yet, it reads as an empty one."""
    check_not_lost(path)
    source = path if path.exists() else Path(":memory:")
    with explained(path), contextlib.closing(Store(source)) as store:
        yield store
        store.commit()


def data_in_use(state: StateFolder) -> list[tuple[DataEntry, ...] | None]:
    """That of the deployment, and of whatever runs, waits or can be resumed."""
    deployment = state.read()
    with opened(state.store) as store:
        codes = [attempt.code for attempt in store.running()]
        codes += [s.code for s in store.sweeps() if store.counts(s.name).keys() - set(FINAL)]
    return [code.data for code in codes] + ([deployment.data] if deployment else [])


def _without_secret(change: Change) -> Change:
    """An invitation stays in memory. The lead repeats it to a supervisor that has restarted."""
    if isinstance(change, Attempt) and change.pulse and change.pulse.invitation:
        return replace(change, pulse=replace(change.pulse, invitation=None))
    return change


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
