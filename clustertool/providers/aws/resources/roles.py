"""The instance profiles: the master's, and one for workers if the file gives them policies."""

from __future__ import annotations

import json
from typing import Any

from clustertool.config.cloud import SPOT
from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, InputError
from clustertool.providers.aws.api import Api, AwsError, once_known
from clustertool.providers.aws.caller import AwsCaller
from clustertool.providers.aws.names import IAM_PATH, cluster_tags, is_ours, resource_name
from clustertool.providers.aws.resources.kms import customer_key
from clustertool.providers.aws.resources.policies import TRUST, master_policy, worker_policy
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec

POLICY_NAME = "clustertool"
_GONE = "NoSuchEntity"


def policy_arn(name: str, partition: str) -> str:
    return name if name.startswith("arn:") else f"arn:{partition}:iam::aws:policy/{name}"


def ensure_profiles(
    api: Api, config: ClusterConfig, spec: ClusterSpec, caller: AwsCaller
) -> tuple[str, str | None]:
    """The names of the master's and the workers'. One that the user names is never changed."""
    options = config.cloud
    assert options
    policies = {policy_arn(name, caller.partition) for name in options.policies}
    if SPOT in spec.master.machines.markets + spec.workers.machines.markets:
        # An account has none before its first spot request, and the master may not make it.
        service = "spot.amazonaws.com"
        api.attempt("iam:CreateServiceLinkedRole", "InvalidInput|Denied", AWSServiceName=service)
    workers = None
    if options.worker_instance_profile:
        workers = _profile(api, options.worker_instance_profile)
    elif policies:
        workers = _ensure_profile(api, spec, "worker", policies)
        api.call(
            "iam:PutRolePolicy",
            RoleName=workers["InstanceProfileName"],
            PolicyName=POLICY_NAME,
            PolicyDocument=json.dumps(worker_policy(caller.partition)),
        )
    if options.instance_profile:
        master = options.instance_profile.rpartition("/")[2]
    else:
        own = _ensure_profile(api, spec, "master", policies)
        master = own["InstanceProfileName"]
        roles = [role["Arn"] for profile in (own, workers) if profile for role in profile["Roles"]]
        sources = [data.source for data in config.data if data.source.startswith("s3://")]
        policy = master_policy(spec, caller.partition, caller.account, roles, sources, _key(api))
        document = json.dumps(policy)
        api.call(
            "iam:PutRolePolicy", RoleName=master, PolicyName=POLICY_NAME, PolicyDocument=document
        )
    return master, workers["InstanceProfileName"] if workers else None


def remove_role(api: Api, identity: ClusterIdentity, role: str) -> bool:
    """With its profile. False if there was nothing to remove."""
    name = resource_name(identity, role)
    profile, found = _profile(api, name), _role(api, name)
    if profile and is_ours(identity, profile):
        for held in profile["Roles"]:
            pair = {"InstanceProfileName": name, "RoleName": held["RoleName"]}
            api.attempt("iam:RemoveRoleFromInstanceProfile", _GONE, **pair)
        api.attempt("iam:DeleteInstanceProfile", _GONE, InstanceProfileName=name)
    if found and is_ours(identity, found):
        _set_policies(api, name, set())
        api.attempt("iam:DeleteRolePolicy", _GONE, RoleName=name, PolicyName=POLICY_NAME)
        api.attempt("iam:DeleteRole", _GONE, RoleName=name)
    return any(one and is_ours(identity, one) for one in (profile, found))


def _key(api: Api) -> str | None:
    """Most accounts have no key of their own for disks, so a failure to look stops no launch."""
    try:
        key = customer_key(api)
    except AwsError:
        return None
    return key.arn if key else None


def _ensure_profile(api: Api, spec: ClusterSpec, role: str, policies: set[str]) -> dict[str, Any]:
    name = resource_name(spec.identity, role)
    ours = {"Path": IAM_PATH, "Tags": cluster_tags(spec)}
    trust = json.dumps(TRUST)

    def ensure() -> dict[str, Any]:
        found = (
            _role(api, name)
            or api.call("iam:CreateRole", RoleName=name, AssumeRolePolicyDocument=trust, **ours)[
                "Role"
            ]
        )
        profile = _profile(api, name)
        if not profile:
            reply = api.call("iam:CreateInstanceProfile", InstanceProfileName=name, **ours)
            profile = reply["InstanceProfile"]
        if found["Path"] != IAM_PATH:
            raise ClusterToolError(f"The IAM role {name} is not clustertool's. Rename the cluster.")
        if not profile["Roles"]:
            api.call("iam:AddRoleToInstanceProfile", InstanceProfileName=name, RoleName=name)
        _set_policies(api, name, policies)
        return {**profile, "Roles": [found]}

    return once_known(ensure, f"{_GONE}|EntityAlreadyExists")


def _set_policies(api: Api, role: str, wanted: set[str]) -> None:
    listed = api.all("iam:ListAttachedRolePolicies", "AttachedPolicies", RoleName=role)
    attached = {policy["PolicyArn"] for policy in listed}
    for arn in sorted(attached - wanted):
        api.attempt("iam:DetachRolePolicy", _GONE, RoleName=role, PolicyArn=arn)
    for arn in sorted(wanted - attached):
        if not api.attempt("iam:AttachRolePolicy", _GONE, RoleName=role, PolicyArn=arn):
            raise InputError(f"`aws.policies`: there is no policy {arn}.")


def _role(api: Api, name: str) -> dict[str, Any] | None:
    reply = api.attempt("iam:GetRole", _GONE, RoleName=name)
    return reply["Role"] if reply else None


def _profile(api: Api, name: str) -> dict[str, Any] | None:
    reply = api.attempt(
        "iam:GetInstanceProfile", _GONE, InstanceProfileName=name.rpartition("/")[2]
    )
    return reply["InstanceProfile"] if reply else None
