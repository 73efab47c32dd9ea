"""The documented IAM policy, the one in the code and the calls that the code makes agree."""

import json
import re

from clustertool.providers.aws.resources.policies import master_policy, user_policy
from tests.support.cloud_values import spec_with
from tests.support.helpers import ROOT

CALL = re.compile(
    r'"((?:ec2|elasticfilesystem|iam|kms|pricing|s3|servicequotas|ssm|sts):[A-Z]\w+)"'
)
# AWS checks these on the way, although no call has their name.
IMPLIED = {
    *("ec2:CreateTags", "ssm:AddTagsToResource"),
    *("iam:PassRole", "iam:TagInstanceProfile", "iam:TagRole"),
    *("ec2:CreateNetworkInterface", "ec2:DeleteNetworkInterface"),
    *("ec2:DescribeNetworkInterfaceAttribute", "ec2:DescribeNetworkInterfaces"),
    *("kms:CreateGrant", "kms:Decrypt", "kms:GenerateDataKeyWithoutPlaintext"),
    *("kms:ReEncryptFrom", "kms:ReEncryptTo"),
}
NEEDS_NO_PERMISSION = {"sts:GetCallerIdentity"}
FOR_DATA = {"s3:GetObject", "s3:ListBucket"}


def actions(policy):
    return {action for statement in policy["Statement"] for action in statement["Action"]}


def test_the_policy_allows_every_call_that_the_code_makes_and_no_other():
    sources = [p for p in (ROOT / "clustertool").rglob("*.py") if p.name != "policies.py"]
    called = {action for path in sources for action in CALL.findall(path.read_text())}
    assert actions(user_policy()) - IMPLIED == called - NEEDS_NO_PERMISSION - FOR_DATA


def test_no_call_can_escape_that_count():
    users = [
        p.name for p in (ROOT / "clustertool").rglob("*.py") if "import boto3" in p.read_text()
    ]
    assert users == ["api.py"]


def test_the_documented_policy_is_the_one_in_the_code():
    assert json.loads((ROOT / "docs/aws-policy.json").read_text()) == user_policy()


def test_the_masters_permissions_are_documented():
    policy = master_policy(spec_with(), "aws", "1", ["arn:role"], ["s3://bucket/path"], "arn:key")
    section = (ROOT / "docs/run-on-aws.md").read_text().partition("## The master's role")[2]
    assert set(re.findall(r"`(\w+:[A-Z]\w+)`", section)) == actions(policy)
