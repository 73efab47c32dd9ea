"""Stop processes and verify it: a signal, a grace period, then KILL."""

from __future__ import annotations

import signal
import time
from typing import TYPE_CHECKING, Callable

from .ownership import (
    is_engine,
    worker_processes,
)
from .table import (
    Process,
    Table,
    read_table,
    send_signal,
)

if TYPE_CHECKING:
    pass

POLL_S = 0.05
KILL_WAIT_S = 10

Selector = Callable[[Table], "list[Process]"]


def terminate(
    select: Selector, grace_s: float, first_signal: int | None = signal.SIGTERM
) -> list[tuple[Process, str]]:
    """Stop what `select` finds, until it finds nothing. Returns each process and its fate.

    Only those found at first get `first_signal`: a later one may be the helper that a program
    started in order to save its work. Those that serve another get it once that one is gone, or
    after half the grace: a program whose data loader dies crashes before it can save. A launcher
    gets TERM when nothing else is left, or it would end the program in its own way.
    """
    fates: dict[tuple[int, str], tuple[Process, str]] = {}
    kill_at = time.monotonic() + grace_s
    unsignalled: set[tuple[int, str]] = set()
    while True:
        table = read_table()
        alive = select(table)
        now = time.monotonic()
        if not alive or now > kill_at + KILL_WAIT_S:
            break
        is_first_round = not fates
        if is_first_round and first_signal:
            unsignalled = {(process.pid, process.birth) for process in alive}
        serving = worker_processes(alive) if unsignalled and now < kill_at - grace_s / 2 else set()
        engines = {process.pid for process in alive if is_engine(process, table)}
        serving = serving | engines if len(engines) < len(alive) else set()
        for process in alive:
            key, killing = (process.pid, process.birth), now >= kill_at and not is_first_round
            fates[key] = (process, "killed" if killing else "terminated")
            if killing:
                send_signal(process, signal.SIGKILL)
            elif first_signal and key in unsignalled and process.pid not in serving:
                unsignalled.remove(key)
                is_ours = process.pid in engines
                send_signal(process, _engines_signal(process) if is_ours else first_signal)
        for process in alive if is_first_round and first_signal else ():
            send_signal(process, signal.SIGCONT)  # a suspended process handles no signal
        time.sleep(POLL_S)
    fates.update({(p.pid, p.birth): (p, "survived") for p in alive})
    return list(fates.values())


def _engines_signal(process: Process) -> int:
    """Ray's agents hold no work, and do not end on TERM once their head is gone."""
    is_rays_agent = process.command in ("ray::DashboardAgent", "ray::RuntimeEnvAgent")
    return signal.SIGKILL if is_rays_agent else signal.SIGTERM
