"""The part of the store that keeps what attempts reported, and makes results of it."""

from __future__ import annotations

import itertools
import json
from typing import Any

import msgspec
from msgspec.structs import replace

from clustertool.model.plan import Metric
from clustertool.model.space import Setting
from clustertool.model.sweep_names import address_of
from clustertool.model.sweeps import Attempt, SweepRecord, Trial, TrialState
from clustertool.results.curves import AttemptRows, Curve, curve_of, rows_by_attempt, series_of
from clustertool.results.from_attempts import result_of
from clustertool.results.ranking import Results
from clustertool.results.series import MARK, base_of, options_for
from clustertool.results.series_choice import ranked_in, tier_of
from clustertool.results.summary import MetricSummary, Row, best_of
from clustertool.results.trial_result import Candidate, TrialResult
from clustertool.results.warnings import mixed_text
from clustertool.store.schema import TO_THE_END, Database

_READ_FOR_NOTHING = ("", "(?!)")  # a name and a pattern that no metric has


class _RankingKeys(msgspec.Struct):
    """The part of a plan that ranks, which is quick to decode whatever the rest holds."""

    metric: Metric | None = None
    repeat_over: str = ""


class _SweepRanking(msgspec.Struct):
    plan: _RankingKeys


class MetricStore(Database):
    def add_points(self, key: str, sent: list[tuple[int, dict[str, Any]]], offset: int) -> None:
        """Each row comes with its offset, since a lost attempt's may come from two nodes."""
        query = "SELECT metrics, points_read FROM attempts WHERE key = ? AND points_read < ?"
        for known, read in self._db.execute(query, (key, offset)).fetchall():
            rows = [row for after, row in sent if after > read]
            summary = MetricSummary.decode(known)
            summary.add(rows)
            self._append(key, [row for row in rows if not row.get("draft")])
            self._db.execute(
                f"UPDATE attempts SET metrics = ?, points_read = ?, {TO_THE_END} WHERE key = ?",
                (summary.encode(), offset, key),
            )

    def points_read(self, key: str) -> int:
        query = "SELECT points_read FROM attempts WHERE key = ?"
        return int(self._db.execute(query, (key,)).fetchone()[0])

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

    def attempts(self, sweep: str, trial: str | None = None) -> list[Attempt]:
        if trial is None:
            return self._all(Attempt, "SELECT record FROM attempts WHERE sweep = ?", sweep)
        query = "SELECT record FROM attempts WHERE sweep = ? AND trial = ? ORDER BY number"
        return self._all(Attempt, query, sweep, trial)

    def curve(self, sweep: str, result: TrialResult) -> Curve:
        return curve_of(result, self._rows_by_attempt(sweep, result.trial))

    def reports(self, sweep: str, result: TrialResult) -> list[float]:
        """Of the series that ranks it."""
        curve = series_of(result, self._rows_by_attempt(sweep, result.trial))
        return curve.series(result.series[0], None)[1]

    def _rows_by_attempt(self, sweep: str, trial: str) -> list[AttemptRows]:
        return rows_by_attempt(
            self.attempts(sweep, trial), lambda attempt: self.points(attempt.key)
        )

    def stale(self, sweep: str) -> tuple[list[Attempt], list[Attempt]]:
        """Of those that are over: whose logs were read for another metric, whose events not yet."""
        metric = self._ranking_keys(sweep).metric
        query = (
            "SELECT record, metrics FROM attempts WHERE sweep = ?"
            " AND (instr(metrics, 'read_as') OR instr(metrics, 'unread'))"
        )
        logs, events = [], []
        for record, known in self._db.execute(query, (sweep,)).fetchall():
            attempt = msgspec.json.decode(record, type=Attempt)
            if attempt.end or attempt.abandoned:
                summary = MetricSummary.decode(known)
                logs += [attempt] * summary.is_stale(metric)
                events += [attempt] * bool(summary.unread)
        return logs, events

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
        decode, metric = msgspec.json.decode, self._ranking_keys(sweep).metric
        found = []
        by_trial = itertools.groupby(rows, key=lambda row: row[:2])
        for (record, setting), group in itertools.islice(by_trial, limit):
            stored = [(decode(a, type=Attempt), known) for *_, a, known in group if a]
            attempts = [(attempt, MetricSummary.decode(known)) for attempt, known in stored]
            one = decode(record, type=Trial), decode(setting, type=Setting)
            result = result_of(*one, attempts, metric)
            if metric and attempts[1:] and result.state is not TrialState.RUNNING:
                result = self._joined(sweep, result, metric)
            found.append(result)
        rows.close()  # or, with a limit, later reads would see this one's moment
        return found

    def ranking(self, sweep: str) -> Results:
        keys, trials = self._ranking_keys(sweep), self.results(sweep)
        return Results(sweep, keys.metric, trials, keys.repeat_over, self.address(sweep))

    def sweeps(self) -> list[SweepRecord]:
        """The latest last."""
        return sorted(
            self._all(SweepRecord, "SELECT record FROM sweeps"), key=lambda s: s.submitted
        )

    def address(self, sweep: str) -> str:
        return address_of(sweep, self.sweeps())

    def _joined(self, sweep: str, result: TrialResult, metric: Metric) -> TrialResult:
        """Only the curve knows which of an earlier attempt's values a later one went over."""
        is_best = metric.rank_by == "best"

        def is_open(one: Candidate) -> bool:
            return bool(one.reading and not one.nulls and (is_best or not one.reading.at))

        def joined(one: Candidate) -> Candidate:
            if not (one.reading and is_open(one)):
                return one
            readings = curve.readings(one.series, one.reading.source) or [one.reading]
            return replace(one, reading=best_of(readings, metric) if is_best else readings[-1])

        if not any(map(is_open, result.candidates)):
            return result
        curve = series_of(result, self._rows_by_attempt(sweep, result.trial))
        result = replace(result, candidates=tuple(map(joined, result.candidates)))
        return ranked_in(result, tier_of([result]))

    def _ranking_keys(self, sweep: str) -> _RankingKeys:
        found = self._all(_SweepRanking, "SELECT record FROM sweeps WHERE name = ?", sweep)
        return found[0].plan if found else _RankingKeys()

    def _note_metric(self, sweep: SweepRecord) -> None:
        """Before it changes, the attempts so far are marked with what they were read for."""
        old, new = (
            (base_of(metric.name), metric.pattern) if metric else ("", "")
            for metric in (self._ranking_keys(sweep.name).metric, sweep.plan.metric)
        )
        query = "SELECT key, metrics FROM attempts WHERE sweep = ?"
        for key, known in self._db.execute(query, (sweep.name,)).fetchall() if old != new else ():
            summary = MetricSummary.decode(known)
            self._put_summary(key, replace(summary, read_as=summary.read_as or old))

    def _note_merged_series(self, sweep: str, metric: Metric) -> None:
        """Mark the attempts in which the first release took several series for one."""
        name = base_of(metric.name)
        query = "SELECT key, metrics FROM attempts WHERE sweep = ?"
        for key, known in self._db.execute(query, (sweep,)).fetchall():
            summary = MetricSummary.decode(known)
            kinds = summary.kinds(name)
            has_others = MARK in metric.name or options_for(name, summary.found())[1:]
            if kinds and (has_others or mixed_text(name, kinds)):
                self._put_summary(key, replace(summary, read_as=_READ_FOR_NOTHING))

    def _put_summary(self, key: str, summary: MetricSummary) -> None:
        query = f"UPDATE attempts SET metrics = ?, {TO_THE_END} WHERE key = ?"
        self._db.execute(query, (summary.encode(), key))

    def _append(self, key: str, rows: list[Row]) -> None:
        if rows:  # in the standard library's JSON, which keeps NaN
            self._db.execute("INSERT INTO points VALUES (?, ?)", (key, json.dumps(rows)))
