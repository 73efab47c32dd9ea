"""GPUs and their compute processes. NVIDIA's come from nvidia-smi."""

from __future__ import annotations

import contextlib
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from .amd import read_amd_desktops, read_amd_gpus
from .model import AMD, MIG, NVIDIA, Desktop, Gpu
from .model import GpuProcess as GpuProcess

GPU_QUERY = "--query-gpu=index,uuid,name,memory.used,memory.total,utilization.gpu"
PROCESS_QUERY = "--query-compute-apps=gpu_uuid,pid,process_name,used_memory"
TIMEOUT_S = 20
NUMA_NODES = Path("/sys/devices/system/node")
_COHERENT = re.compile(r"\bG[HB]\d00\b")  # Grace systems, which hand the GPU's memory to Linux
_LISTED = re.compile(r"^ *(?:GPU \d+: .*|MIG (\S+) +Device +(\d+):) \(UUID: (\S+)\)", re.MULTILINE)
_NO_GPU = ("couldn't communicate with the NVIDIA driver", "No devices were found")


class GpuError(Exception):
    """The node has GPUs, or may have, but what runs on them cannot be told."""


def read_gpus() -> tuple[list[Gpu], list[GpuProcess]]:
    """AMD's only where there are none of NVIDIA's: one environment does not run on both."""
    gpus = parse_gpus(_query(GPU_QUERY)) if shutil.which("nvidia-smi") else []
    if gpus:
        return gpus, parse_processes(_query(PROCESS_QUERY), gpus)
    return read_amd_gpus()


def read_desktops(gpus: list[Gpu]) -> dict[int, Desktop]:
    """Slow, so only for GPUs with a use that needs explaining."""
    if gpus[0].kind == AMD:
        return read_amd_desktops()
    reports = _reports()
    return {
        gpu.number: Desktop(
            reports[gpu.uuid].findtext("display_active") == "Enabled",
            sum(
                _mib(process, "used_memory") or 0
                for process in reports[gpu.uuid].iterfind("processes/process_info[type='G']")
            ),
        )
        for gpu in gpus
        if gpu.uuid in reports
    }


def read_file_cache_mib(gpu: Gpu) -> int:
    """The most that Linux may have cached in its memory, which is a NUMA node with no CPUs."""
    sizes = [0]
    for node in NUMA_NODES.glob("node*") if _COHERENT.search(gpu.name) else ():
        with contextlib.suppress(OSError):
            if not (node / "cpulist").read_text().strip():
                sizes += map(int, re.findall(r"FilePages: +(\d+)", (node / "meminfo").read_text()))
    return max(sizes) // 1024


def read_mig_instances(gpus: list[Gpu]) -> list[Gpu]:
    """They are numbered on from the last GPU."""
    parents = {gpu.uuid: gpu for gpu in gpus if gpu.kind == NVIDIA}
    rows = _LISTED.findall(_optional("-L")) if parents else []
    reports = _reports() if any(profile for profile, _, _ in rows) else {}
    instances: list[Gpu] = []
    parent = ""
    for profile, index, uuid in rows:
        if not profile:
            parent = uuid
        elif parent in parents:
            memory = f"mig_devices/mig_device[index='{index}']/fb_memory_usage"
            used, total = (_mib(reports.get(parent), f"{memory}/{n}") for n in ("used", "total"))
            number = gpus[-1].number + 1 + len(instances)
            name = f"{parents[parent].name} MIG {profile}"
            instances.append(Gpu(number, uuid, name, used, total, None, MIG))
    return instances


def parse_gpus(text: str) -> list[Gpu]:
    gpus = []
    for row in _rows(text):
        if len(row) >= 6 and row[0].isdigit():
            used, total, use = map(_count, row[-3:])
            gpus.append(Gpu(int(row[0]), row[1], ", ".join(row[2:-3]), used, total, use))
    return gpus


def parse_processes(text: str, gpus: list[Gpu]) -> list[GpuProcess]:
    numbers = {gpu.uuid: gpu.number for gpu in gpus}
    return [
        # A name may hold commas, and a pid that cannot be shown still occupies the GPU.
        GpuProcess(numbers[row[0]], _count(row[1]) or -1, ", ".join(row[2:-1]), _count(row[-1]))
        for row in _rows(text)
        if len(row) >= 4 and row[0] in numbers
    ]


def _rows(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]


def _count(cell: str) -> int | None:
    """None for `[N/A]`, `[Not Supported]` and the like."""
    return int(cell) if cell.isdigit() else None


def _mib(report: Any, path: str) -> int | None:
    return None if report is None else _count(report.findtext(path, "").partition(" ")[0])


def _reports() -> dict[str, Any]:
    """All that nvidia-smi knows of each GPU, by UUID."""
    from xml.etree import ElementTree

    try:
        log = ElementTree.fromstring(_optional("-q", "-x"))
    except ElementTree.ParseError:
        return {}
    return {gpu.findtext("uuid", ""): gpu for gpu in log.iterfind("gpu")}


def _optional(*arguments: str) -> str:
    try:
        return _run(*arguments)
    except GpuError:
        return ""


def _query(query: str) -> str:
    return _run(query, "--format=csv,noheader,nounits")


def _run(*arguments: str) -> str:
    process = subprocess.Popen(
        ["nvidia-smi", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        text = process.communicate(timeout=TIMEOUT_S)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()  # not waited for: a stuck driver can make it unkillable
        raise GpuError(f"nvidia-smi did not answer in {TIMEOUT_S}s") from None
    if process.returncode == 0:
        return text
    if any(sign in text for sign in _NO_GPU):
        return ""  # the usual answer of a GPU image on a machine without one
    raise GpuError("nvidia-smi failed: " + " ".join(text.split())[:200])
