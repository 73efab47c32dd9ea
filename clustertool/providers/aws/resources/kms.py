"""The KMS key that encrypts the instances' disks, where the account has chosen one of its own."""

from __future__ import annotations

from msgspec import Struct

from clustertool.config.cloud import SPOT
from clustertool.providers.aws.api import Api
from clustertool.providers.aws.caller import AwsCaller
from clustertool.providers.aws.resources.policies import SPOT_ROLE
from clustertool.providers.cloud.instance import CloudInstance

_SPOT_OPERATIONS = (
    "Decrypt Encrypt GenerateDataKey GenerateDataKeyWithoutPlaintext CreateGrant DescribeKey "
    "ReEncryptFrom ReEncryptTo"
)


class DiskKey(Struct, frozen=True):
    arn: str
    state: str


def customer_key(api: Api) -> DiskKey | None:
    """None for the key that AWS manages, which all who may start an instance can use."""
    name = api.call("ec2:GetEbsDefaultKmsKeyId")["KmsKeyId"]
    if name.endswith("alias/aws/ebs"):  # it does not exist before its first use
        return None
    key = api.call("kms:DescribeKey", KeyId=name)["KeyMetadata"]
    return None if key["KeyManager"] == "AWS" else DiskKey(key["Arn"], key["KeyState"])


def who_needs(key: DiskKey, caller: AwsCaller, region: str, uses_spot: bool) -> str:
    text = (
        f"Disks are encrypted with the KMS key {key.arn}. Its policy must admit you and the "
        "master's role, as it does if it leaves that to IAM."
    )
    if not uses_spot:
        return text
    role = f"arn:{caller.partition}:iam::{caller.account}:{SPOT_ROLE}"
    return (
        f"{text} Spot instances also need this grant, once:\n"
        f"aws kms create-grant --region {region} --key-id {key.arn} --grantee-principal {role} "
        f"--operations {_SPOT_OPERATIONS}"
    )


def refusal_of(machine: CloudInstance) -> str:
    """What to add to EC2's code for why it ended, if that is how a refused key shows."""
    is_certain = "KMS" in machine.reason
    if not (is_certain or machine.reason == "Client.InternalError"):
        return ""
    who = "the master's role" if machine.rank or machine.succeeds else "you"
    spot = f" and {SPOT_ROLE.rpartition('/')[2]}" * (machine.market == SPOT)
    return (
        f": {'' if is_certain else 'most likely, '}EC2 could not use the KMS key that encrypts "
        f"this account's disks. It must be enabled, and admit {who}{spot}. See: fab doctor"
    )
