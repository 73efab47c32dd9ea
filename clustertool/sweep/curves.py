"""A trial's metrics over time."""

from __future__ import annotations

import itertools
from typing import Any

from msgspec import Struct

from clustertool.sweep.results import TrialResult

COUNTERS = ("step", "global_step", "iter", "iteration", "epoch")


class Curve(Struct, frozen=True):
    result: TrialResult
    points: list[tuple[float, dict[str, float]]]  # seconds since the start, and the values

    def names(self) -> list[str]:
        return list(dict.fromkeys(name for _, values in self.points for name in values))

    def counters(self, name: str) -> list[str]:
        """Those that rise from each report of `name` to the next, and so can be its axis."""
        reports = [values for _, values in self.points if name in values]
        return [
            counter
            for counter in COUNTERS
            if all(counter in values for values in reports)
            and all(a[counter] < b[counter] for a, b in itertools.pairwise(reports))
        ]

    def series(self, name: str, counter: str | None) -> tuple[list[float], list[float]]:
        reports = [values for _, values in self.points if name in values]
        xs = [values[counter] if counter else n for n, values in enumerate(reports, 1)]
        return xs, [values[name] for values in reports]


def curve_of(result: TrialResult, rows: list[dict[str, Any]]) -> Curve:
    """A line such as `Epoch 3` dates the lines after it."""
    counters: dict[str, float] = {}
    points = []
    for row in rows:
        values = row["values"]
        counters |= {name: values[name] for name in COUNTERS if name in values}
        points.append((row["seconds"], {**counters, **values}))
    return Curve(result, points)
