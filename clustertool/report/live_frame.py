"""One frame of the live view, laid out to fit a terminal. No I/O."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from clustertool.model.cost import Cost
from clustertool.model.host_ranges import fold
from clustertool.model.node import NodeStatus
from clustertool.model.space import Setting, constants_of
from clustertool.model.sweeps import TrialState
from clustertool.model.text import clipped, counted, dollars, duration, plain, short, value_text
from clustertool.report.hints import pasteable
from clustertool.report.sweeps import counts_text, quiet_text
from clustertool.results.series import full_name
from clustertool.results.status import ClusterView, SweepView
from clustertool.results.summary import COUNTERS
from clustertool.results.trial_result import TrialResult

BAR_WIDTH = 20
METER_WIDTH = 8
MAX_NAME_WIDTH = 20
MAX_WAITING_ROWS = 2
LEVELS = "▁▂▃▄▅▆▇█"
UNREACHABLE = "x"
FOR_ASCII = str.maketrans(LEVELS + "━─…±", "01345689#-~~")
_STATE_STYLES = {"busy": "green", "idle": "yellow", "unreachable": "red"}


def frame(view: ClusterView, width: int, height: int, footer: str = "") -> list[Text]:
    """No line is wider than `width`, and there are at most `height`."""
    head = [_headline(view)]
    if view.cost:
        head.append(_spend(view.cost))
    if view.is_at_rest and view.nodes:
        head.append(Text("The nodes are not looked at again until a trial runs.", "dim"))
    head += [_line(problem.partition("\n")[0], "red") for problem in view.problems[:2]]
    foot = [Text(footer, "dim")] * bool(footer)
    room = height - len(head) - len(foot)

    # The sweeps' own lines come first, then the nodes get the larger part of what is left.
    summaries = _summaries(view.sweeps, max(min(room, 3), room * 2 // 3))
    room -= sum(map(len, summaries))
    running = [_running(sweep) for sweep in view.sweeps]
    wanted = sum(map(len, running))
    nodes = _nodes(view.nodes or [], width, max(room * 3 // 5, room - wanted) - 1)
    nodes = [*nodes, Text()] if nodes and view.sweeps else nodes
    shares = _shares([len(rows) for rows in running], room - len(nodes))
    lines = head + nodes
    for summary, rows, share in zip(summaries, running, shares, strict=True):
        lines += summary + _cut(rows, share if summary else 0, "running")
    lines = lines[: max(1, height - len(foot))] + foot
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return lines[:height]


def _line(text: str, style: str = "") -> Text:
    return Text(plain(text), style)


def _headline(view: ClusterView) -> Text:
    line = _line(f"`{view.cluster}` on {view.provider}", "bold")
    if view.nodes:
        states = [node.state for node in view.nodes]
        counts = (f"{states.count(state)} {state}" for state in _STATE_STYLES if state in states)
        line.append(f": {counted(len(states), 'node')}, {', '.join(counts)}", "not bold")
    elif view.nodes is not None:
        line.append(pasteable(": no nodes. To start them: fab launch"), "not bold")
    return line


def _spend(cost: Cost) -> Text:
    if cost.spent_usd is None and cost.usd_per_hour is None:
        return Text(pasteable("The spend is unknown: fab cost"), "yellow")
    budget = "" if cost.budget_usd is None else f" of {dollars(cost.budget_usd)}"
    lasts = f", enough for {duration(cost.budget_lasts_s)}" if cost.budget_lasts_s else ""
    line = Text(
        f"Spent {dollars(cost.spent_usd)}{budget}; {dollars(cost.usd_per_hour)} an hour{lasts}"
    )
    if cost.unmetered:
        line.append(pasteable(". Some traffic is not counted: fab cost"), "yellow")
    return line


def _summaries(sweeps: list[SweepView], room: int) -> list[list[Text]]:
    """As many of each sweep's lines as fit. If not even one each does, the latest are shown."""
    whole = [_summary(sweep) for sweep in sweeps]
    if len(whole) > max(room, 1):
        hidden = len(whole) - max(1, room - 1)
        more = Text(f"… and {counted(hidden, 'earlier sweep')}", "dim")
        return [*([] for _ in range(hidden - 1)), [more], *(one[:1] for one in whole[hidden:])]
    shares = _shares([len(lines) for lines in whole], room)
    return [lines[:share] for lines, share in zip(whole, shares, strict=True)]


def _summary(sweep: SweepView) -> list[Text]:
    """The most needed line first."""
    status = sweep.status
    lines = [_line(counts_text(status), "bold")]
    if status.paused:
        lines.append(_line(f"  paused: {status.paused}", "red"))
    total = sum(status.counts.values())
    done = total - status.unfinished
    progress = Text.assemble("  ", _meter(done / (total or 1), BAR_WIDTH), f" {done:,}/{total:,}")
    lines.append(progress.append(_time_left(sweep)))
    if best := _best(sweep):
        lines.append(best)
    lead, style = ("stuck: ", "red") if status.stuck else ("waiting for ", "yellow")
    obstacles = [
        _line(f"  {lead}{pasteable(one.splitlines()[0])}", style) for one in status.waiting_for
    ]
    failures = [_line(f"  {one.splitlines()[0]}", "red") for one in status.hook_failures]
    lines += [_line(f"  the search ended: {status.search_ended}")] * bool(status.search_ended)
    return lines + obstacles[:MAX_WAITING_ROWS] + failures[:1]


def _time_left(sweep: SweepView) -> str:
    status = sweep.status
    if status.finishing:
        return ", running on_finish"
    if not status.running or status.paused or status.stuck:
        return ""
    queued = status.counts.get(TrialState.QUEUED, 0) + len(status.running) - len(sweep.elapsed)
    left_s = sweep.forecast.time_left_s(queued, list(sweep.elapsed.values()))
    if left_s is None:
        return ", time left unknown" + " until a trial ends" * (sweep.forecast.mean_s is None)
    rounded = duration(max(1, left_s) if left_s < 600 else round(left_s / 60) * 60)
    return f", about {rounded.removesuffix('00s')} left"


def _best(sweep: SweepView) -> Text | None:
    best, group, metric = sweep.forecast.best, sweep.forecast.group, sweep.metric
    if sweep.forecast.no_winner:
        command = pasteable(f"fab results --name {sweep.status.address}")
        return _line(f"  no winner: its values cannot be compared. See: {command}", "yellow")
    reading = best and best.ranked(metric)
    if not (best and metric and reading):
        return None
    value, which, setting = short(reading.value), best.trial, best.setting
    if group and group.mean is not None:
        spread = "" if group.spread is None else f"±{group.spread:.2g}"
        value, which, setting = short(group.mean) + spread, f"mean of {group.count}", group.setting
    lead = "best so far" if sweep.status.unfinished else "best"
    name = full_name(best.series[0]) if best.candidates[1:] else metric.name
    named = _line(f"{clipped(name, MAX_NAME_WIDTH)}={value}", "bold green")
    return Text.assemble(f"  {lead}: ", named, f"  {which}  ", _setting(setting, sweep))


def _running(sweep: SweepView) -> list[Text]:
    """Quiet trials first, as they need a look; the rest keep their order."""
    metric, elapsed = sweep.metric, sweep.elapsed
    results = sorted(
        sweep.status.running, key=lambda one: (one.quiet_since is None, one.is_waiting)
    )
    constants = set(_constants(sweep))

    def latest(result: TrialResult) -> str:
        others = [name for name in result.metrics if name not in COUNTERS]
        name = metric.name if metric and metric.name in others else "".join(others[-1:])
        if name == result.metric and result.series and full_name(result.series[0]) in others:
            name = full_name(result.series[0])  # early on it may be training's, which will not rank
        return name and f"{clipped(name, MAX_NAME_WIDTH)}={short(result.metrics[name])}"

    def others(result: TrialResult) -> str:
        count = len(result.history[-1].nodes[1:]) if result.history else 0
        return f" +{count}" * bool(count)

    def step(result: TrialResult) -> str:
        names = [name for name in COUNTERS if name in result.metrics][:1]
        return "".join(f"{name}={short(result.metrics[name])}" for name in names)

    rows = [
        [
            Text("waiting" if result.is_waiting else duration(elapsed.get(result.trial)), "dim"),
            _line(clipped(result.node or "", MAX_NAME_WIDTH) + others(result)),
            Text(f"job {result.job.id}" if result.job and result.job.id else "", "dim"),
            Text(result.trial),
            Text(step(result)),
            _line(latest(result), "bold"),
            Text(quiet_text(result, "quiet"), "yellow")
            or _line(result.job.note if result.job else "", "yellow")
            or _setting_less(result.setting, constants),
        ]
        for result in results
    ]
    return _columns(rows, "  ")


def _constants(sweep: SweepView) -> Setting:
    """Of the trials at hand: to know the whole sweep's would mean reading all of them."""
    seen = [*sweep.status.running, *filter(None, [sweep.forecast.best])]
    return constants_of([result.setting for result in seen] if seen[1:] else [])


def _setting(setting: Setting, sweep: SweepView) -> Text:
    return _setting_less(setting, set(_constants(sweep)))


def _setting_less(setting: Setting, constants: set[str]) -> Text:
    """What seems constant goes last, where a narrow terminal cuts it off."""
    names = sorted(setting, key=constants.__contains__)
    return _line(" ".join(f"{name}={clipped(value_text(setting[name]), 40)}" for name in names))


def _nodes(nodes: list[NodeStatus], width: int, room: int) -> list[Text]:
    if len(nodes) <= room:
        return _columns([_node_row(node) for node in nodes], "  ")
    kinds = {"GPU": [_gpu_use(n) for n in nodes], "CPU": [n.cpu_percent for n in nodes]}
    kinds = {name: uses for name, uses in kinds.items() if any(u is not None for u in uses)}
    states = {
        state: fold(node.name for node in nodes if node.state == state)
        for state in ("unreachable", "idle")
    }
    notes = [_line(f"  {s}: {names}", _STATE_STYLES[s]) for s, names in states.items() if names]
    # With no room for a character a node, one stands for several.
    rows = max(1, (room - len(notes)) // max(1, len(kinds)))
    strips = [row for name, uses in kinds.items() for row in _strip(name, uses, nodes, width, rows)]
    return (strips + notes)[: max(0, room)]


def _node_row(node: NodeStatus) -> list[Text]:
    def gauge(name: str, percent: float | None) -> Text:
        if percent is None:
            return Text()
        return Text.assemble(f"{name} ", _meter(percent / 100, METER_WIDTH), f" {percent:3.0f}%")

    name = _line(clipped(node.name, MAX_NAME_WIDTH))
    if node.state == "unreachable":  # a last cell does not widen its column
        return [name, _line(f"unreachable: {(node.error or '').splitlines()[0]}", "red")]
    used, total = (
        sum(getattr(g, key) or 0 for g in node.gpus) for key in ("used_mib", "total_mib")
    )
    count = f"{len(node.gpus)} GPUs" if node.gpus[1:] else "GPU"
    others = sorted({one.user for one in node.occupants if one.kind != "trial"})
    remark = node.error or (f"used by {', '.join(others)}" if others else "")
    return [
        name,
        Text(node.state, _STATE_STYLES[node.state]),
        gauge("CPU", node.cpu_percent),
        gauge(count, _gpu_use(node)),
        Text(f"{used / 1024:.0f}/{total / 1024:.0f} GiB" if total else ""),
        _line(remark, "yellow"),
    ]


def _gpu_use(node: NodeStatus) -> float | None:
    uses = [gpu.use_percent for gpu in node.gpus if gpu.use_percent is not None]
    return statistics.fmean(uses) if uses else None


def _strip(
    name: str, uses: list[float | None], nodes: list[NodeStatus], width: int, rows: int
) -> list[Text]:
    """A character a node, in the cluster's order: the higher, the more it is used."""
    lead = f"  {name} {statistics.fmean(use for use in uses if use is not None):3.0f}% "
    across = max(1, width - len(lead))
    each = math.ceil(len(nodes) / (across * rows))
    cells = []
    for start in range(0, len(nodes), each):
        known = [use for use in uses[start : start + each] if use is not None]
        if any(node.state == "unreachable" for node in nodes[start : start + each]):
            cells.append((UNREACHABLE, "bold red"))
        elif known:
            level = min(len(LEVELS) - 1, int(statistics.fmean(known) / 100 * len(LEVELS)))
            cells.append((LEVELS[level], "green" if level else "yellow"))
        else:
            cells.append((" ", ""))
    lines = [
        Text.assemble(" " * len(lead) if start else lead, *cells[start : start + across])
        for start in range(0, len(cells), across)
    ]
    remark = f" ({each} nodes a mark)"
    if each > 1 and len(lines[-1]) + len(remark) <= width:
        lines[-1].append(remark, "dim")
    return lines


def _meter(share: float, width: int) -> Text:
    """Its two parts differ in shape, so it reads without colour too."""
    filled = min(width, round(share * width))
    return Text.assemble(("━" * filled, "green"), ("─" * (width - filled), "dim"))


def _columns(rows: Sequence[list[Text]], indent: str) -> list[Text]:
    """Aligned, and without the columns that are empty throughout."""
    widths: dict[int, int] = {}
    for row in rows:
        for index, cell in enumerate(row[:-1]):
            widths[index] = max(widths.get(index, 0), cell_len(cell.plain))
    lines = []
    for *cells, last in rows:
        line = Text(indent)
        for index, cell in enumerate(cells):
            if widths[index]:
                line.append(cell).append(" " * (widths[index] - cell_len(cell.plain) + 2))
        lines.append(line.append(last))
    return lines


def _shares(wants: list[int], room: int) -> list[int]:
    """Equal shares; what one does not need goes to the others."""
    shares = [0] * len(wants)
    for done, index in enumerate(sorted(range(len(wants)), key=wants.__getitem__)):
        shares[index] = min(wants[index], max(0, room) // (len(wants) - done))
        room -= shares[index]
    return shares


def _cut(rows: list[Text], room: int, what: str) -> list[Text]:
    if len(rows) <= room or room <= 1:
        return rows[:room]
    return [*rows[: room - 1], Text(f"  … and {len(rows) - room + 1:,} more {what}", "dim")]
