"""Where to ask for instances, and in what order. No I/O."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Iterable

from msgspec import Struct

from clustertool.config.cloud import SPOT
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.spec import ClusterSpec, InstanceType, Subnet
from clustertool.providers.cloud.terms import Terms

HOURS_A_MONTH = 730

SpotPrices = dict[tuple[str, str], float]  # by instance type and zone
Shunned = dict[tuple[str, str, str], float]  # when each of these pools took an instance back


class Offer(Struct, frozen=True):
    type: InstanceType
    subnet: Subnet
    market: str
    instance_usd: float | None
    extras_usd: float | None

    @property
    def usd_per_hour(self) -> float | None:
        return total([self.instance_usd, self.extras_usd])

    @property
    def pool(self) -> tuple[str, str, str]:
        return self.type.name, self.subnet.zone, self.market


def total(prices: Iterable[float | None]) -> float | None:
    """An unknown price is never zero."""
    listed = list(prices)
    return None if None in listed else math.fsum(filter(None, listed))


def all_offers(spec: ClusterSpec, role: str, spot: SpotPrices) -> list[Offer]:
    shape, per_gb = spec.shape(role), spec.disk_usd_per_gb_month
    disk = None if per_gb is None else shape.disk_gb * per_gb / HOURS_A_MONTH
    return [
        Offer(
            kind,
            subnet,
            market,
            spot.get((kind.name, subnet.zone)) if market == SPOT else kind.on_demand_usd,
            total([disk, spec.address_usd_per_hour * subnet.public]),
        )
        for market in shape.machines.markets
        for kind in shape.types
        for subnet in spec.subnets
        if subnet.zone in kind.zones
    ]


def offers(
    spec: ClusterSpec,
    role: str,
    spot: SpotPrices,
    live: Iterable[CloudInstance] = (),
    shunned: Shunned | None = None,
) -> list[Offer]:
    """Best first: spot before its fallback, the cluster's zone before others, then the cheapest.

    `shunned` pools come last in their market, and the latest of them last of all.
    """
    ceiling = spec.shape(role).machines.max_price or math.inf
    usable = [
        offer
        for offer in all_offers(spec, role, spot)
        if offer.market != SPOT or (offer.instance_usd or 0) <= ceiling
        if offer.usd_per_hour is not None or spec.limits.budget_usd is None
    ]
    zones = collections.Counter(machine.zone for machine in live if machine.rank)
    home = zones.most_common(1)[0][0] if zones else None
    if home is None and role == "master" and spec.count:
        # The workers cost the most, so the master goes where they will be.
        home = next((offer.subnet.zone for offer in offers(spec, "worker", spot)), None)

    def order(offer: Offer) -> tuple[object, ...]:
        price = math.inf if offer.usd_per_hour is None else offer.usd_per_hour
        shunned_at = (shunned or {}).get(offer.pool, -math.inf)
        return offer.market != SPOT, shunned_at, offer.subnet.zone != home, price

    return sorted(usable, key=order)


def why_no_offer(spec: ClusterSpec, role: str, spot: SpotPrices, terms: Terms) -> str:
    shape, listed = spec.shape(role), all_offers(spec, role, spot)
    names = ", ".join(kind.name for kind in shape.types)
    if spec.limits.budget_usd is not None and all(o.usd_per_hour is None for o in listed):
        return (
            f"{terms.cloud} gave no price for {names} or its disk, so `limits.budget_usd` cannot "
            f"be kept. {terms.allow_prices}, or remove the budget."
        )
    lowest = min(offer.instance_usd or math.inf for offer in listed)
    return (
        f"the lowest spot price of {names} is ${lowest:g} an hour, over `max_price` "
        f"(${shape.machines.max_price:g}). Raise it, or set `on_demand_fallback: true`."
    )


def wanted_ranks(
    count: int, present: Collection[int], busy: Collection[int], before: Collection[int] = ()
) -> list[int]:
    """The workers to have. Names stay with their machines, and idle ones are the first to go.

    Names that were wanted `before` come ahead of new ones, as a sweep may be held to them.
    """
    known = {*present, *before}
    kept = sorted(known, key=lambda rank: (rank not in busy, rank not in present, rank))[:count]
    free = (rank for rank in itertools.count(1) if rank not in known)
    return sorted([*kept, *itertools.islice(free, count - len(kept))])


def first_run(ranks: list[int]) -> list[int]:
    """The leading ranks that have no gap, which one request can start."""
    return [rank for index, rank in enumerate(ranks) if rank - index == ranks[0]]
