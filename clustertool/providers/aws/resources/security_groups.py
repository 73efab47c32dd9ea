"""Security groups: SSH from the user, everything inside the cluster, and NFS only from it."""

from __future__ import annotations

import ipaddress
import os
import urllib.request
from collections.abc import Collection
from typing import Any

from clustertool.config.cloud import CloudOptions
from clustertool.errors import ClusterToolError
from clustertool.providers.aws.api import Api, once_known, where
from clustertool.providers.aws.names import cluster_tags, resource_name, tag_filters
from clustertool.providers.aws.resources.subnets import ranges_of
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec

SSH, NFS = 22, 2049
NFS_GROUP = "nfs"
ADDRESS_URL = "https://checkip.amazonaws.com"
_FROM_FILE = "clustertool: ssh_from"
_FOUND = "clustertool: address of "


def own_address() -> str:
    """This machine's address, as AWS sees it."""
    url = os.environ.get("CLUSTERTOOL_ADDRESS_URL", ADDRESS_URL)
    # Past any HTTP proxy, as SSH goes.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=10) as reply:
            return f"{ipaddress.IPv4Address(reply.read(100).decode().strip())}/32"
    except (OSError, ValueError) as error:
        raise ClusterToolError(
            f"Could not learn this machine's address from {url}: {error}. Set `aws.ssh_from`."
        ) from None


def ssh_sources(api: Api, options: CloudOptions, vpc: str, owner: str) -> dict[str, str]:
    """The ranges that may reach SSH, each with the description that says whose rule it is."""
    if options.security_groups:
        return {}
    if options.ssh_from or options.bastion:
        return dict.fromkeys(options.ssh_from or ranges_of(api, vpc), _FROM_FILE)
    return {own_address(): _FOUND + owner}


def find_groups(api: Api, identity: ClusterIdentity) -> dict[str, dict[str, Any]]:
    """Ours, by name."""
    found = api.all(
        "ec2:DescribeSecurityGroups", "SecurityGroups", Filters=where(*tag_filters(identity))
    )
    return {group["GroupName"]: group for group in found}


def ensure_cluster_group(api: Api, spec: ClusterSpec, sources: dict[str, str]) -> str:
    group = _ensure_group(api, spec, "", "SSH from the user, and everything inside the cluster")
    inside = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group["GroupId"]}]}
    if not admits(group, NFS, [group["GroupId"]]):
        _authorize(api, group, inside)
    _set_ssh_sources(api, group, sources)
    return str(group["GroupId"])


def ensure_nfs_group(api: Api, spec: ClusterSpec) -> str:
    group = _ensure_group(api, spec, NFS_GROUP, "NFS from the cluster")
    for source in spec.groups:
        if not admits(group, NFS, [source]):
            _authorize(api, group, {**_port(NFS), "UserIdGroupPairs": [{"GroupId": source}]})
    return str(group["GroupId"])


def admit_this_machine(api: Api, identity: ClusterIdentity, owner: str) -> bool:
    """Follow the user to a new address. True if that changed anything."""
    group = find_groups(api, identity).get(resource_name(identity))
    if not group or _FROM_FILE in _ssh_rules(group).values():
        return False
    return _set_ssh_sources(api, group, {own_address(): _FOUND + owner})


def admits(group: dict[str, Any], port: int, groups: Collection[str]) -> bool:
    pairs = (p for rule in rules_for(group, port) for p in rule.get("UserIdGroupPairs", ()))
    return any(pair["GroupId"] in groups for pair in pairs)


def rules_for(group: dict[str, Any], port: int) -> list[dict[str, Any]]:
    return [
        rule
        for rule in group.get("IpPermissions", ())
        if rule["IpProtocol"] == "-1"
        or (rule["IpProtocol"] == "tcp" and rule["FromPort"] <= port <= rule["ToPort"])
    ]


def _ssh_rules(group: dict[str, Any]) -> dict[str, str]:
    rules = (rule for rule in rules_for(group, SSH) if rule.get("FromPort") == SSH)
    return {r["CidrIp"]: r.get("Description", "") for rule in rules for r in rule["IpRanges"]}


def _set_ssh_sources(api: Api, group: dict[str, Any], wanted: dict[str, str]) -> bool:
    """A colleague's address stays, unless the file lists the ranges; so does a rule by hand."""
    present = _ssh_rules(group)
    replaced = (_FROM_FILE, _FOUND) if _FROM_FILE in wanted.values() else (_FROM_FILE,)
    stale = [
        source
        for source, whose in present.items()
        if wanted.get(source) != whose and (whose in wanted.values() or whose.startswith(replaced))
    ]
    missing = [source for source in wanted if source in stale or source not in present]
    for source in stale:
        api.attempt(
            "ec2:RevokeSecurityGroupIngress",
            "InvalidPermission.NotFound",
            GroupId=group["GroupId"],
            IpPermissions=[{**_port(SSH), "IpRanges": [{"CidrIp": source}]}],
        )
    for source in missing:
        ranges = [{"CidrIp": source, "Description": wanted[source]}]
        _authorize(api, group, {**_port(SSH), "IpRanges": ranges})
    return bool(missing)


def _ensure_group(api: Api, spec: ClusterSpec, part: str, description: str) -> dict[str, Any]:
    name = resource_name(spec.identity, part)
    tags = [{"ResourceType": "security-group", "Tags": cluster_tags(spec)}]

    def find_or_create() -> dict[str, Any]:
        group = find_groups(api, spec.identity).get(name) or api.call(
            "ec2:CreateSecurityGroup",
            GroupName=name,
            Description=f"clustertool: {description}",
            VpcId=spec.network,
            TagSpecifications=tags,
        )
        if group.get("VpcId", spec.network) != spec.network:
            raise ClusterToolError(
                f"`{spec.identity.name}` was launched in {group['VpcId']}, but its file now names "
                f"subnets of {spec.network}. Run fab shutdown first."
            )
        return group

    return once_known(find_or_create, "InvalidGroup.Duplicate")


def _authorize(api: Api, group: dict[str, Any], rule: dict[str, Any]) -> None:
    once_known(
        lambda: api.attempt(
            "ec2:AuthorizeSecurityGroupIngress",
            "InvalidPermission.Duplicate",
            GroupId=group["GroupId"],
            IpPermissions=[rule],
        ),
        "InvalidGroup.NotFound",
    )


def _port(number: int) -> dict[str, Any]:
    return {"IpProtocol": "tcp", "FromPort": number, "ToPort": number}
