"""What the HTML page shows, as values that JSON can hold. No I/O."""

from __future__ import annotations

import collections
import math
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from clustertool.model.command.template import variable_of
from clustertool.model.cost import Cost
from clustertool.model.host_ranges import fold
from clustertool.model.space import Setting, Value
from clustertool.model.sweeps import (
    DIRTY_SUFFIX,
    Attempt,
    Code,
    StopReason,
    SweepRecord,
    TrialState,
    folder_of,
)
from clustertool.model.text import (
    counted,
    dollars,
    duration,
    log_text,
    moment,
    number,
    plain,
    value_text,
)
from clustertool.report.account import cost_line
from clustertool.report.hints import pasteable
from clustertool.results.curves import Curve
from clustertool.results.ranking import Results
from clustertool.results.series import full_name
from clustertool.results.summary import COUNTERS
from clustertool.results.trial_result import TrialResult
from clustertool.util.redaction import redacted

MAX_CURVE_NAMES = 16
OTHER_COLUMNS = 2
MAX_POINTS = 1000  # of one curve, which the best trials always get
BEST_TRIALS = 100
POINTS_IN_ALL = 1_000_000
LEAST_POINTS = 20
MAX_COLUMNS_OF_VALUES = 200  # a script may print a new name on every line

Json = dict[str, Any]


class PageInputs(Struct, kw_only=True):
    cluster: str
    provider: str
    sweep: SweepRecord
    results: Results
    attempts: list[Attempt]
    now: float
    cost: Cost | None = None  # None where nothing is rented
    logs: Mapping[str, str] = {}  # by trial, for those whose node never told their end
    warnings: list[str] = []
    hidden: list[str] = []  # values of `env` that look like secrets


def page_data(inputs: PageInputs, curves: Iterable[Curve]) -> Json:
    results, metric = inputs.results, inputs.results.metric
    names = list(dict.fromkeys(name for result in results for name in result.metrics))
    drawn = _curve_names(inputs, names)
    ranked = [metric.name] if metric else []
    names = list(dict.fromkeys([*ranked, *drawn, *names]))[:MAX_COLUMNS_OF_VALUES]
    parameters, varying = results.parameter_names(), set(results.varying_parameters())
    columns = [name for name in drawn if name not in (*ranked, *parameters)][:OTHER_COLUMNS]
    attempts = collections.defaultdict(list)
    for attempt in sorted(inputs.attempts, key=lambda attempt: attempt.number):
        attempts[attempt.trial].append(attempt)
    series = _all_series(curves, drawn, len(attempts))
    trials = [
        _trial(inputs, result, attempts[result.trial], parameters, names)
        | {"rank": None if results.no_winner or result.score(metric) is None else place}
        | {"curves": series.get(result.trial, [])}
        for place, result in enumerate(results, 1)
    ]
    codes = {inputs.sweep.code, *(attempt.code for attempt in inputs.attempts)}
    return {
        "name": inputs.sweep.name,
        "address": results.address,
        "about": f"Cluster {inputs.cluster} on {inputs.provider}, as of {moment(inputs.now)}",
        "warnings": [pasteable(log_text(text)) for text in inputs.warnings],
        "commands": {task: pasteable(f"fab {task}") for task in ("logs", "fetch")},
        "summary": _summary(inputs),
        "metric": metric
        and {"name": plain(metric.name), "title": _metric_title(inputs), "goal": metric.goal},
        "parameters": [{"name": plain(name), "varies": name in varying} for name in parameters],
        "metrics": [plain(name) for name in names],
        "columns": [plain(name) for name in columns],
        "curve_names": [plain(name) for name in drawn],
        "axes": [*COUNTERS, "report", "seconds"],
        "repeat_over": plain(results.repeat_over),
        "no_winner": bool(results.no_winner),
        "groups": _groups(results, trials),
        "trials": trials,
        "codes": {_code_name(code): _code_text(code) for code in codes},
        "cost": _cost_lines(inputs),
        "instances": [
            [one.node, one.id, one.type, one.market, one.zone, one.state, dollars(one.usd_per_hour)]
            for one in (inputs.cost.instances if inputs.cost else ())
        ],
    }


def thinned(values: list[float], most: int) -> list[int]:
    """The places to keep: both ends, and each bucket's high and low, so no spike is lost."""
    if len(values) <= most:
        return list(range(len(values)))
    size = math.ceil(len(values) / ((most - 2) // 2))
    kept = {0, len(values) - 1}
    for start in range(0, len(values), size):
        bucket = values[start : start + size]
        if math.isfinite(sum(bucket)):
            kept |= {start + bucket.index(min(bucket)), start + bucket.index(max(bucket))}
        else:  # keep the gap, and a value beside it
            kept |= {
                start + i for i in {math.isfinite(v): i for i, v in enumerate(bucket)}.values()
            }
    return sorted(kept)


def end_kind(attempt: Attempt) -> str:
    """What ended it, as the timeline colours it."""
    outcome = attempt.outcome
    if outcome in ("", str(TrialState.SUCCEEDED)):
        return outcome or "running"
    end = attempt.end
    reason = (end and end.cause) or attempt.stopping
    is_overruled = attempt.abandoned or attempt.stopping not in (None, StopReason.MOVED)
    if attempt.was_reclaimed or (reason is StopReason.NOTICED and not is_overruled):
        return "reclaimed"
    if reason is StopReason.PRUNED:
        return "pruned"
    if not reason and (attempt.abandoned or (end and end.lost)):
        return "lost"
    is_ours = reason not in (None, StopReason.STALLED, StopReason.DIVERGED, StopReason.TIMEOUT)
    return "stopped" if is_ours or (not reason and end and end.stopped) else "failed"


def command_of(sweep: SweepRecord, result: TrialResult, attempt: Attempt | None) -> str:
    """As bash would take it: the variables that it refers to, and then the command."""
    plan, checkpoint = sweep.plan, attempt.pulse.checkpoint if attempt and attempt.pulse else ""
    if checkpoint and plan.resuming.command:
        plan = replace(plan, command=plan.resuming.command)
    known = {"trial": result.trial} | ({"node": attempt.node} if attempt else {})
    line = plan.command_line(result.setting, known).strip()
    folder = attempt.folder if attempt else folder_of(sweep, result.trial, 0)
    paths = {
        "trial_dir": folder,
        "checkpoint_dir": f"{folder}/checkpoints",
        "sweep_dir": folder.rpartition("/")[0],
    }
    if attempt and attempt.pulse and checkpoint:  # the trial's own, or else `resume_from`
        paths["checkpoint"] = f"{folder}/{checkpoint}" if attempt.pulse.stamp else checkpoint
    lines = [f"export {name}={shlex.quote(value)}" for name, value in plan.env.items()]
    for variable, path in ((variable_of(name), path) for name, path in paths.items()):
        if variable in line and re.search(rf"{variable}\b", line):
            home, rest = ("~/", path[2:]) if path.startswith("~/") else ("", path)
            lines.append(f"export {variable}={home}{shlex.quote(rest)}")
    return "\n".join([*lines, line])


def _trial(
    inputs: PageInputs,
    result: TrialResult,
    attempts: list[Attempt],
    parameters: list[str],
    metrics: list[str],
) -> Json:
    reading, last = result.ranked(inputs.results.metric), attempts[-1] if attempts else None
    values = [result.setting.get(name) for name in parameters]
    command = redacted(command_of(inputs.sweep, result, last), inputs.hidden)
    return {
        "id": result.trial,
        "state": str(result.state),
        "reason": plain(redacted(result.reason, inputs.hidden)),
        "value": _json(reading.value) if reading else None,
        "at": reading.place if reading else "",
        "values": [value and plain(value.text) for value in values],
        "numbers": [value and _number_in(value) for value in values],
        "metrics": [_json(result.metrics.get(name)) for name in metrics],
        "node": result.node and plain(result.node),
        "seconds": result.seconds,
        "code": _code_name(last.code if last else inputs.sweep.code),
        "command": "\n".join("\t".join(map(plain, s.split("\t"))) for s in command.split("\n")),
        "log": log_text(
            redacted(result.log_tail or inputs.logs.get(result.trial, ""), inputs.hidden)
        ),
        "attempts": [_attempt(attempt, inputs.now) for attempt in attempts],
    }


def _attempt(attempt: Attempt, now: float) -> Json:
    pulse = attempt.pulse
    return {
        "number": attempt.number,
        "node": plain(fold(attempt.nodes)),
        "places": [{"node": plain(p.node), "slots": p.slots or (0,)} for p in attempt.places],
        "started": round(attempt.started, 3),
        "seconds": round(_seconds(attempt, now), 3),
        "kind": end_kind(attempt),
        "outcome": plain(attempt.outcome or "running"),
        "checkpoint": plain(pulse.checkpoint) if pulse else "",
        "notes": [plain(note) for note in pulse.notes] if pulse else [],
        "code": _code_name(attempt.code),
    }


def _seconds(attempt: Attempt, now: float) -> float:
    return attempt.seconds or (0 if attempt.outcome else max(0, now - attempt.started))


def _groups(results: Results, trials: list[Json]) -> list[Json]:
    """It also tells each trial its group."""
    places = {trial["id"]: place for place, trial in enumerate(trials)}
    groups = []
    for index, group in enumerate(results.groups if results.metric else ()):
        members = [places[result.trial] for result in group.trials]
        for place in members:
            trials[place]["group"] = index
        groups.append(
            {
                "rank": None if results.no_winner or group.mean is None else index + 1,
                "mean": _json(group.mean),
                "spread": _json(group.spread),
                "counted": group.count,
                "trials": members,
            }
        )
    return groups


def _curve_names(inputs: PageInputs, seen: list[str]) -> list[str]:
    """The first is drawn when the page opens."""
    plan = inputs.sweep.plan
    ranked = [plan.metric.name, *map(full_name, inputs.results.contenders())] if plan.metric else []
    losses = [name for name in [*ranked, *seen] if "loss" in name.lower()]
    wanted = dict.fromkeys([*plan.plot, *losses[: MAX_CURVE_NAMES // 2], *ranked, *seen])
    return [name for name in wanted if name in seen and name not in COUNTERS][:MAX_CURVE_NAMES]


def _all_series(curves: Iterable[Curve], names: list[str], count: int) -> dict[str, list[Any]]:
    share = min(MAX_POINTS, max(LEAST_POINTS, POINTS_IN_ALL // max(1, count * len(names))))
    return {
        curve.result.trial: [
            _series(curve, name, MAX_POINTS if place < BEST_TRIALS else share) for name in names
        ]
        for place, curve in enumerate(curves)
    }


def _series(curve: Curve, name: str, most: int) -> Json | None:
    reports = [(seconds, values) for seconds, values in curve.points if name in values]
    if not reports:
        return None
    kept = thinned([values[name] for _, values in reports], most)
    xs = {axis: [_brief(reports[i][1][axis]) for i in kept] for axis in curve.counters(name)}
    return {
        "xs": xs | {"seconds": [reports[i][0] for i in kept]},
        "ys": [_brief(reports[i][1][name]) for i in kept],
        "reports": [i + 1 for i in kept] if len(kept) < len(reports) else None,
    }


def _summary(inputs: PageInputs) -> list[list[str]]:
    """Each card is a title, a figure, and remarks."""
    results, metric = inputs.results, inputs.results.metric
    cards = []
    if metric and (best := results.best) and (reading := best.ranked(metric)):
        group, varying = results.group_of(best), results.varying_parameters()
        figure, remark = number(reading.value), f"trial {best.trial}, {reading.place}".strip(", ")
        if group:
            spread = "" if group.spread is None else f" ± {group.spread:.2g}"
            figure = number(group.mean) + spread
            remark = f"the mean of {group.count} over {results.repeat_over}"
        setting = _setting_text(group.setting if group else best.setting, varying)
        which = "Lowest" if metric.goal == "minimize" else "Highest"
        cards.append([f"{which} {metric.name}", figure, setting, remark])
    elif results.no_winner:
        cards.append(["Winner", "none", "The values cannot be compared. See the warning."])
    states = collections.Counter(result.state for result in results)
    counts = ", ".join(f"{states[state]:,} {state}" for state in TrialState if states[state])
    search = inputs.sweep.search
    undrawn = f"{search.undrawn:,} more not drawn" * bool(search.undrawn)
    cards.append(["Trials", f"{len(results):,}", counts, undrawn, search.ended])
    if inputs.attempts:
        ends = (attempt.started + _seconds(attempt, inputs.now) for attempt in inputs.attempts)
        span = max(ends) - min(attempt.started for attempt in inputs.attempts)
        nodes = counted(
            len({node for attempt in inputs.attempts for node in attempt.nodes}), "node"
        )
        cards.append(["Time", duration(span), f"on {nodes}"])
    if inputs.cost:
        cards.append(["Spent", dollars(inputs.cost.spent_usd), "by the whole cluster"])
    code = inputs.sweep.code
    others = len({attempt.code.version for attempt in inputs.attempts} - {code.version})
    remarks = [f"version {code.version}" * bool(code.commit)]
    remarks += ["with uncommitted changes"] * code.commit.endswith(DIRTY_SUFFIX)
    remarks += [f"and {counted(others, 'earlier version')}"] * bool(others)
    figure = f"git {code.commit[:10]}" if code.commit else code.version
    cards.append(["Code", figure, ", ".join(filter(None, remarks))])
    return [[plain(text) for text in card if text] for card in cards]


def _cost_lines(inputs: PageInputs) -> list[str]:
    seconds: dict[str, float] = collections.defaultdict(float)
    for attempt in inputs.attempts:
        seconds[end_kind(attempt)] += _seconds(attempt, inputs.now)
    line = f"This sweep's attempts ran for {duration(sum(seconds.values()))} in all"
    parts = [f"{duration(s)} {kind}" for kind, s in sorted(seconds.items(), key=lambda p: -p[1])]
    lines = [f"{line}: {', '.join(parts)}." if parts[1:] else f"{line}."]
    if not inputs.cost:
        return [*lines, f"Nothing is rented on {inputs.provider}, so there is no bill."]
    scope = (
        "That is the whole cluster's bill since it was last launched, with its other sweeps and "
        "its idle time: instances, disks, addresses, EFS and data transfer."
    )
    return [*lines, cost_line(inputs.cost), scope, *inputs.cost.storage]


def _metric_title(inputs: PageInputs) -> str:
    metric = inputs.results.metric
    assert metric
    return plain(metric.name) + " (best)" * (metric.rank_by == "best")


def _setting_text(setting: Setting, names: list[str]) -> str:
    text = " ".join(f"{name}={value_text(setting[name])}" for name in names if name in setting)
    return text if len(text) <= 300 else text[:299] + "…"


def _code_name(code: Code) -> str:
    return f"{code.version} ({code.commit[:7]})" if code.commit else code.version


def _code_text(code: Code) -> str:
    commit = code.commit.removesuffix(DIRTY_SUFFIX)
    changes = ", with uncommitted changes" * (commit != code.commit)
    return f"version {code.version}" + f"\ngit commit {commit}{changes}" * bool(commit)


def _number_in(value: Value) -> float | None:
    is_number = isinstance(value.typed, int | float) and not isinstance(value.typed, bool)
    return value.typed if is_number and abs(value.typed) < 1e300 else None


def _json(value: float | None) -> float | str | None:
    """JSON has no NaN, and a NaN loss is a finding."""
    return value if value is None or math.isfinite(value) else str(value)


def _brief(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 1e15 else float(f"{value:.6g}")
