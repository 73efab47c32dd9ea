"""How many of the wanted instances the cloud's vCPU quotas allow."""

from __future__ import annotations

import math

from clustertool.providers.cloud.base import Cloud, CloudRules, Quota, Shortfall
from clustertool.providers.cloud.spec import ClusterSpec, InstanceType


def room_for(cloud: Cloud, spec: ClusterSpec, role: str) -> float:
    """How many of that role. A quota that is not known is no limit."""
    room = 0.0
    for quota, (kind, _) in _smallest(cloud, spec, role).items():
        vcpus = cloud.allowed_vcpus(quota)
        room += math.inf if vcpus is None else nodes_within(cloud, spec, role, quota, vcpus, kind)
    return room


def nodes_within(
    cloud: Cloud, spec: ClusterSpec, role: str, quota: Quota, vcpus: float, kind: InstanceType
) -> int:
    taken = _taken_by_master(cloud, spec, quota) if role == "worker" else 0
    return int(max(0, vcpus - taken) // kind.vcpus)


def quota_shortfall(cloud: Cloud, spec: ClusterSpec, role: str) -> Shortfall | None:
    wanted = spec.count if role == "worker" else 1
    if not wanted or (room := room_for(cloud, spec, role)) >= wanted:
        return None
    quota, (_, market) = next(iter(_smallest(cloud, spec, role).items()))
    advice = cloud.quota_advice(quota, vcpus_wanted(cloud, spec, quota, market))
    start = f"At most {room:g} of the {wanted} workers" if room else f"No {role}"
    return Shortfall(f"{start} can start: {advice}", is_total=not room)


def vcpus_wanted(cloud: CloudRules, spec: ClusterSpec, quota: Quota, market: str) -> int:
    """Enough for the whole cluster, if both roles draw on this quota."""

    def most(role: str) -> int:
        shape = spec.shape(role)
        kinds = [k for k in shape.types if cloud.quota_of(k.name, market) == quota]
        return max(k.vcpus for k in kinds) if kinds and market in shape.machines.markets else 0

    return most("master") + spec.count * most("worker")


def _smallest(cloud: Cloud, spec: ClusterSpec, role: str) -> dict[Quota, tuple[InstanceType, str]]:
    """The smallest type that draws on each quota, with its market."""
    shape = spec.shape(role)
    return {
        cloud.quota_of(kind.name, market): (kind, market)
        for kind in sorted(shape.types, key=lambda kind: -kind.vcpus)
        for market in shape.machines.markets
    }


def _taken_by_master(cloud: Cloud, spec: ClusterSpec, quota: Quota) -> int:
    """The least that it takes of this quota, in the market that it tries first."""
    market = spec.master.machines.markets[0]
    return min(k.vcpus * (cloud.quota_of(k.name, market) == quota) for k in spec.master.types)
