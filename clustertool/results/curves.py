"""A trial's metrics over time."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from clustertool.model.sweeps import Attempt, Pulse
from clustertool.results.lineage import superseded_attempts
from clustertool.results.series import MARK, Found, base_of, full_name, shown_names
from clustertool.results.summary import COUNTERS, PRINTED, MetricValue, Row, place_of, sources_among
from clustertool.results.trial_result import TrialResult


class Curve(Struct, frozen=True):
    result: TrialResult
    points: list[tuple[float, dict[str, float]]]  # seconds of running, and the values

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for _, values in self.points for name in values))

    def counters(self, name: str) -> list[str]:
        """Those that rise from each report of `name` to the next, and so can be its axis."""
        reports = [values for _, values in self.points if name in values]
        # A closing evaluation may repeat the last epoch.
        rising = reports[:-1] if reports[2:] else reports
        return [
            counter
            for counter in COUNTERS
            if all(counter in values for values in reports)
            and all(a[counter] < b[counter] for a, b in itertools.pairwise(rising))
            and all(a[counter] <= b[counter] for a, b in itertools.pairwise(reports[-2:]))
        ]

    def series(self, name: str, counter: str | None) -> tuple[list[float], list[float]]:
        reports = [values for _, values in self.points if name in values]
        xs = [values[counter] if counter else n for n, values in enumerate(reports, 1)]
        return xs, [values[name] for values in reports]

    def readings(self, name: str, source: str) -> list[MetricValue]:
        readings: list[MetricValue] = []
        for seconds, values in self.points:
            if name in values:
                at, report = place_of(values), len(readings) + 1
                readings.append(MetricValue(values[name], at, report, source, seconds))
        return readings


class AttemptRows(Struct):
    """What one attempt reported."""

    rows: list[Row]
    pulse: Pulse | None = None
    seconds: float | None = None


def rows_by_attempt(
    attempts: list[Attempt], rows_of: Callable[[Attempt], list[Row]]
) -> list[AttemptRows]:
    aside = superseded_attempts(attempts)
    return [
        AttemptRows([] if a.number in aside else rows_of(a), a.pulse, a.seconds) for a in attempts
    ]


class _Point(Struct):
    seconds: float
    time: float  # of day, on its node
    counters: dict[str, float]
    values: dict[str, float]  # less the counters


def curve_of(result: TrialResult, by_attempt: list[AttemptRows], every: bool = False) -> Curve:
    """Under the sweep's metric it has the series that ranks. `every` keeps the lesser ones too."""
    points = series_of(result, by_attempt).points
    found = _found(row for reported in by_attempt for row in reported.rows)
    if not any(MARK in name for name in found) and not (
        result and result.series[:1] not in ((), (result.metric,))
    ):
        return Curve(result, points)
    shown = shown_names(found, every)
    if result and result.candidates:
        shown = {s: [n for n in names if n != result.metric] for s, names in shown.items()}
        for one in result.candidates:
            is_tied = result.series[1:] and one.series in result.series
            is_displaced = base_of(one.series) == result.metric and one.series in shown
            if (one.series,) == result.series:
                shown.setdefault(one.series, []).insert(0, result.metric)
            elif is_tied or (is_displaced and not shown[one.series]):
                shown[one.series] = [full_name(one.series)]
    renamed = (
        (seconds, {name: value for s, value in values.items() for name in shown.get(s, ())})
        for seconds, values in points
    )
    return Curve(result, [(seconds, values) for seconds, values in renamed if values])


def series_of(result: TrialResult, by_attempt: list[AttemptRows]) -> Curve:
    """One curve from all attempts, by series. Where one went over old ground, its values count."""
    points: list[_Point] = []
    elapsed = 0.0
    for reported in by_attempt:
        pulse, new = reported.pulse, _points_of(reported, elapsed)
        if new or (pulse and reported is by_attempt[-1]):
            # With no pulse, its node went before it could say whether it had resumed.
            is_fresh = pulse and not pulse.stamp
            points = [] if is_fresh else _before(points, new, pulse.saved_at if pulse else math.inf)
            points += new
        elapsed += reported.seconds or 0
    return Curve(result, [(point.seconds, point.counters | point.values) for point in points])


def _points_of(reported: AttemptRows, elapsed: float) -> list[_Point]:
    """A line such as `Epoch 3` dates the lines after it."""
    began = reported.pulse.began if reported.pulse else 0
    rows = _joined(reported.rows)
    chosen = _sources(rows)
    printed: dict[str, float] = {}
    points = []
    for row in rows:
        values, source = dict(row["values"]), row.get("source", "line")
        counters = {name: values.pop(name) for name in COUNTERS if name in values}
        if source in PRINTED and "late" not in row:
            counters = printed | counters
        if source == "line" and "late" not in row:
            printed = counters
        if chosen:
            values = {name: value for name, value in values.items() if source in chosen[name]}
        if values or (source == "line" and counters):
            seconds = round(elapsed + row["seconds"], 3)
            points.append(_Point(seconds, began + row["seconds"], counters, values))
    return sorted(points, key=lambda point: point.seconds) if chosen else points


def _joined(rows: list[Row]) -> list[Row]:
    """An event holds one value, so those of one step may have been sent apart."""
    joined: list[Row] = []
    for row in rows:
        if row.get("source") == "events" and joined and joined[-1].get("source") == "events":
            old, new = joined[-1]["values"], row["values"]
            if old.get("step") == new.get("step") and old.keys() & new.keys() == {"step"}:
                joined[-1] = row | {"values": old | new}
                continue
        joined.append(row)
    return joined


def _sources(rows: list[Row]) -> dict[str, list[str]]:
    """Those that count for each name. Empty where all is from printed lines."""
    if not any("source" in row for row in rows):
        return {}
    return {name: sources_among(by_source) for name, by_source in _found(rows).items()}


def _found(rows: Iterable[Row]) -> Found:
    found: dict[str, dict[str, tuple[int, float]]] = collections.defaultdict(dict)
    for row in rows:
        source = row.get("source", "line")
        for name, value in row["values"].items():
            found[name][source] = found[name].get(source, (0, 0))[0] + 1, value
    return dict(found)


def _before(old: list[_Point], new: list[_Point], saved_at: float) -> list[_Point]:
    """Each metric's old values, up to where the resumed attempt first reported it."""
    firsts: dict[str, dict[str, float]] = {}
    for point in new:
        for name in point.values or [""]:
            firsts[name] = firsts.get(name) or point.counters

    epochs = [
        [p.counters["epoch"] for p in ps if p.values and "epoch" in p.counters] for ps in (old, new)
    ]
    if all(epochs) and epochs[1][0] < epochs[0][-1] and epochs[1][0] <= epochs[0][0]:
        saved_at = -math.inf  # the program took no notice of its checkpoint
    # Where the epoch is printed after its steps, the first ones carry none. They follow this:
    if ended := [epoch for epoch in epochs[0] if epochs[1] and epoch < epochs[1][0]]:
        firsts = {name: first and {"epoch": max(ended)} | first for name, first in firsts.items()}
    rules = {
        name: _rule([p for p in old if name in (p.values or [""])], first, any(epochs), saved_at)
        for name, first in firsts.items()
    }

    def stays(point: _Point, name: str) -> bool:
        return name not in rules or rules[name](point)

    kept = []
    for point in old:
        values = {name: value for name, value in point.values.items() if stays(point, name)}
        if values or (not point.values and stays(point, "")):
            kept.append(replace(point, values=values))
    return kept


def _rule(
    old: list[_Point], first: dict[str, float], has_epochs: bool, saved_at: float
) -> Callable[[_Point], bool]:
    """Which of one metric's old points lie before `first`, by the best axis that they share."""
    steps = [name for name in COUNTERS[:-1] if name in first]
    for axis in [*([name] for name in steps), ["epoch", *steps], ["epoch"]]:
        if not first.keys() >= set(axis):
            continue
        places = {id(p): [p.counters.get(name, -math.inf) for name in axis] for p in old}
        known = [place for place in places.values() if -math.inf not in place]
        limit = [first[name] for name in axis]
        # Steps may start again each epoch, and that may not have shown yet.
        may_restart = known and has_epochs and axis[0] != "epoch" and limit <= known[0]
        if known and known == sorted(known) and not may_restart:
            return lambda point: places[id(point)] < limit
    return lambda point: point.time <= saved_at
