"""Go through the offers until the missing nodes are started, and say why if they are not."""

from __future__ import annotations

import time
from collections.abc import Callable

from msgspec import Struct

from clustertool.model.node import role_of
from clustertool.providers.cloud.base import Cloud, Quota
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet import offers as fleet_offers
from clustertool.providers.cloud.fleet.launcher import InstanceLauncher
from clustertool.providers.cloud.fleet.offers import Offer, Shunned, SpotPrices
from clustertool.providers.cloud.fleet.quotas import vcpus_wanted
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.keys import Keys
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import MasterStart
from clustertool.providers.cloud.terms import Terms

CAPACITY_RETRY_S = 30.0
REFUSAL_RETRY_S = 120.0
SHORTEST_RUN_S = 60.0


class NodeProblem(Struct, frozen=True):
    """Why a node has no machine."""

    text: str
    needs_user: bool
    retry_at: float | None = None  # None: not before the user asks
    quotas: tuple[str, ...] = ()  # the names of those that refused


def request_instances(
    cloud: Cloud,
    launcher: InstanceLauncher,
    spec: ClusterSpec,
    keys: Keys,
    ledger: Ledger,
    spot: SpotPrices,
    missing: Callable[[], list[int]],
    machines: Callable[[], list[CloudInstance]],
    shunned: Shunned,
    term: MasterStart | None,
) -> NodeProblem | None:
    role = role_of(missing()[0])
    live = [machine for machine in machines() if machine.is_live]
    offers = fleet_offers.offers(spec, role, spot, live, shunned)
    if not offers:
        text = fleet_offers.why_no_offer(spec, role, spot, cloud.terms)
        return NodeProblem(text, False, time.time() + CAPACITY_RETRY_S)
    full: list[Offer] = []
    over: dict[Quota, int] = {}
    too_large: dict[Quota, int] = {}  # a smaller type may still fit
    unaffordable = False
    for offer in offers:
        quota = cloud.quota_of(offer.type.name, offer.market)
        most = None
        while ranks := fleet_offers.first_run(missing())[:most]:
            if quota in too_large and offer.type.vcpus >= too_large[quota]:
                break
            if not (ranks := ranks[: cloud.room_to_start(len(ranks))]):
                return None  # the next round goes on
            now = spend.advance(ledger, machines(), spot, time.time())
            more = len(ranks) * (offer.usd_per_hour or 0)
            if spend.budget_end(now, more) - now.at < SHORTEST_RUN_S:
                unaffordable = True
                break
            try:
                launcher.start(spec, keys, offer, ranks, spend.last_moment(now, more), term)
            except CloudError as error:
                if error.failure is Failure.OVER_QUOTA and len(ranks) > 1:
                    most = len(ranks) // 2  # it may refuse all, although some would fit
                elif error.failure is Failure.OVER_QUOTA:
                    too_large[quota] = offer.type.vcpus
                    over[quota] = vcpus_wanted(cloud, spec, quota, offer.market)
                elif error.failure is Failure.NO_CAPACITY:
                    full.append(offer)
                    break
                else:
                    pause_s = CAPACITY_RETRY_S if error.may_pass else REFUSAL_RETRY_S
                    return NodeProblem(error.advice, not error.may_pass, time.time() + pause_s)
    if not missing():
        return None
    causes = [_no_capacity(full, cloud.terms)] if full else []
    causes += [cloud.quota_advice(quota, vcpus) for quota, vcpus in over.items()]
    causes += ["`limits.budget_usd` leaves too little time to start it"] if unaffordable else []
    pause_s = CAPACITY_RETRY_S if full else REFUSAL_RETRY_S
    quotas = tuple(quota.name for quota in over)
    return NodeProblem("\n".join(causes), not full, time.time() + pause_s, quotas)


def _no_capacity(full: list[Offer], terms: Terms) -> str:
    types, zones, markets = (
        list(dict.fromkeys(parts)) for parts in zip(*(offer.pool for offer in full), strict=True)
    )
    fallback = "" if "on-demand" in markets else ", or `on_demand_fallback: true`,"
    return (
        f"{terms.cloud} has no {' or '.join(markets)} capacity for {', '.join(types)} in "
        f"{', '.join(zones)} now. More `instance_types`{fallback} would help"
    )
