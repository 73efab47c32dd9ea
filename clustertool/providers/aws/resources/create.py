"""Make or reuse what the instances need. Each step is safe to interrupt and to repeat."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.providers.aws.api import Api, where
from clustertool.providers.aws.caller import AwsCaller
from clustertool.providers.aws.names import cluster_tags, resource_name
from clustertool.providers.aws.resources import efs, security_groups
from clustertool.providers.aws.resources.roles import ensure_profiles
from clustertool.providers.cloud.spec import ClusterSpec


def create_resources(
    api: Api,
    config: ClusterConfig,
    spec: ClusterSpec,
    caller: AwsCaller,
    public_key: str,
    sources: dict[str, str],
) -> ClusterSpec:
    """`sources` are the ranges that may reach SSH."""
    options = config.cloud
    assert options
    spec = replace(
        spec,
        key_pair=options.key_pair or _ensure_key_pair(api, spec, public_key),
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


def _ensure_key_pair(api: Api, spec: ClusterSpec, public_key: str) -> str:
    name = resource_name(spec.identity)
    if not api.call("ec2:DescribeKeyPairs", Filters=where(("key-name", name)))["KeyPairs"]:
        api.attempt(
            "ec2:ImportKeyPair",
            "InvalidKeyPair.Duplicate",
            KeyName=name,
            PublicKeyMaterial=public_key.encode(),
            TagSpecifications=[{"ResourceType": "key-pair", "Tags": cluster_tags(spec)}],
        )
    return name
