"""Show a launch: for rented nodes, a live table on a terminal; else a line for each change."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from clustertool.model.host_ranges import fold
from clustertool.model.readiness import LAUNCH_STEPS, Readiness
from clustertool.model.text import counted, duration, paragraph, plain
from clustertool.report.hints import pasteable
from clustertool.tasks.terminal.ticker import aside, ticking
from clustertool.util.progress import progress

if TYPE_CHECKING:
    from rich.console import RenderableType

_HEADINGS = ("requested", "running", "checks", "SSH", "mounted", "set up")
_NAME_COLUMNS, _STEPS_COLUMNS, _STAGE_COLUMNS = 16, 46, 28


@contextlib.contextmanager
def watching(is_rented: bool, to_stderr: bool = False) -> Iterator[Callable[[Readiness], None]]:
    out = sys.stderr if to_stderr else sys.stdout
    nodes: dict[str, Readiness] = {}

    def say(node: Readiness) -> None:
        last, nodes[node.node] = nodes.get(node.node), node
        if node.region_news:
            with aside():
                print(_region_news(node), file=out, flush=True)
            return
        step = node.step
        is_slow = step and step.kind in ("upload", "run")
        is_slow = is_slow and not (step and step.is_percentage and out.isatty())
        is_news = is_rented and (node.removed or not node.settled)
        if (node.ready or is_slow or is_news) and not (last and last.stage == node.stage):
            is_first = node.instance and not (last and last.instance == node.instance)
            machine = f" ({_machine(node, with_id=True)})" if is_first else ""
            with aside():
                print(f"{node.node}: {pasteable(plain(node.stage))}{machine}", file=out, flush=True)
        progress.doing = _summary(list(nodes.values()))

    if not is_rented or not out.isatty():
        with ticking("starting"):
            yield say
        return

    from rich.console import Console
    from rich.live import Live

    console, began = Console(file=out, markup=False, emoji=False, highlight=False), time.monotonic()

    def draw() -> RenderableType:
        return _table(list(nodes.values()), time.monotonic() - began, *console.size)

    def show(node: Readiness) -> None:
        nodes[node.node] = node
        if node.region_news:  # above the table, where they stay
            console.print(_region_news(node), soft_wrap=True)

    with Live(console=console, get_renderable=draw, refresh_per_second=4):
        yield show


def _region_news(node: Readiness) -> str:
    return pasteable("\n".join(map(paragraph, node.region_news)))


def _summary(nodes: list[Readiness]) -> str:
    stages: dict[str, list[str]] = {}
    for node in (node for node in nodes if not node.settled):
        stages.setdefault(node.stage.partition("\n")[0], []).append(node.node)
    return "; ".join(f"{fold(names)}: {stage}" for stage, names in stages.items()) or "checking"


def _machine(node: Readiness, with_id: bool) -> str:
    one = node.instance
    return "" if not one else f"{one.id} " * with_id + f"{one.type} {one.market} {one.zone}"


def _table(nodes: list[Readiness], seconds: float, width: int, height: int) -> RenderableType:
    from rich.table import Table
    from rich.text import Text

    is_crowded = len(nodes) > height - 4
    rows: dict[object, list[Readiness]] = {}
    for node in nodes:
        alike = (node.steps, node.stage.partition(",")[0], _machine(node, with_id=False))
        rows.setdefault(alike if is_crowded else node.node, []).append(node)
    names = [_names(row) for row in rows.values()]
    machines = [_machine(row[0], with_id=False) for row in rows.values()]
    needed = max(map(len, names), default=0) + max(map(len, machines), default=0)
    is_wide = width >= needed + _STEPS_COLUMNS + _STAGE_COLUMNS
    table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="bold", expand=True)
    table.add_column("node", no_wrap=True)
    if is_wide:
        table.add_column("instance", no_wrap=True)
    for heading in _HEADINGS:
        table.add_column(heading, justify="center", no_wrap=True, min_width=len(heading))
    table.add_column(duration(seconds), no_wrap=True, ratio=1)
    for name, machine, (first, *_) in zip(names, machines, rows.values(), strict=True):
        style = "green" if first.ready else "yellow" if first.settled else ""
        table.add_row(
            name,
            *[machine] * is_wide,
            *(
                Text("✓", "green") if step in first.steps else Text("·", "dim")
                for step in LAUNCH_STEPS
            ),
            Text(plain(first.stage.partition("\n")[0]), style),
        )
    return table


def _names(nodes: list[Readiness]) -> str:
    names = fold(node.node for node in nodes)
    return names if len(names) <= _NAME_COLUMNS else counted(len(nodes), "node")
