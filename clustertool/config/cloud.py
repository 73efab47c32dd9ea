"""The parts of the cluster file that every cloud has."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Callable

from msgspec import Struct

from clustertool.config.file_keys import cluster_keys
from clustertool.config.gpus import GpuRequest, read_gpus
from clustertool.config.item import Item

MAX_WORKERS = 2000
RELEASE_AFTER_S = 600.0
SPOT, ON_DEMAND = "spot", "on-demand"


class Machines(Struct, frozen=True):
    """What to rent for one role."""

    instance_types: tuple[str, ...] = ()  # with no `gpus` either: a small one without a GPU
    market: str = SPOT
    max_price: float | None = None
    on_demand_fallback: bool = False
    disk_gb: int | None = None
    gpus: tuple[GpuRequest, ...] = ()  # any of these, in place of `instance_types`

    @property
    def markets(self) -> tuple[str, ...]:
        return (SPOT, ON_DEMAND) if self.on_demand_fallback else (self.market,)


class CloudOptions(Struct, frozen=True):
    """The section named after the provider. A cloud fills in the fields that it has a use for."""

    region: str | None = None
    regions: tuple[str, ...] = ()  # in place of `region`: two or more to choose from
    profile: str | None = None
    zones: tuple[str, ...] = ()
    subnets: tuple[str, ...] = ()
    image: str = "pytorch"
    ssh_from: tuple[str, ...] = ()
    bastion: str | None = None
    tags: dict[str, str] = {}
    policies: tuple[str, ...] = ()
    key_pair: str | None = None
    security_groups: tuple[str, ...] = ()
    instance_profile: str | None = None
    worker_instance_profile: str | None = None

    @property
    def named_regions(self) -> tuple[str, ...]:
        return (self.region,) if self.region else self.regions

    def zones_in(self, region: str) -> tuple[str, ...]:
        """With several regions, `zones` has some of each."""
        return tuple(zone for zone in self.zones if not self.regions or is_in(zone, region))


def is_in(zone: str, region: str) -> bool:
    return bool(re.match(rf"{re.escape(region)}\D", zone))


class Limits(Struct, frozen=True):
    budget_usd: float | None = None
    idle_shutdown_s: float | None = 3600
    max_lifetime_s: float | None = None
    orphan_after_s: float = 3600


class Scaling(Struct, frozen=True):
    """How the workers follow the queue. The default, for a stored config without it, keeps them."""

    min_workers: int = 0
    release_after_s: float | None = None


def read_scaling(workers: Item, count: int) -> Scaling:
    least = workers.get("min")
    if least.integer(0) > count:
        raise least.error(f"`workers.min` is more than `workers.count`, which is {count}.")
    return Scaling(least.integer(0), _unless_never(workers.get("release_after"), RELEASE_AFTER_S))


def read_machines(role: Item, syntax: CloudSyntax) -> Machines:
    market = role.get("market").choice((SPOT, ON_DEMAND), SPOT)
    fallback = role.get("on_demand_fallback")
    for spot_only in (role.get("max_price"), fallback) if market == ON_DEMAND else ():
        if spot_only:
            raise spot_only.error(f"`{spot_only.key}` is for `market: spot`. Remove one of them.")
    types = all_matching(role.get("instance_types"), *syntax.instance_type)
    gpus, disk = read_gpus(role.get("gpu")), role.get("disk_gb")
    if gpus and types:
        gpu, named = role.get("gpu"), role.get("instance_types")
        raise gpu.error(
            f"`{gpu.key}` chooses the types that `{named.key}` names. Keep one of them."
        )
    return Machines(
        instance_types=types,
        market=market,
        max_price=role.get("max_price").dollars(),
        on_demand_fallback=fallback.boolean(),
        disk_gb=disk.integer(least=1, most=16_384) if disk else None,
        gpus=gpus,
    )


def read_options(section: Item) -> CloudOptions:
    """For a cloud that has no keys of its own."""
    section.with_keys("region", "profile", "zones", "image", "ssh_from", "bastion", "tags")
    return CloudOptions(
        region=section.get("region").text() or None,
        profile=section.get("profile").text() or None,
        zones=all_matching(section.get("zones"), r"[a-z0-9-]+", "the name of a zone"),
        image=section.get("image").text(CloudOptions().image),
        ssh_from=read_networks(section.get("ssh_from")),
        bastion=read_bastion(section.get("bastion")),
        tags={key: value.text() for key, value in section.get("tags").entries().items()},
    )


class CloudSyntax(Struct, frozen=True, kw_only=True):
    """Where one cloud's cluster file differs from another's."""

    read_options: Callable[[Item], CloudOptions] = read_options  # from the section of its name
    read_file_system: Callable[[Item], str] = lambda shared: "create"
    check_root: Callable[[Item], None] = lambda root: None
    instance_type: tuple[str, str] = (r"[\w.-]+", "the name of an instance type")  # with a pattern
    region: tuple[str, str] = (r"[\w-]+", "the name of a region")
    activate: str = ""  # the default, which suits its default image


def read_networks(item: Item) -> tuple[str, ...]:
    return tuple(map(_network, item.members()))


def read_bastion(item: Item) -> str | None:
    return one_matching(item, r"\w[\w.@:,\[\]-]*", "a host such as me@bastion:22")


def read_limits(item: Item) -> Limits:
    item.with_keys(*cluster_keys("limits"))
    return Limits(
        budget_usd=item.get("budget_usd").dollars(),
        idle_shutdown_s=_unless_never(item.get("idle_shutdown"), Limits().idle_shutdown_s),
        max_lifetime_s=_unless_never(item.get("max_lifetime"), None),
        orphan_after_s=item.get("orphan_after").duration_s(Limits().orphan_after_s),
    )


def _unless_never(limit: Item, default: float | None) -> float | None:
    if limit.text().strip().lower() in ("never", "off"):
        return None
    return limit.duration_s(0) if limit else default


def one_matching(item: Item, pattern: str, expected: str) -> str | None:
    text = item.text().strip()
    for spelling in (text, text.lower()) if item else ():
        if re.fullmatch(pattern, spelling):
            return spelling
    if item:
        raise item.wrong(expected)
    return None


def all_matching(item: Item, pattern: str, expected: str) -> tuple[str, ...]:
    texts = (one_matching(member, pattern, expected) for member in item.members())
    return tuple(dict.fromkeys(filter(None, texts)))


def _network(item: Item) -> str:
    try:
        return str(ipaddress.IPv4Network(item.text().strip(), strict=False))
    except ValueError:
        raise item.wrong("an IPv4 address or range, such as 203.0.113.7/32") from None
