"""Stop all that a cluster runs on this machine. It needs nothing of the disk."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TYPE_CHECKING

from ..attempt.records import AttemptRecord, all_records
from ..deadline import DISK_S, try_within
from ..processes.ownership import cluster_victims, is_agent, is_visible, origin_of
from ..processes.stop import POLL_S, terminate
from ..processes.table import Process, Table, identity, read_table
from ..scope import ATTEMPT_KEY, Scope
from .inspection import observer_of

if TYPE_CHECKING:
    from ..protocol import StopAll

LAST_GRACE_S = 5.0
_OWN_MODES = ("halt", "survey")  # two nodes may be one machine


def halt(scope: Scope, request: StopAll) -> list[int]:
    """Returns the processes that survived."""
    grace_s, slurm_poll_s = request["grace_s"], request["slurm_poll_s"]
    own = identity(os.getpid())
    observer = observer_of(scope, [*request["callers"], (own["pid"], own["birth"])])

    def ours(table: Table) -> list[Process]:
        agents = [
            process
            for process in table.values()
            if is_agent(process)
            and process.argv[-2] == scope.cluster
            and process.argv[-3] not in _OWN_MODES
            and process.uid == observer.uid
            and is_visible(process, table, observer)
        ]
        # The node may have had another name when they were started.
        owners = {origin_of(process, table).owner for process in table.values()}
        owners = {scope.owner, *(one for one in owners if one.startswith(f"{scope.cluster}/"))}
        victims = (
            p for one in owners for p in cluster_victims(table, observer._replace(owner=one))
        )
        return list({process.pid: process for process in (*agents, *victims)}.values())

    has_trials = any(ATTEMPT_KEY in process.marks for process in ours(read_table()))
    was_asked = has_trials and _ask_runners(scope, grace_s)
    fates = terminate(ours, grace_s if has_trials and not was_asked else LAST_GRACE_S)
    if slurm_poll_s:
        from ..slurm.polling import dismiss_jobs

        dismiss_jobs(scope, slurm_poll_s)
    survivors = [process.pid for process, fate in fates if fate == "survived"]
    if not survivors:
        try_within(lambda: _forget_agents(scope), DISK_S)
    return survivors


def _forget_agents(scope: Scope) -> None:
    """So that the project may launch anew. The node may have had another name."""
    for path in scope.folder.parent.glob("*/agent"):
        with contextlib.suppress(FileNotFoundError):  # nodes may share a home
            path.unlink()


def _ask_runners(scope: Scope, grace_s: float) -> bool:
    """A runner picks a moment between two saves, and records why its trial ended."""
    asked: list[AttemptRecord] = []

    def ask() -> None:
        for record in all_records(scope):
            if record.runner_is_alive() and not record.end():
                record.ask_to_stop("shutdown")
                asked.append(record)

    def wait() -> None:
        while any(record.runner_is_alive() and not record.end() for record in asked):
            time.sleep(POLL_S)

    if not (try_within(ask, DISK_S) and asked):
        return False
    # One grace period for a save that is under way, and one after the signal.
    try_within(wait, 2 * grace_s + DISK_S)
    return True
