"""The checks of `doctor` that hold for any cloud. They spend nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from clustertool.errors import ClusterToolError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.model.text import dollars
from clustertool.providers.cloud.base import Caller, Cloud
from clustertool.providers.cloud.fleet.offers import Offer, offers, total, why_no_offer
from clustertool.providers.cloud.fleet.quotas import quota_shortfall
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec

DryRun = Callable[[ClusterSpec, Offer, str], None]  # with the role


class Checklist:
    def __init__(self) -> None:
        self.checks: list[Check] = []

    @property
    def failures(self) -> int:
        return sum(check.result == FAILED for check in self.checks)

    def add(self, name: str, result: str, detail: str) -> None:
        self.checks.append(Check(name, result, detail))

    @contextlib.contextmanager
    def checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except ClusterToolError as error:
            self.add(name, FAILED, str(error))


def sample_identity(name: str, caller: Caller) -> ClusterIdentity:
    """For a cluster that is only looked up, and never made."""
    return ClusterIdentity(name, "00000000", caller.owner)


def check_offers(
    found: Checklist, cloud: Cloud, spec: ClusterSpec, dry_run: DryRun | None = None
) -> None:
    with found.checking("quotas"):
        found.add("quotas", *_quotas(cloud, spec))
    with found.checking("prices"):
        spot = cloud.spot_prices({kind.name for kind in spec.master.types + spec.workers.types})
        rates = []
        for role, count in (("master", 1), ("worker", spec.count))[: 1 + bool(spec.count)]:
            if not (usable := offers(spec, role, spot)):
                raise ClusterToolError(why_no_offer(spec, role, spot, cloud.terms))
            rates += [usable[0].usd_per_hour] * count
            if dry_run:
                with found.checking("launch"):
                    dry_run(spec, usable[0], role)
        rate = total(rates)
        found.add("prices", OK if rate else WARNING, f"{dollars(rate)} an hour")


def _quotas(cloud: Cloud, spec: ClusterSpec) -> tuple[str, str]:
    for role in ("master", "worker"):
        if shortfall := quota_shortfall(cloud, spec, role):
            return FAILED if shortfall.is_total else WARNING, shortfall.text
    roles = [spec.master, *[spec.workers] * bool(spec.count)]
    used = {cloud.quota_of(k.name, m) for r in roles for k in r.types for m in r.machines.markets}
    allowed = {quota.name: cloud.allowed_vcpus(quota) for quota in used}
    said = (f"{name}: {'unknown' if n is None else f'{n:g} vCPUs'}" for name, n in allowed.items())
    return WARNING if None in allowed.values() else OK, "\n".join(sorted(said))
