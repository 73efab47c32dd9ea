"""Rank all trials of a sweep by the same series of its metric. No I/O."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from clustertool.model.plan import Metric
from clustertool.results.series import (
    Tier,
    contenders,
    full_name,
    options_for,
    tier_among,
)
from clustertool.results.summary import MetricSummary, MetricValue, best_of, closing_nulls, found_in
from clustertool.results.trial_result import Candidate, TrialResult


def candidates_of(summaries: list[MetricSummary], metric: Metric) -> tuple[Candidate, ...]:
    """From a trial's attempts since it last started afresh."""
    latest = {name: value for summary in summaries for name, value in summary.latest().items()}
    # What the first release has ranked stays as it is.
    borrows = not (metric.pattern or any(summary.kinds(metric.name) for summary in summaries))
    found = []
    for option in options_for(metric.name, found_in(summaries), borrows):
        reading = _reading(summaries, metric, option.series)
        if nulls := closing_nulls(summaries, option.series):
            found.append(
                Candidate(option, math.nan, reading and replace(reading, value=math.nan), nulls)
            )
        else:
            found.append(Candidate(option, latest[option.series], reading))
    return tuple(found)


def tier_of(trials: Iterable[TrialResult]) -> Tier | None:
    return tier_among([one.option for one in trial.candidates[:1]] for trial in trials)


def ranked_alike(trials: Sequence[TrialResult]) -> list[TrialResult]:
    """One that never got to evaluation has no value, and does not compete with its training's."""
    tier = tier_of(trial for trial in trials if not trial.kinds)
    return [ranked_in(trial, tier) if tier else trial for trial in trials]


def ranked_in(result: TrialResult, tier: Tier | None) -> TrialResult:
    if not result.candidates:
        return result
    if result.kinds:  # the first release gave its series no label
        tier = result.candidates[0].option.tier
    names = tuple(contenders([one.option for one in result.candidates], tier))
    chosen = next((one for one in result.candidates if (one.series,) == names), None)
    if names == result.series and result.reading is (chosen and chosen.reading) and names:
        return result
    metrics = dict(result.metrics)
    if chosen:
        metrics[result.metric] = chosen.last
    else:
        metrics.pop(result.metric, None)
        metrics |= {full_name(c.series): c.last for c in result.candidates if c.series in names}
    return replace(result, metrics=metrics, reading=chosen and chosen.reading, series=names)


def _reading(summaries: list[MetricSummary], metric: Metric, series: str) -> MetricValue | None:
    readings, before = [], 0
    for summary in summaries:
        if reading := summary.reading(metric, series):
            readings.append(replace(reading, report=before + reading.report))
            before += summary.count(series)
    if not readings:
        return None
    return best_of(readings, metric) if metric.rank_by == "best" else readings[-1]
