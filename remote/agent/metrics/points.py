"""Which rows become points of a curve. No I/O; the time is passed in.

The fields of a point are described beside their reader, in clustertool/results/summary.py.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Any, Dict

from .lines import COUNTERS
from .parser import MetricReader, Redrawn, Row
from .passes import Passes

# Past this many rows, those of one second are merged. The last values stay exact.
ROWS_AT_FULL_RATE = 10_000
DRAFT_EVERY_S = 1.0
READ_BYTES = 1 << 16

Point = Dict[str, Any]


class Bars:
    """A bar gives a point an epoch: its last draw. With no epoch known, each new value is one."""

    def __init__(self) -> None:
        self._heading: float | None = None  # the epoch, if a line of its own announced it
        self._counters: dict[str, float] = {}  # of the bars that are held
        self._is_under_heading = False
        self._held: dict[str, Redrawn] = {}  # by kind, since a validation bar may run inside
        self._told: dict[str, dict[str, float]] = {}

    def take(self, row: Row) -> list[Point]:
        if isinstance(row, Redrawn):
            return self._take_draw(row)
        if row.source:
            return [{"values": row, "source": row.source}]
        if row.is_late:  # its epoch dates it alone
            return [{"values": row, "late": True}]
        points = []
        if "epoch" in row and row["epoch"] != self._heading:
            points = self._release() if self._is_under_heading else []
            self._heading = row["epoch"] if COUNTERS.issuperset(row) else None
        for held in self._held.values():  # or the bar's older value would come after the line's
            for name in held.keys() & row.keys() - COUNTERS:
                del held[name]
        points.append({"values": row})
        return points

    def draft(self) -> dict[str, float]:
        return {name: value for row in self._held.values() for name, value in row.items()}

    def finish(self) -> list[Point]:
        for kind, row in self._held.items():
            told = self._told.get(kind, {})
            # Broken off in an epoch, it still shows what the epoch before had measured.
            for name in [] if row.is_full else [n for n in row if told.get(n) == row[n]]:
                del row[name]
        return self._release()

    def _take_draw(self, row: Redrawn) -> list[Point]:
        own = {name: row[name] for name in row if name in COUNTERS}
        counters = own if self._heading is None else {"epoch": self._heading, **own}
        if not (counters or row.is_keras):
            return self._tell(row) if repr(row) != repr(self._told.get(row.kind)) else []
        points = []
        if counters != self._counters:
            points = self._release() + ([{"values": own}] if own else [])  # which dates other lines
            self._counters, self._is_under_heading = counters, "epoch" not in own
        if len(row) > len(own):
            earlier = self._held.get(row.kind, Row())
            row.update({**earlier, **counters, **row})
            self._held[row.kind] = row
        if row.is_final:
            points += self._release()
        return points

    def _release(self) -> list[Point]:
        held, self._held = self._held, {}
        return [p for row in held.values() if row.keys() - COUNTERS for p in self._tell(row)]

    def _tell(self, row: Redrawn) -> list[Point]:
        self._told[row.kind] = {name: row[name] for name in row if name not in self._counters}
        return [{"values": row, "source": "bar"}]


class Downsampler:
    """Bounds a curve. Each series of the metric has an allowance, and keeps its extremes."""

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._rows = 0
        self._reports: collections.Counter[str] = collections.Counter()  # by series
        self._held: dict[str, Point] = {}  # merged, by source
        self._extremes: dict[str, list[Point]] = {}  # the lowest, highest and last, in order
        self._at: dict[str, float] = {}
        self._released_at = 0.0

    @property
    def is_thinning(self) -> bool:
        return self._rows >= ROWS_AT_FULL_RATE

    @property
    def spares_metric(self) -> bool:
        return min(self._reports.values(), default=0) < ROWS_AT_FULL_RATE

    def take(self, points: list[Point], now: float, force: bool = False) -> list[Point]:
        ready: list[Point] = []
        for point in points:
            values = point["values"]
            series = self._series_in(values)
            if not self.is_thinning or (series and self._reports[series] < ROWS_AT_FULL_RATE):
                ready += self._release() if self._held or self._extremes else ()
                ready.append(point)
                self._rows += 1
                if series:
                    self._reports[series] += 1
            elif series:
                self._hold_report({**point, "values": {**self._at, **values}}, series)
            else:
                merged = self._held.setdefault(point.get("source", ""), {**point, "values": {}})
                merged["values"].update(values)
                merged.pop("late", None)
            if self.is_thinning and "source" not in point and "late" not in point:
                self._at.update((name, values[name]) for name in COUNTERS.intersection(values))
        if force or now >= self._released_at + 1:
            self._released_at = now
            ready += self._release()
        return ready

    def _series_in(self, values: dict[str, float]) -> str:
        if self._metric in values:
            return self._metric
        return next((name for name in values if _stands_for(self._metric, name)), "")

    def _hold_report(self, point: Point, series: str) -> None:
        values = point["values"]
        for name in values:  # which would otherwise come after it, and pass for the last value
            self._held.get(point.get("source", ""), {}).get("values", {}).pop(name, None)

        def value(one: Point) -> float:
            return float(one["values"][series])

        finite = [one for one in self._extremes.get(series, []) if math.isfinite(value(one))]
        ends = [min(finite, key=value), max(finite, key=value)] if finite else []
        kept = [one for one in finite if one is ends[0] or one is ends[1]]
        self._extremes[series] = [*kept, point]

    def _release(self) -> list[Point]:
        ready = [point for points in self._extremes.values() for point in points]
        ready += (point for point in self._held.values() if point["values"])
        self._extremes, self._held = {}, {}
        return ready


class OutputPoints:
    """From output to points: the one way, for a running program and for a saved log."""

    def __init__(self, reader: MetricReader) -> None:
        self._reader = reader
        self._passes = Passes()
        self._bars = Bars()
        self._thinner = Downsampler(reader.name)
        self._draft = "{}"
        self._drafted_at = -math.inf

    def rows_in(self, chunk: bytes) -> list[Row]:
        """An empty chunk is the end."""
        if not chunk:
            return self._reader.finish()
        return self._reader.feed(chunk, self._thinner.is_thinning, self._thinner.spares_metric)

    def points_of(self, rows: list[Row], now: float, is_over: bool = False) -> list[Point]:
        rows = [named for row in rows for named in self._passes.take(row) if named]
        rows += self._passes.finish() if is_over else ()
        points = [point for row in rows for point in self._bars.take(row)]
        points += self._bars.finish() if is_over else ()
        points = self._thinner.take(points, now, is_over)
        if is_over and (runs := self._reader.nulls.runs()):
            points.append({"values": {}, "nulls": runs})
        return points

    def draft(self, now: float) -> list[Point]:
        """What the bars show now, for the live view."""
        values = self._bars.draft()
        if not values or repr(values) == self._draft or now < self._drafted_at + DRAFT_EVERY_S:
            return []
        self._draft, self._drafted_at = repr(values), now
        return [{"values": values, "source": "bar", "draft": True}]


@functools.lru_cache(maxsize=1024)
def _stands_for(metric: str, name: str) -> bool:
    """`loss::val` does for `loss`, and so may `Val Loss`."""
    base = name.partition("::")[0]
    return bool(metric) and (base == metric or base.lower().endswith(f" {metric.lower()}"))
