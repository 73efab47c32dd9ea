"""What a cluster costs, in US dollars. None is an unknown price, which is never taken for zero."""

from __future__ import annotations

from msgspec import Struct


def assumed_prices_text(cloud: str, storage: str) -> str:
    return f"Where {cloud} gave no price for {storage} or data transfer, twice the US price counts."


class InstanceCost(Struct, frozen=True):
    node: str
    id: str
    type: str
    market: str
    zone: str
    state: str
    usd_per_hour: float | None  # with its disk and its address


class Cost(Struct, frozen=True):
    spent_usd: float | None = 0.0  # since launch, ended instances included
    usd_per_hour: float | None = 0.0  # with the storage, and the traffic at its recent rate
    budget_usd: float | None = None
    budget_lasts_s: float | None = None
    stopped: str = ""  # why it shut itself down
    instances: list[InstanceCost] = []  # EC2 lists an ended one for about an hour
    storage: list[str] = []
    # Parts of `spent_usd`:
    efs_traffic_usd: float = 0.0
    efs_storage_usd: float = 0.0
    transfer_usd: float = 0.0
    traffic_bytes: dict[str, int] = {}  # efs_read, efs_written, between_zones and out
    prices_assumed: bool = False
    unmetered: dict[str, str] = {}  # why the traffic of a node is left out; three at most
    on_demand_usd: float | None = None  # `spent_usd`, had no instance been a spot one
    stopped_at: float | None = None  # with `stopped`, by the master's clock
    reclaimed_masters: list[str] = []  # the ids of the last ones that a successor followed
