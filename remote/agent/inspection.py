"""Look at the node: its processes, GPUs and addresses."""

from __future__ import annotations

import os
import time
from typing import Any

from .activity import Rules, count_sessions, cpu_use, find_occupants, machine_use
from .gpus import GpuError, read_gpus
from .ownership import Viewer
from .processes import read_table, user_name
from .records import live_attempts
from .scope import Scope

SAMPLE_S = 0.3
COMMAND_CHARACTERS = 300


def viewer_of(scope: Scope, callers: list[Any]) -> Viewer:
    return Viewer(scope.owner, os.getuid(), scope.token, tuple(callers))


def inspect(
    scope: Scope,
    rules: dict[str, Any],
    callers: list[Any],
    addresses: bool = False,
    is_login: bool = False,
) -> dict[str, Any]:
    if is_login:
        return _inspect_login(scope)
    live = live_attempts(scope)
    began, before, ticks = time.monotonic(), read_table(), _cpu_ticks()
    try:
        (gpus, on_gpus), gpu_error = read_gpus(), ""
    except GpuError as error:
        gpus, on_gpus, gpu_error = [], [], str(error)
    time.sleep(max(0.0, began + SAMPLE_S - time.monotonic()))
    seconds, table = time.monotonic() - began, read_table()
    cpu = cpu_use(before, table, seconds)
    # One that has ended since nvidia-smi saw it must not pass for a hidden process.
    on_gpus = [user for user in on_gpus if user.pid in table or user.pid not in before]
    occupants = find_occupants(
        table,
        cpu,
        on_gpus,
        viewer_of(scope, callers),
        Rules(**rules),
        live | live_attempts(scope),
    )
    return {
        "occupants": [
            {
                **occupant._asdict(),
                "user": user_name(occupant.uid) if occupant.uid >= 0 else "unknown",
                "command": occupant.command[:COMMAND_CHARACTERS],
            }
            for occupant in occupants
        ],
        "gpus": [gpu._asdict() for gpu in gpus],
        "gpu_error": gpu_error,
        "cpu_percent": machine_use(ticks, _cpu_ticks(), cpu, os.cpu_count() or 1),
        "sessions": count_sessions(table),
        "addresses": _addresses() if addresses else [],
    }


def _inspect_login(scope: Scope) -> dict[str, Any]:
    """Slurm's login node is busy with our jobs, and what else runs there is not our concern."""
    from .slurm.records import job_records

    jobs = {record.key: record.job()["id"] for record in job_records(scope) if not record.verdict()}
    trial = {"pid": 0, "kind": "trial", "user": user_name(os.getuid())}
    return {
        "occupants": [
            {**trial, "command": f"job {job}", "attempt": key} for key, job in jobs.items() if job
        ]
    }


def _cpu_ticks() -> list[int]:
    """The first line of /proc/stat, less the guests' time, which it counts twice."""
    try:
        with open("/proc/stat") as file:
            return [int(word) for word in file.readline().split()[1:9]]
    except OSError:
        return []


def _addresses() -> list[str]:
    from .networks import read_interfaces, real_addresses  # seldom asked for

    return real_addresses(read_interfaces())
