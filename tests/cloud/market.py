"""What is on offer: instance types, prices and quotas."""

import json
import re
from datetime import timedelta
from functools import cache

from moto.ec2.models.instance_types import INSTANCE_TYPE_OFFERINGS, INSTANCE_TYPES

from tests.cloud.listings import filtered, now, page
from tests.cloud.network import REGIONS
from tests.cloud.wire import Refusal, handles

_STANDARD = "Standard (A, C, D, H, I, M, R, T, Z)"
QUOTAS = {
    "L-1216C47A": ("standard", "on-demand", f"Running On-Demand {_STANDARD} instances"),
    "L-34B43A08": ("standard", "spot", f"All {_STANDARD} Spot Instance Requests"),
    "L-DB2E81BA": ("g", "on-demand", "Running On-Demand G and VT instances"),
    "L-3819A6DF": ("g", "spot", "All G and VT Spot Instance Requests"),
    "L-417A185B": ("p", "on-demand", "Running On-Demand P instances"),
    "L-7212CCBC": ("p", "spot", "All P Spot Instance Requests"),
}
_ON_DEMAND = {
    "t3.micro": 0.0104,
    "t3.small": 0.0208,
    "t3.medium": 0.0416,
    "t3.large": 0.0832,
    "t4g.small": 0.0168,
    "t4g.medium": 0.0336,
    "m5.large": 0.096,
    "m6i.large": 0.096,
    "m7g.large": 0.0816,
    "c5.large": 0.085,
    "c5.xlarge": 0.17,
    "c6i.xlarge": 0.17,
    "g4dn.xlarge": 0.526,
    "g4dn.12xlarge": 3.912,
    "g5.xlarge": 1.006,
    "g5.2xlarge": 1.212,
    "g5g.xlarge": 0.42,
    "g6.xlarge": 0.8048,
    "g6.2xlarge": 0.9776,
    "p4d.24xlarge": 21.958,
}
# The first zone is not the cheapest, so that ignoring prices shows.
_SPOT_SHARE = {"a": 0.40, "b": 0.35, "c": 0.45}


def vcpus(type):
    return INSTANCE_TYPES[type]["VCpuInfo"]["DefaultVCpus"]


def family(type):
    return {"g": "g", "gr": "g", "vt": "g", "p": "p"}.get(re.match("[a-z]+", type)[0], "standard")


@cache
def _offerings(region):
    rows = INSTANCE_TYPE_OFFERINGS["availability-zone"][region]
    return {(row["InstanceType"], row["Location"]) for row in rows if row["Location"][-1] in "abc"}


def _lookup(table, type, zone, market, default):
    """The latest entry that applies; None in an entry's key stands for any.

    A region stands for each of its zones.
    """
    places = (None, zone, zone and zone[:-1])
    for key in reversed(table):
        if key[0] in (None, type) and key[2] in (None, market) and key[1] in places:
            return key, table[key]
    return None, default


class Market:
    def __init__(self):
        self.prices, self.capacity, self.withdrawn = {}, {}, set()
        self.quotas = {
            (region, family, market): 10_000
            for region in REGIONS
            for family, market, _ in QUOTAS.values()
        }

    def offers(self, type, zone):
        withdrawn = self.withdrawn & {(type, zone), (type, zone[:-1]), (type, None)}
        return (type, zone) in _offerings(zone[:-1]) and not withdrawn

    def price(self, type, zone, market):
        gpus = sum(gpu["Count"] for gpu in INSTANCE_TYPES[type].get("GpuInfo", {}).get("Gpus", []))
        usual = _ON_DEMAND.get(type, 0.048 * vcpus(type) + 0.8 * gpus)
        usual *= _SPOT_SHARE[zone[-1]] if market == "spot" else 1
        return _lookup(self.prices, type, zone, market, round(usual, 6))[1]

    def take(self, type, zone, market, least, most):
        """How many there is room for, or 0."""
        key, left = _lookup(self.capacity, type, zone, market, None)
        if left is None:
            return most
        count = min(left, most) if left >= least else 0
        self.capacity[key] -= count
        return count


@handles("ec2:DescribeInstanceTypeOfferings")
def describe_offerings(cloud, region, call):
    kind = call.params.get("LocationType", "region")
    assert kind in ("region", "availability-zone"), f"{kind} is not emulated"
    offered = {
        (type, region.name if kind == "region" else zone)
        for type, zone in _offerings(region.name)
        if cloud.market.offers(type, zone)
    }
    rows = [{"InstanceType": t, "Location": at, "key": f"{t} {at}"} for t, at in offered]
    rows = filtered(rows, call.params, {"instance-type": "InstanceType", "location": "Location"})
    rows, token = page(cloud, call, rows, "key")
    rows = [row | {"LocationType": kind} for row in rows if row.pop("key")]
    return {"InstanceTypeOfferings": rows, "NextToken": token}


@handles("ec2:DescribeInstanceTypes")
def describe_types(cloud, region, call):
    """moto answers for named ones. Its listing has the types of every region."""
    if call.params.get("InstanceTypes"):
        return None
    names = {type for type, zone in _offerings(region.name) if cloud.market.offers(type, zone)}
    rows = [INSTANCE_TYPES[name] for name in names & INSTANCE_TYPES.keys()]
    rows = filtered(rows, call.params, {"instance-type": "InstanceType"})
    rows, token = page(cloud, call, rows, "InstanceType")
    told = ("InstanceType", "SupportedUsageClasses", "VCpuInfo", "MemoryInfo", "GpuInfo")
    return {"InstanceTypes": [{k: row.get(k) for k in told} for row in rows], "NextToken": token}


@handles("ec2:DescribeSpotPriceHistory")
def describe_spot_prices(cloud, region, call):
    params = call.params
    rows = [
        {
            "InstanceType": type,
            "AvailabilityZone": zone,
            "ProductDescription": product,
            "SpotPrice": f"{price * factor:.6f}",
            "Timestamp": now() - timedelta(hours=3),
        }
        for type, zone in sorted(_offerings(region.name))
        if type in params.get("InstanceTypes", [type])
        and zone == params.get("AvailabilityZone", zone)
        and cloud.market.offers(type, zone)
        and (price := cloud.market.price(type, zone, "spot")) is not None
        for product, factor in (("Linux/UNIX", 1), ("Windows", 2))
        if product in params.get("ProductDescriptions", [product])
    ]
    paths = {
        "instance-type": "InstanceType",
        "availability-zone": "AvailabilityZone",
        "product-description": "ProductDescription",
    }
    return {"SpotPriceHistory": filtered(rows, params, paths), "NextToken": ""}


@handles("pricing:GetProducts")
def get_products(cloud, region, call):
    asked = {each["Field"]: each["Value"] for each in call.params.get("Filters", [])}
    type, products = asked.get("instanceType"), []
    if type in INSTANCE_TYPES:
        price = cloud.market.price(type, None, "on-demand")
        plain = {"instanceType": type, "productFamily": "Compute Instance", "tenancy": "Shared"}
        plain |= {"operatingSystem": "Linux", "preInstalledSw": "NA", "capacitystatus": "Used"}
        plain |= {"licenseModel": "No License required", "marketoption": "OnDemand"}
        # The rows that a careless filter would take for the right one come first.
        for difference, factor in (
            ({"capacitystatus": "AllocatedCapacityReservation"}, 0),
            ({"operatingSystem": "Windows"}, 2),
            ({"tenancy": "Dedicated"}, 1.1),
            ({"preInstalledSw": "SQL Web"}, 1.5),
            ({}, 1),
        ):
            products += [] if price is None else [(plain | difference, "Hrs", price * factor)]
    if cloud.disk_price is not None:
        gp3 = {"volumeApiName": "gp3"}
        products.append((gp3 | {"productFamily": "System Operation"}, "IOPS-Mo", 0.005))
        products.append((gp3 | {"productFamily": "Storage"}, "GB-Mo", cloud.disk_price))
    service = call.params["ServiceCode"]
    if service != "AmazonEC2":
        products = _by_the_gb(cloud.gb_prices, service)
    place = "fromRegionCode" if service == "AWSDataTransfer" else "regionCode"
    where = {place: asked.get(place, "us-east-1")}
    rows = [
        _price_row(attributes | where, unit, price)
        for attributes, unit, price in products
        if asked.items() <= (attributes | where).items()
    ]
    return {"FormatVersion": "aws_v1", "PriceList": rows[: call.params.get("MaxResults")]}


def _by_the_gb(prices, service):
    """The rows that cost $9 are those that a careless filter would take as well."""
    read, write = {"accessType": "Read"}, {"accessType": "Write"}
    rows = {
        "AmazonEFS": [
            ("ETDataAccess-Bytes", read, prices.get("efs_read")),
            ("ETDataAccess-Bytes", write, prices.get("efs_written")),
            ("ArchiveDataAccess-Bytes", read, 9),
            ("TimedStorage-ByteHrs", {"storageClass": "General Purpose"}, prices.get("efs_month")),
            ("IATimedStorage-ByteHrs", {"storageClass": "Infrequent Access"}, 9),
        ],
        "AWSDataTransfer": [
            ("DataTransfer-Regional-Bytes", {"transferType": "IntraRegion"}, prices.get("zones")),
            ("DataTransfer-Out-Bytes", {"transferType": "AWS Outbound"}, prices.get("out")),
            ("EU-AWS-Out-Bytes", {"transferType": "InterRegion Outbound"}, 9),
        ],
    }
    return [
        ({"productFamily": "Storage", "usagetype": f"USW2-{usage}", **more}, "GB", price)
        for usage, more, price in rows.get(service, [])
        if price is not None
    ]


def _price_row(attributes, unit, price):
    dimension = {"unit": unit, "pricePerUnit": {"USD": f"{price:.10f}"}}
    term = {"priceDimensions": {"SKU.JRTCKXETXF.6YS6EN2CT7": dimension}}
    product = {"productFamily": attributes.pop("productFamily"), "attributes": attributes}
    return json.dumps({"product": product, "terms": {"OnDemand": {"SKU.JRTCKXETXF": term}}})


@handles("service-quotas:GetServiceQuota", "service-quotas:GetAWSDefaultServiceQuota")
def get_quota(cloud, region, call):
    code = call.params["QuotaCode"]
    if call.params["ServiceCode"] != "ec2" or code not in QUOTAS:
        raise Refusal("NoSuchResourceException", "The specified quota does not exist.")
    family, market, name = QUOTAS[code]
    default = 5 if family == "standard" else 0
    value = default if "Default" in call.name else cloud.market.quotas[region.name, family, market]
    quota = {"ServiceCode": "ec2", "QuotaCode": code, "QuotaName": name, "Value": float(value)}
    return {"Quota": quota | {"Unit": "None", "Adjustable": True}}
