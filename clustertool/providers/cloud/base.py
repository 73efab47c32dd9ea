"""What a cloud has to provide. All else about a rented cluster is shared, in this package.

To add one, make a folder beside `aws/` with a `provider.py`, whose `PROVIDER` is a `CloudProvider`
with your `Cloud` as its `cloud_type`. Then list the folder's name in `CLOUDS`, in
config/providers.py. The methods of `Cloud` that are not abstract are optional abilities.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Protocol

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.check import Check
from clustertool.providers.cloud.clusters import ClusterListing, FoundCluster
from clustertool.providers.cloud.fleet.offers import Offer, SpotPrices
from clustertool.providers.cloud.instance import OK, CloudInstance
from clustertool.providers.cloud.secret_store import SecretStore
from clustertool.providers.cloud.shutdown.leftovers import Leftovers
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.providers.cloud.terms import Terms
from clustertool.ssh.pool import Pool

StartRequest = dict[str, Any]  # JSON, in the cloud's own form


class Caller(Struct, frozen=True):
    """Whose credentials these are."""

    name: str
    account: str
    owner: str  # the same for one person every day. It becomes a tag.


class Quota(Struct, frozen=True):
    """A limit on vCPUs."""

    name: str
    code: str = ""


class FileSystem(Struct, frozen=True):
    id: str
    bytes: int
    tags: dict[str, str] = {}
    is_deleting: bool = False


class Shortfall(Struct, frozen=True):
    """Why a launch would give less than the file asks for."""

    text: str
    is_total: bool  # it would be of no use, so it is refused


class CloudRules(Protocol):
    """The part of a `Cloud` that makes no call, and so may be used in decisions."""

    terms: ClassVar[Terms]

    def explain_end(self, machine: CloudInstance, /) -> str: ...
    def quota_of(self, instance_type: str, market: str, /) -> Quota: ...
    def quota_advice(self, quota: Quota, vcpus: int, /) -> str: ...


class Cloud(abc.ABC):
    """One region of one account. Safe to share between threads.

    A call that fails raises `CloudError`. Listings may lag behind what was made or ended.
    """

    name: ClassVar[str]  # as in `provider:`. It also names the files in a state folder.
    terms: ClassVar[Terms]
    storage_usd_per_gb_month: ClassVar[float] = 0  # for when the region's price is unknown
    max_secret_bytes: ClassVar[float] = math.inf
    directory_region: ClassVar[str | None] = None  # answers `regions` if the user has named none
    token_key: ClassVar[str] = "token"  # where a `StartRequest` holds its idempotency token

    def __init__(self, region: str | None, profile: str | None = None) -> None:
        """It makes no call. `region` is left empty if neither it nor the profile names one."""
        self.region, self.profile = region or "", profile

    def in_region(self, region: str) -> Cloud:
        return type(self)(region, self.profile)

    @abc.abstractmethod
    def caller(self) -> Caller: ...

    def regions(self) -> list[str]:
        """All that the account may use."""
        return [self.region]

    # Offers and prices

    @abc.abstractmethod
    def resolve(
        self,
        config: ClusterConfig,
        identity: ClusterIdentity,
        count: int,
        running: ClusterSpec | None,
    ) -> ClusterSpec:
        """Look up the file's types, zones and image, with their prices. Nothing is created."""

    def spot_prices(self, types: Collection[str]) -> SpotPrices:
        """It never raises: a price that cannot be had is left out."""
        return {}

    # Instances

    @abc.abstractmethod
    def start_request(
        self,
        spec: ClusterSpec,
        offer: Offer,
        role: str,
        count: int,
        tags: dict[str, str],
        boot: str,
    ) -> StartRequest:
        """For up to `count` instances, with `boot` for cloud-init. Powering off must end them."""

    @abc.abstractmethod
    def start(self, request: StartRequest) -> list[CloudInstance]:
        """With a token that it has seen, it starts nothing and gives the same instances."""

    @abc.abstractmethod
    def list_instances(self, identity: ClusterIdentity) -> list[CloudInstance]:
        """Also those that have ended, for as long as the cloud knows them."""

    @abc.abstractmethod
    def terminate(self, ids: list[str]) -> dict[str, str]:
        """Returns the state that each is in now."""

    def look_up(self, ids: Collection[str]) -> list[CloudInstance]:
        """Those that have lost their tags, and with them their place in `list_instances`."""
        return []

    def room_to_start(self, wanted: int) -> int:
        """How many the cloud's rate limit allows now."""
        return wanted

    def health(self, ids: list[str]) -> dict[str, str]:
        """By the cloud's status checks: `ok`, `impaired` or `initializing`."""
        return dict.fromkeys(ids, OK)

    def console(self, instance_id: str) -> str:
        """It never raises."""
        return ""

    @staticmethod
    def explain_end(machine: CloudInstance) -> str:
        """What to add to its `reason`, starting with a colon."""
        return ""

    # Quotas

    @staticmethod
    def quota_of(instance_type: str, market: str) -> Quota:
        return Quota(f"{market} vCPUs")

    def allowed_vcpus(self, quota: Quota) -> float | None:
        """None if the cloud will not say."""
        return None

    def quota_advice(self, quota: Quota, vcpus: int) -> str:
        return f'the quota "{quota.name}" in {self.region} is too low. Have it raised to {vcpus}.'

    # What surrounds the instances

    @abc.abstractmethod
    def secret_store(
        self, identity: ClusterIdentity, tags: dict[str, str] | None = None
    ) -> SecretStore: ...

    @abc.abstractmethod
    def searches(self, listing: ClusterListing) -> list[Callable[[], None]]:
        """One for each service, so that one that fails hides no other. The instances first."""

    @abc.abstractmethod
    def create_resources(
        self, config: ClusterConfig, spec: ClusterSpec, public_key: str, ssh_sources: dict[str, str]
    ) -> ClusterSpec:
        """Make or reuse the firewall, roles and shared storage, and fill in `exports` at least.

        It must be safe to interrupt and to repeat.
        """

    @abc.abstractmethod
    def remove_resources(
        self,
        config: ClusterConfig,
        identity: ClusterIdentity,
        spec: ClusterSpec | None,
        delete_storage: bool,
        leftovers: Leftovers,
    ) -> None:
        """One pass, once no instance is left. It is repeated until it notes no leftover."""

    def cancel_requests(self, identity: ClusterIdentity, leftovers: Leftovers) -> None:
        """Whatever could start another instance by itself."""
        return

    def file_system(self, identity: ClusterIdentity) -> FileSystem | None:
        """The one that `create_resources` made."""
        return None

    def tag_file_system(self, file_system: str, tags: dict[str, str]) -> None:
        return

    def ssh_sources(self, config: ClusterConfig, spec: ClusterSpec) -> dict[str, str]:
        """The ranges that may reach SSH, each with a description. Nothing is created."""
        return {}

    def admit_this_machine(self, identity: ClusterIdentity) -> bool:
        """Follow the user to a new address. True if that changed the firewall."""
        return False

    # Checks

    def check_launch(self, config: ClusterConfig, spec: ClusterSpec) -> list[Shortfall]:
        """It may also raise `InputError`."""
        return []

    def examine(
        self, config: ClusterConfig, pool: Pool, find_ours: Callable[[], FoundCluster | None]
    ) -> list[Check] | None:
        """`doctor`'s checks after the credentials, at no cost. None leaves them to checks.py."""
        return None

    def find_clusters(self, name: str | None = None) -> list[FoundCluster]:
        listing = ClusterListing(self.region, name)
        for search in self.searches(listing):
            search()
        return listing.clusters()
