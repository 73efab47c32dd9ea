"""Rank the regions for a first launch. Nothing is created.

Quotas and prices can be looked up. Capacity shows only in the answer to a request, so that is
left to first_launch.py.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, InputError
from clustertool.model.offer import LaunchOffer
from clustertool.model.text import counted, dollars
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.fleet import offers, quotas
from clustertool.providers.cloud.fleet.offers import SpotPrices
from clustertool.providers.cloud.regions import RegionSearch, by_region, in_parallel
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec


class Candidate(Struct, frozen=True):
    region: str
    spec: ClusterSpec | None = None
    offers: list[LaunchOffer] = []
    workers: int = 0  # how many of those wanted the quotas allow
    usd_per_hour: float | None = None  # of a worker
    obstacle: str = ""
    is_bad_input: bool = False


def rank_regions(account: Account, config: ClusterConfig, count: int) -> list[Candidate]:
    """Best first, and those with an obstacle last. `account.find` has found no cluster."""
    identity = account.identity_for(None)

    def assess(search: RegionSearch) -> Candidate:
        if search.problem:
            return Candidate(search.region, obstacle=search.problem)
        try:
            return _assess(account.cloud_in(search.region), config, identity, count)
        except ClusterToolError as error:
            is_bad_input = isinstance(error, InputError)
            return Candidate(search.region, obstacle=str(error), is_bad_input=is_bad_input)

    listed = [search for search in account.searches if search.region in account.options.regions]
    return best_first(in_parallel(assess, listed))


def best_first(candidates: Iterable[Candidate]) -> list[Candidate]:
    """The most workers, then the lowest price, then the file's order."""
    return sorted(
        candidates,
        key=lambda one: (bool(one.obstacle), not one.spec, -one.workers, _price(one.usd_per_hour)),
    )


def choice_lines(ranked: list[Candidate]) -> list[str]:
    first, *rest = (one for one in ranked if not one.obstacle)
    later = ", then ".join(f"{one.region} ({_terms_of(one)})" for one in rest)
    then = f" If no worker can be had there: {later}." if rest else ""
    skipped = [f"Skipping {one.region}: {one.obstacle}" for one in ranked if one.obstacle]
    return [f"The best region is {first.region} ({_terms_of(first)}).{then}", *skipped]


def _terms_of(one: Candidate) -> str:
    price = f"from {dollars(one.usd_per_hour)} an hour" if one.usd_per_hour else "price unknown"
    is_short = one.spec and one.workers < one.spec.count
    return f"{price}, quota for only {counted(one.workers, 'worker')}" if is_short else price


def refusal(candidates: list[Candidate]) -> ClusterToolError:
    """For when each has an obstacle."""
    kind = InputError if all(one.is_bad_input for one in candidates) else ClusterToolError
    return kind(by_region({one.region: one.obstacle for one in candidates}))


def listed_offers(cloud: Cloud, spec: ClusterSpec, spot: SpotPrices) -> list[LaunchOffer]:
    """In the order in which they would be tried."""
    role, allowed = "worker" if spec.count else "master", functools.cache(cloud.allowed_vcpus)
    listed = []
    for offer in offers.offers(spec, role, spot):
        quota, kind = cloud.quota_of(offer.type.name, offer.market), offer.type
        vcpus = allowed(quota)
        room = None if vcpus is None else quotas.nodes_within(cloud, spec, role, quota, vcpus, kind)
        listed.append(
            LaunchOffer(
                region=spec.region,
                zone=offer.subnet.zone,
                type=kind.name,
                gpu=kind.gpu,
                gpus=kind.gpus,
                market=offer.market,
                usd_per_hour=offer.usd_per_hour,
                quota_vcpus=vcpus,
                quota_nodes=room,
            )
        )
    return list(dict.fromkeys(listed))  # a zone may have several subnets


def cheapest_first(listed: Iterable[LaunchOffer]) -> list[LaunchOffer]:
    return sorted(listed, key=lambda offer: _price(offer.usd_per_hour))


def _assess(
    cloud: Cloud, config: ClusterConfig, identity: ClusterIdentity, count: int
) -> Candidate:
    spec = cloud.resolve(config, identity, count, None)
    spot = cloud.spot_prices({kind.name for kind in spec.master.types + spec.workers.types})
    # With `--workers 0`, the region is still chosen for the workers that will come.
    full = replace(spec, count=count or config.worker_count)
    roles = ("master", "worker")[: 1 + bool(count)]
    obstacles = [
        f"No {role} can start: {offers.why_no_offer(spec, role, spot, cloud.terms)}"
        for role in roles
        if not offers.offers(spec, role, spot)
    ]
    shortfalls = [quotas.quota_shortfall(cloud, spec, role) for role in roles]
    obstacles += [
        o.text for o in [*shortfalls, *cloud.check_launch(config, spec)] if o and o.is_total
    ]
    listed = listed_offers(cloud, full, spot)
    return Candidate(
        cloud.region,
        spec,
        listed,
        workers=int(min(full.count, quotas.room_for(cloud, full, "worker"))),
        usd_per_hour=next((one.usd_per_hour for one in listed if one.quota_nodes != 0), None),
        obstacle=next(iter(obstacles), ""),
    )


def _price(usd: float | None) -> float:
    return math.inf if usd is None else usd
