"""What a launch would start and what that costs, before anything is created."""

from __future__ import annotations

import contextlib
import time

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cloud import MAX_WORKERS, Scaling
from clustertool.errors import ClusterToolError, InputError
from clustertool.model.cost import assumed_prices_text
from clustertool.model.host_ranges import fold
from clustertool.model.node import name_of, role_of
from clustertool.model.offer import LaunchOffer
from clustertool.model.text import dollars, duration
from clustertool.providers.cloud.attach import attach
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.clusters import FoundCluster
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.fleet import offers
from clustertool.providers.cloud.fleet.capacity import SHORTEST_RUN_S
from clustertool.providers.cloud.fleet.health import is_outdated
from clustertool.providers.cloud.fleet.offers import SpotPrices
from clustertool.providers.cloud.fleet.quotas import quota_shortfall
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.launch.choose_region import (
    Candidate,
    cheapest_first,
    choice_lines,
    listed_offers,
    rank_regions,
    refusal,
)
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.budget.traffic import Tariff
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.terms import Terms
from clustertool.supervisor.client import NotLaunchedError


class CloudPlan(Struct, frozen=True, kw_only=True):
    spec: ClusterSpec
    nodes: list[str]
    added: list[str]
    removed: list[str]
    trials_moved: int
    usd_per_hour: float | None
    notes: list[str]
    obstacle: str = ""  # a quota that allows nothing, or GPUs that would have no driver
    offers: list[LaunchOffer] = []
    choices: list[Candidate] = []  # if it is free to choose its region: all of them, best first
    spent: Ledger | None = None  # in the regions that this launch has left


def plan(context: CloudContext, workers: int | None, after_shutdown: bool) -> CloudPlan:
    config, account = context.config, context.account
    count = config.worker_count if workers is None else workers
    if not 0 <= count <= MAX_WORKERS:
        raise InputError(f"--workers must be from 0 to {MAX_WORKERS:,} on `{config.provider}`.")
    secrets = {name: context.hosting.secrets()[name] for name in config.secret_names}
    _check_secrets(account.cloud_type, secrets)
    ours, others = account.find()
    if account.options.regions and not ours:
        made = _plan_first(context, count)
    else:
        made = _plan_at_home(context, ours, count, after_shutdown)
    return replace(made, notes=[*made.notes, *map(describe_other, others)])


def _plan_first(context: CloudContext, count: int) -> CloudPlan:
    choices = rank_regions(context.account, context.config, count)
    best = choices[0]
    if not best.spec:
        raise refusal(choices)
    context.account.go_to(best.region)
    try:
        made = plan_in(context, best.spec)
    except ClusterToolError:
        if best.obstacle:
            raise refusal(choices) from None
        raise
    return replace(
        made,
        choices=choices,
        offers=cheapest_first(offer for choice in choices for offer in choice.offers),
        notes=made.notes if best.obstacle else [*choice_lines(choices), *made.notes],
        obstacle=best.obstacle and str(refusal(choices)),
    )


def _plan_at_home(
    context: CloudContext, ours: FoundCluster | None, count: int, after_shutdown: bool
) -> CloudPlan:
    config, account = context.config, context.account
    region, regions = account.cloud.region, account.options.regions
    if regions and region not in regions:
        raise InputError(
            f"{config.file}: `{config.name}` or its storage is in {region}, which "
            f"`{config.provider}.region` does not list. Add it. To start anew elsewhere, first: "
            "fab shutdown --delete-storage"
        )
    if ours and ours.state == "running" and not account.is_launched:
        with contextlib.suppress(NotLaunchedError):  # `launch` will deal with a silent master
            attach(context, ours.identity.id)  # to learn what runs, and how it was launched
    context.check_unmoved()
    cache = account.cache
    running = cache.spec if cache and account.is_launched else None
    spec = account.cloud.resolve(config, account.identity_for(ours), count, running)
    made = plan_in(context, spec, None if after_shutdown else ours, running)
    stays = (
        f"It stays in {region}, with its storage. "
        "A region is chosen again only after: fab shutdown --delete-storage"
    )
    return replace(made, notes=[stays, *made.notes]) if regions else made


def plan_in(
    context: CloudContext,
    spec: ClusterSpec,
    ours: FoundCluster | None = None,
    running: ClusterSpec | None = None,
    spent: Ledger | None = None,
) -> CloudPlan:
    """In the region that the account has gone to."""
    config, cloud, count = context.config, context.account.cloud, spec.count
    reported = cloud.check_launch(config, spec)
    spot = cloud.spot_prices({kind.name for kind in spec.master.types + spec.workers.types})
    machines = ours.machines if ours else []
    live = {machine.rank: machine for machine in machines if machine.is_live}
    context.hosting.refresh()
    with context.store() as store:
        occupied = [node for attempt in store.running() for node in attempt.nodes]
    busy = [rank for rank in live if name_of(rank) in occupied]
    ranks = [0, *offers.wanted_ranks(count, [rank for rank in live if rank], busy)]
    removed = [name_of(rank) for rank in sorted(live) if rank not in ranks]

    kept = [live[rank] for rank in ranks if rank in live]
    lines, rate = _quote(
        cloud.terms, spec, spot, kept, [rank for rank in ranks if rank not in live]
    )
    stored = cloud.secret_store(spec.identity).ledger() if ours else spent
    ledger = ledger_for(stored, spec, machines, spot, has_master=0 in live)
    listed = listed_offers(cloud, spec, spot)
    lines += _dearest_lines(spec, listed)
    lines += [*limit_lines(ledger, rate), *_scaling_lines(config.scaling, count)]
    _check_budget(ledger, rate)
    lines += _outdated_lines(kept, spec, running)
    has_one = {"master": 0 in live, "worker": len(live) > 1}
    shortfalls = [
        shortfall
        for role, is_live in has_one.items()
        if not is_live and (shortfall := quota_shortfall(cloud, spec, role))
    ]
    # What the image lacks may have been installed by hand on a node that runs.
    shortfalls += [replace(one, is_total=one.is_total and not live) for one in reported]
    return CloudPlan(
        spec=spec,
        nodes=[name_of(rank) for rank in ranks],
        added=[name_of(rank) for rank in ranks if rank not in live],
        removed=removed,
        trials_moved=sum(node in removed for node in occupied),
        usd_per_hour=rate,
        notes=[*lines, *(one.text for one in shortfalls if not one.is_total)],
        offers=cheapest_first(listed),
        spent=spent,
        obstacle=next((one.text for one in shortfalls if one.is_total), ""),
    )


def ledger_for(
    stored: Ledger | None,
    spec: ClusterSpec,
    machines: list[CloudInstance],
    spot: SpotPrices,
    has_master: bool,
) -> Ledger:
    """The budget runs on until `fab shutdown`. The lifetime starts anew with each master."""
    now = time.time()
    first = min((machine.launched for machine in machines if machine.is_live), default=now)
    ledger = spend.advance(stored or Ledger(at=first - 1, started=first), machines, spot, now)
    started = ledger.started if has_master else now
    return replace(ledger, limits=spec.limits, started=started, spared_until=0)


def limit_lines(ledger: Ledger, rate: float | None) -> list[str]:
    limits, lines = ledger.limits, []
    if limits.budget_usd is not None and rate:
        left = max(0.0, limits.budget_usd - ledger.usd)
        spent = f", of which {dollars(ledger.usd)} is spent," if ledger.usd >= 0.0005 else ""
        lasts = duration(left / rate * 3600)
        lines.append(
            f"The budget of {dollars(limits.budget_usd)}{spent} lasts {lasts} at that rate."
        )
    ends = []
    if limits.idle_shutdown_s is not None:
        ends.append(f"after {duration(limits.idle_shutdown_s)} idle")
    if limits.max_lifetime_s is not None:
        left_s = max(0.0, ledger.started + limits.max_lifetime_s - ledger.at)
        ends.append(f"in {duration(left_s)} at the latest")
    if limits.budget_usd is not None:
        ends.append("before the budget is spent")
    when = ", or ".join(ends)
    return [*lines, f"It shuts itself down {when}." if ends else "It bills until: fab shutdown"]


def _scaling_lines(scaling: Scaling, count: int) -> list[str]:
    if scaling.release_after_s is None or count <= scaling.min_workers:
        return []
    return [
        f"From the first sweep on, workers that are idle for {duration(scaling.release_after_s)} "
        f"are given back, down to {scaling.min_workers}, and return when trials wait."
    ]


def describe_other(other: FoundCluster) -> str:
    who, running = other.identity, f", {len(other.live)} running" if other.live else ""
    return (
        f"Another cluster named `{who.name}` (id {who.id or 'none'}, of {who.owner}{running}) is "
        f"left alone.{f' To join it: fab attach --id {who.id}' if who.id else ''}"
    )


def _check_secrets(cloud: type[Cloud], secrets: dict[str, str]) -> None:
    for name, value in secrets.items():
        if len(value.encode()) > cloud.max_secret_bytes:
            limit = f"{cloud.terms.secrets}'s limit of {cloud.max_secret_bytes} bytes"
            raise InputError(f"The secret {name} is over {limit}.")


def _quote(
    terms: Terms, spec: ClusterSpec, spot: SpotPrices, kept: list[CloudInstance], missing: list[int]
) -> tuple[list[str], float | None]:
    rows: dict[tuple[str, str, str, float | None], list[int]] = {}
    for machine in kept:
        row = (machine.type, machine.zone, machine.market, spend.rate_of(machine, spot))
        rows.setdefault(row, []).append(machine.rank)
    for role in ("master", "worker"):
        if ranks := [rank for rank in missing if role_of(rank) == role]:
            usable = offers.offers(spec, role, spot, kept)
            if not usable:
                raise ClusterToolError(
                    f"No {role} can start: {offers.why_no_offer(spec, role, spot, terms)}"
                )
            rows.setdefault((*usable[0].pool, usable[0].usd_per_hour), []).extend(ranks)
    lines = [
        f"{fold(map(name_of, sorted(ranks)))}: {kind} {market} in {zone}, "
        + (f"{dollars(usd)} an hour{' each' * (len(ranks) > 1)}" if usd else "price unknown")
        for (kind, zone, market, usd), ranks in sorted(rows.items(), key=lambda row: min(row[1]))
    ]
    rate = offers.total(usd for (*_, usd), ranks in rows.items() for _ in ranks)
    price = f"That is {dollars(rate)} an hour" if rate else "The price for an hour is unknown"
    return [*lines, f"{price}, with disks and addresses.", _tariff_line(spec.tariff, terms)], rate


def _dearest_lines(spec: ClusterSpec, listed: list[LaunchOffer]) -> list[str]:
    """Where we chose the types, the user is told the worst that they can cost."""
    priced = [offer for offer in cheapest_first(listed) if offer.usd_per_hour]
    if not (spec.count and spec.workers.machines.gpus and priced) or priced[-1] == listed[0]:
        return []
    dearest = priced[-1]
    return [
        f"If capacity is short, a worker may cost up to {dollars(dearest.usd_per_hour)} an hour "
        f"at today's prices ({dearest.type} {dearest.market})."
    ]


def _tariff_line(tariff: Tariff, terms: Terms) -> str:
    uses = {
        f"written to {terms.storage}": tariff.efs_written,
        f"read from {terms.storage}": tariff.efs_read,
        f"kept on {terms.storage} for a month": tariff.efs_month,
        "fetched": tariff.out,
        "sent between zones": 2 * tariff.between_zones,
    }
    listed = ", ".join(f"{dollars(usd)} {use}" for use, usd in uses.items() if usd)
    assumed = f" {assumed_prices_text(terms.cloud, terms.storage)}" * tariff.assumed
    return f"Each GB adds to the spend: {listed}.{assumed}"


def _check_budget(ledger: Ledger, rate: float | None) -> None:
    budget = ledger.limits.budget_usd
    if budget is None:
        return
    if rate is None or ledger.incomplete:
        raise ClusterToolError(
            "An instance of this cluster has no known price, so `limits.budget_usd` cannot be "
            "kept. Remove the budget, or run fab shutdown first."
        )
    if (budget - ledger.usd) / rate * 3600 < SHORTEST_RUN_S:
        raise InputError(
            f"`limits.budget_usd` is {dollars(budget)} and {dollars(ledger.usd)} is spent, which "
            f"leaves under a minute at {dollars(rate)} an hour. Raise it. A budget starts anew "
            "after: fab shutdown"
        )


def _outdated_lines(
    kept: list[CloudInstance], spec: ClusterSpec, running: ClusterSpec | None
) -> list[str]:
    if not running:
        return []
    # Groups and profiles get their names only as they are made.
    spec = replace(
        spec,
        groups=running.groups,
        master=replace(spec.master, profile=running.master.profile),
        workers=replace(spec.workers, profile=running.workers.profile),
    )
    outdated = [machine for machine in kept if is_outdated(machine, spec)]
    workers = [machine.name for machine in outdated if machine.rank]
    lines = [f"{fold(workers)}: to be replaced once idle, to match the file."] if workers else []
    if len(workers) < len(outdated):
        lines.append(
            "The master no longer matches the file. It is kept until a reclaim, or: fab shutdown"
        )
    return lines
