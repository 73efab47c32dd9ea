"""AWS's own prices, in US dollars. One that cannot be had is None, or is left out."""

from __future__ import annotations

import json
from collections.abc import Collection
from datetime import datetime, timezone
from typing import Any

from clustertool.providers.aws.api import Api, AwsError
from clustertool.providers.cloud.fleet.offers import SpotPrices
from clustertool.providers.cloud.master.budget.traffic import Tariff


def spot_prices(api: Api, types: Collection[str]) -> SpotPrices:
    if not types:
        return {}
    try:
        rows = api.all(
            "ec2:DescribeSpotPriceHistory",
            "SpotPriceHistory",
            InstanceTypes=sorted(types),
            ProductDescriptions=["Linux/UNIX"],
            StartTime=datetime.now(timezone.utc),  # this includes the price in force
        )
    except AwsError:
        return {}
    return {
        (row["InstanceType"], row["AvailabilityZone"]): float(row["SpotPrice"])
        for row in sorted(rows, key=lambda row: row["Timestamp"])
        if float(row["SpotPrice"]) > 0
    }


def on_demand_price(api: Api, instance_type: str) -> float | None:
    return _listed_price(
        api,
        instanceType=instance_type,
        operatingSystem="Linux",
        tenancy="Shared",
        preInstalledSw="NA",
        capacitystatus="Used",
    )


def disk_price(api: Api) -> float | None:
    """For a gigabyte of gp3 and a month."""
    return _listed_price(api, productFamily="Storage", volumeApiName="gp3")


def tariff(api: Api, pays_for_traffic: bool, pays_for_storage: bool) -> Tariff:
    """Those flags are about EFS. A price that AWS does not give is assumed, and errs high."""
    efs = _products(api, "AmazonEFS", regionCode=api.region) if pays_for_traffic else []

    def transfer(kind: str) -> float | None:
        rows = _products(api, "AWSDataTransfer", fromRegionCode=api.region, transferType=kind)
        ends = ("DataTransfer-Regional-Bytes", "DataTransfer-Out-Bytes")
        return _highest([row for row in rows if _is_for(row, *ends)])

    def elastic(access: str) -> float | None:
        rows = [row for row in efs if _is_for(row, "ETDataAccess-Bytes")]
        return _highest([r for r in rows if _attributes(r).get("accessType") == access])

    found = {
        "efs_read": elastic("Read") if pays_for_traffic else 0,
        "efs_written": elastic("Write") if pays_for_traffic else 0,
        "between_zones": transfer("IntraRegion"),
        "out": transfer("AWS Outbound"),
        "efs_month": _efs_storage_price(api) if pays_for_storage else 0,
    }
    known = {name: usd for name, usd in found.items() if usd is not None}
    return Tariff(**known, assumed=len(known) < len(found))


def _efs_storage_price(api: Api) -> float | None:
    """For a gigabyte of the Standard class and a month."""
    rows = _products(api, "AmazonEFS", regionCode=api.region, storageClass="General Purpose")
    return _highest([row for row in rows if _is_for(row, "TimedStorage-ByteHrs")])


def _listed_price(api: Api, **fields: str) -> float | None:
    return _highest(_products(api, "AmazonEC2", **fields, regionCode=api.region))


def _products(api: Api, service: str, **fields: str) -> list[dict[str, Any]]:
    filters = [{"Type": "TERM_MATCH", "Field": f, "Value": value} for f, value in fields.items()]
    try:
        rows = api.all("pricing:GetProducts", "PriceList", ServiceCode=service, Filters=filters)
    except AwsError:
        return []
    return [json.loads(row) for row in rows]


def _attributes(row: dict[str, Any]) -> dict[str, str]:
    return dict(row.get("product", {}).get("attributes", {}))


def _is_for(row: dict[str, Any], *usages: str) -> bool:
    """A usage type starts with a code for its region, except for some in us-east-1."""
    return f"-{_attributes(row).get('usagetype')}".endswith(tuple(f"-{one}" for one in usages))


def _highest(rows: list[dict[str, Any]]) -> float | None:
    prices = [
        float(dimension["pricePerUnit"].get("USD", 0))
        for row in rows
        for term in row.get("terms", {}).get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
    ]
    # Types that can be reserved in blocks have a second row, at zero. Later tiers are cheaper.
    return max(prices, default=0) or None
