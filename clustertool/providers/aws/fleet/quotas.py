"""EC2's vCPU quotas: one for each class of instance types and each market, in each region."""

from __future__ import annotations

import re

from clustertool.config.cloud import SPOT
from clustertool.providers.aws.api import Api, AwsError
from clustertool.providers.cloud.base import Quota

# A class's name and its quotas' codes (spot, on-demand), by the letters that start a type's name.
_G = ("G and VT", "L-3819A6DF", "L-DB2E81BA")
_CLASSES = {
    "g": _G,
    "gr": _G,
    "vt": _G,
    "p": ("P", "L-7212CCBC", "L-417A185B"),
    "f": ("F", "L-88CF9481", "L-74FC7D96"),
    "x": ("X", "L-E3A00192", "L-7295265B"),
    "dl": ("DL", "L-85EED4F7", "L-6E869C2A"),
    "inf": ("Inf", "L-B5D1601B", "L-1945791B"),
    "trn": ("Trn", "L-6B0D517C", "L-2C3B7624"),
    "hpc": ("HPC", "", "L-F7808C92"),
    "u": ("High Memory", "", "L-43DA4232"),
}
_STANDARD = ("Standard (A, C, D, H, I, M, R, T, Z)", "L-34B43A08", "L-1216C47A")


def advice(quota: Quota, region: str, vcpus: int) -> str:
    new = "" if "Standard" in quota.name else " New accounts have 0."
    return (
        f'the quota "{quota.name}" ({quota.code}) in {region} is too low.{new} To raise it:\n'
        f"aws service-quotas request-service-quota-increase --region {region} "
        f"--service-code ec2 --quota-code {quota.code} --desired-value {vcpus}"
    )


def quota_of(instance_type: str, market: str) -> Quota:
    name, spot, on_demand = _CLASSES.get(re.split("[^a-z]", instance_type)[0], _STANDARD)
    if market == SPOT:
        return Quota(f"All {name} Spot Instance Requests", spot)
    return Quota(f"Running On-Demand {name} instances", on_demand)


def allowed_vcpus(api: Api, quota: Quota) -> float | None:
    """None if AWS will not say."""
    try:
        reply = api.call("servicequotas:GetServiceQuota", ServiceCode="ec2", QuotaCode=quota.code)
    except AwsError:
        return None
    return float(reply["Quota"]["Value"])
