"""Look at the node: its processes, GPUs and addresses."""

from __future__ import annotations

import os
import time
from typing import Any

from .attempt.records import live_attempts
from .gpus.model import AMD, INTEGRATED, NVIDIA, Gpu, GpuProcess
from .gpus.query import GpuError, read_desktops, read_file_cache_mib, read_gpus, read_mig_instances
from .gpus.usage import assume_use, unexplained_use
from .processes.activity import (
    Occupant,
    Rules,
    count_sessions,
    cpu_use,
    find_occupants,
    machine_use,
    unlisted_occupants,
)
from .processes.ownership import Observer
from .processes.table import read_table, user_name
from .scope import Scope

SAMPLE_S = 0.3
COMMAND_CHARACTERS = 300


def observer_of(scope: Scope, callers: list[Any]) -> Observer:
    return Observer(scope.owner, os.getuid(), scope.token, tuple(callers))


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
    if scope.token:  # only a `local` node can be given them
        gpus += read_mig_instances(gpus)
    time.sleep(max(0.0, began + SAMPLE_S - time.monotonic()))
    seconds, table = time.monotonic() - began, read_table()
    cpu = cpu_use(before, table, seconds)
    observer, live = observer_of(scope, callers), live | live_attempts(scope)
    # One that has ended since nvidia-smi saw it must not pass for a hidden process.
    ended = before.keys() - table.keys()
    presumed = assume_use({**table, **before}, on_gpus, observer, live if gpus else set())
    listed = [user for user in on_gpus if user.pid not in ended]
    for user in presumed.users:
        listed.remove(user)
    occupants = find_occupants(table, cpu, listed, observer, Rules(**rules), live)
    taken = {gpu for one in occupants if one.kind != "trial" for gpu in one.gpus}
    seem_free = [gpu for gpu in gpus if gpu.number not in taken | presumed.attempts.keys()]
    unlisted = unlisted_occupants(_unexplained_uses(seem_free, on_gpus), Rules(**rules))
    return {
        "occupants": [_shown(occupant) for occupant in occupants],
        "unlisted": [_shown(occupant) for occupant in unlisted],
        "presumed": [
            (gpu.number, attempt)
            for gpu in gpus
            if any(user.gpu == gpu.number for user in presumed.users)
            or unexplained_use(gpu, on_gpus)
            for attempt in presumed.attempts.get(gpu.number, ())
        ],
        "gpus": [gpu._asdict() for gpu in gpus if gpu.kind in (NVIDIA, AMD)],
        "other_gpus": [gpu._asdict() for gpu in gpus if gpu.kind not in (NVIDIA, AMD)],
        "gpu_error": gpu_error,
        "cpu_percent": machine_use(ticks, _cpu_ticks(), cpu, os.cpu_count() or 1),
        "sessions": count_sessions(table),
        "addresses": _addresses() if addresses else [],
    }


def _unexplained_uses(gpus: list[Gpu], users: list[GpuProcess]) -> dict[int, str]:
    suspects = [gpu for gpu in gpus if gpu.kind != INTEGRATED and unexplained_use(gpu, users)]
    desktops = read_desktops(suspects) if suspects else {}
    return {
        gpu.number: unexplained_use(gpu, users, desktops.get(gpu.number), read_file_cache_mib(gpu))
        for gpu in suspects
    }


def _shown(occupant: Occupant) -> dict[str, Any]:
    return {
        **occupant._asdict(),
        "user": user_name(occupant.uid) if occupant.uid >= 0 else "unknown",
        "command": occupant.command[:COMMAND_CHARACTERS],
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
