"""Look up all that a cluster file names in AWS. Nothing is created."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.providers.aws.api import Api, where
from clustertool.providers.aws.fleet import prices
from clustertool.providers.aws.resources import efs
from clustertool.providers.aws.resources.images import find_images
from clustertool.providers.aws.resources.roles import policy_arn
from clustertool.providers.aws.resources.subnets import find_subnets
from clustertool.providers.cloud.spec import ClusterIdentity, ClusterSpec, InstanceType, RoleSpec
from clustertool.providers.cloud.tags import ORIGIN
from clustertool.store.origin import origin_of

SMALL_TYPES = ("m7i.large", "m6i.large", "m5.large")
SMALL_ARM_TYPES = ("m7g.large", "m6g.large")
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
    types = find_types(api, config, {subnet.zone for subnet in subnets})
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


def find_types(
    api: Api, config: ClusterConfig, zones: set[str]
) -> dict[str, tuple[InstanceType, ...]]:
    """Each role's. A role that names none follows the other's architecture, as one image must."""
    first, second = (
        ("master", "workers") if config.master.machines.instance_types else ("workers", "master")
    )
    named = _find_types(api, config, first, SMALL_TYPES, zones)
    small = SMALL_ARM_TYPES if all(kind.architecture == "arm64" for kind in named) else SMALL_TYPES
    return {first: named, second: _find_types(api, config, second, small, zones)}


def _find_types(
    api: Api, config: ClusterConfig, role: str, default: tuple[str, ...], zones: set[str]
) -> tuple[InstanceType, ...]:
    machines = getattr(config, role).machines
    names = machines.instance_types or default
    offered: dict[str, set[str]] = {}
    for offering in api.all(
        "ec2:DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=where(("instance-type", names)),
    ):
        offered.setdefault(offering["InstanceType"], set()).add(offering["Location"])
    for name in machines.instance_types:
        if name not in offered:
            raise InputError(
                f"`{role}.instance_types`: {api.region} has no `{name}`. "
                "Check its spelling, remove it, or choose another region."
            )
    usable = [name for name in names if offered.get(name, set()) & zones]
    if not usable:
        raise InputError(
            f"`{role}.instance_types`: none of {', '.join(names)} is offered in "
            f"{', '.join(sorted(zones))}. Name other types, zones or subnets."
        )
    found = api.all("ec2:DescribeInstanceTypes", "InstanceTypes", InstanceTypes=usable)
    kinds = [
        InstanceType(
            name=one["InstanceType"],
            architecture="arm64"
            if "arm64" in one["ProcessorInfo"]["SupportedArchitectures"]
            else "x86_64",
            vcpus=one["VCpuInfo"]["DefaultVCpus"],
            gpus=sum(gpu.get("Count") or 1 for gpu in one.get("GpuInfo", {}).get("Gpus", ())),
            zones=tuple(sorted(offered[one["InstanceType"]] & zones)),
            on_demand_usd=None,
        )
        for one in sorted(found, key=lambda one: usable.index(one["InstanceType"]))
    ]
    with ThreadPoolExecutor(4) as threads:
        listed = threads.map(lambda kind: prices.on_demand_price(api, kind.name), kinds)
        return tuple(replace(k, on_demand_usd=usd) for k, usd in zip(kinds, listed, strict=True))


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
