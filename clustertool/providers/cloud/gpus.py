"""From the GPUs that a file asks for to the instance types that have them. No I/O.

Sizes with the same GPUs differ in their CPUs and memory, and in price by up to five times. So the
smallest sound one is taken, and the next only where it costs little more.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from clustertool.config.gpus import GpuRequest
from clustertool.errors import nearest
from clustertool.providers.cloud.spec import InstanceType

HOST_GIB_A_GPU = 16  # with less, loading a model that fills the GPU can run the host out of memory
MOST_SURCHARGE = 1.5  # of a larger size over the smallest, by their on-demand prices


class GpuType(Struct, frozen=True):
    """An instance type whose GPUs are whole ones."""

    name: str
    maker: str
    gpu: str
    count: int
    gpu_mib: int
    vcpus: int
    host_mib: int


def sizes_for(request: GpuRequest, catalogue: Iterable[GpuType]) -> list[str]:
    """The smallest types with just those GPUs, and those up to twice as large. Smallest first."""
    fitting = [one for one in _named(request.name, catalogue) if one.count == request.count]
    roomy = [one for one in fitting if one.host_mib >= one.count * HOST_GIB_A_GPU * 1024]
    ordered = sorted(roomy or fitting, key=lambda one: (one.vcpus, one.gpu_mib, one.name))
    return [one.name for one in ordered if one.vcpus <= 2 * ordered[0].vcpus]


def worth_renting(
    sizes: Sequence[InstanceType], fits_quota: Callable[[InstanceType], bool]
) -> list[InstanceType]:
    """Of one GPU's `sizes`, smallest first. Each further one is another chance of capacity.

    A larger one must not use up a quota in which all the nodes would fit at the smallest size.
    """
    if not sizes:
        return []
    first, *rest = sizes
    ceiling = (first.on_demand_usd or 0) * MOST_SURCHARGE
    cheap = [one for one in rest if one.on_demand_usd and one.on_demand_usd <= ceiling]
    return [first, *(one for one in cheap if one.vcpus == first.vcpus or fits_quota(one))]


def why_unknown(request: GpuRequest, catalogue: Sequence[GpuType]) -> str:
    """For one that `sizes_for` finds nothing for."""
    if counts := sorted({one.count for one in _named(request.name, catalogue)}):
        forms = " or ".join(f"`{GpuRequest(request.name, count)}`" for count in counts)
        return (
            f"no instance has exactly {request.count} {request.name}. "
            f"Each is rented whole, so say how many it is to have: {forms}. "
            "`workers.count` counts instances, not GPUs."
        )
    near = nearest(request.name, sorted({one.gpu.upper() for one in catalogue}))
    guess = f" Did you mean `{near}`?" if near else ""
    return f"there is no GPU `{request.name}`.{guess} There are: {listing(catalogue)}."


def listing(catalogue: Sequence[GpuType]) -> str:
    """Each GPU as a file would ask for the fewest of it."""
    fewest: dict[str, int] = {}
    for one in sorted(catalogue, key=lambda one: -one.count):
        has_variants = any(o.gpu == one.gpu and o.gpu_mib != one.gpu_mib for o in catalogue)
        fewest[f"{one.gpu}-{round(one.gpu_mib / 1024)}GB" if has_variants else one.gpu] = one.count
    return ", ".join(str(GpuRequest(*pair)) for pair in sorted(fewest.items())) or "none"


def _named(name: str, catalogue: Iterable[GpuType]) -> list[GpuType]:
    return [one for one in catalogue if _key(name) in _spellings(one)]


def _spellings(one: GpuType) -> set[str]:
    """With or without its maker and its memory, which is sold in either kind of gigabyte."""
    gigabytes = (round(one.gpu_mib / 1024), round(one.gpu_mib * 2**20 / 1e9))
    return {
        _key(f"{maker}{one.gpu}{memory}")
        for maker in ("", one.maker)
        for memory in ("", *(f"{size}GB" for size in gigabytes))
    }


def _key(name: str) -> str:
    """Without the words that only some of NVIDIA, its driver and the cloud use for one GPU."""
    return re.sub(r"TESLA|SERVER|[^A-Z0-9]", "", name.upper())
