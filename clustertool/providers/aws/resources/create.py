"""Make or reuse what the instances need. Each step is safe to interrupt and to repeat."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.providers.aws.api import Api, where
from clustertool.providers.aws.resources import efs, security_groups
from clustertool.providers.aws.resources.roles import ensure_profiles
from clustertool.providers.aws.resources.tags import Caller
from clustertool.providers.cloud.keys import Keys
from clustertool.providers.cloud.spec import Site


def lay_groundwork(
    api: Api, config: ClusterConfig, site: Site, caller: Caller, keys: Keys, sources: dict[str, str]
) -> Site:
    """`sources` are the ranges that may reach SSH."""
    options = config.aws
    assert options
    site = replace(
        site,
        key_pair=options.key_pair or _ensure_key_pair(api, site, keys),
        groups=options.security_groups
        or (security_groups.ensure_cluster_group(api, site, sources),),
    )
    master, workers = ensure_profiles(api, config, site, caller)
    site = replace(
        site,
        master=replace(site.master, profile=master),
        workers=replace(site.workers, profile=workers),
    )
    if config.nfs:
        return replace(site, exports={subnet.zone: config.nfs for subnet in site.subnets})
    named = config.efs if config.efs != "create" else None
    site = replace(site, file_system=named or efs.ensure_file_system(api, site))
    return replace(site, exports=efs.ensure_mount_targets(api, site))


def _ensure_key_pair(api: Api, site: Site, keys: Keys) -> str:
    name = site.identity.resource()
    if not api.call("ec2:DescribeKeyPairs", Filters=where(("key-name", name)))["KeyPairs"]:
        api.attempt(
            "ec2:ImportKeyPair",
            "InvalidKeyPair.Duplicate",
            KeyName=name,
            PublicKeyMaterial=keys.public.encode(),
            TagSpecifications=[{"ResourceType": "key-pair", "Tags": site.identity.tags(site.tags)}],
        )
    return name
