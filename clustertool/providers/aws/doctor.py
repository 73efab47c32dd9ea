"""`doctor` on `aws`: all that can be checked without spending anything."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from clustertool.config.cloud import SPOT
from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.model.ssh_target import Target
from clustertool.model.text import dollars
from clustertool.providers.aws.api import UNKNOWN_KEY, Api, AwsError
from clustertool.providers.aws.caller import AwsCaller
from clustertool.providers.aws.fleet import prices
from clustertool.providers.aws.fleet.quotas import allowed_vcpus, quota_of
from clustertool.providers.aws.fleet.run_instances import launch_request
from clustertool.providers.aws.resolve import find_types, resolve
from clustertool.providers.aws.resources import efs, security_groups
from clustertool.providers.aws.resources import subnets as resources_subnets
from clustertool.providers.aws.resources.images import find_images
from clustertool.providers.aws.resources.kms import customer_key, who_needs
from clustertool.providers.aws.resources.policies import OPTIONAL, user_policy
from clustertool.providers.aws.resources.policy_simulator import (
    Question,
    is_organisations_denial,
    questions,
)
from clustertool.providers.aws.resources.s3 import list_s3
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.clusters import FoundCluster
from clustertool.providers.cloud.fleet import offers as fleet_offers
from clustertool.providers.cloud.fleet.quotas import quota_shortfall
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec
from clustertool.providers.cloud.tags import instance_tags
from clustertool.ssh.pool import Pool


class Doctor:
    def __init__(
        self,
        cloud: Cloud,
        api: Api,
        caller: AwsCaller,
        config: ClusterConfig,
        pool: Pool,
        find_ours: Callable[[], FoundCluster | None],
    ) -> None:
        assert config.cloud
        self._cloud, self._api, self._caller, self._pool = cloud, api, caller, pool
        self._config, self._options, self._find_ours = config, config.cloud, find_ours
        self._identity = ClusterIdentity(config.name, "00000000", caller.owner)
        self._checks: list[Check] = []

    def examine(self) -> list[Check]:
        """A check that needs one that has failed is left out."""
        with self._checking("region"):
            self._region()
        if self._failures():
            return self._checks
        api = self._api
        with self._checking("permissions"):
            self._permissions()
        with self._checking("disk key"):
            self._disk_key()
        spec = self._spec()
        for name, check in (("quotas", self._quotas), ("prices", self._prices)) if spec else ():
            with self._checking(name):
                assert spec
                check(spec)
        for source in (d.source for d in self._config.data if d.source.startswith("s3://")):
            with self._checking("data"):
                list_s3(api, source, most=1)
                self._say("data", OK, source)
        return self._checks

    def _region(self) -> None:
        api = self._api
        try:
            enabled = self._cloud.regions()
        except AwsError as error:
            if not (error.is_denial or error.aws_code in UNKNOWN_KEY):
                raise
            enabled = [api.region] * error.is_denial  # which `permissions` reports
        if api.region not in enabled:
            raise ClusterToolError(
                f"{api.region} is not enabled for this account. Change `aws.region`, or run: "
                f"aws account enable-region --region-name {api.region}"
            )
        self._say("region", OK, api.region)

    def _spec(self) -> ClusterSpec | None:
        config, api = self._config, self._api
        failures = len(self._failures())
        zones: set[str] = set()
        with self._checking("network"):
            vpc, subnets = resources_subnets.find_subnets(api, self._options)
            zones = {subnet.zone for subnet in subnets}
            self._network(vpc, [subnet.id for subnet in subnets], zones)
        if zones:
            with self._checking("instance types"):
                types = [
                    kind for kinds in find_types(api, config, zones).values() for kind in kinds
                ]
                self._say("instance types", OK, ", ".join(dict.fromkeys(k.name for k in types)))
                with self._checking("image"):
                    wanted = {kind.architecture for kind in types}
                    images, user = find_images(api, self._options.image, wanted, {})
                    listed = ", ".join(f"{image.id} ({arch})" for arch, image in images.items())
                    self._say(
                        "image", OK, f"{listed}, login {config.ssh.user or user or 'unknown'}"
                    )
        if len(self._failures()) > failures:
            return None
        with self._checking("named resources"):
            spec = resolve(api, config, self._identity, config.worker_count, None)
            if config.file_system and config.file_system != "create":
                ours = self._find_ours()
                known = resolve(api, config, ours.identity, 0, None) if ours else spec
                efs.check_admission(api, config, known)
            return spec
        return None

    def _network(self, vpc: str, subnets: list[str], zones: set[str]) -> None:
        api = self._api
        for subnet, way in zip(
            subnets, resources_subnets.gateways_of(api, vpc, subnets), strict=True
        ):
            if not way:
                raise ClusterToolError(
                    f"{subnet} has no route to the internet. Nodes need one, to reach AWS's API "
                    "and to install packages: add an internet gateway or a NAT gateway."
                )
        sources = security_groups.ssh_sources(api, self._options, vpc, self._caller.owner)
        if bastion := Target("", config=self._config.ssh.config).bastion(self._options.bastion):
            try:
                self._pool.link(bastion, hops=1)
            except NodeError as error:
                raise ClusterToolError(f"bastion {bastion.host}: {error}") from None
        ssh = f"SSH from {', '.join(sources)}" if sources else "your own security groups"
        result = WARNING if "0.0.0.0/0" in sources else OK
        self._say("network", result, f"{vpc}, {', '.join(sorted(zones))}; {ssh}")

    def _permissions(self) -> None:
        caller, api, options = self._caller, self._api, self._options
        source = caller.name
        if source.endswith(":root"):
            self._say("permissions", WARNING, "the root user may do anything; prefer an IAM user")
            return
        makes_roles = not options.instance_profile or options.policies
        unneeded = (*OPTIONAL, *(() if makes_roles else ("Roles", "PassRoles")))
        needed = [s for s in user_policy(caller.partition)["Statement"] if s["Sid"] not in unneeded]
        try:
            if role := re.search(r":assumed-role/([^/]+)/", source):
                source = api.call("iam:GetRole", RoleName=role[1])["Role"]["Arn"]
            asked = questions(needed, caller, api.region, self._identity)
            denials = [one for pair in asked.items() for one in self._denials(source, *pair)]
        except AwsError as error:
            self._say("permissions", WARNING, f"IAM would not simulate them. {error}")
            return
        if own := [one for one in denials if not is_organisations_denial(one)]:
            raise ClusterToolError(
                f"IAM denies {_actions(own)}. docs/run-on-aws.md has the policy."
            )
        if denials:
            text = (
                f"Your organisation's policies may deny {_actions(denials)}. IAM's simulator is "
                "often wrong about those. If `launch` is refused, ask the organisation's admin."
            )
            self._say("permissions", WARNING, text)
        else:
            self._say("permissions", OK, "IAM allows all that clustertool calls")

    def _denials(self, source: str, question: Question, actions: list[str]) -> list[dict[str, Any]]:
        results = self._api.all(
            "iam:SimulatePrincipalPolicy",
            "EvaluationResults",
            PolicySourceArn=source,
            ActionNames=actions,
            ResourceArns=[question.resource],
            ContextEntries=[
                {"ContextKeyName": key, "ContextKeyValues": [value], "ContextKeyType": "string"}
                for key, value in question.context
            ],
        )
        return [result for result in results if result["EvalDecision"] != "allowed"]

    def _disk_key(self) -> None:
        api, config = self._api, self._config
        try:
            key = customer_key(api)
        except AwsError as error:
            text = "If the account has its own KMS key for disks, the master cannot use it."
            self._say("disk key", WARNING, f"AWS refused {error.action} ({error.aws_code}). {text}")
            return
        if not key:
            self._say("disk key", OK, "the one that AWS manages")
        elif key.state != "Enabled":
            raise ClusterToolError(
                f"The KMS key that encrypts this account's disks, {key.arn}, is {key.state}, so no "
                "instance can start. Enable it, or: aws ec2 modify-ebs-default-kms-key-id"
            )
        else:
            uses_spot = SPOT in config.master.machines.markets + config.workers.machines.markets
            self._say("disk key", WARNING, who_needs(key, self._caller, api.region, uses_spot))

    def _quotas(self, spec: ClusterSpec) -> None:
        for role in ("master", "worker"):
            if shortfall := quota_shortfall(self._cloud, spec, role):
                self._say("quotas", FAILED if shortfall.is_total else WARNING, shortfall.text)
                return
        shapes = [spec.master, *[spec.workers] * bool(spec.count)]
        used = {quota_of(k.name, m) for s in shapes for k in s.types for m in s.machines.markets}
        allowed = {quota.name: allowed_vcpus(self._api, quota) for quota in used}
        said = (
            f"{name}: {'unknown' if n is None else f'{n:g} vCPUs'}" for name, n in allowed.items()
        )
        self._say("quotas", WARNING if None in allowed.values() else OK, "\n".join(sorted(said)))

    def _prices(self, spec: ClusterSpec) -> None:
        api = self._api
        spot = prices.spot_prices(
            api, {kind.name for kind in spec.master.types + spec.workers.types}
        )
        rates = []
        for role, count in (("master", 1), ("worker", spec.count))[: 1 + bool(spec.count)]:
            offers = fleet_offers.offers(spec, role, spot)
            if not offers:
                raise ClusterToolError(
                    fleet_offers.why_no_offer(spec, role, spot, self._cloud.terms)
                )
            rates += [offers[0].usd_per_hour] * count
            with self._checking("launch"):  # this meets an organisation's rules too
                tags = instance_tags(spec, offers[0], first_rank=int(role == "worker"))
                request = launch_request(spec, offers[0], role, 1, tags)
                del request["NetworkInterfaces"][0]["Groups"]
                api.attempt("ec2:RunInstances", "DryRunOperation", DryRun=True, **request)
        rate = fleet_offers.total(rates)
        self._say("prices", OK if rate else WARNING, f"{dollars(rate)} an hour")

    def _failures(self) -> list[Check]:
        return [check for check in self._checks if check.result == FAILED]

    def _say(self, name: str, result: str, detail: str) -> None:
        self._checks.append(Check(name, result, detail))

    @contextlib.contextmanager
    def _checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except ClusterToolError as error:
            self._say(name, FAILED, str(error))


def _actions(results: list[dict[str, Any]]) -> str:
    return ", ".join(sorted({result["EvalActionName"] for result in results}))
