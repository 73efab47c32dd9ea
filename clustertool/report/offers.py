"""The offers in a launch's plan."""

from __future__ import annotations

from clustertool.model.offer import LaunchOffer
from clustertool.model.text import counted, dollars
from clustertool.report.table import table

MOST_ROWS = 20
_HEADERS = ("region", "zone", "type", "GPUs", "market", "an hour", "quota")


def offers_table(offers: list[LaunchOffer]) -> str:
    """A long list is cut, but each region keeps its cheapest."""
    cheapest = {offer.region: offer for offer in reversed(offers)}.values()
    shown = [offer for place, offer in enumerate(offers) if place < MOST_ROWS or offer in cheapest]
    lines = ["Offers, cheapest first, with disk and address:", table(_HEADERS, map(_row, shown))]
    if rest := len(offers) - len(shown):
        lines.append(f"To see {counted(rest, 'dearer offer')}, add: --json")
    return "\n".join(lines)


def _row(offer: LaunchOffer) -> list[str]:
    quota = "unknown"
    if offer.quota_nodes is not None:
        quota = f"{offer.quota_vcpus:,.0f} vCPUs, {counted(offer.quota_nodes, 'node')}"
    gpus = f"{offer.gpus} {offer.gpu}" if offer.gpus else "none"
    price = dollars(offer.usd_per_hour)
    return [offer.region, offer.zone, offer.type, gpus, offer.market, price, quota]
