"""Loss curves as a PNG."""

from __future__ import annotations

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from clustertool.errors import ClusterToolError, suggest
from clustertool.model.plan import SweepPlan
from clustertool.model.space import constants_of
from clustertool.model.sweeps import TrialState
from clustertool.model.text import clipped, plain, value_text
from clustertool.results.curves import Curve
from clustertool.results.summary import COUNTERS
from clustertool.results.warnings import no_winner_text

MAX_PANELS = 4
CHARACTER_IN = 0.082  # inches, in a legend
LOG_SCALE_RATIO = 20
# Okabe and Ito's colours, which people with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", ":")
MAX_CURVES = len(COLOURS) * len(DASHES)


def draw_curves(title: str, curves: list[Curve], plan: SweepPlan, path: Path) -> None:
    figure = curves_figure(title, curves, plan)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def curves_figure(title: str, curves: list[Curve], plan: SweepPlan) -> Figure:
    names = _panel_names(curves, plan)
    if len(curves) > MAX_CURVES:
        is_unranked = no_winner_text(title, plan.metric, [curve.result for curve in curves])
        which = "first" if is_unranked else "best"
        title, curves = f"{title}: the {which} {MAX_CURVES} of {len(curves)}", curves[:MAX_CURVES]
    constants = constants_of([curve.result.setting for curve in curves] if curves[1:] else [])
    width = max(7, 5.2 * len(names))
    labels = [_label(curve, set(constants), int(width / CHARACTER_IN) - 20) for curve in curves]
    column_in = 0.7 + CHARACTER_IN * max(map(len, labels))
    columns = max(1, min(len(names), int(width / column_in)))
    height = 4.2 + 0.25 * math.ceil(len(curves) / columns)
    figure = Figure((width, height), layout="constrained")
    figure.suptitle(_literal(title))
    legend = {}
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        usable = (c for c in COUNTERS if all(c in curve.counters(name) for curve in curves))
        counter = next(usable, None)
        values = []
        for index, curve in enumerate(curves):
            xs, ys = curve.series(name, counter)
            values += [y for y in ys if math.isfinite(y)]
            (legend[index],) = axes.plot(
                xs,
                ys,
                color=COLOURS[index % len(COLOURS)],
                linestyle=DASHES[index // len(COLOURS)],
                zorder=2 + 1 / (1 + index),  # the best on top
                marker="." if len(xs) <= 20 else "",
            )
        axes.set(xlabel=counter or "report", ylabel=_literal(name))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], nbins=8))
        if values and 0 < min(values) * LOG_SCALE_RATIO < max(values):
            axes.set_yscale("log")
            dense = max(values) < 1e3 * min(values)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if dense else (1,)))
            axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _panel_names(curves: list[Curve], plan: SweepPlan) -> list[str]:
    seen = list(dict.fromkeys(name for curve in curves for name in curve.names()))
    seen = [name for name in seen if name not in COUNTERS]
    if not seen:
        raise ClusterToolError("No trial printed a metric to draw. Print lines such as `loss=0.3`.")
    for name in plan.plot:
        if name not in seen:
            raise ClusterToolError(f"No trial printed `{name}`, in `plot`. {suggest(name, seen)}")
    losses = [name for name in seen if "loss" in name.lower()]
    ranked = [name for name in seen if plan.metric and name == plan.metric.name]
    # A loss that is given only at the end has no curve.
    long = [name for name in losses if any(one.series(name, None)[1][2:] for one in curves)]
    losses = [name for name in losses if name in (*long, *ranked)] if long else losses
    return list(plan.plot) or (losses or ranked or seen)[:MAX_PANELS]


def _label(curve: Curve, constants: set[str], width: int) -> str:
    result = curve.result
    varying = [
        f"{name}={value_text(v)}" for name, v in result.setting.items() if name not in constants
    ]
    state = "" if result.state is TrialState.SUCCEEDED else f" ({result.state})"
    return _literal(clipped(", ".join(varying) or result.trial, width) + state)


def _literal(text: str) -> str:
    """matplotlib reads text between dollar signs as mathematics."""
    return plain(text).replace("$", r"\$")
