"""What a cluster has cost, from its tags and its ledger. It needs neither state nor a master."""

from __future__ import annotations

import time

from msgspec.structs import asdict

from clustertool.model.cost import Cost, InstanceCost
from clustertool.model.text import dollars, size_text
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.clusters import FoundCluster
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.fleet import offers
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger


def cost(context: CloudContext) -> Cost:
    account = context.account
    ours, _ = account.find()
    if not ours and account.is_launched:
        machines = account.cloud.list_instances(account.identity)
        ours = FoundCluster(account.identity, account.cloud.region, machines)
    bill = account.cache.bill if account.cache else None
    spec = account.cache.spec if account.cache else None
    storage_price = spec.tariff.efs_month if spec and not spec.tariff.assumed else None
    return cost_of(account.cloud, ours, bill, storage_price)


def cost_of(
    cloud: Cloud,
    found: FoundCluster | None,
    last_bill: Ledger | None = None,
    storage_price: float | None = None,
) -> Cost:
    machines, now = found.machines if found else [], time.time()
    live = [machine for machine in machines if machine.is_live]
    spot = cloud.spot_prices({machine.type for machine in live})
    ledger = cloud.secret_store(found.identity).ledger() if found else None
    if ledger or live or (machines and not last_bill):
        first = min((machine.launched for machine in machines), default=now) - 1
        ledger = spend.advance(ledger or Ledger(at=first, started=first), machines, spot, now)
    ledger = ledger or last_bill
    rates = {machine.id: spend.rate_of(machine, spot) for machine in machines}
    rate = offers.total(rates[machine.id] for machine in live)
    budget = ledger.limits.budget_usd if ledger else None
    parts = ledger or Ledger(at=now, started=now)
    traffic = parts.traffic
    if live:
        rate = offers.total([rate, traffic.usd_per_hour, parts.storage_usd_per_hour])
    file_systems = found.file_systems if found else {}
    return Cost(
        spent_usd=0.0 if not ledger else None if ledger.incomplete else round(ledger.usd, 6),
        usd_per_hour=rate,
        budget_usd=budget,
        budget_lasts_s=max(0, budget - parts.usd) / rate * 3600 if budget and rate else None,
        stopped=ledger.stopped if ledger and not live else "",
        instances=[
            InstanceCost(m.name, m.id, m.type, m.market, m.zone, m.state, rates[m.id])
            for m in sorted(machines, key=lambda machine: (machine.rank, machine.launched))
        ],
        storage=[storage_text(cloud, *pair, storage_price) for pair in file_systems.items()],
        efs_traffic_usd=round(traffic.efs_usd + traffic.unread_usd, 6),
        efs_storage_usd=round(parts.storage_usd, 6),
        transfer_usd=round(traffic.transfer_usd, 6),
        traffic_bytes=asdict(traffic.volume),
        prices_assumed=traffic.prices_assumed,
        unmetered=spend.unmetered(parts) if live else {},
        on_demand_usd=parts.on_demand_usd and round(parts.on_demand_usd, 6),
        stopped_at=parts.heard_at if parts.stopped and not live else None,
        reclaimed_masters=sorted({m.succeeds for m in (*parts.masters, *machines) if m.succeeds}),
    )


def storage_text(
    cloud: Cloud, file_system: str, size: int, usd_per_gb_month: float | None = None
) -> str:
    price = usd_per_gb_month or cloud.storage_usd_per_gb_month
    monthly, whose = size / 2**30 * price, "this region's" if usd_per_gb_month else "the US"
    amount = f"about {dollars(monthly)}" if monthly >= 0.01 else "under $0.01"
    return (
        f"{cloud.terms.storage} {file_system}, {size_text(size)} when {cloud.terms.cloud} last "
        f"measured it, which bills {amount} a month (at {whose} price of ${price:.2f} a GB)."
    )
