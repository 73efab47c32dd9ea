"""`doctor` on `aws`: all that can be checked without spending anything."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from clustertool.config.cloud import SPOT
from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.check import OK, WARNING, Check
from clustertool.model.ssh_target import Target
from clustertool.providers.aws.api import UNKNOWN_KEY, Api, AwsError
from clustertool.providers.aws.caller import AwsCaller
from clustertool.providers.aws.fleet.instance_types import find_types
from clustertool.providers.aws.fleet.run_instances import launch_request
from clustertool.providers.aws.resolve import resolve
from clustertool.providers.aws.resources import efs, security_groups
from clustertool.providers.aws.resources.images import find_images
from clustertool.providers.aws.resources.kms import customer_key, who_needs
from clustertool.providers.aws.resources.policies import OPTIONAL, user_policy
from clustertool.providers.aws.resources.policy_simulator import (
    Question,
    is_organisations_denial,
    questions,
)
from clustertool.providers.aws.resources.s3 import list_s3
from clustertool.providers.aws.resources.subnets import find_subnets, gateways_of
from clustertool.providers.cloud.base import Cloud
from clustertool.providers.cloud.checks import Checklist, check_offers, sample_identity
from clustertool.providers.cloud.clusters import FoundCluster
from clustertool.providers.cloud.fleet.offers import Offer
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import instance_tags
from clustertool.ssh.pool import Pool


class AwsDoctor:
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
        self._identity = sample_identity(config.name, caller)
        self._found = Checklist()

    def examine(self) -> list[Check]:
        """A check that needs one that has failed is left out."""
        with self._found.checking("region"):
            self._region()
        if self._found.failures:
            return self._found.checks
        api = self._api
        with self._found.checking("permissions"):
            self._permissions()
        with self._found.checking("disk key"):
            self._disk_key()
        if spec := self._spec():
            check_offers(self._found, self._cloud, spec, self._dry_run)
        for source in (d.source for d in self._config.data if d.source.startswith("s3://")):
            with self._found.checking("data"):
                list_s3(api, source, most=1)
                self._found.add("data", OK, source)
        return self._found.checks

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
        self._found.add("region", OK, api.region)

    def _spec(self) -> ClusterSpec | None:
        config, api = self._config, self._api
        failures = self._found.failures
        zones: set[str] = set()
        with self._found.checking("network"):
            vpc, subnets = find_subnets(api, self._options)
            zones = {subnet.zone for subnet in subnets}
            self._network(vpc, [subnet.id for subnet in subnets], zones)
        if zones:
            with self._found.checking("instance types"):
                by_role = find_types(api, config, zones, config.worker_count)
                types = [kind for kinds in by_role.values() for kind in kinds]
                self._found.add(
                    "instance types", OK, ", ".join(dict.fromkeys(k.name for k in types))
                )
                with self._found.checking("image"):
                    wanted = {kind.architecture for kind in types}
                    images, user = find_images(api, self._options.image, wanted, {})
                    listed = ", ".join(f"{image.id} ({arch})" for arch, image in images.items())
                    self._found.add(
                        "image", OK, f"{listed}, login {config.ssh.user or user or 'unknown'}"
                    )
        if self._found.failures > failures:
            return None
        with self._found.checking("named resources"):
            spec = resolve(api, config, self._identity, config.worker_count, None)
            if config.file_system and config.file_system != "create":
                ours = self._find_ours()
                known = resolve(api, config, ours.identity, 0, None) if ours else spec
                efs.check_admission(api, config, known)
            return spec
        return None

    def _network(self, vpc: str, subnets: list[str], zones: set[str]) -> None:
        api = self._api
        for subnet, way in zip(subnets, gateways_of(api, vpc, subnets), strict=True):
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
        self._found.add("network", result, f"{vpc}, {', '.join(sorted(zones))}; {ssh}")

    def _permissions(self) -> None:
        caller, api, options = self._caller, self._api, self._options
        source = caller.name
        if source.endswith(":root"):
            self._found.add(
                "permissions", WARNING, "the root user may do anything; prefer an IAM user"
            )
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
            self._found.add("permissions", WARNING, f"IAM would not simulate them. {error}")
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
            self._found.add("permissions", WARNING, text)
        else:
            self._found.add("permissions", OK, "IAM allows all that clustertool calls")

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
            self._found.add(
                "disk key", WARNING, f"AWS refused {error.action} ({error.aws_code}). {text}"
            )
            return
        if not key:
            self._found.add("disk key", OK, "the one that AWS manages")
        elif key.state != "Enabled":
            raise ClusterToolError(
                f"The KMS key that encrypts this account's disks, {key.arn}, is {key.state}, so no "
                "instance can start. Enable it, or: aws ec2 modify-ebs-default-kms-key-id"
            )
        else:
            uses_spot = SPOT in config.master.machines.markets + config.workers.machines.markets
            self._found.add(
                "disk key", WARNING, who_needs(key, self._caller, api.region, uses_spot)
            )

    def _dry_run(self, spec: ClusterSpec, offer: Offer, role: str) -> None:
        """Unlike IAM's simulator, this meets an organisation's rules too."""
        tags = instance_tags(spec, offer, first_rank=int(role == "worker"))
        request = launch_request(spec, offer, role, 1, tags)
        del request["NetworkInterfaces"][0]["Groups"]
        self._api.attempt("ec2:RunInstances", "DryRunOperation", DryRun=True, **request)


def _actions(results: list[dict[str, Any]]) -> str:
    return ", ".join(sorted({result["EvalActionName"] for result in results}))
