"""Go through the offers until the missing nodes are started, or say why not. No I/O, no clock."""

from __future__ import annotations

from dataclasses import dataclass, field

from msgspec import Struct

from clustertool.model.node import role_of
from clustertool.providers.cloud.base import CloudRules, Quota
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet.offers import Offer, SpotPrices, first_run
from clustertool.providers.cloud.fleet.quotas import vcpus_wanted
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterSpec

CAPACITY_RETRY_S = 30.0
REFUSAL_RETRY_S = 120.0
SHORTEST_RUN_S = 60.0


class NodeProblem(Struct, frozen=True):
    """Why a node has no machine."""

    text: str
    needs_user: bool
    retry_at: float | None = None  # None: not before the user asks
    quotas: tuple[str, ...] = ()  # the names of those that refused
    is_refusal: bool = False  # of the request, so that no instance was started

    @property
    def may_work_elsewhere(self) -> bool:
        """In another region. What goes wrong on an instance would go wrong there too."""
        return self.is_refusal or not self.needs_user


@dataclass
class OfferSearch:
    """One pass through the offers for one role."""

    cloud: CloudRules
    ranks: list[int]  # that were missing when it began
    spot: SpotPrices | None = None  # None until the prices have come
    offers: list[Offer] = field(default_factory=list)  # those that are left, best first
    most: int | None = None  # to ask of the first of them at once
    full: list[Offer] = field(default_factory=list)
    too_large: dict[Quota, Offer] = field(default_factory=dict)  # a smaller type may still fit
    is_unaffordable: bool = False

    def next_request(
        self, missing: list[int], ledger: Ledger
    ) -> tuple[Offer, list[int], float] | None:
        """The offer to try, the ranks to ask for, and the deadline that they boot with."""
        while self.offers:
            offer, ranks = self.offers[0], first_run(missing)[: self.most]
            refused = self.too_large.get(self._quota(offer))
            if not (refused and offer.type.vcpus >= refused.type.vcpus):
                more = len(ranks) * (offer.usd_per_hour or 0)
                if spend.budget_end(ledger, more) - ledger.at >= SHORTEST_RUN_S:
                    return offer, ranks, spend.last_moment(ledger, more)
                self.is_unaffordable = True
            self._drop_offer()
        return None

    def take_refusal(self, count: int, failure: Failure) -> None:
        """Of the last request, for a lack of capacity or of quota."""
        offer = self.offers[0]
        if failure is Failure.NO_CAPACITY:
            self.full.append(offer)
            self._drop_offer()
        elif count > 1:
            self.most = count // 2  # a cloud does not promise to give what the quota allows
        else:
            self.too_large[self._quota(offer)] = offer

    def problem(self, spec: ClusterSpec, now: float) -> NodeProblem:
        """Once no offer is left."""
        cloud = self.cloud
        causes = [self._no_capacity(spec)] if self.full else []
        for quota, offer in self.too_large.items():
            causes += [cloud.quota_advice(quota, vcpus_wanted(cloud, spec, quota, offer.market))]
        if self.is_unaffordable:
            causes += ["`limits.budget_usd` leaves too little time to start it"]
        pause_s = CAPACITY_RETRY_S if self.full else REFUSAL_RETRY_S
        quotas = tuple(quota.name for quota in self.too_large)
        return NodeProblem("\n".join(causes), not self.full, now + pause_s, quotas, True)

    def _quota(self, offer: Offer) -> Quota:
        return self.cloud.quota_of(offer.type.name, offer.market)

    def _drop_offer(self) -> None:
        self.offers, self.most = self.offers[1:], None

    def _no_capacity(self, spec: ClusterSpec) -> str:
        pools = (offer.pool for offer in self.full)
        types, zones, markets = (list(dict.fromkeys(part)) for part in zip(*pools, strict=True))
        fallback = "" if "on-demand" in markets else ", or `on_demand_fallback: true`,"
        asks_for_gpus = spec.shape(role_of(self.ranks[0])).machines.gpus
        more = "names under `gpu`" if asks_for_gpus else "`instance_types`"
        return (
            f"{self.cloud.terms.cloud} has no {' or '.join(markets)} capacity for "
            f"{', '.join(types)} in {', '.join(zones)} now. "
            f"More {more}{fallback} would help"
        )


def problem_of(error: Exception, now: float) -> NodeProblem:
    """Of a failure that every other offer would meet too."""
    if not isinstance(error, CloudError):
        text = f"it could not be requested: {str(error) or repr(error)}"
        return NodeProblem(text, True, now + CAPACITY_RETRY_S)
    pause_s = CAPACITY_RETRY_S if error.may_pass else REFUSAL_RETRY_S
    return NodeProblem(error.advice, not error.may_pass, now + pause_s, is_refusal=True)
