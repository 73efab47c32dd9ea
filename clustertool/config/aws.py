"""The parts of the cluster file that only `aws` has."""

from __future__ import annotations

import re

from clustertool.config.cloud import (
    CloudOptions,
    CloudSyntax,
    all_matching,
    is_in,
    one_matching,
    read_bastion,
    read_networks,
)
from clustertool.config.file_keys import cluster_keys
from clustertool.config.item import Item

MAX_TAGS = 35  # AWS allows 50, and we need the rest
IMAGE_ALIAS = re.compile(r"pytorch(-[0-9]+\.[0-9]+)?|ubuntu(-2[246]\.04)?|amazon-linux")

_REGION = (r"[a-z]{2,4}(-[a-z]+)+-[0-9]+", "a region such as us-west-2")
_ZONE = (r"[a-z0-9-]+", "a zone such as us-west-2a")
_TYPE = (r"[a-z0-9-]+\.[a-z0-9-]+", "a type such as g5.xlarge")
_TAG_TEXT = r"[\w .:/=+@-]"  # what all the services accept
_CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PYTORCH_IMAGE = "[ ! -e /opt/pytorch/bin/activate ] || source /opt/pytorch/bin/activate"


def _options(item: Item) -> CloudOptions:
    item.with_keys(*cluster_keys("aws"))
    if item.get("ssh_from") and item.get("security_groups"):
        raise item.get("ssh_from").error(
            "`aws.ssh_from` has no effect on your own `aws.security_groups`. Remove one of them."
        )
    image = read_image(item.get("image"))
    regions = _regions(item)
    return CloudOptions(
        region=regions[0] if len(regions) == 1 else None,
        regions=regions if len(regions) > 1 else (),
        profile=item.get("profile").text() or None,
        zones=all_matching(item.get("zones"), *_ZONE),
        subnets=all_matching(
            item.get("subnets"), r"subnet-[0-9a-f]+", "an id such as subnet-0abc1234"
        ),
        image=image or CloudOptions().image,
        ssh_from=read_networks(item.get("ssh_from")),
        bastion=read_bastion(item.get("bastion")),
        tags=_tags(item.get("tags")),
        policies=all_matching(
            item.get("policies"), r"[\w+=,.@:/-]+", "a policy's ARN, or AWS's name for it"
        ),
        key_pair=item.get("key_pair").text() or None,
        security_groups=all_matching(
            item.get("security_groups"), r"sg-[0-9a-f]+", "an id such as sg-0abc"
        ),
        instance_profile=item.get("instance_profile").text() or None,
        worker_instance_profile=item.get("worker_instance_profile").text() or None,
    )


def _regions(section: Item) -> tuple[str, ...]:
    return all_matching(section.get("region"), *_REGION)


def read_region(item: Item) -> str | None:
    return one_matching(item, *_REGION)


def read_image(item: Item) -> str | None:
    images = "pytorch, ubuntu, amazon-linux, an id such as ami-0abc1234, or ssm:/NAME"
    return one_matching(item, rf"{IMAGE_ALIAS.pattern}|ami-[0-9a-f]+|ssm:/\S+", images)


def read_type(item: Item) -> str | None:
    return one_matching(item, *_TYPE)


def _file_system(shared: Item) -> str:
    item = shared.get("efs")
    return (
        one_matching(item, r"create|fs-[0-9a-f]+", "`create`, or an id such as fs-0abc1234")
        or "create"
    )


def _check_root(root: Item) -> None:
    _refuse_credentials(root)
    if len(regions := _regions(root.get("aws"))) > 1:
        _refuse_regional_keys(root)
        _check_zones(root.get("aws").get("zones"), regions)


def _refuse_regional_keys(root: Item) -> None:
    """A key pair and an `ssm:` image go by name, and so may be in every region."""
    section, shared = root.get("aws"), root.get("shared")
    bound = [*map(section.get, ("subnets", "security_groups", "bastion")), shared.get("nfs")]
    bound += [section.get("image")] * (read_image(section.get("image")) or "").startswith("ami-")
    bound += [shared.get("efs")] * (_file_system(shared) != "create")
    for item in bound:
        if item.members():
            raise item.error(
                f"`{item.key}` names something in one region, but `aws.region` lists several. "
                f"Name that region alone, or remove `{item.key}`."
            )


def _check_zones(item: Item, regions: tuple[str, ...]) -> None:
    zones = all_matching(item, *_ZONE)
    for zone in zones:
        if not any(is_in(zone, region) for region in regions):
            raise item.error(f"`{zone}` is in none of the regions under `aws.region`. Remove it.")
    for region in regions if zones else ():
        if not any(is_in(zone, region) for zone in zones):
            raise item.error(
                f"`aws.zones` has no zone in {region}. Add one, or take it out of `aws.region`."
            )


def _refuse_credentials(root: Item) -> None:
    named = {item.text(): item for item in root.get("secrets").members()}
    for name, item in (named | root.get("env").entries()).items():
        if name in _CREDENTIALS:
            raise item.error(
                f"{name} is never copied to an instance. To let nodes use your buckets, list an "
                "IAM policy under `aws.policies`. For another service's key, use another name."
            )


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


SYNTAX = CloudSyntax(
    read_options=_options,
    read_file_system=_file_system,
    check_root=_check_root,
    instance_type=_TYPE,
    region=_REGION,
    activate=_PYTORCH_IMAGE,
)
