"""What is known of a GPU, whoever made it."""

from __future__ import annotations

from typing import NamedTuple

NVIDIA, MIG, AMD, INTEGRATED = "nvidia", "mig", "amd", "integrated"


class Gpu(NamedTuple):
    number: int
    uuid: str
    name: str
    used_mib: int | None
    total_mib: int | None
    use_percent: int | None
    kind: str = NVIDIA


class GpuProcess(NamedTuple):
    gpu: int
    pid: int  # in a container, it may be the host's
    name: str
    used_mib: int | None = None


class Desktop(NamedTuple):
    has_display: bool
    graphics_mib: int
