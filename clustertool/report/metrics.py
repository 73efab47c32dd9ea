"""What `fab metrics` prints."""

from __future__ import annotations

import math
import shlex
from typing import Any

from msgspec.structs import replace

from clustertool.model.plan import Metric
from clustertool.model.text import counted, number, plain
from clustertool.report.table import table
from clustertool.results.curves import AttemptRows, series_of
from clustertool.results.series import full_name, shown_names
from clustertool.results.series_choice import candidates_of, ranked_in, tier_of
from clustertool.results.summary import (
    COUNTERS,
    SOURCE_TEXT,
    MetricSummary,
    MetricValue,
    best_of,
    fields_of,
)
from clustertool.results.trial_result import TrialResult
from clustertool.results.warnings import chosen_text, undecided_text, unseen_text

SHOWN_VALUES = 10


class MetricsPreview:
    """What a trial with this output would show."""

    def __init__(self, by_attempt: list[AttemptRows], metric: Metric | None) -> None:
        self._metric, self._is_one_attempt = metric, len(by_attempt) == 1
        summary = MetricSummary.of(row for reported in by_attempt for row in reported.rows)
        result, own = TrialResult.blank(), metric.name if metric else ""
        result = replace(
            result, metric=own, candidates=candidates_of([summary], metric) if metric else ()
        )
        self._result = ranked_in(result, tier_of([result]))
        curve = series_of(result, by_attempt)
        names = [
            (series, name)
            for series, all_its in shown_names(summary.found(), every=True).items()
            for name in all_its
            if name != own and name not in COUNTERS
        ]
        if len(self._result.series) == 1:
            (chosen,) = self._result.series
            order = list(summary.series)
            place = sum(order.index(series) < order.index(chosen) for series, _ in names)
            names.insert(place, (chosen, own))
        readings = {name: curve.readings(s, summary.source(s)) for s, name in names}
        self._series = {name: found for name, found in readings.items() if found}

    @property
    def ok(self) -> bool:
        return self._metric.name in self._series if self._metric else bool(self._series)

    def records(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "source": readings[-1].source,
                "last": readings[-1].value,
                "ranked": fields_of(self._ranked(name)) if self._is_own(name) else None,
                "points": [
                    {
                        key: v
                        for key, v in fields_of(one).items()
                        if key in ("value", "epoch", "step")
                    }
                    for one in readings
                ],
            }
            for name, readings in self._series.items()
        ]

    def text(self) -> str:
        headers = ["name", "values", "first", "lowest", "highest", "last", "at", "from"]
        parts = [table(headers, map(self._row, self._series))] if self._series else []
        if self._metric and self.ok:
            readings = self._series[self._metric.name]
            rows = [[one.place, number(one.value)] for one in readings[-SHOWN_VALUES:]]
            if earlier := len(readings) - len(rows):
                rows.insert(0, [f"… {counted(earlier, 'earlier value')}", ""])
            ranked = self._ranked(self._metric.name)
            sentence = f"Ranked by its {self._metric.rank_by} value: {number(ranked.value)}"
            parts += [
                table(["at", self._metric.name], rows),
                plain(f"{sentence}, at {ranked.place}."),
                *filter(None, [plain(chosen_text(self._result, _flag))]),
            ]
        return "\n\n".join(parts)

    def warnings(self) -> list[str]:
        result = self._result
        if result.series[1:]:
            return [undecided_text(result.metric, result, "here", _flag(result.series[0]))]
        if self._metric and not self.ok:
            return [
                f"`{self._metric.name}` was not found. {unseen_text(self._metric, self._series)}"
            ]
        if not self._series:
            return [
                "No metric was found. For a log, try --pattern with one group, such as "
                r"'score (\S+)'. A CSV file needs a column `step` or `epoch`."
            ]
        return ["It turned null for good, so it counts as NaN."] if self._is_void() else []

    def _is_void(self) -> bool:
        return any(
            one.nulls for one in self._result.candidates if one.series in self._result.series
        )

    def _is_own(self, name: str) -> bool:
        return bool(self._metric and self._metric.name == name)

    def _ranked(self, name: str) -> MetricValue:
        readings, metric = self._series[name], self._metric
        if (self._is_one_attempt or self._is_void()) and (reading := self._result.reading):
            return reading
        return best_of(readings, metric) if metric and metric.rank_by == "best" else readings[-1]

    def _row(self, name: str) -> list[object]:
        readings = self._series[name]
        finite = [one.value for one in readings if math.isfinite(one.value)]
        last = readings[-1]
        values = readings[0].value, min(finite, default=None), max(finite, default=None), last.value
        return [
            name,
            f"{len(readings):,}",
            *map(number, values),
            last.place,
            SOURCE_TEXT[last.source],
        ]


def _flag(series: str) -> str:
    return f"--metric {shlex.quote(full_name(series))}"
