"""Make or reuse what the instances need. Each step is safe to interrupt and to repeat."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.providers.aws.api import Api, where
from clustertool.providers.aws.resources import efs, security_groups
from clustertool.providers.aws.resources.roles import ensure_profiles
from clustertool.providers.aws.resources.tags import Caller
from clustertool.providers.cloud.keys import Keys
from clustertool.providers.cloud.spec import ClusterSpec


def create_resources(
    api: Api,
    config: ClusterConfig,
    spec: ClusterSpec,
    caller: Caller,
    keys: Keys,
    sources: dict[str, str],
) -> ClusterSpec:
    """`sources` are the ranges that may reach SSH."""
    options = config.cloud
    assert options
    spec = replace(
        spec,
        key_pair=options.key_pair or _ensure_key_pair(api, spec, keys),
        groups=options.security_groups
        or (security_groups.ensure_cluster_group(api, spec, sources),),
    )
    master, workers = ensure_profiles(api, config, spec, caller)
    spec = replace(
        spec,
        master=replace(spec.master, profile=master),
        workers=replace(spec.workers, profile=workers),
    )
    if config.nfs:
        return replace(spec, exports={subnet.zone: config.nfs for subnet in spec.subnets})
    named = config.file_system if config.file_system != "create" else None
    spec = replace(spec, file_system=named or efs.ensure_file_system(api, spec))
    return replace(spec, exports=efs.ensure_mount_targets(api, spec))


def _ensure_key_pair(api: Api, spec: ClusterSpec, keys: Keys) -> str:
    name = spec.identity.resource()
    if not api.call("ec2:DescribeKeyPairs", Filters=where(("key-name", name)))["KeyPairs"]:
        api.attempt(
            "ec2:ImportKeyPair",
            "InvalidKeyPair.Duplicate",
            KeyName=name,
            PublicKeyMaterial=keys.public.encode(),
            TagSpecifications=[{"ResourceType": "key-pair", "Tags": spec.identity.tags(spec.tags)}],
        )
    return name
