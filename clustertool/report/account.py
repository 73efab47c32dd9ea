"""What `cost`, `list-clusters` and `doctor` print."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from clustertool.model.cost import assumed_prices_text
from clustertool.model.text import dollars, duration, plain
from clustertool.report.table import table

if TYPE_CHECKING:
    from clustertool.model.check import Check
    from clustertool.model.cost import Cost
    from clustertool.model.outcomes import ClusterList


def cost_line(cost: Cost | None) -> str:
    if not cost:
        return "The cost is unknown."
    rate = dollars(cost.usd_per_hour) + " an hour" * (cost.usd_per_hour is not None)
    words = [f"Spent: {dollars(cost.spent_usd)}.", f"Now: {rate}."]
    if cost.budget_usd is not None:
        lasts = f", enough for {duration(cost.budget_lasts_s)} more" if cost.budget_lasts_s else ""
        words.append(f"Budget: {dollars(cost.budget_usd)}{lasts}.")
    gaps = [
        f"The traffic of {node} is not counted in the spend or the budget: {plain(why)}"
        for node, why in cost.unmetered.items()
    ]
    advice = ["Once that is fixed, the EFS traffic so far is counted too."]
    return "\n".join([" ".join(words), *gaps, *advice * bool(gaps)])


def on_demand_line(cost: Cost) -> str:
    """Empty if a price is unknown, or if spot instances have made no difference."""
    spent, instead = cost.spent_usd, cost.on_demand_usd
    if not (spent and instead) or dollars(spent) == dollars(instead):
        return ""
    saving = f", so spot saved {1 - spent / instead:.0%}" * (spent < 0.99 * instead)
    return f"On demand it would have cost {dollars(instead)}{saving}."


def parts_line(cost: Cost) -> str:
    assumed = f" {assumed_prices_text('AWS', 'EFS')}" * cost.prices_assumed
    return (
        f"That is instances, disks and addresses, {dollars(cost.efs_traffic_usd)} of EFS traffic, "
        f"{dollars(cost.efs_storage_usd)} of EFS storage and {dollars(cost.transfer_usd)} of data "
        f"transfer.{assumed}"
    )


def cost_text(cost: Cost) -> str:
    rows = [
        [one.node, one.id, one.type, one.market, one.zone, one.state, dollars(one.usd_per_hour)]
        for one in cost.instances
    ]
    headers = ["node", "instance", "type", "market", "zone", "state", "an hour"]
    lines = [table(headers, rows), ""] if rows else []
    lines += [f"It shut itself down, because {cost.stopped}."] if cost.stopped else []
    lines += filter(None, [cost_line(cost), parts_line(cost), on_demand_line(cost)])
    return "\n".join([*lines, *cost.storage])


def cluster_list_text(found: ClusterList) -> str:
    headers = ["name", "id", "provider", "state", "nodes", "an hour", "spent", "owner", "storage"]
    rows = [
        [
            *(one.name, one.id, one.region or one.provider, one.state, one.nodes),
            *(dollars(usd) if one.region else "" for usd in (one.usd_per_hour, one.spent_usd)),
            *(one.owner, ", ".join(one.file_systems)),
        ]
        for one in found.clusters
    ]
    width = len(headers) if any(one.region for one in found.clusters) else 5
    headers[2] = "where"
    lines = [table(headers[:width], [row[:width] for row in rows]) if rows else "No clusters."]
    for one in found.clusters:
        if not one.known_here:
            flags = f"--name {one.name} --region {one.region} --id {one.id}"
            lines.append(plain(f"This machine does not know `{one.name}`: fab attach {flags}"))
    searched = ", ".join(found.regions)
    where = f"AWS was searched in {searched}." if searched else "No AWS region is set."
    return "\n".join([*lines, f"{where} For every region: --all-regions"])


def checks_text(checks: list[Check]) -> str:
    width = min(max(len(check.name) for check in checks), 16)
    lines = []
    for check in checks:
        detail = "\n".join(map(plain, check.detail.splitlines()))
        detail += "".join(f"\n→ {plain(line)}" for line in check.fix.splitlines())
        indented = textwrap.indent(detail, " " * (width + 11)).lstrip()
        lines.append(f"{check.result:7}  {plain(check.name):{width}}  {indented}")
    return "\n".join(lines)
