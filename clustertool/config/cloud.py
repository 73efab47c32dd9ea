"""The parts of the cluster file that only `aws` has."""

from __future__ import annotations

import ipaddress
import re

from msgspec import Struct

from clustertool.config.file_keys import cluster_keys
from clustertool.config.item import Item

MAX_WORKERS = 2000
MAX_TAGS = 35  # AWS allows 50, and we need the rest
SPOT, ON_DEMAND = "spot", "on-demand"
IMAGE_ALIAS = re.compile(r"pytorch(-[0-9]+\.[0-9]+)?|ubuntu(-2[246]\.04)?|amazon-linux")

_TYPE = (r"[a-z0-9-]+\.[a-z0-9-]+", "a type such as g5.xlarge")
_TAG_TEXT = r"[\w .:/=+@-]"  # what all the services accept
_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class Machines(Struct, frozen=True):
    """What to rent for one role."""

    instance_types: tuple[str, ...] = ()  # none: a small one without a GPU
    market: str = SPOT
    max_price: float | None = None
    on_demand_fallback: bool = False
    disk_gb: int | None = None

    @property
    def markets(self) -> tuple[str, ...]:
        return (SPOT, ON_DEMAND) if self.on_demand_fallback else (self.market,)


class CloudOptions(Struct, frozen=True):
    region: str | None = None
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


class Limits(Struct, frozen=True):
    budget_usd: float | None = None
    idle_shutdown_s: float | None = 3600
    max_lifetime_s: float | None = None
    orphan_after_s: float = 3600


def read_machines(role: Item) -> Machines:
    market = role.get("market").choice((SPOT, ON_DEMAND), SPOT)
    fallback = role.get("on_demand_fallback")
    for spot_only in (role.get("max_price"), fallback) if market == ON_DEMAND else ():
        if spot_only:
            raise spot_only.error(f"`{spot_only.key}` is for `market: spot`. Remove one of them.")
    types = _all(role.get("instance_types"), *_TYPE)
    disk = role.get("disk_gb")
    return Machines(
        instance_types=types,
        market=market,
        max_price=role.get("max_price").dollars(),
        on_demand_fallback=fallback.boolean(),
        disk_gb=disk.integer(least=1, most=16_384) if disk else None,
    )


def read_aws(item: Item) -> CloudOptions:
    item.with_keys(*cluster_keys("aws"))
    if item.get("ssh_from") and item.get("security_groups"):
        raise item.get("ssh_from").error(
            "`aws.ssh_from` has no effect on your own `aws.security_groups`. Remove one of them."
        )
    image = read_image(item.get("image"))
    return CloudOptions(
        region=read_region(item.get("region")),
        profile=item.get("profile").text() or None,
        zones=_all(item.get("zones"), r"[a-z0-9-]+", "a zone such as us-west-2a"),
        subnets=_all(item.get("subnets"), r"subnet-[0-9a-f]+", "an id such as subnet-0abc1234"),
        image=image or CloudOptions().image,
        ssh_from=tuple(map(_network, item.get("ssh_from").members())),
        bastion=_one(item.get("bastion"), r"\w[\w.@:,\[\]-]*", "a host such as me@bastion:22"),
        tags=_tags(item.get("tags")),
        policies=_all(
            item.get("policies"), r"[\w+=,.@:/-]+", "a policy's ARN, or AWS's name for it"
        ),
        key_pair=item.get("key_pair").text() or None,
        security_groups=_all(item.get("security_groups"), r"sg-[0-9a-f]+", "an id such as sg-0abc"),
        instance_profile=item.get("instance_profile").text() or None,
        worker_instance_profile=item.get("worker_instance_profile").text() or None,
    )


def read_region(item: Item) -> str | None:
    return _one(item, r"[a-z]{2,4}(-[a-z]+)+-[0-9]+", "a region such as us-west-2")


def read_image(item: Item) -> str | None:
    images = "pytorch, ubuntu, amazon-linux, an id such as ami-0abc1234, or ssm:/NAME"
    return _one(item, rf"{IMAGE_ALIAS.pattern}|ami-[0-9a-f]+|ssm:/\S+", images)


def read_type(item: Item) -> str | None:
    return _one(item, *_TYPE)


def read_limits(item: Item) -> Limits:
    item.with_keys(*cluster_keys("limits"))

    def unless_never(limit: Item, default: float | None) -> float | None:
        if limit.text().strip().lower() in ("never", "off"):
            return None
        return limit.duration_s(0) if limit else default

    return Limits(
        budget_usd=item.get("budget_usd").dollars(),
        idle_shutdown_s=unless_never(item.get("idle_shutdown"), Limits().idle_shutdown_s),
        max_lifetime_s=unless_never(item.get("max_lifetime"), None),
        orphan_after_s=item.get("orphan_after").duration_s(Limits().orphan_after_s),
    )


def read_efs(item: Item) -> str:
    return _one(item, r"create|fs-[0-9a-f]+", "`create`, or an id such as fs-0abc1234") or "create"


def refuse_credentials(root: Item) -> None:
    named = {item.text(): item for item in root.get("secrets").members()}
    for name, item in (named | root.get("env").entries()).items():
        if name in _CREDENTIALS:
            raise item.error(
                f"{name} is never copied to an instance. To let nodes use your buckets, list an "
                "IAM policy under `aws.policies`. For another service's key, use another name."
            )


def _one(item: Item, pattern: str, expected: str) -> str | None:
    text = item.text().strip()
    for spelling in (text, text.lower()) if item else ():
        if re.fullmatch(pattern, spelling):
            return spelling
    if item:
        raise item.wrong(expected)
    return None


def _all(item: Item, pattern: str, expected: str) -> tuple[str, ...]:
    texts = (_one(member, pattern, expected) for member in item.members())
    return tuple(dict.fromkeys(filter(None, texts)))


def _network(item: Item) -> str:
    try:
        return str(ipaddress.IPv4Network(item.text().strip(), strict=False))
    except ValueError:
        raise item.wrong("an IPv4 address or range, such as 203.0.113.7/32") from None


def _tags(item: Item) -> dict[str, str]:
    if len(item.entries()) > MAX_TAGS:
        raise item.error(f"`aws.tags` has more than {MAX_TAGS} tags. Remove some.")
    for key, value in item.entries().items():
        if key.lower().startswith(("aws:", "clustertool:")):
            raise value.error(f"the tag `{key}` has a reserved prefix. Give it another name.")
        if not re.fullmatch(f"{_TAG_TEXT}{{1,128}}", key):
            raise value.error(f"AWS refuses the tag name `{key}`. Use letters, digits and _.:/=+-@")
        if not re.fullmatch(f"{_TAG_TEXT}{{0,256}}", value.text()):
            raise value.wrong("up to 256 letters, digits, spaces and _.:/=+-@")
    return {key: value.text() for key, value in item.entries().items()}
