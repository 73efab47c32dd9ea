"""How a cluster's resources are named and tagged in AWS. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.providers.cloud.tags import CLUSTER, ID, belongs_to, resource_tags

PARAMETERS = "/clustertool"
IAM_PATH = "/clustertool/"


def resource_name(identity: ClusterIdentity, part: str = "") -> str:
    """Within the 64 characters that IAM and EFS allow."""
    return "-".join(filter(None, ["clustertool", identity.name[:32], identity.id, part]))


def parameter_path(identity: ClusterIdentity) -> str:
    return f"{PARAMETERS}/{identity.name}/{identity.id}"


def tag_filters(identity: ClusterIdentity) -> tuple[tuple[str, str], ...]:
    return (f"tag:{CLUSTER}", identity.name), (f"tag:{ID}", identity.id)


def tag_list(tags: dict[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def cluster_tags(spec: ClusterSpec) -> list[dict[str, str]]:
    return tag_list(resource_tags(spec.identity, spec.tags))


def tags_of(resource: dict[str, Any]) -> dict[str, str]:
    listed: Iterable[dict[str, str]] = resource.get("Tags") or ()
    return {tag["Key"]: tag.get("Value", "") for tag in listed}


def is_ours(identity: ClusterIdentity, resource: dict[str, Any]) -> bool:
    return belongs_to(identity, tags_of(resource))
