"""Who uses a GPU, where the driver does not say. No I/O.

In a container the driver lists the host's pids, or only the container's processes, or none.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ..processes.ownership import Observer, is_tool, origin_of
from ..processes.table import Process, Table
from ..scope import GPUS, VISIBLE_GPUS
from .model import Desktop, Gpu, GpuProcess

RESERVE_MIB, RESERVE_SHARE = 1024, 0.03  # the driver's own, whichever is more
VIRTUAL_RESERVE_SHARE = 0.1
DISPLAY_MIB = 4096  # for a desktop whose programs are not listed
CONTEXT_MIB = 128  # no program computes with less
BUSY_PERCENT = 50
_VIRTUAL = re.compile(r"^GRID |-\d+[ABCQ]$")


class AssumedUse(NamedTuple):
    """What is taken for our trials', since they were given the GPU and are not listed on it."""

    attempts: dict[int, list[str]]  # by GPU
    users: list[GpuProcess]


def given_gpus(process: Process) -> set[int]:
    listed = process.marks.get(GPUS, process.marks.get(VISIBLE_GPUS, ""))
    return {int(number) for number in listed.split(",") if number.isdigit()}


def assume_use(
    table: Table, users: list[GpuProcess], observer: Observer, live: set[str]
) -> AssumedUse:
    families: dict[str, list[Process]] = {}
    for process in table.values():
        origin = origin_of(process, table)
        if origin.owner == observer.owner and origin.attempt in live and not is_tool(process):
            families.setdefault(origin.attempt, []).append(process)
    listed = {(user.gpu, user.pid) for user in users}
    attempts: dict[int, list[str]] = {}
    room: dict[int, int] = {}
    for attempt, family in sorted(families.items()):
        for gpu in {gpu for process in family for gpu in given_gpus(process)}:
            if not any((gpu, process.pid) in listed for process in family):
                attempts.setdefault(gpu, []).append(attempt)
                room[gpu] = room.get(gpu, 0) + max(1, sum(_may_compute(p, table) for p in family))
    ours = []
    for user in users:
        if user.pid not in table and room.get(user.gpu):
            room[user.gpu] -= 1
            ours.append(user)
    return AssumedUse(attempts, ours)


def unexplained_use(
    gpu: Gpu, users: list[GpuProcess], desktop: Desktop | None = None, cache_mib: int = 0
) -> str:
    """What is in use beyond its listed processes, its driver, a desktop and cached files."""
    listed = [user.used_mib for user in users if user.gpu == gpu.number]
    if None in listed:
        return ""
    total = gpu.total_mib or 0
    share = VIRTUAL_RESERVE_SHARE if _VIRTUAL.search(gpu.name) else RESERVE_SHARE
    drawn = desktop.graphics_mib + DISPLAY_MIB * desktop.has_display if desktop else 0
    allowed = max(RESERVE_MIB, share * total) + min(drawn, total / 2) + cache_mib
    rest = None if gpu.used_mib is None else gpu.used_mib - sum(filter(None, listed))
    # An idle GPU can show a high load while nvidia-smi wakes it, but then it has no memory in use.
    may_compute = not (listed or drawn) and (rest is None or rest >= CONTEXT_MIB)
    is_busy = may_compute and (gpu.use_percent or 0) >= BUSY_PERCENT
    if not is_busy and (rest or 0) <= allowed:
        return ""
    signs = [f"{rest / 1024:.1f} GiB in use"] if rest else []
    signs += [f"{gpu.use_percent}% busy"] * is_busy
    return f"no listed process, but {' and '.join(signs)}"


def _may_compute(process: Process, table: Table) -> bool:
    """A fork, such as a data loader's worker, cannot use its parent's GPU."""
    parent = table.get(process.parent)
    return process.is_python and not (parent and parent.argv == process.argv)
