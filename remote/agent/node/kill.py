"""`kill-python`, and stopping all that a cluster runs on this node."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from typing import TYPE_CHECKING

from ..attempt.records import AttemptRecord, live_attempts
from ..checkpoints.layouts import is_part_of_one
from ..checkpoints.save_in_progress import freeze_between_saves
from ..files import node_path
from ..gpus.query import GpuError, read_gpus
from ..node.inspection import COMMAND_CHARACTERS, observer_of
from ..processes.kill_exemptions import HELPER, spared
from ..processes.ownership import (
    Observer,
    cluster_victims,
    is_agent,
    may_signal,
    origin_of,
    python_victims,
)
from ..processes.stop import Selector, terminate
from ..processes.table import (
    Process,
    Table,
    is_alive,
    read_table,
    reads_a_terminal,
    user_name,
    with_descendants,
)
from ..scope import Scope
from ..workspace.own_folders import ForeignFolderError, require_own

if TYPE_CHECKING:
    from ..protocol import Clean, KillPython, StoppedProcess


def kill_python(scope: Scope, request: KillPython) -> list[StoppedProcess]:
    grace_s = request["grace_s"]
    observer = observer_of(scope, request["callers"])
    table = read_table()
    found = python_victims(table, observer, request["trials_only"])
    at_terminal = {process.pid for process in found if reads_a_terminal(process)}
    roles = spared(found, table, at_terminal) if request["spares"] else {}
    victims = [process for process in found if process.pid not in roles]
    attempts = {(p.pid, p.birth): origin_of(p, table).attempt for p in victims}
    if request["dry_run"]:
        fates = [(process, "would be stopped") for process in victims]
    else:
        of_trials = _family_of([p for p in victims if attempts[p.pid, p.birth]], observer)
        is_clear = any(attempts.values()) and freeze_between_saves(
            lambda: of_trials(read_table()), _is_in_checkpoint, grace_s
        )
        gentle_until = time.monotonic() + grace_s if is_clear else 0
        for key in set(attempts.values()) & live_attempts(scope):
            with contextlib.suppress(OSError):  # a full disk must not save a process
                AttemptRecord(scope, key).ask_to_stop(
                    "killed", signalled=True, gentle_until=gentle_until
                )
        fates = terminate(_family_of(victims, observer), grace_s)
    rows = [_row(p, fate, attempts.get((p.pid, p.birth), "")) for p, fate in fates]
    return rows + (_spared_rows(roles, table) if roles else [])


def _spared_rows(roles: dict[int, str], table: Table) -> list[StoppedProcess]:
    """Last, so that a driver that hangs delays no signal."""
    on_gpus = []
    with contextlib.suppress(GpuError):  # `status` reports that
        on_gpus = read_gpus()[1]
    rows: list[StoppedProcess] = []
    for pid, role in sorted(roles.items()):
        gpus = sorted({user.gpu for user in on_gpus if user.pid == pid})
        if (gpus or table[pid].is_python or role != HELPER) and is_alive(pid, table[pid].birth):
            rows.append({**_row(table[pid], "spared", ""), "kind": role, "gpus": gpus})
    return rows


def clean_node(scope: Scope, request: Clean) -> list[StoppedProcess]:
    """Stop all that the cluster runs here, forget the node's set-up and delete `delete`."""
    observer = observer_of(scope, request["callers"])

    def ours(table: Table) -> list[Process]:
        agents = [
            process
            for process in table.values()
            if is_agent(process)
            and process.argv[-2:] == tuple(scope)
            and process.uid == observer.uid
            and process.pid != os.getpid()
        ]
        return cluster_victims(table, observer) + agents

    fates = terminate(ours, request["grace_s"])
    foreign = []
    for folder in [scope.folder, *map(node_path, request["delete"])]:
        if scope.cluster not in folder.parts:
            raise PermissionError(f"{folder} is not a folder of this cluster")
        try:
            if folder.name == scope.cluster:
                require_own(folder)
        except ForeignFolderError as error:
            foreign.append(error)
            continue
        # Errors are judged by the result, since nodes on shared storage delete side by side.
        for _ in range(3):
            shutil.rmtree(folder, ignore_errors=True)
        # An empty one may stay: root made it where the user may not write.
        with contextlib.suppress(FileNotFoundError):
            if os.listdir(folder):
                raise OSError(f"could not delete {folder}")
    if foreign:
        raise foreign[0]
    return [_row(process, fate, "") for process, fate in fates]


def _is_in_checkpoint(path: str) -> bool:
    in_trial = re.search(r"/sweeps/[^/]+/[^/]+/(.+)", path)
    return bool(in_trial and is_part_of_one(in_trial.group(1)))


def _family_of(victims: list[Process], observer: Observer) -> Selector:
    """Follow these processes and whatever they start, even once orphaned."""
    known = {(process.pid, process.birth) for process in victims}

    def select(table: Table) -> list[Process]:
        roots = [pid for pid, birth in known if pid in table and table[pid].birth == birth]
        family = {process.pid for process in with_descendants(roots, table)}
        alive = [process for process in may_signal(table, observer) if process.pid in family]
        known.update((process.pid, process.birth) for process in alive)
        return alive

    return select


def _row(process: Process, fate: str, attempt: str) -> StoppedProcess:
    return {
        "pid": process.pid,
        "user": user_name(process.uid),
        "command": process.command[:COMMAND_CHARACTERS],
        "fate": fate,
        "attempt": attempt,
        "kind": "",
        "gpus": [],
    }
