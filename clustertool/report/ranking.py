"""The table of a sweep's results."""

from __future__ import annotations

from clustertool.model.plan import Metric
from clustertool.model.space import Setting
from clustertool.model.text import clipped, duration, number, plain
from clustertool.report.table import table
from clustertool.results.ranking import Results
from clustertool.results.series import MARK, full_name
from clustertool.results.summary import COUNTERS
from clustertool.results.trial_result import TrialResult

MAX_VALUE_WIDTH = 40
OTHER_METRICS = 3


def ranking(results: Results, limit: int | None = None, width: int = 0) -> str:
    """With `width`, columns that matter less are left out until it fits."""
    if not results:
        return f"{results.sweep} has no trials yet."
    tables = [_settings_table(results, limit)] if results.groups and results.metric else []
    warnings = [plain(f"Warning: {warning}") for warning in results.warnings()]
    text = "\n\n".join([*tables, _trials_table(results, limit, width)])
    return "\n".join([text, *warnings, *map(plain, results.notes())])


def _trials_table(results: Results, limit: int | None, width: int) -> str:
    metric = results.metric
    params = results.varying_parameters() or results.parameter_names()
    seen = dict.fromkeys(name for result in results for name in result.metrics)
    unmeasured = {*COUNTERS, *results.parameter_names()}
    others = [name for name in seen if name not in unmeasured and MARK not in name][:OTHER_METRICS]
    extra = ["attempts"] * any(result.attempts > 1 for result in results)
    extra += ["code"] * (len({result.all_code for result in results if result.code}) > 1)
    places = {t.trial: n for n, group in enumerate(results.groups, 1) for t in group.trials}

    tied = results.contenders()

    def values(result: TrialResult) -> list[str]:
        if not metric:
            return [number(result.metrics.get(name)) for name in others]
        if tied:
            readings = {one.series: one.reading for one in result.candidates}
            return [number(one.value) if (one := readings.get(name)) else "" for name in tied]
        reading = result.ranked(metric)
        return [number(reading.value) if reading else ""]

    def place_of(result: TrialResult, row: int) -> int | str:
        return "" if is_unranked or result.score(metric) is None else places.get(result.trial, row)

    is_unranked = bool(results.no_winner)
    rows = [
        [
            place_of(result, place),
            result.trial,
            *(parameter_cell(result.setting, name) for name in params),
            *values(result),
            "waiting" if result.is_waiting else result.state,
            result.node,
            duration(result.seconds),
            *(result.all_code if name == "code" else result.attempts for name in extra),
            *(reading.place for reading in [result.ranked(metric)] if reading),
        ]
        for place, result in enumerate(results[:limit], 1)
    ]
    measured = [*map(full_name, tied)] or ([_heading(metric)] if metric else others)
    headers = ["#", "trial", *params, *measured, "state", "node", "time", *extra]
    if metric:  # last, since it has spaces
        headers.append("value from")
        rows = [row + [""] * (len(headers) - len(row)) for row in rows]
    text = table(headers, rows)
    node_at = 3 + len(params) + len(measured)
    for _ in ("node", "time"):  # a table that wraps cannot be read
        if width and len(text.split("\n")[1]) > width:
            del headers[node_at]
            for row in rows:
                del row[node_at]
            text = table(headers, rows)
    return text + _more(results, len(results) - len(rows))


def _settings_table(results: Results, limit: int | None) -> str:
    assert results.metric
    names = results.varying_parameters() or results.parameter_names()
    params = [name for name in names if name != results.repeat_over]
    is_unranked = bool(results.no_winner)
    rows = [
        [
            "" if is_unranked or group.mean is None else place,
            *(parameter_cell(group.setting, name) for name in params),
            number(group.mean),
            "" if group.spread is None else f"± {group.spread:.3g}",
            f"{group.count} of {len(group.trials)}"
            + ", none succeeded" * (bool(group.count) and not group.has_succeeded),
        ]
        for place, group in enumerate(results.groups[:limit], 1)
    ]
    headers = [f"mean {_heading(results.metric)}", "s.d.", f"over {results.repeat_over}"]
    return table(["#", *params, *headers], rows) + _more(results, len(results.groups) - len(rows))


def _heading(metric: Metric) -> str:
    return f"{metric.name} (best)" if metric.rank_by == "best" else metric.name


def _more(results: Results, count: int) -> str:
    return f"\n… and {count:,} more: fab results --name {results.address}" if count else ""


def parameter_cell(setting: Setting, name: str) -> str:
    return clipped(setting[name].text, MAX_VALUE_WIDTH) if name in setting else ""
