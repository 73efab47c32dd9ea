"""The subnets that the cluster may use."""

from __future__ import annotations

from typing import Any

from clustertool.config.cloud import CloudOptions
from clustertool.errors import InputError, suggest
from clustertool.providers.aws.api import Api, where
from clustertool.providers.cloud.spec import Subnet


def find_subnets(api: Api, options: CloudOptions) -> tuple[str, list[Subnet]]:
    """The VPC's id, and its subnets."""
    found = _named(api, options.subnets) if options.subnets else _default(api)
    vpcs = sorted({subnet["VpcId"] for subnet in found})
    if len(vpcs) > 1:
        raise InputError(f"`aws.subnets` lie in {' and '.join(vpcs)}. Name those of one VPC.")
    zones = sorted({subnet["AvailabilityZone"] for subnet in found})
    named = options.zones_in(api.region)
    for zone in named:
        if zone not in zones:
            raise InputError(f"`aws.zones`: no subnet is in `{zone}`. {suggest(zone, zones)}")
    gateways = gateways_of(api, vpcs[0], [subnet["SubnetId"] for subnet in found])
    subnets = [
        Subnet(
            subnet["SubnetId"],
            subnet["AvailabilityZone"],
            gateway.startswith("igw-") if gateway else subnet.get("MapPublicIpOnLaunch", False),
        )
        for subnet, gateway in zip(found, gateways, strict=True)
        if subnet["AvailabilityZone"] in (named or zones)
    ]
    private = [subnet.id for subnet in subnets if not subnet.public]
    if private and not options.bastion:
        raise InputError(
            f"{private[0]} has no route to an internet gateway, so its instances cannot be reached "
            "from here. Name a host that reaches them under `aws.bastion`, or public `aws.subnets`."
        )
    return vpcs[0], sorted(subnets, key=lambda subnet: (subnet.zone, subnet.id))


def gateways_of(api: Api, vpc: str, subnets: list[str]) -> list[str]:
    """Where each subnet's traffic to the world goes; empty if it has no way out."""
    tables = api.all("ec2:DescribeRouteTables", "RouteTables", Filters=where(("vpc-id", vpc)))
    ways: dict[str, str] = {}
    for table in tables:
        routes = [
            route
            for route in table["Routes"]
            if route.get("DestinationCidrBlock") == "0.0.0.0/0"
            and route.get("State") != "blackhole"
        ]
        way = routes[0].get("GatewayId") or routes[0].get("NatGatewayId", "other") if routes else ""
        for association in table.get("Associations", ()):
            ways["main" if association.get("Main") else association.get("SubnetId", "")] = way
    return [ways.get(subnet, ways.get("main", "")) for subnet in subnets]


def ranges_of(api: Api, vpc: str) -> list[str]:
    (described,) = api.all("ec2:DescribeVpcs", "Vpcs", VpcIds=[vpc])
    more = (one["CidrBlock"] for one in described.get("CidrBlockAssociationSet", ()))
    return sorted({described["CidrBlock"], *more})


def _named(api: Api, ids: tuple[str, ...]) -> list[dict[str, Any]]:
    found = api.all("ec2:DescribeSubnets", "Subnets", Filters=where(("subnet-id", ids)))
    for missing in sorted(set(ids) - {subnet["SubnetId"] for subnet in found}):
        raise InputError(f"`aws.subnets`: there is no {missing} in {api.region}.")
    return found


def _default(api: Api) -> list[dict[str, Any]]:
    found = api.all("ec2:DescribeSubnets", "Subnets", Filters=where(("default-for-az", "true")))
    # Local Zones have default subnets too, but no EFS.
    found = [subnet for subnet in found if subnet["AvailabilityZone"][:-1] == api.region]
    if not found:
        raise InputError(
            f"Your account has no default VPC in {api.region}. Name `aws.subnets`, or make one: "
            f"aws ec2 create-default-vpc --region {api.region}"
        )
    return found
