"""GPUs and their compute processes, from nvidia-smi."""

from __future__ import annotations

import shutil
import subprocess
from typing import NamedTuple

GPU_QUERY = "--query-gpu=index,uuid,name,memory.used,memory.total,utilization.gpu"
PROCESS_QUERY = "--query-compute-apps=gpu_uuid,pid,process_name,used_memory"
TIMEOUT_S = 20
_NO_GPU = ("couldn't communicate with the NVIDIA driver", "No devices were found")


class Gpu(NamedTuple):
    number: int
    uuid: str
    name: str
    used_mib: int | None
    total_mib: int | None
    use_percent: int | None


class GpuProcess(NamedTuple):
    gpu: int
    pid: int
    name: str


class GpuError(Exception):
    """The node has GPUs, or may have, but what runs on them cannot be told."""


def read_gpus() -> tuple[list[Gpu], list[GpuProcess]]:
    if not shutil.which("nvidia-smi"):
        return [], []
    gpus = parse_gpus(_query(GPU_QUERY))
    return gpus, parse_processes(_query(PROCESS_QUERY), gpus) if gpus else []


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
        GpuProcess(numbers[row[0]], _count(row[1]) or -1, ", ".join(row[2:-1]))
        for row in _rows(text)
        if len(row) >= 4 and row[0] in numbers
    ]


def _rows(text: str) -> list[list[str]]:
    return [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]


def _count(cell: str) -> int | None:
    """None for `[N/A]`, `[Not Supported]` and the like."""
    return int(cell) if cell.isdigit() else None


def _query(query: str) -> str:
    process = subprocess.Popen(
        ["nvidia-smi", query, "--format=csv,noheader,nounits"],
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
