"""Each role's instance types: those that the file names, or those that have the GPUs it names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from clustertool.config.cloud import ON_DEMAND, Machines
from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.providers.aws.api import DIRECTORY_REGION, Api, AwsError, where
from clustertool.providers.aws.fleet import prices, quotas
from clustertool.providers.cloud import gpus
from clustertool.providers.cloud.gpus import GpuType
from clustertool.providers.cloud.spec import ClusterSpec, InstanceType

T = TypeVar("T")

SMALL_TYPES = ("m7i.large", "m6i.large", "m5.large")
SMALL_ARM_TYPES = ("m7g.large", "m6g.large")
# EC2 has no filter for GPUs, and all its types take a dozen pages.
_GPU_CLASSES = ("g*", "p*")


def find_types(
    api: Api, config: ClusterConfig, zones: set[str], count: int, running: ClusterSpec | None = None
) -> dict[str, tuple[InstanceType, ...]]:
    """Each role's. A role that names none follows the other's architecture, as one image must."""
    search, master = _TypeSearch(api, config, zones, running), config.master.machines
    first, second = (
        ("master", "workers") if master.instance_types or master.gpus else ("workers", "master")
    )
    nodes = {"master": 1, "workers": max(count, config.worker_count)}
    named = search.find(first, SMALL_TYPES, nodes[first])
    small = SMALL_ARM_TYPES if all(kind.architecture == "arm64" for kind in named) else SMALL_TYPES
    return {first: named, second: search.find(second, small, nodes[second])}


def gpu_catalogue(api: Api) -> list[GpuType]:
    """Of that region."""
    filters = where(("instance-type", _GPU_CLASSES))
    found = api.all("ec2:DescribeInstanceTypes", "InstanceTypes", Filters=filters)
    return [kind for one in found if (kind := read_gpu_type(one))]


def read_gpu_type(described: dict[str, Any]) -> GpuType | None:
    """None for a slice of a GPU, which has the whole one's name, and for what needs a booking."""
    devices = described.get("GpuInfo", {}).get("Gpus", ())
    if len(devices) != 1 or ON_DEMAND not in described["SupportedUsageClasses"]:
        return None
    (device,) = devices
    if not device.get("Count") or device.get("GpuPartitionSize", 1) < 1:
        return None
    return GpuType(
        name=described["InstanceType"],
        maker=device["Manufacturer"],
        gpu=device["Name"],
        count=device["Count"],
        gpu_mib=device["MemoryInfo"]["SizeInMiB"],
        vcpus=described["VCpuInfo"]["DefaultVCpus"],
        host_mib=described["MemoryInfo"]["SizeInMiB"],
    )


class _TypeSearch:
    def __init__(
        self, api: Api, config: ClusterConfig, zones: set[str], running: ClusterSpec | None
    ) -> None:
        assert config.cloud
        self._api, self._config, self._zones, self._running = api, config, zones, running
        self._regions = config.cloud.regions
        self._allowed_vcpus = functools.cache(lambda quota: quotas.allowed_vcpus(api, quota))

    def find(self, role: str, default: tuple[str, ...], nodes: int) -> tuple[InstanceType, ...]:
        machines: Machines = getattr(self._config, role).machines
        if machines.gpus:
            return self._with_gpus(role, machines, nodes)
        names = machines.instance_types or default
        offered = _offerings(self._api, names)
        for name in (name for name in machines.instance_types if name not in offered):
            if not any(self._elsewhere(self._regions, functools.partial(_offerings, names=[name]))):
                raise InputError(
                    f"`{role}.instance_types`: {self._api.region} has no `{name}`. "
                    "Check its spelling, remove it, or choose another region."
                )
        if not (kinds := self._describe(names, offered)):
            raise InputError(
                f"`{role}.instance_types`: none of {', '.join(names)} is offered in "
                f"{', '.join(sorted(self._zones))}. Name other types, zones or subnets."
            )
        return tuple(kinds)

    def _with_gpus(self, role: str, machines: Machines, nodes: int) -> tuple[InstanceType, ...]:
        catalogue = gpu_catalogue(self._api)
        self._check_known(role, machines, catalogue)

        def fits_quota(kind: InstanceType) -> bool:
            allowed = (self._allowed_vcpus(quotas.quota_of(kind.name, m)) for m in machines.markets)
            return all(vcpus is None or vcpus >= nodes * kind.vcpus for vcpus in allowed)

        # A price or a quota that has changed is no reason to replace the nodes that run.
        was = getattr(self._running, role) if self._running else None
        in_use = {k.name for k in was.types} if was and was.machines.gpus == machines.gpus else ()
        picked: list[InstanceType] = []
        for names in filter(None, (gpus.sizes_for(one, catalogue) for one in machines.gpus)):
            sizes = self._describe(names, _offerings(self._api, names))
            picked += [
                *gpus.worth_renting(sizes, fits_quota),
                *(k for k in sizes if k.name in in_use),
            ]
        if not picked:
            raise InputError(
                f"`{role}.gpu`: no {' or '.join(map(str, machines.gpus))} is offered in "
                f"{', '.join(sorted(self._zones))}. Name other GPUs, zones or regions. "
                f"{self._api.region} has: {gpus.listing(catalogue)}."
            )
        return tuple(dict.fromkeys(picked))

    def _check_known(self, role: str, machines: Machines, catalogue: list[GpuType]) -> None:
        """A GPU that only other regions have is passed over, but a mistake is not."""
        known = list(catalogue)
        others = self._elsewhere([*self._regions, DIRECTORY_REGION], gpu_catalogue)
        for request in machines.gpus:
            while not gpus.sizes_for(request, known):
                if (more := next(others, None)) is None:
                    raise InputError(f"`{role}.gpu`: {gpus.why_unknown(request, known)}")
                known += more

    def _elsewhere(self, regions: Sequence[str], ask: Callable[[Api], T]) -> Iterator[T]:
        """What each of the other regions answers, if it does."""
        for region in dict.fromkeys(regions):
            if region != self._api.region:
                with contextlib.suppress(AwsError):
                    yield ask(self._api.in_region(region))

    def _describe(self, names: Sequence[str], offered: dict[str, set[str]]) -> list[InstanceType]:
        """Those that are offered in our zones, in the same order."""
        api, zones = self._api, self._zones
        if not (usable := [name for name in names if offered.get(name, set()) & zones]):
            return []
        found = api.all("ec2:DescribeInstanceTypes", "InstanceTypes", InstanceTypes=usable)
        with ThreadPoolExecutor(4) as threads:
            listed = threads.map(functools.partial(prices.on_demand_price, api), usable)
            usd = dict(zip(usable, listed, strict=True))
        kinds = [
            _read_type(one, offered[one["InstanceType"]] & zones, usd[one["InstanceType"]])
            for one in found
        ]
        return sorted(kinds, key=lambda kind: usable.index(kind.name))


def _read_type(described: dict[str, Any], zones: set[str], usd: float | None) -> InstanceType:
    devices = described.get("GpuInfo", {}).get("Gpus", ())
    is_arm = "arm64" in described["ProcessorInfo"]["SupportedArchitectures"]
    return InstanceType(
        name=described["InstanceType"],
        architecture="arm64" if is_arm else "x86_64",
        vcpus=described["VCpuInfo"]["DefaultVCpus"],
        gpus=sum(device.get("Count") or 1 for device in devices),
        zones=tuple(sorted(zones)),
        on_demand_usd=usd,
        gpu=", ".join(map(_device_name, devices)),
    )


def _device_name(device: dict[str, Any]) -> str:
    share = device.get("GpuPartitionSize", 1)
    return f"{device['Name']} ({share:.1%} of one)" if share < 1 else str(device["Name"])


def _offerings(api: Api, names: Sequence[str]) -> dict[str, set[str]]:
    """The zones of each."""
    offered: dict[str, set[str]] = {}
    for offering in api.all(
        "ec2:DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=where(("instance-type", names)),
    ):
        offered.setdefault(offering["InstanceType"], set()).add(offering["Location"])
    return offered
