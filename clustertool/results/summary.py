"""What an attempt has reported, in brief: enough to rank it without reading its whole curve.

A row is `{"seconds", "values"}`, with the values by series (see series.py), and may have:

source   `wandb`, `events`, `csv` or `bar`; without one, it is from a printed line
draft    a bar's values of the moment, which are no point of the curve
late     it was held back until its pass was over, so its epoch dates no other row
nulls    by name, or name and split: the longest run that a value ended, and the closing run
kind     from the first release, which kept a name's series together: train, test and so on
kinds    the same, by name: `best`, `kl`; or `twice` or `meter`
events   TensorBoard's events as the node sent them, with their `folder` and its `split`;
         `unread` says why
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from clustertool.model.plan import Metric
from clustertool.results.series import LEAST_SERIES, MARK, Found, base_of, options_for, shown_names

COUNTERS = ("step", "global_step", "iter", "iteration", "epoch")
# In order of preference. A bar comes last, since it rounds, and shows old values again.
SOURCE_TEXT = {
    "wandb": "wandb.log",
    "line": "printed lines",
    "events": "event files",
    "csv": "metrics.csv",
    "bar": "progress bars",
}
PRINTED = ("line", "bar")  # these are dated by the lines before them
IN_THE_LOG = (*PRINTED, "wandb")
FILE_LAG_S = 2.0
MAX_KINDS = 10
VOIDING_NULLS = 2

Row = dict[str, Any]


class MetricValue(Struct, frozen=True, array_like=True):
    """One value of a metric, and where it comes from."""

    value: float
    at: dict[str, float] = {}  # the epoch and the step, as far as the program gave them
    report: int = 0  # its place among the metric's values, from 1
    source: str = "line"
    seconds: float = 0

    @property
    def place(self) -> str:
        known = ", ".join(f"{name} {count:.12g}" for name, count in self.at.items())
        return known or (f"report {self.report}" if self.report else "")


class _Series(Struct, array_like=True):
    last: MetricValue
    low: MetricValue | None = None
    high: MetricValue | None = None
    kinds: list[str] = []  # only where the first release read it
    since: float = 0

    def add(self, reading: MetricValue, kind: str) -> None:
        # `New best! val_acc: 0.9` after `val_acc: 0.9` misleads nobody.
        is_echo = kind == "best" and reading.report > 1 and reading.value == self.last.value
        self.last = reading
        if math.isfinite(reading.value):
            if not self.low or reading.value < self.low.value:
                self.low = reading
            if not self.high or reading.value > self.high.value:
                self.high = reading
        if kind and not self.kinds and reading.report > 1:
            self.kinds.append("")
        is_new = (kind or self.kinds) and kind not in self.kinds
        if is_new and not is_echo and len(self.kinds) < MAX_KINDS:
            self.kinds.append(kind)


class MetricSummary(Struct, omit_defaults=True):
    series: dict[str, dict[str, _Series]] = {}  # by name, then by source
    at: dict[str, float] = {}  # where the printed lines have got to
    drafts: dict[str, float] = {}
    unread: str = ""
    read_as: tuple[str, str] | None = None  # the name and pattern, if they are not the sweep's
    nulls: dict[str, list[int]] = {}

    @classmethod
    def of(cls, rows: Iterable[Row]) -> MetricSummary:
        summary = cls()
        summary.add(rows)
        return summary

    @classmethod
    def decode(cls, text: str) -> MetricSummary:
        return cls() if text == "{}" else msgspec.convert(json.loads(text)[0], cls)

    def encode(self) -> str:
        # The standard library's JSON, because it keeps NaN, and a NaN loss is a finding.
        return json.dumps([msgspec.to_builtins(self)], separators=(",", ":"))

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            values, source = row["values"], row.get("source", "line")
            self.unread = row.get("unread", self.unread)
            if row.get("draft"):
                self.drafts = dict(values)
                continue
            self.nulls.update(row.get("nulls", ()))
            at = _dated(self.at if source in PRINTED and "late" not in row else {}, values)
            if source == "line" and "late" not in row:
                self.at = at
            elif source == "bar":
                self.drafts = {}
            for name, value in values.items():
                by_source = self.series.setdefault(name, {})
                known = by_source.get(source)
                report = known.last.report + 1 if known else 1
                reading = MetricValue(value, at, report, source, row.get("seconds", 0))
                series = by_source[source] = known or _Series(reading, since=reading.seconds)
                series.add(reading, row.get("kinds", {}).get(name) or row.get("kind", ""))

    def found(self) -> Found:
        return {
            name: {source: (s.last.report, s.last.value) for source, s in by_source.items()}
            for name, by_source in self.series.items()
        }

    def latest(self) -> dict[str, float]:
        """By series, with what the bars show now."""
        values = {name: self._last(name).value for name in self.series}
        for name, value in self.drafts.items():
            if name in COUNTERS or self.series.get(name, {}).keys() <= {"bar"}:
                values[name] = value
        return values

    def reading(self, metric: Metric, series: str = "") -> MetricValue | None:
        """The value that ranks it: of that series, or else of the one that it would take alone."""
        options = [] if series else options_for(metric.name, self.found(), not metric.pattern)
        name = options[0].series if options else series
        if name not in self.series:
            return None
        last = self._last(name)
        if metric.rank_by != "best":
            return last
        ends = [s.low if metric.goal == "minimize" else s.high for s in self._chosen(name)]
        return best_of([*filter(None, ends), last], metric)

    def count(self, name: str) -> int:
        return sum(series.last.report for series in self._chosen(name))

    def source(self, name: str) -> str:
        return self._last(name).source

    def kinds(self, name: str) -> list[str]:
        return list(dict.fromkeys(kind for series in self._chosen(name) for kind in series.kinds))

    def is_stale(self, metric: Metric | None) -> bool:
        """Its log was read for another metric, in a way that matters to this one."""
        if not (self.read_as and metric):
            return False
        name = base_of(metric.name)
        if self.read_as == (name, metric.pattern):
            return False
        # A name's other spellings and phrases are looked for only while it is the metric.
        is_labelled = any(series.startswith(name + MARK) for series in self.series)
        return bool(self.read_as[1] or metric.pattern) or name not in self.series or is_labelled

    def _chosen(self, name: str) -> list[_Series]:
        by_source = self.series.get(name, {})
        if len(by_source) < 2:
            return list(by_source.values())
        found = {source: (s.last.report, s.last.value) for source, s in by_source.items()}
        return [by_source[source] for source in sources_among(found)]

    def _last(self, name: str) -> MetricValue:
        first, *others = self._chosen(name)
        if not others:
            return first.last
        # A lone value is a summary, unless it came before the series. A file's times are rough.
        other = others[0]
        is_early = first.last.seconds < (
            other.last.seconds if other.last.source in IN_THE_LOG else other.since - FILE_LAG_S
        )
        return other.last if is_early else first.last


def found_in(summaries: list[MetricSummary]) -> Found:
    """Of attempts that went on from each other. A bar's draft counts, though with no value yet."""
    found: dict[str, dict[str, tuple[int, float]]] = {}
    for summary in summaries:
        for name, by_source in summary.series.items():
            known = found.setdefault(name, {})
            for source, series in by_source.items():
                known[source] = known.get(source, (0, 0))[0] + series.last.report, series.last.value
        for name, value in summary.drafts.items():
            found.setdefault(name, {"bar": (0, value)})
    return found


def last_values_of(summaries: list[MetricSummary]) -> dict[str, float]:
    latest = {name: value for summary in summaries for name, value in summary.latest().items()}
    if any(summary.nulls for summary in summaries):
        latest |= {name: math.nan for name in latest if closing_nulls(summaries, name)}
    if not any(MARK in name for name in latest):
        return latest
    shown = shown_names(found_in(summaries))
    return {name: latest[series] for series, names in shown.items() for name in names}


def closing_nulls(summaries: list[MetricSummary], series: str) -> int:
    """How many void its value; 0 if it has had as many between two values, or before the first."""
    names = {base_of(series), base_of(series) + _split_label(series)}
    return max(_closing_nulls(summaries, name) for name in names)


def _split_label(series: str) -> str:
    label = series.partition(MARK)[2].partition("/")[0]
    return MARK + label if label else ""


def _closing_nulls(summaries: list[MetricSummary], name: str) -> int:
    longest = closing = 0
    for summary in summaries:
        earlier, last = summary.nulls.get(name, (0, 0))
        has_values = any(
            name in (base_of(one), base_of(one) + _split_label(one)) for one in summary.series
        )
        longest, closing = max(longest, earlier), last if has_values else max(closing, last)
    return closing if closing >= VOIDING_NULLS and closing > longest else 0


def sources_among(found: Mapping[str, tuple[int, float]]) -> list[str]:
    """Where a name comes from several, one is enough, or each point would count twice.

    Each comes with its number of values, and its last.
    """
    first, *others = (source for source in SOURCE_TEXT if source in found)
    count, lone = found[first]
    if count > 1:
        return [first]
    # Lightning's Rich bar prints just once, at the end, and to three decimals.
    if exact := [s for s in others if s not in IN_THE_LOG and _rounds_to(found[s][1], lone)]:
        return exact[:1]
    return [first, *[source for source in others if found[source][0] >= LEAST_SERIES][:1]]


def _rounds_to(exact: float, shown: float) -> bool:
    if not math.isfinite(shown):
        return repr(exact) == repr(shown)
    decimals = next((n for n in range(3, 8) if round(shown, n) == shown), 8)
    return math.isclose(exact, shown, rel_tol=1e-6, abs_tol=0.51 * 10**-decimals)


def best_of(readings: list[MetricValue], metric: Metric) -> MetricValue:
    """The earliest of the best; the last, if none is a finite number."""
    sign = 1 if metric.goal == "minimize" else -1
    finite = (reading for reading in readings if math.isfinite(reading.value))
    return min(finite, key=lambda reading: sign * reading.value, default=readings[-1])


def _dated(at: dict[str, float], values: Mapping[str, float]) -> dict[str, float]:
    """The epoch, and the latest of the counters that stand for a step."""
    own = [name for name in COUNTERS if name in values and math.isfinite(values[name])]
    if not own:
        return at
    epoch = values["epoch"] if "epoch" in own else at.get("epoch")
    steps = {name: values[name] for name in own[:1] if name != "epoch"}
    if not steps and epoch == at.get("epoch"):
        return at
    return steps if epoch is None else {"epoch": epoch, **steps}


def place_of(values: Mapping[str, float]) -> dict[str, float]:
    return _dated({}, values)


def fields_of(reading: MetricValue | None) -> dict[str, Any]:
    """As JSON and CSV give it."""
    at = {n: int(c) if c == int(c) else c for n, c in reading.at.items()} if reading else {}
    return {
        "value": reading.value if reading else None,
        "epoch": at.get("epoch"),
        "step": next((count for name, count in at.items() if name != "epoch"), None),
        "report": (reading.report or None) if reading else None,
        "source": reading.source if reading else None,
    }
