"""What to ask IAM's policy simulator, and what its answers mean. No I/O.

The simulator denies an action on a resource of another type than the action takes, and a narrowed
policy covers only names like the real ones. So each action is tried on a resource as it would be.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from clustertool.providers.aws.caller import AwsCaller
from clustertool.providers.aws.names import IAM_PATH, parameter_path, resource_name
from clustertool.providers.aws.resources.policies import SPOT_ROLE, Policy
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.providers.cloud.tags import CLUSTER


class Question(Struct, frozen=True):
    resource: str
    context: tuple[tuple[str, str], ...]


def questions(
    statements: Iterable[Policy], caller: AwsCaller, region: str, identity: ClusterIdentity
) -> dict[Question, list[str]]:
    """The actions to simulate, by what they are simulated with."""
    asked: dict[Question, list[str]] = {}
    resources = _resources(caller, region, identity)
    for statement in statements:
        context = {"aws:RequestedRegion": region}
        for condition in statement.get("Condition", {}).values():
            for key, value in condition.items():
                first = value[0] if isinstance(value, list) else value
                context[key] = identity.name if CLUSTER in key else first
        for action in statement["Action"]:
            typed = next(arns for named, arns in resources.items() if re.fullmatch(named, action))
            # Another statement may cover the rest, as for the image that an instance starts from.
            covered = [a for a in typed if any(fnmatchcase(a, p) for p in statement["Resource"])]
            for arn in covered[:1] if statement["Resource"] == ["*"] else covered:
                asked.setdefault(Question(arn, tuple(context.items())), []).append(action)
    return asked


def is_organisations_denial(result: dict[str, Any]) -> bool:
    """The simulator has misjudged organisations' policies that have conditions."""
    is_own = result["EvalDecision"] == "explicitDeny" and result.get("MatchedStatements")
    boundary = result.get("PermissionsBoundaryDecisionDetail", {})
    if is_own or boundary.get("AllowedByPermissionsBoundary") is False:
        return False
    parts = [result, *result.get("ResourceSpecificResults", ())]
    details = (part.get("OrganizationsDecisionDetail", {}) for part in parts)
    return any(detail.get("AllowedByOrganizations") is False for detail in details)


def _resources(caller: AwsCaller, region: str, identity: ClusterIdentity) -> dict[str, list[str]]:
    """By a pattern of actions, of which the first that matches counts."""

    def arn(service: str, name: str, region: str = region, account: str = caller.account) -> str:
        return f"arn:{caller.partition}:{service}:{region}:{account}:{name}"

    def ec2(kind: str, prefix: str) -> str:
        return arn("ec2", f"{kind}/{prefix}-0123456789abcdef0")

    def iam(name: str) -> str:
        return arn("iam", name, region="")

    instance, group = ec2("instance", "i"), ec2("security-group", "sg")
    pair = arn("ec2", f"key-pair/{resource_name(identity)}")
    image = arn("ec2", "image/ami-0123456789abcdef0", account="")
    master = IAM_PATH + resource_name(identity, "master")
    key = arn("ssm", f"parameter{parameter_path(identity)}/key")
    return {
        "ec2:Describe.*|.*:DescribeParameters|.*:CreateFileSystem": ["*"],
        ".*:RunInstances": [instance, image, pair, group, ec2("subnet", "subnet")],
        ".*:CreateSecurityGroup": [group, ec2("vpc", "vpc")],
        "ec2:.*SecurityGroup.*": [group],
        "ec2:.*KeyPair": [pair],
        "ec2:.*NetworkInterface": [ec2("network-interface", "eni")],
        "ec2:.*SpotInstanceRequests": [ec2("spot-instances-request", "sir")],
        "ec2:.*Volume": [ec2("volume", "vol")],
        "ec2:(CreateTags|GetConsoleOutput|TerminateInstances)": [instance],
        "elasticfilesystem:.*": [arn("elasticfilesystem", "file-system/fs-0123456789abcdef0")],
        "iam:.*InstanceProfile": [iam(f"instance-profile{master}")],
        ".*:CreateServiceLinkedRole": [iam(SPOT_ROLE)],
        "iam:.*Role.*": [iam(f"role{master}")],
        ".*:GetPolicy": [arn("iam", "policy/AmazonS3ReadOnlyAccess", "", "aws")],
        ".*:SimulatePrincipalPolicy": [],  # any answer shows that it is allowed
        "servicequotas:.*": [arn("servicequotas", "ec2/L-34B43A08")],
        ".*:GetParameter": [key, arn("ssm", "parameter/aws/service/image", account="")],
        ".*:GetParametersByPath": [arn("ssm", f"parameter{parameter_path(identity)}")],
        "ssm:.*": [key],
        ".*": ["*"],
    }
