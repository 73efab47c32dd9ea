"""A cluster's identity in AWS, and its file with every name resolved. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from clustertool.config.cloud import Limits, Machines
from clustertool.nodes.ship.snapshots import digest
from clustertool.providers.cloud.master.budget.traffic import Tariff

# Tags are the inventory, and so a stored format. Everything of ours has the first three.
CLUSTER, ID, OWNER = "clustertool:cluster", "clustertool:id", "clustertool:owner"
ORIGIN = "clustertool:origin"  # a digest of the machine and the folder that launched it
SIGNERS = "clustertool:backup-signers"  # on the file system: see signers.py
ROLE = "clustertool:role"
FIRST_RANK = "clustertool:first-rank"  # plus its launch index: one request starts many nodes
USER = "clustertool:user"
SHAPE = "clustertool:shape"
GENERATION = "clustertool:generation"  # of a master
SUCCEEDS = "clustertool:succeeds"  # the master that started this one, which installs itself
PRICE = "clustertool:instance-usd-per-hour"  # when it was started
EXTRAS = "clustertool:extras-usd-per-hour"  # its disk and its address

PARAMETERS = "/clustertool"
IAM_PATH = "/clustertool/"


class ClusterIdentity(Struct, frozen=True):
    name: str
    id: str
    owner: str

    @property
    def filters(self) -> tuple[tuple[str, str], ...]:
        return (f"tag:{CLUSTER}", self.name), (f"tag:{ID}", self.id)

    @property
    def parameters(self) -> str:
        return f"{PARAMETERS}/{self.name}/{self.id}"

    def resource(self, part: str = "") -> str:
        """Within the 64 characters that IAM and EFS allow."""
        return "-".join(filter(None, ["clustertool", self.name[:32], self.id, part]))

    def tags(self, more: dict[str, str]) -> list[dict[str, str]]:
        tags = {"Name": self.name, **more, CLUSTER: self.name, ID: self.id, OWNER: self.owner}
        return [{"Key": key, "Value": value} for key, value in tags.items()]

    def marks(self, resource: dict[str, Any]) -> bool:
        tags = tags_of(resource)
        return (tags.get(CLUSTER), tags.get(ID)) == (self.name, self.id)


class Image(Struct, frozen=True):
    id: str
    root_device: str
    size_gb: int


class InstanceType(Struct, frozen=True):
    name: str
    architecture: str
    vcpus: int
    gpus: int
    zones: tuple[str, ...]
    on_demand_usd: float | None


class Subnet(Struct, frozen=True):
    id: str
    zone: str
    public: bool


class RoleSpec(Struct, frozen=True):
    """One role's instances."""

    machines: Machines
    types: tuple[InstanceType, ...]
    disk_gb: int
    profile: str | None = None

    @property
    def has_gpus(self) -> bool:
        return any(kind.gpus for kind in self.types)


class ClusterSpec(Struct, frozen=True, kw_only=True):
    region: str
    identity: ClusterIdentity
    tags: dict[str, str]
    vpc: str
    subnets: tuple[Subnet, ...]
    image: str  # as the file writes it
    images: dict[str, Image]  # by architecture
    user: str
    master: RoleSpec
    workers: RoleSpec
    count: int
    disk_usd_per_gb_month: float | None
    limits: Limits
    boot_s: float
    tariff: Tariff = Tariff()
    # These are filled in as `launch` makes them.
    key_pair: str = ""
    groups: tuple[str, ...] = ()
    file_system: str = ""
    exports: dict[str, str] = {}  # by zone

    def shape(self, role: str) -> RoleSpec:
        return self.master if role == "master" else self.workers

    def version(self, role: str) -> str:
        """What cannot be changed on a running instance, apart from its type and market."""
        shape = self.shape(role)
        return digest([self.image, self.user, shape.machines.disk_gb, shape.profile, self.groups])


def tags_of(resource: dict[str, Any]) -> dict[str, str]:
    listed: Iterable[dict[str, str]] = resource.get("Tags") or ()
    return {tag["Key"]: tag.get("Value", "") for tag in listed}
