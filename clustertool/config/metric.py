"""The sweep file's `metric`."""

from __future__ import annotations

from clustertool.config.file_keys import sweep_keys
from clustertool.config.item import Item
from clustertool.model.plan import Metric

MAX_METRIC_CHARACTERS = 1_000


def check_pattern(item: Item) -> None:
    if item.pattern().groups != 1:
        raise item.wrong(r"a regular expression with one group, such as 'loss: (\S+)'")


def metric_of(item: Item) -> Metric | None:
    if not item:
        return None
    if not isinstance(item.value, dict):
        raise item.wrong("a mapping, such as {name: val_loss, goal: minimize}")
    item.with_keys(*sweep_keys("metric"))
    name = item.require("name", "val_loss").text()
    if len(name) > MAX_METRIC_CHARACTERS:
        raise item.get("name").wrong(f"a name of up to {MAX_METRIC_CHARACTERS:,} characters")
    # No default: a guess that is wrong would put the worst trial first without a word.
    goal = item.require("goal", "minimize (or maximize)").choice(("minimize", "maximize"), "")
    pattern = item.get("pattern")
    if pattern:
        check_pattern(pattern)
    rank_by, target = item.get("rank_by").choice(("last", "best"), "last"), item.get("target")
    aim, allows = target.number(0) if target else None, item.get("allow_crashes").boolean()
    return Metric(name, goal, pattern.text(), rank_by, aim, allows)
