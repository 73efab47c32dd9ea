"""Look at the node: its processes, GPUs and addresses."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from ..attempt.records import live_attempts
from ..gpus.model import AMD, INTEGRATED, NVIDIA, Gpu, GpuProcess
from ..gpus.query import GpuError, read_desktops, read_file_cache_mib, read_gpus, read_mig_instances
from ..gpus.usage import assume_use, unexplained_use
from ..processes.logins import sessions
from ..processes.ownership import Observer
from ..processes.table import read_table, user_name
from ..scope import Scope
from .activity import (
    Occupant,
    Rules,
    cpu_use,
    find_occupants,
    machine_use,
    unlisted_occupants,
)

if TYPE_CHECKING:
    from ..protocol import Caller, GpuRow, Inspection, InspectNode, OccupantRow

SAMPLE_S = 0.3
COMMAND_CHARACTERS = 300


def observer_of(scope: Scope, callers: list[Caller]) -> Observer:
    return Observer(scope.owner, os.getuid(), scope.token, tuple(callers))


def inspect(scope: Scope, request: InspectNode) -> Inspection:
    if request.get("is_login"):
        return _inspect_login(scope)
    live, rules = live_attempts(scope), Rules(**request["rules"])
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
    observer, live = observer_of(scope, request["callers"]), live | live_attempts(scope)
    # One that has ended since nvidia-smi saw it must not pass for a hidden process.
    ended = before.keys() - table.keys()
    presumed = assume_use({**table, **before}, on_gpus, observer, live if gpus else set())
    listed = [user for user in on_gpus if user.pid not in ended]
    for user in presumed.users:
        listed.remove(user)
    occupants = find_occupants(table, cpu, listed, observer, rules, live)
    taken = {gpu for one in occupants if one.kind != "trial" for gpu in one.gpus}
    seem_free = [gpu for gpu in gpus if gpu.number not in taken | presumed.attempts.keys()]
    unlisted = unlisted_occupants(_unexplained_uses(seem_free, on_gpus), rules)
    return {
        "occupants": [_occupant_row(occupant) for occupant in occupants],
        "unlisted": [_occupant_row(occupant) for occupant in unlisted],
        "presumed": [
            (gpu.number, attempt)
            for gpu in gpus
            if any(user.gpu == gpu.number for user in presumed.users)
            or unexplained_use(gpu, on_gpus)
            for attempt in presumed.attempts.get(gpu.number, ())
        ],
        "gpus": [_gpu_row(gpu) for gpu in gpus if gpu.kind in (NVIDIA, AMD)],
        "other_gpus": [_gpu_row(gpu) for gpu in gpus if gpu.kind not in (NVIDIA, AMD)],
        "gpu_error": gpu_error,
        "cpu_percent": machine_use(ticks, _cpu_ticks(), cpu, os.cpu_count() or 1),
        "sessions": len(sessions(table, os.getpid())),
        "addresses": _addresses() if request.get("addresses") else [],
    }


def _unexplained_uses(gpus: list[Gpu], users: list[GpuProcess]) -> dict[int, str]:
    suspects = [gpu for gpu in gpus if gpu.kind != INTEGRATED and unexplained_use(gpu, users)]
    desktops = read_desktops(suspects) if suspects else {}
    return {
        gpu.number: unexplained_use(gpu, users, desktops.get(gpu.number), read_file_cache_mib(gpu))
        for gpu in suspects
    }


def _gpu_row(gpu: Gpu) -> GpuRow:
    return {
        "number": gpu.number,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "used_mib": gpu.used_mib,
        "total_mib": gpu.total_mib,
        "use_percent": gpu.use_percent,
        "kind": gpu.kind,
    }


def _occupant_row(occupant: Occupant) -> OccupantRow:
    return {
        "pid": occupant.pid,
        "kind": occupant.kind,
        "user": user_name(occupant.uid) if occupant.uid >= 0 else "unknown",
        "command": occupant.command[:COMMAND_CHARACTERS],
        "cpu_percent": occupant.cpu_percent,
        "gpus": list(occupant.gpus),
        "attempt": occupant.attempt,
    }


def _inspect_login(scope: Scope) -> Inspection:
    """Slurm's login node is busy with our jobs, and what else runs there is not our concern."""
    from ..slurm.records import job_records

    jobs = {
        record.key: record.job()["id"] for record in job_records(scope) if not record.final_end()
    }
    trials = (
        Occupant(0, "trial", os.getuid(), f"job {job}", attempt=key)
        for key, job in jobs.items()
        if job
    )
    return {"occupants": [_occupant_row(trial) for trial in trials]}


def _cpu_ticks() -> list[int]:
    """The first line of /proc/stat, less the guests' time, which it counts twice."""
    try:
        with open("/proc/stat") as file:
            return [int(word) for word in file.readline().split()[1:9]]
    except OSError:
        return []


def _addresses() -> list[str]:
    from ..networks import read_interfaces, real_addresses  # seldom asked for

    return real_addresses(read_interfaces())
