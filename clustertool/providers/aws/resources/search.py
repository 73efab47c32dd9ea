"""Find the clusters' resources by their tags, one service at a time."""

from __future__ import annotations

import re

from clustertool.providers.aws.api import Api, where
from clustertool.providers.aws.fleet.instances import describe_instances, read_instance
from clustertool.providers.aws.names import PARAMETERS, tags_of
from clustertool.providers.cloud.clusters import ClusterListing
from clustertool.providers.cloud.secret_store import KEY
from clustertool.providers.cloud.tags import CLUSTER, ID, OWNER


def _instances(api: Api, listing: ClusterListing) -> None:
    for instance in describe_instances(api, _tagged(listing.name)):
        listing.add_instance(tags_of(instance), read_instance(instance))


def _groups(api: Api, listing: ClusterListing) -> None:
    filters = where(_tagged(listing.name))
    for group in api.all("ec2:DescribeSecurityGroups", "SecurityGroups", Filters=filters):
        listing.add_free_resource(tags_of(group))


def _file_systems(api: Api, listing: ClusterListing) -> None:
    for system in api.all("elasticfilesystem:DescribeFileSystems", "FileSystems"):
        if system["LifeCycleState"] not in ("deleting", "deleted"):
            size = system["SizeInBytes"]["Value"]
            listing.add_file_system(tags_of(system), system["FileSystemId"], size)


def _parameters(api: Api, listing: ClusterListing) -> None:
    start = f"{PARAMETERS}/{listing.name}/" if listing.name else f"{PARAMETERS}/"
    begins = [{"Key": "Name", "Option": "BeginsWith", "Values": [start]}]
    for one in api.all("ssm:DescribeParameters", "Parameters", ParameterFilters=begins):
        if match := re.fullmatch(f"{PARAMETERS}/([^/]+)/([^/]+)/{KEY}", one["Name"]):
            owner = one.get("Description", "unknown")
            listing.add_free_resource({CLUSTER: match[1], ID: match[2], OWNER: owner})


def _tagged(name: str | None) -> tuple[str, str]:
    return (f"tag:{CLUSTER}", name) if name else ("tag-key", CLUSTER)


SEARCHES = (_instances, _groups, _file_systems, _parameters)
