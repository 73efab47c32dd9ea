"""Look up all that a cluster file names in AWS. Nothing is created."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.providers.aws.api import Api, where
from clustertool.providers.aws.fleet import prices
from clustertool.providers.aws.fleet.instance_types import find_types
from clustertool.providers.aws.resources import efs
from clustertool.providers.aws.resources.images import find_images
from clustertool.providers.aws.resources.roles import policy_arn
from clustertool.providers.aws.resources.subnets import find_subnets
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec, RoleSpec
from clustertool.providers.cloud.tags import ORIGIN
from clustertool.store.origin import origin_of

DISK_GB = 100
SPARE_DISK_GB = 30


def resolve(
    api: Api,
    config: ClusterConfig,
    identity: ClusterIdentity,
    count: int,
    running: ClusterSpec | None,
) -> ClusterSpec:
    options = config.cloud
    assert options
    vpc, subnets = find_subnets(api, options)
    _check_named(api, config, vpc)
    if config.file_system and config.file_system != "create":
        zones = efs.zones_served(api, config.file_system, vpc)
        subnets = [subnet for subnet in subnets if subnet.zone in (zones or [subnet.zone])]
        if not subnets:
            raise InputError(
                f"`shared.efs`: {config.file_system} has mount targets only in {', '.join(zones)}. "
                "Name `aws.subnets` or `aws.zones` there."
            )
    types = find_types(api, config, {subnet.zone for subnet in subnets}, count, running)
    architectures = {kind.architecture for kinds in types.values() for kind in kinds}
    pinned = running.images if running and running.image == options.image else {}
    images, user = find_images(api, options.image, architectures, pinned)
    user = config.ssh.user or user
    if not user:
        raise InputError(f"The login user of {options.image} is not known. Set `ssh.user`.")
    is_ours = config.file_system == "create"
    is_elastic = is_ours or bool(
        config.file_system and efs.bills_for_traffic(api, config.file_system)
    )
    least_gb = max(image.size_gb for image in images.values())

    def shape(role: str) -> RoleSpec:
        machines = getattr(config, role).machines
        if machines.disk_gb is not None and machines.disk_gb < least_gb:
            raise InputError(
                f"`{role}.disk_gb` is {machines.disk_gb}, but the image needs {least_gb}. Raise it."
            )
        disk_gb = machines.disk_gb or max(DISK_GB, least_gb + SPARE_DISK_GB)
        return RoleSpec(machines, types[role], disk_gb)

    return ClusterSpec(
        region=api.region,
        identity=identity,
        tags=options.tags | {ORIGIN: origin_of(config).digest},
        network=vpc,
        subnets=tuple(subnets),
        image=options.image,
        images=images,
        user=user,
        master=shape("master"),
        workers=shape("workers"),
        count=count,
        disk_usd_per_gb_month=prices.disk_price(api),
        limits=config.limits,
        boot_s=config.timeouts.launch_s,
        tariff=prices.tariff(api, pays_for_traffic=is_elastic, pays_for_storage=is_ours),
    )


def _check_named(api: Api, config: ClusterConfig, vpc: str) -> None:
    options = config.cloud
    assert options
    if options.key_pair:
        named = where(("key-name", options.key_pair))
        if not api.call("ec2:DescribeKeyPairs", Filters=named)["KeyPairs"]:
            raise InputError(f"`aws.key_pair`: there is no `{options.key_pair}` in {api.region}.")
    if options.security_groups:
        named = where(("group-id", options.security_groups), ("vpc-id", vpc))
        found = api.all("ec2:DescribeSecurityGroups", "SecurityGroups", Filters=named)
        for group in sorted(set(options.security_groups) - {one["GroupId"] for one in found}):
            raise InputError(f"`aws.security_groups`: there is no {group} in {vpc}.")
    for arn in (policy_arn(name, api.partition) for name in options.policies):
        if not api.attempt("iam:GetPolicy", "NoSuchEntity|InvalidInput", PolicyArn=arn):
            raise InputError(
                f"`aws.policies`: there is no policy {arn}. One of your own needs its full ARN."
            )
    for key in ("instance_profile", "worker_instance_profile"):
        name = getattr(options, key)
        if name and not api.attempt(
            "iam:GetInstanceProfile", "NoSuchEntity", InstanceProfileName=name.rpartition("/")[2]
        ):
            raise InputError(f"`aws.{key}`: there is no instance profile `{name}`.")
