"""A cluster's identity in its cloud, and its file with every name resolved. No I/O."""

from __future__ import annotations

from msgspec import Struct, field

from clustertool.config.cloud import Limits, Machines
from clustertool.nodes.ship.snapshots import digest
from clustertool.providers.cloud.master.budget.traffic import Tariff


class ClusterIdentity(Struct, frozen=True):
    name: str
    id: str
    owner: str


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
    gpu: str = ""  # their name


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
    network: str = field(default="", name="vpc")
    subnets: tuple[Subnet, ...]
    image: str  # as the file writes it
    images: dict[str, Image] = {}  # by architecture
    user: str
    master: RoleSpec
    workers: RoleSpec
    count: int
    disk_usd_per_gb_month: float | None
    limits: Limits
    boot_s: float
    tariff: Tariff = Tariff()
    address_usd_per_hour: float = 0.005  # a public one. Earlier releases always took this price.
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
