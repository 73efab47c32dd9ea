"""`doctor` on `aws`: all that can be checked without spending anything."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from clustertool.config.cloud import SPOT
from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.model.ssh_target import Target
from clustertool.model.text import dollars
from clustertool.providers.aws.api import NO_ANSWER, UNKNOWN_KEY, AwsError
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
from clustertool.providers.cloud.context import AwsControl
from clustertool.providers.cloud.fleet import offers as fleet_offers
from clustertool.providers.cloud.launch.plan import quota_shortfall
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec


def examine(control: AwsControl) -> list[Check]:
    return _Doctor(control).examine()


class _Doctor:
    def __init__(self, control: AwsControl) -> None:
        self._control, self._config, self._account = control, control.config, control.account
        self._checks: list[Check] = []

    @property
    def _identity(self) -> ClusterIdentity:
        return ClusterIdentity(self._config.name, "00000000", self._account.caller.owner)

    def examine(self) -> list[Check]:
        """A check that needs one that has failed is left out."""
        try:
            arn = self._account.caller.arn
        except AwsError as error:
            return [
                Check("region" if error.code == NO_ANSWER else "credentials", FAILED, str(error))
            ]
        except ClusterToolError as error:  # it has no region, or runs in another account
            return [Check("account", FAILED, str(error))]
        self._say("credentials", OK, arn)
        with self._checking("region"):
            self._region()
        if self._failures():
            return self._checks
        api = self._account.api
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
        api = self._account.api
        try:
            enabled = [one["RegionName"] for one in api.call("ec2:DescribeRegions")["Regions"]]
        except AwsError as error:
            if not (error.is_denial or error.code in UNKNOWN_KEY):
                raise
            enabled = [api.region] * error.is_denial  # which `permissions` reports
        if api.region not in enabled:
            raise ClusterToolError(
                f"{api.region} is not enabled for this account. Change `aws.region`, or run: "
                f"aws account enable-region --region-name {api.region}"
            )
        self._say("region", OK, api.region)

    def _spec(self) -> ClusterSpec | None:
        account, config, api = self._account, self._config, self._account.api
        failures = len(self._failures())
        zones: set[str] = set()
        with self._checking("network"):
            vpc, subnets = resources_subnets.find_subnets(api, account.options)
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
                    images, user = find_images(api, account.options.image, wanted, {})
                    listed = ", ".join(f"{image.id} ({arch})" for arch, image in images.items())
                    self._say(
                        "image", OK, f"{listed}, login {config.ssh.user or user or 'unknown'}"
                    )
        if len(self._failures()) > failures:
            return None
        with self._checking("named resources"):
            spec = resolve(api, config, self._identity, config.worker_count, None)
            if config.file_system and config.file_system != "create":
                ours, _ = account.find()
                known = resolve(api, config, ours.identity, 0, None) if ours else spec
                efs.check_admission(api, known, config.file_system, account.options.security_groups)
            return spec
        return None

    def _network(self, vpc: str, subnets: list[str], zones: set[str]) -> None:
        account, api = self._account, self._account.api
        for subnet, way in zip(
            subnets, resources_subnets.gateways_of(api, vpc, subnets), strict=True
        ):
            if not way:
                raise ClusterToolError(
                    f"{subnet} has no route to the internet. Nodes need one, to reach AWS's API "
                    "and to install packages: add an internet gateway or a NAT gateway."
                )
        sources = security_groups.ssh_sources(api, account.options, vpc, account.caller.owner)
        if bastion := Target("", config=self._config.ssh.config).bastion(account.options.bastion):
            try:
                self._control.pool.link(bastion, hops=1)
            except NodeError as error:
                raise ClusterToolError(f"bastion {bastion.host}: {error}") from None
        ssh = f"SSH from {', '.join(sources)}" if sources else "your own security groups"
        result = WARNING if "0.0.0.0/0" in sources else OK
        self._say("network", result, f"{vpc}, {', '.join(sorted(zones))}; {ssh}")

    def _permissions(self) -> None:
        caller, api, options = self._account.caller, self._account.api, self._account.options
        source = caller.arn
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
        results = self._account.api.all(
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
        api, config = self._account.api, self._config
        try:
            key = customer_key(api)
        except AwsError as error:
            text = "If the account has its own KMS key for disks, the master cannot use it."
            self._say("disk key", WARNING, f"AWS refused {error.action} ({error.code}). {text}")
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
            self._say(
                "disk key", WARNING, who_needs(key, self._account.caller, api.region, uses_spot)
            )

    def _quotas(self, spec: ClusterSpec) -> None:
        for role in ("master", "worker"):
            text, is_total = quota_shortfall(self._control, spec, role)
            if text:
                self._say("quotas", FAILED if is_total else WARNING, text)
                return
        shapes = [spec.master, *[spec.workers] * bool(spec.count)]
        used = {quota_of(k.name, m) for s in shapes for k in s.types for m in s.machines.markets}
        allowed = {quota.name: allowed_vcpus(self._account.api, quota) for quota in used}
        said = (
            f"{name}: {'unknown' if n is None else f'{n:g} vCPUs'}" for name, n in allowed.items()
        )
        self._say("quotas", WARNING if None in allowed.values() else OK, "\n".join(sorted(said)))

    def _prices(self, spec: ClusterSpec) -> None:
        api = self._account.api
        spot = prices.spot_prices(
            api, {kind.name for kind in spec.master.types + spec.workers.types}
        )
        rates = []
        for role, count in (("master", 1), ("worker", spec.count))[: 1 + bool(spec.count)]:
            offers = fleet_offers.offers(spec, role, spot)
            if not offers:
                raise ClusterToolError(fleet_offers.why_no_offer(spec, role, spot))
            rates += [offers[0].usd_per_hour] * count
            with self._checking("launch"):  # this meets an organisation's rules too
                request = launch_request(spec, offers[0], [int(role == "worker")])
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
