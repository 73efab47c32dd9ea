"""The shared file system, and a way into it from each zone."""

from __future__ import annotations

import ipaddress
from typing import Any

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, InputError
from clustertool.providers.aws.api import Api, once_known
from clustertool.providers.aws.names import cluster_tags, is_ours, resource_name, tag_list, tags_of
from clustertool.providers.aws.resources import security_groups
from clustertool.providers.aws.resources.subnets import ranges_of
from clustertool.providers.cloud.base import FileSystem
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.util.waiting import rounds


def our_file_system(api: Api, identity: ClusterIdentity) -> dict[str, Any] | None:
    token = resource_name(identity)
    found = api.all("elasticfilesystem:DescribeFileSystems", "FileSystems", CreationToken=token)
    return next(
        (s for s in found if is_ours(identity, s) and s["LifeCycleState"] != "deleted"), None
    )


def describe_ours(api: Api, identity: ClusterIdentity) -> FileSystem | None:
    if not (system := our_file_system(api, identity)):
        return None
    size, is_deleting = system["SizeInBytes"]["Value"], system["LifeCycleState"] == "deleting"
    return FileSystem(system["FileSystemId"], size, tags_of(system), is_deleting)


def tag(api: Api, file_system: str, tags: dict[str, str]) -> None:
    api.call("elasticfilesystem:TagResource", ResourceId=file_system, Tags=tag_list(tags))


def mount_targets(api: Api, file_system: str) -> list[dict[str, Any]]:
    reply = api.attempt(
        "elasticfilesystem:DescribeMountTargets",
        "FileSystemNotFound",
        FileSystemId=file_system,
        MaxItems=100,
    )
    return [t for t in reply["MountTargets"] if t["LifeCycleState"] != "deleted"] if reply else []


def groups_of(api: Api, target: dict[str, Any]) -> list[str]:
    reply = api.attempt(
        "elasticfilesystem:DescribeMountTargetSecurityGroups",
        "MountTargetNotFound|IncorrectMountTargetState",
        MountTargetId=target["MountTargetId"],
    )
    return list(reply["SecurityGroups"]) if reply else []


def zones_served(api: Api, file_system: str, vpc: str) -> list[str]:
    """Of one that the user names. None, if it has no mount target yet and so gets ours."""
    reply = api.attempt(
        "elasticfilesystem:DescribeFileSystems", "FileSystemNotFound", FileSystemId=file_system
    )
    if not (reply and reply["FileSystems"]):
        raise InputError(f"`shared.efs`: there is no {file_system} in {api.region}.")
    targets = mount_targets(api, file_system)
    for other in {target["VpcId"] for target in targets} - {vpc}:
        raise InputError(f"`shared.efs`: {file_system} is in {other}. Name `aws.subnets` there.")
    one_zone = reply["FileSystems"][0].get("AvailabilityZoneName")
    zones = {target["AvailabilityZoneName"] for target in targets} or {one_zone}
    return sorted(filter(None, zones))


def bills_for_traffic(api: Api, file_system: str) -> bool:
    """In the other throughput modes, the bill is the same whatever the cluster reads and writes."""
    found = api.all(
        "elasticfilesystem:DescribeFileSystems", "FileSystems", FileSystemId=file_system
    )
    return any(system.get("ThroughputMode") == "elastic" for system in found)


def check_admission(api: Api, config: ClusterConfig, spec: ClusterSpec) -> None:
    """The user's mount targets are never changed, so they must let the nodes in as they are."""
    assert config.cloud
    file_system, named = config.file_system, config.cloud.security_groups
    if not file_system or file_system == "create":
        return
    ours = {group["GroupId"] for group in security_groups.find_groups(api, spec.identity).values()}
    ranges = [ipaddress.IPv4Network(text) for text in ranges_of(api, spec.network)]
    for target in mount_targets(api, file_system):
        ids = groups_of(api, target)
        if not ids or ours & set(ids):
            continue
        found = api.all("ec2:DescribeSecurityGroups", "SecurityGroups", GroupIds=ids)
        rules = [
            rule
            for group in found
            for rule in security_groups.rules_for(group, security_groups.NFS)
        ]
        sources = [ipaddress.IPv4Network(r["CidrIp"]) for rule in rules for r in rule["IpRanges"]]
        by_range = any(source.overlaps(block) for source in sources for block in ranges)
        if not by_range and not any(
            security_groups.admits(g, security_groups.NFS, [*named, *ours]) for g in found
        ):
            raise InputError(
                f"`shared.efs`: the mount targets of {file_system} would not admit the nodes. List "
                "a group that they admit under `aws.security_groups`, or let the VPC in:\n"
                f"  aws ec2 authorize-security-group-ingress --region {spec.region} "
                f"--group-id {ids[0]} --protocol tcp --port {security_groups.NFS} "
                f"--cidr {ranges[0]}"
            )


def ensure_file_system(api: Api, spec: ClusterSpec) -> str:
    for _ in rounds(spec.boot_s):
        system = our_file_system(api, spec.identity) or api.attempt(
            "elasticfilesystem:CreateFileSystem",
            "FileSystemAlreadyExists",
            CreationToken=resource_name(spec.identity),
            Encrypted=True,
            ThroughputMode="elastic",  # `bursting` slows a small file system to 1 MB/s
            Backup=False,
            Tags=cluster_tags(spec),
        )
        state = system["LifeCycleState"] if system else "creating"
        if system and state in ("available", "updating"):
            return str(system["FileSystemId"])
        if state == "error":
            break
    raise ClusterToolError(f"The cluster's EFS file system is still `{state}`. Run this again.")


def ensure_mount_targets(api: Api, spec: ClusterSpec) -> dict[str, str]:
    """Each zone's export. A new one may need a minute more to answer, and mounting waits for it."""
    subnets = {subnet.zone: subnet.id for subnet in reversed(spec.subnets)}
    exports: dict[str, str] = {}
    group = None
    if resource_name(spec.identity, security_groups.NFS_GROUP) in security_groups.find_groups(
        api, spec.identity
    ):
        group = security_groups.ensure_nfs_group(api, spec)  # the nodes' groups may have changed
    for _ in rounds(spec.boot_s):
        targets = {t["AvailabilityZoneName"]: t for t in mount_targets(api, spec.file_system)}
        for zone in sorted(subnets.keys() - targets.keys() - exports.keys()):
            group = group or security_groups.ensure_nfs_group(api, spec)
            if made := _create_target(api, spec.file_system, subnets[zone], group):
                targets[zone] = made
        exports |= {
            zone: f"{target['IpAddress']}:/"
            for zone, target in targets.items()
            if target["LifeCycleState"] in ("creating", "available", "updating")
        }
        if subnets.keys() <= exports.keys():
            return exports
    missing = ", ".join(sorted(subnets.keys() - exports.keys()))
    raise ClusterToolError(f"{spec.file_system} got no mount target in {missing}. Run this again.")


def _create_target(api: Api, file_system: str, subnet: str, group: str) -> dict[str, Any] | None:
    return once_known(
        lambda: api.attempt(
            "elasticfilesystem:CreateMountTarget",
            "MountTargetConflict",
            FileSystemId=file_system,
            SubnetId=subnet,
            SecurityGroups=[group],
        ),
        "SecurityGroupNotFound|IncorrectFileSystemLifeCycleState",
    )
