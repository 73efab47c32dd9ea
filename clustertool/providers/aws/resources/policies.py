"""The IAM policies that the user and the master need. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from clustertool.providers.aws.names import IAM_PATH, PARAMETERS, parameter_path
from clustertool.providers.aws.resources.s3 import split_url
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.providers.cloud.tags import CLUSTER, ID

Policy = dict[str, Any]

TRUST = {
    "Version": "2012-10-17",
    "Statement": [
        {
            "Effect": "Allow",
            "Principal": {"Service": "ec2.amazonaws.com"},
            "Action": "sts:AssumeRole",
        }
    ],
}
SPOT_ROLE = "role/aws-service-role/spot.amazonaws.com/AWSServiceRoleForEC2Spot"
# Only an account with its own key for disks needs these, and that key's policy can stand in.
OPTIONAL = ("FindDiskKey", "UseDiskKey")
_USE_KEY = (
    "kms: CreateGrant Decrypt DescribeKey GenerateDataKeyWithoutPlaintext ReEncryptFrom ReEncryptTo"
)
_THROUGH_EC2 = {"StringLike": {"kms:ViaService": "ec2.*"}}
_MADE_BY_LAUNCH = ("instance", "volume", "network-interface", "spot-instances-request")
_TO_EC2 = {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}}


def user_policy(partition: str = "aws") -> Policy:
    """Where AWS allows, what changes or deletes is held to our tag or to our path."""

    def ec2(*kinds: str) -> list[str]:
        return [f"arn:{partition}:ec2:*:*:{kind}/*" for kind in kinds]

    def iam(*kinds: str) -> list[str]:
        return [f"arn:{partition}:iam::*:{kind}{IAM_PATH}*" for kind in kinds]

    tagging = {"StringLike": {f"aws:RequestTag/{CLUSTER}": "*"}}
    tagged = {"StringLike": {f"aws:ResourceTag/{CLUSTER}": "*"}}
    parameters = f"arn:{partition}:ssm:*:*:parameter{PARAMETERS}/*"
    linked = ["spot.amazonaws.com", "elasticfilesystem.amazonaws.com"]
    creations = ["RunInstances", "CreateSecurityGroup", "ImportKeyPair"]
    return _policy(
        _allow(
            "Look",
            "ec2: DescribeImages DescribeInstanceStatus DescribeInstanceTypeOfferings "
            "DescribeInstanceTypes DescribeInstances DescribeKeyPairs DescribeRegions "
            "DescribeRouteTables DescribeSecurityGroups DescribeSpotInstanceRequests "
            "DescribeSpotPriceHistory DescribeSubnets DescribeVolumes DescribeVpcs "
            "elasticfilesystem: DescribeFileSystems DescribeMountTargetSecurityGroups "
            "DescribeMountTargets iam: GetInstanceProfile GetPolicy GetRole "
            "SimulatePrincipalPolicy "
            "pricing: GetProducts servicequotas: GetServiceQuota ssm: DescribeParameters",
        ),
        _allow("FindImages", "ssm: GetParameter", [f"arn:{partition}:ssm:*:*:parameter/aws/*"]),
        _allow(
            "CreateTagged",
            "ec2: CreateSecurityGroup ImportKeyPair RunInstances "
            "elasticfilesystem: CreateFileSystem",
            condition=tagging,
        ),
        _allow(
            "CreateFrom",
            "ec2: RunInstances",
            ec2("image", "key-pair", "security-group", "subnet"),
        ),
        _allow("CreateGroupsIn", "ec2: CreateSecurityGroup", ec2("vpc")),
        _allow(
            "TagAtCreation",
            "ec2: CreateTags",
            condition={"StringEquals": {"ec2:CreateAction": creations}},
        ),
        _allow(
            "TagFileSystem",
            "elasticfilesystem: TagResource",
            condition={"StringEquals": {"elasticfilesystem:CreateAction": "CreateFileSystem"}},
        ),
        _allow(
            "ChangeTagged",
            "ec2: AuthorizeSecurityGroupIngress CancelSpotInstanceRequests DeleteKeyPair "
            "DeleteSecurityGroup DeleteVolume GetConsoleOutput RevokeSecurityGroupIngress "
            "TerminateInstances elasticfilesystem: DeleteFileSystem TagResource",
            condition=tagged,
        ),
        _allow(
            "MountTargets",
            "elasticfilesystem: CreateMountTarget DeleteMountTarget ec2: CreateNetworkInterface "
            "DeleteNetworkInterface DescribeNetworkInterfaceAttribute DescribeNetworkInterfaces",
        ),
        _allow(
            "KeyAndSecrets",
            "ssm: AddTagsToResource DeleteParameters GetParameter GetParametersByPath PutParameter",
            [parameters],
        ),
        _allow(
            "Roles",
            "iam: AddRoleToInstanceProfile AttachRolePolicy CreateInstanceProfile CreateRole "
            "DeleteInstanceProfile DeleteRole DeleteRolePolicy DetachRolePolicy "
            "ListAttachedRolePolicies PutRolePolicy RemoveRoleFromInstanceProfile "
            "TagInstanceProfile TagRole",
            iam("role", "instance-profile"),
        ),
        _allow("PassRoles", "iam: PassRole", iam("role"), _TO_EC2),
        _allow(
            "ServiceRoles",
            "iam: CreateServiceLinkedRole",
            condition={"StringEquals": {"iam:AWSServiceName": linked}},
        ),
        _allow("FindDiskKey", "ec2: GetEbsDefaultKmsKeyId kms: DescribeKey"),
        _allow("UseDiskKey", _USE_KEY, condition=_THROUGH_EC2),
    )


def master_policy(
    spec: ClusterSpec,
    partition: str,
    account: str,
    roles: list[str],
    sources: Iterable[str],
    disk_key: str | None = None,
) -> Policy:
    """It may start and end this cluster's instances, read its secrets and its `data`.

    `roles` are those that it gives to instances: the workers', and its own for a successor.
    """
    start = f"arn:{partition}:ec2:{spec.region}"
    parameters = (
        f"arn:{partition}:ssm:{spec.region}:{account}:parameter{parameter_path(spec.identity)}"
    )
    tagged = {"StringEquals": {f"aws:ResourceTag/{ID}": spec.identity.id}}
    tagging = {"StringEquals": {f"aws:RequestTag/{ID}": spec.identity.id}}
    used = [f"{start}::image/{image.id}" for image in spec.images.values()]
    used += [f"{start}:*:subnet/{subnet.id}" for subnet in spec.subnets]
    used += [f"{start}:*:security-group/{group}" for group in spec.groups]
    used += [f"{start}:{account}:key-pair/{spec.key_pair}"]
    places = [split_url(source) for source in sources]
    s3 = f"arn:{partition}:s3:::"
    objects = [
        f"{s3}{b}/{path}{end}" for b, path in places for end in (("", "/*") if path else "*")
    ]
    return _policy(
        _allow("Look", "ec2: DescribeInstanceStatus DescribeInstances DescribeSpotPriceHistory"),
        _allow(
            "Start", "ec2: RunInstances", [f"{start}:*:{k}/*" for k in _MADE_BY_LAUNCH], tagging
        ),
        _allow("StartFrom", "ec2: RunInstances", used),
        _allow(
            "TagAtCreation",
            "ec2: CreateTags",
            condition={"StringEquals": {"ec2:CreateAction": "RunInstances"}},
        ),
        _allow("End", "ec2: GetConsoleOutput TerminateInstances", condition=tagged),
        _allow("Read", "ssm: GetParameter GetParametersByPath", [parameters, f"{parameters}/*"]),
        _allow("Ledger", "ssm: PutParameter", [f"{parameters}/ledger"]),
        _allow("FinalResults", "ssm: AddTagsToResource PutParameter", [f"{parameters}/results/*"]),
        _allow("PassRoles", "iam: PassRole", roles, _TO_EC2),
        _allow("ListData", "s3: ListBucket", sorted({s3 + bucket for bucket, _ in places})),
        _allow("ReadData", "s3: GetObject", objects),
        _allow("UseDiskKey", _USE_KEY, [disk_key] if disk_key else [], _THROUGH_EC2),
    )


def worker_policy(partition: str) -> Policy:
    """Whatever `aws.policies` allows, workers get no cluster's key, and cannot vouch for a backup.

    GetParametersByPath is judged by the path that is asked for, so the paths above count too.
    """
    top = f"arn:{partition}:ssm:*:*:parameter"
    ours = {"StringLike": {f"aws:ResourceTag/{CLUSTER}": "*"}}
    denied = (
        _allow("NoKeys", "ssm: *", [f"{top}{PARAMETERS}", f"{top}{PARAMETERS}/*"]),
        _allow("NoKeysFromAbove", "ssm: GetParametersByPath", [top, f"{top}/"]),
        _allow(
            "NoSigners",
            "elasticfilesystem: CreateTags DeleteTags TagResource UntagResource",
            condition=ours,
        ),
    )
    return _policy(*(statement | {"Effect": "Deny"} for statement in denied))


def _policy(*statements: Policy) -> Policy:
    return {"Version": "2012-10-17", "Statement": [one for one in statements if one["Resource"]]}


def _allow(
    name: str, words: str, resources: Iterable[str] = "*", condition: Policy | None = None
) -> Policy:
    """In `words`, each service is followed by its actions."""
    actions, service = [], ""
    for word in words.split():
        if word.endswith(":"):
            service = word
        else:
            actions.append(service + word)
    statement = {"Sid": name, "Effect": "Allow", "Action": actions, "Resource": list(resources)}
    return statement | ({"Condition": condition} if condition else {})
