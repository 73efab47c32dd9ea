"""Who launched each cluster on this node, for a `fab` that has lost its state or never had it."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from .. import AgentError, TakenOverError
from ..deadline import DISK_S, try_within
from ..files import make_private, node_path, read_json, write_json
from ..processes.ownership import Observer, is_agent, is_visible
from ..processes.table import Process, is_alive, read_table
from ..scope import ATTEMPT_KEY, OWNER, Scope

if TYPE_CHECKING:
    from ..protocol import ClusterOnNode, FindClusters, Opaque, TakeOver

_WORKING_MODES = ("serve", "job", "rank", "setup", "template", "finish")


def record_origin(scope: Scope, record: Opaque) -> None:
    """Refuses the supervisor of a machine from which the cluster has been taken over."""
    path, known = _record_of(scope.cluster), _read_record(scope.cluster)
    if known and known["takeovers"] > record["takeovers"]:
        place = "{folder} on {host}".format(**known["origin"])
        raise TakenOverError(f"the cluster was taken over by {place}. To take it back: fab attach")
    if known != record:
        with contextlib.suppress(OSError):
            make_private(path.parent)
            write_json(path, record)


def refuse_a_second(scope: Scope, record: Opaque) -> None:
    """A project that has lost its state would run its trials again, beside the first ones."""
    name, earlier = scope.cluster.rpartition("-")[0], []

    def look() -> None:
        for label in filter(_label_matcher(name), os.listdir(node_path("~/.clustertool"))):
            known = _read_record(label)
            is_up = any(_record_of(label).parent.glob("nodes/*/agent"))  # until `shutdown`
            keys = ("machine", "folder")
            if known and is_up and all(known["origin"][k] == record["origin"][k] for k in keys):
                earlier.append(label.rpartition("-")[2])

    if not _read_record(scope.cluster):
        try_within(look, DISK_S)
    if earlier:
        # Short, since the live view gives it one line.
        way_out = f"fab attach --id {earlier[0]}, or fab shutdown"
        raise AgentError(f"an earlier launch is still up. Run {way_out}")


def take_over(scope: Scope, request: TakeOver) -> None:
    """The former supervisor has to connect again, and is then refused."""
    record_origin(scope, request["record"])
    resident = read_json(scope.folder / "agent")
    if resident and is_alive(**resident):
        with contextlib.suppress(ProcessLookupError):
            os.kill(resident["pid"], signal.SIGTERM)


def survey(scope: Scope, request: FindClusters) -> list[ClusterOnNode]:
    """Each cluster of that name that has processes, jobs or a folder here."""
    slurm_poll_s = request["slurm_poll_s"]
    has_the_name = _label_matcher(request["name"])
    table, observer = read_table(), Observer(scope.owner, os.getuid(), scope.token)
    attempts: dict[str, set[str]] = {}
    for process in table.values():
        label = _label_of(process)
        if (
            has_the_name(label)
            and process.uid == observer.uid
            and is_visible(process, table, observer)
        ):
            attempts.setdefault(label, set()).add(process.marks.get(ATTEMPT_KEY, ""))
    records: dict[str, Any] = {}

    def read_records() -> None:
        for label in filter(has_the_name, os.listdir(node_path("~/.clustertool"))):
            records[label] = None
            try_within(lambda: records.update({label: _read_record(label)}), DISK_S / 2)  # noqa: B023

    try_within(read_records, DISK_S)
    labels = sorted({*attempts, *records})
    for label in labels if slurm_poll_s else ():
        if jobs := _jobs_of(Scope(label, scope.node), slurm_poll_s):
            attempts.setdefault(label, set()).update(jobs)
    return [
        {
            "label": label,
            "record": records.get(label),
            "is_running": label in attempts,
            "trials": len(attempts.get(label, set()) - {""}),
        }
        for label in labels
    ]


def _label_matcher(name: str) -> Callable[[str], object]:
    return re.compile(re.escape(name) + "-[0-9a-f]{8}").fullmatch


def _label_of(process: Process) -> str:
    if is_agent(process):
        return process.argv[-2] if process.argv[-3] in _WORKING_MODES else ""
    return process.marks.get(OWNER, "").partition("/")[0]


def _jobs_of(scope: Scope, poll_s: float) -> set[str]:
    """By its records, if they show none or it is too soon for another squeue."""
    from ..slurm import commands, rate_limit
    from ..slurm.records import job_records

    recorded: list[set[str]] = []

    def read() -> None:
        keys = {record.key for record in job_records(scope) if record.may_have_job()}
        has_none = not keys and (scope.folder / "attempts").is_dir()
        if has_none or rate_limit.wait_s(scope, poll_s, time.time()):
            recorded.append(keys)

    if try_within(read, DISK_S) and recorded:
        return recorded[0]
    try:
        return {job.key for job in commands.list_jobs(scope.cluster) if job.is_live}
    except commands.SlurmError:
        return {""} if commands.is_installed() else set()  # it may have some
    finally:
        try_within(lambda: rate_limit.note_listing(scope, time.time()), DISK_S)


def _record_of(label: str) -> Path:
    return node_path(f"~/.clustertool/{label}/origin.json")


def _read_record(label: str) -> Any:
    with contextlib.suppress(OSError):
        record = read_json(_record_of(label))
        if isinstance(record, dict) and record.keys() >= {"origin", "takeovers"}:
            return record
    return None
