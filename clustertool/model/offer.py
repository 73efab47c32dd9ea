"""One way to rent a node, as a launch's plan shows it."""

from __future__ import annotations

from msgspec import Struct


class LaunchOffer(Struct, frozen=True, kw_only=True):
    region: str
    zone: str
    type: str
    gpu: str  # its name; empty if the type has none
    gpus: int
    market: str
    usd_per_hour: float | None  # for one, with its disk and address. None is unknown.
    quota_vcpus: float | None  # the account's limit for its class and market. None is unknown.
    quota_nodes: int | None  # how many such nodes that allows
