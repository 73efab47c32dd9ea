"""AWS as a `Cloud`: which of its services answers each question."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

from clustertool.config.cluster_file import ClusterConfig
from clustertool.model.check import Check
from clustertool.providers.aws.api import DIRECTORY_REGION, Api
from clustertool.providers.aws.caller import AwsCaller, who_am_i
from clustertool.providers.aws.doctor import AwsDoctor
from clustertool.providers.aws.fleet import instances, prices, quotas
from clustertool.providers.aws.fleet.gpu_drivers import missing_driver
from clustertool.providers.aws.fleet.run_instances import RunInstances, launch_request
from clustertool.providers.aws.resolve import resolve
from clustertool.providers.aws.resources import efs, kms, search, security_groups
from clustertool.providers.aws.resources.create import create_resources
from clustertool.providers.aws.resources.remove import Removal
from clustertool.providers.aws.resources.ssm import ParameterStore
from clustertool.providers.cloud.base import Cloud, FileSystem, Quota, Shortfall, StartRequest
from clustertool.providers.cloud.clusters import ClusterListing, FoundCluster
from clustertool.providers.cloud.fleet.offers import Offer, SpotPrices
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.shutdown.leftovers import Leftovers
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.providers.cloud.terms import Terms
from clustertool.ssh.pool import Pool


class Aws(Cloud):
    name = "aws"
    terms = Terms(
        cloud="AWS",
        compute="EC2",
        storage="EFS",
        secrets="SSM",
        example_region="us-west-2",
        instance_id=r"i-[0-9a-f]+",
        choose_account="Set AWS_PROFILE or `aws.profile`.",
        allow_prices="Allow pricing:GetProducts and ec2:DescribeSpotPriceHistory",
    )
    storage_usd_per_gb_month = 0.30
    max_secret_bytes = 6000  # 8 KB, once encoded
    directory_region = DIRECTORY_REGION
    token_key = "ClientToken"

    quota_of = staticmethod(quotas.quota_of)
    explain_end = staticmethod(kms.refusal_of)

    def __init__(
        self, region: str | None, profile: str | None = None, api: Api | None = None
    ) -> None:
        self.api = api or Api(region, profile)
        super().__init__(self.api.region, profile)
        self._caller = functools.cache(lambda: who_am_i(self.api))
        self._run_instances = RunInstances(self.api)

    def in_region(self, region: str) -> Aws:
        return Aws(region, self.profile, self.api.in_region(region))

    def caller(self) -> AwsCaller:
        return self._caller()

    def regions(self) -> list[str]:
        return [one["RegionName"] for one in self.api.call("ec2:DescribeRegions")["Regions"]]

    def resolve(
        self,
        config: ClusterConfig,
        identity: ClusterIdentity,
        count: int,
        running: ClusterSpec | None,
    ) -> ClusterSpec:
        return resolve(self.api, config, identity, count, running)

    def spot_prices(self, types: Collection[str]) -> SpotPrices:
        return prices.spot_prices(self.api, types)

    def start_request(
        self,
        spec: ClusterSpec,
        offer: Offer,
        role: str,
        count: int,
        tags: dict[str, str],
        boot: str,
    ) -> StartRequest:
        return launch_request(spec, offer, role, count, tags) | {"UserData": boot}

    def start(self, request: StartRequest) -> list[CloudInstance]:
        return self._run_instances.send(request)

    def room_to_start(self, wanted: int) -> int:
        return self._run_instances.room_for(wanted)

    def list_instances(self, identity: ClusterIdentity) -> list[CloudInstance]:
        return instances.list_instances(self.api, identity)

    def look_up(self, ids: Collection[str]) -> list[CloudInstance]:
        return instances.look_up(self.api, ids)

    def terminate(self, ids: list[str]) -> dict[str, str]:
        return instances.terminate(self.api, ids)

    def health(self, ids: list[str]) -> dict[str, str]:
        return instances.status_checks(self.api, ids)

    def console(self, instance_id: str) -> str:
        return instances.console(self.api, instance_id)

    def allowed_vcpus(self, quota: Quota) -> float | None:
        return quotas.allowed_vcpus(self.api, quota)

    def quota_advice(self, quota: Quota, vcpus: int) -> str:
        return quotas.advice(quota, self.region, vcpus)

    def secret_store(
        self, identity: ClusterIdentity, tags: dict[str, str] | None = None
    ) -> ParameterStore:
        return ParameterStore(self.api, identity, tags or {})

    def searches(self, listing: ClusterListing) -> list[Callable[[], None]]:
        return [functools.partial(add, self.api, listing) for add in search.SEARCHES]

    def create_resources(
        self, config: ClusterConfig, spec: ClusterSpec, public_key: str, ssh_sources: dict[str, str]
    ) -> ClusterSpec:
        return create_resources(self.api, config, spec, self.caller(), public_key, ssh_sources)

    def cancel_requests(self, identity: ClusterIdentity, leftovers: Leftovers) -> None:
        Removal(self.api, identity, leftovers).cancel_spot_requests()

    def remove_resources(
        self,
        config: ClusterConfig,
        identity: ClusterIdentity,
        spec: ClusterSpec | None,
        delete_storage: bool,
        leftovers: Leftovers,
    ) -> None:
        Removal(self.api, identity, leftovers).remove_resources(config, spec, delete_storage)

    def file_system(self, identity: ClusterIdentity) -> FileSystem | None:
        return efs.describe_ours(self.api, identity)

    def tag_file_system(self, file_system: str, tags: dict[str, str]) -> None:
        efs.tag(self.api, file_system, tags)

    def ssh_sources(self, config: ClusterConfig, spec: ClusterSpec) -> dict[str, str]:
        assert config.cloud
        return security_groups.ssh_sources(
            self.api, config.cloud, spec.network, self.caller().owner
        )

    def admit_this_machine(self, identity: ClusterIdentity) -> bool:
        return security_groups.admit_this_machine(self.api, identity, self.caller().owner)

    def check_launch(self, config: ClusterConfig, spec: ClusterSpec) -> list[Shortfall]:
        efs.check_admission(self.api, config, spec)
        return [one for role in ("master", "worker") if (one := missing_driver(spec, config, role))]

    def examine(
        self, config: ClusterConfig, pool: Pool, find_ours: Callable[[], FoundCluster | None]
    ) -> list[Check]:
        return AwsDoctor(self, self.api, self.caller(), config, pool, find_ours).examine()
