"""Find clusters by their tags, and tell ours from a colleague's."""

from __future__ import annotations

import getpass
import re
import socket
from collections.abc import Collection
from typing import Any

from msgspec import Struct

from clustertool.providers.aws.api import MAX_FILTER_VALUES, Api, batches, where
from clustertool.providers.cloud.instance import CloudInstance, read_machine
from clustertool.providers.cloud.spec import (
    CLUSTER,
    ID,
    ORIGIN,
    OWNER,
    PARAMETERS,
    ClusterIdentity,
    tags_of,
)

PAGE = 1000
_SHARED_LOGINS = ("root", "ubuntu", "ec2-user", "admin", "user", "jovyan", "vscode")


class Caller(Struct, frozen=True):
    arn: str
    account: str

    @property
    def partition(self) -> str:
        return self.arn.split(":")[1]

    @property
    def owner(self) -> str:
        """The same for one person every day, although tools number their role sessions."""
        who = self.arn.split(":", 5)[5]
        if match := re.fullmatch(r"(assumed-role/.+/)(.*?)-?[0-9]{9,}", who):
            is_anonymous = re.fullmatch(r"|botocore.*|aws.*", match[2], re.I)
            who = match[1] + (_local_name() if is_anonymous else match[2])
        return re.sub(r"[^\w.:/=+@-]", "_", who, flags=re.A)[:200]


class FoundCluster(Struct):
    identity: ClusterIdentity
    region: str
    machines: list[CloudInstance] = []
    file_systems: dict[str, int] = {}  # their bytes, by id
    has_more: bool = False  # free things, such as keys and groups
    origins: set[str] = set()  # of its live instances. The first release gave them none.

    @property
    def live(self) -> list[CloudInstance]:
        return [machine for machine in self.machines if not machine.is_ending]

    @property
    def state(self) -> str:
        if self.live:
            return "running" if any(not machine.rank for machine in self.live) else "orphaned"
        return "stopped" if self.has_more else "storage only"


def _local_name() -> str:
    user = getpass.getuser()
    return f"{user}@{socket.gethostname()}" if user in _SHARED_LOGINS else user


def who_am_i(api: Api) -> Caller:
    reply = api.call("sts:GetCallerIdentity")
    return Caller(reply["Arn"], reply["Account"])


def describe_instances(api: Api, *filters: tuple[str, str | list[str]]) -> list[dict[str, Any]]:
    paging = {"PageSize": PAGE}
    reservations = api.all(
        "ec2:DescribeInstances", "Reservations", Filters=where(*filters), PaginationConfig=paging
    )
    return [instance for reservation in reservations for instance in reservation["Instances"]]


def list_machines(api: Api, identity: ClusterIdentity) -> list[CloudInstance]:
    return [read_machine(one) for one in describe_instances(api, *identity.filters)]


def look_up(api: Api, ids: Collection[str]) -> list[dict[str, Any]]:
    """By filter, which unlike a list of ids does not fail for one that EC2 does not know yet."""
    return [
        instance
        for batch in batches(sorted(ids), MAX_FILTER_VALUES)
        for instance in describe_instances(api, ("instance-id", batch))
    ]


class Listing:
    """The clusters in a region, or those of one name, from one service after another."""

    def __init__(self, api: Api, name: str | None) -> None:
        self._api, self._name = api, name
        self._tagged = (f"tag:{CLUSTER}", name) if name else ("tag-key", CLUSTER)
        self._found: dict[tuple[str, str], FoundCluster] = {}

    def add_instances(self) -> None:
        for instance in describe_instances(self._api, self._tagged):
            tags, machine = tags_of(instance), read_machine(instance)
            entry = self._entry(tags)
            entry.machines.append(machine)
            if ORIGIN in tags and not machine.is_ending:
                entry.origins.add(tags[ORIGIN])

    def add_groups(self) -> None:
        filters = where(self._tagged)
        for group in self._api.all("ec2:DescribeSecurityGroups", "SecurityGroups", Filters=filters):
            self._entry(tags_of(group)).has_more = True

    def add_file_systems(self) -> None:
        for system in self._api.all("elasticfilesystem:DescribeFileSystems", "FileSystems"):
            if system["LifeCycleState"] not in ("deleting", "deleted"):
                size = system["SizeInBytes"]["Value"]
                self._entry(tags_of(system)).file_systems[system["FileSystemId"]] = size

    def add_parameters(self) -> None:
        start = f"{PARAMETERS}/{self._name}/" if self._name else f"{PARAMETERS}/"
        begins = [{"Key": "Name", "Option": "BeginsWith", "Values": [start]}]
        for one in self._api.all("ssm:DescribeParameters", "Parameters", ParameterFilters=begins):
            if match := re.fullmatch(f"{PARAMETERS}/([^/]+)/([^/]+)/key", one["Name"]):
                owner = one.get("Description", "unknown")
                self._entry({CLUSTER: match[1], ID: match[2], OWNER: owner}).has_more = True

    def clusters(self) -> list[FoundCluster]:
        return [
            one
            for one in list(self._found.values())
            if one.identity.name and self._name in (None, one.identity.name)
            if one.live or one.file_systems or one.has_more
        ]

    def _entry(self, tags: dict[str, str]) -> FoundCluster:
        identity = ClusterIdentity(
            tags.get(CLUSTER, ""), tags.get(ID, ""), tags.get(OWNER, "unknown")
        )
        key = identity.name, identity.id
        return self._found.setdefault(key, FoundCluster(identity, self._api.region))


def find_clusters(api: Api, name: str | None = None) -> list[FoundCluster]:
    listing = Listing(api, name)
    listing.add_instances()
    listing.add_groups()
    listing.add_file_systems()
    listing.add_parameters()
    return listing.clusters()


def choose_ours(found: list[FoundCluster], known_id: str | None, owner: str) -> FoundCluster | None:
    """The one that this machine launched or attached to, else one of the same owner."""
    known = [one for one in found if one.identity.id == known_id]
    owned = [one for one in found if one.identity.owner == owner and one.identity.id]
    return max(known or owned, key=lambda one: (bool(one.live), one.has_more), default=None)
