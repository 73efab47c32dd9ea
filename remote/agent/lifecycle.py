"""One attempt from claim to end record. Its process outlives the agent that forked it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from . import FOLDER_FORMAT, AgentError
from .attempt.claims import claim_or_recall
from .attempt.records import AttemptRecord
from .attempt.role import RankRole
from .attempt.runner import Runner, processes_of
from .checkpoints.directory import exists
from .checkpoints.failures import LOG_BYTES, fault_in
from .checkpoints.layouts import CHECKPOINT_DIR
from .checkpoints.resuming import Resumption, look_afresh, put_back, resume
from .files import make_private, node_path, read_bytes, require_mount, tail_of, write_json
from .processes.stop import terminate
from .scope import Scope
from .trial_folder.contents import borrowed_rows
from .trial_folder.own_links import recorded_links
from .workspace.build import borrow, command_of, give_back, shared_write
from .workspace.own_folders import require_own
from .workspace.portable_links import carried_of, carry, elsewhere, unpack

if TYPE_CHECKING:
    from .protocol import AttemptEnd, AttemptSpec, Pulse, StoredResult


def run_attempt(scope: Scope, spec: AttemptSpec, shares_signals: bool = False) -> bool:
    """True if it left nothing behind in this process, which may then run another.

    With `shares_signals`, a TERM to this process may have reached the program too.
    """
    record = AttemptRecord(scope, spec["key"])
    if not record.claim():
        return False
    began = time.monotonic()
    folder = node_path(spec["folder"])
    log = f"{folder}/attempt-{spec['number']}.log"
    is_ours = False
    try:
        record.write_ticket(spec["ticket"])
        require_mount(spec["mount"])
        require_own(folder.parents[2])
        if spec["gang"] and spec["gang"]["rank"]:
            from .gang.follower import follow  # which a trial on one node never needs

            record.write_end(follow(scope, spec, spec["gang"], record))
            return False
        _fetch_lost_points(spec, record)
        if recalled := claim_or_recall(spec, record):
            record.write_end(recalled)
            return False
        is_ours = True
        end = _run(scope, spec, record, folder, log, shares_signals)
    except (AgentError, OSError) as error:
        end = {"fault": f"cannot start trials: {error}"}
    end["seconds"] = time.monotonic() - began
    with contextlib.suppress(OSError):  # the supervisor must hear of it even on a full disk
        if is_ours:
            result: StoredResult = {"format": FOLDER_FORMAT, **end, "pulse": record.pulse() or {}}
            # Either may hold a secret: a log's end, or the invitation to a meeting that broke off.
            result.pop("tail", None)
            result["pulse"].pop("invitation", None)
            end.setdefault("tail", tail_of(log))
            give_back(folder, borrowed_rows(folder))
            write_json(f"{folder}/result-{spec['number']}.json", result)
            if spec["is_shared"] and recorded_links(folder):
                is_finished = end.get("exit") == 0 and not end.get("stopped")
                carry(folder, spec["checkpoints"], is_finished)
    record.write_end(end)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    is_plain = "exit" in end and not (end["stopped"] or end["survivors"] or spec["gang"])
    return is_plain and threading.active_count() == 1


def clean_up_after_runner(scope: Scope, key: str) -> None:
    """The runner was killed or the node rebooted: stop what is left, and record the loss."""
    from .gang.ray_cluster import remove_scratch  # which would slow every runner's start

    fates = terminate(lambda table: processes_of(table, scope, key), grace_s=2)
    survivors = any(fate == "survived" for _, fate in fates)
    lost = "its runner was killed, or the node restarted"
    record = AttemptRecord(scope, key)
    remove_scratch(record.folder)
    survivors |= len((record.ticket() or {}).get("places", ())) > 1  # on its other nodes
    record.write_end({"lost": lost, "survivors": survivors})


def _run(
    scope: Scope,
    spec: AttemptSpec,
    record: AttemptRecord,
    folder: Path,
    log: str,
    shares_signals: bool,
) -> AttemptEnd:
    template = node_path(spec["template"])
    make_private(folder)
    write_json(f"{folder}/params.json", spec["params"])
    found = _find_checkpoint(spec, folder)
    with contextlib.suppress(FileExistsError):
        os.mkdir(f"{folder}/{CHECKPOINT_DIR}")
    borrowed = borrow(template, folder, command_of(spec))
    pulse: Pulse = {"began": time.time(), "notes": list(found.notes)}
    start = ""  # from the trial's folder, unless it starts with / or ~
    if own := found.checkpoint:
        start = own.path
        pulse.update({"checkpoint": own.path, "stamp": own.stamp, "saved_at": own.saved_at})
    elif given := spec["resume_from"]:
        start = given if given.startswith("~") else os.path.join(spec["work"], given)
        pulse["checkpoint"] = given
    if not own and spec["left_behind"]:
        pulse["notes"].append(
            f"it starts over: {spec['left_behind']} shares no folder with this node"
        )
    elif not start and spec["number"] > 1 and spec["resume_script"] != spec["script"]:
        advice = "" if found.notes else ". If it had saved, name its files under `checkpoints`"
        pulse["notes"].append(f"it starts over: its folder has no complete checkpoint{advice}")
    checkpoint = folder / os.path.expanduser(start) if start else None

    def run_with(role: RankRole) -> AttemptEnd:
        runner = Runner(scope, spec, record, folder, log, role)
        for note in pulse.pop("notes"):
            runner.note(note)
        runner.pulse.update(pulse)
        if checkpoint and not exists(checkpoint):
            end: AttemptEnd = {
                "error": f"`resume_from`: {spec['resume_from']} does not exist on this node"
            }
        else:
            end = runner.run(checkpoint, shares_signals)
        runner.publish()
        return end

    if spec["gang"] and not (checkpoint and not exists(checkpoint)):
        from .gang.leader import lead

        end = lead(scope, spec, record, folder, start, pulse, run_with)
    else:
        end = run_with(RankRole())
    if own and (status := end.get("exit")) and not end.get("stopped"):
        with contextlib.suppress(OSError):
            text = end.get("tail") or read_bytes(log, LOG_BYTES).decode(errors="replace")
            end["resume_fault"] = fault_in(text, status, own.path)
    if found.doubted and not (end.get("exit") == 0 or end.get("survivors")):
        with contextlib.suppress(OSError):
            if not (record.pulse() or {}).get("is_under_way"):
                put_back(folder, spec["number"], found.doubted)
    if problem := shared_write(template, folder, borrowed):
        end["error"] = problem
    return end


def _fetch_lost_points(spec: AttemptSpec, record: AttemptRecord) -> None:
    """The metrics of attempts whose node went down before it could send them all."""
    for lost in spec["unheard"]:
        with contextlib.suppress(OSError):
            source = node_path(lost["folder"]) / f"metrics-{lost['number']}.jsonl"
            shutil.copyfile(source, record.points_of(lost["key"]))


def _find_checkpoint(spec: AttemptSpec, folder: Path) -> Resumption:
    if spec["number"] == 1:
        return Resumption(None, [], [])
    look_afresh(folder)
    lost = elsewhere(folder)
    give_back(folder, borrowed_rows(folder))  # or a file of the code might pass for a checkpoint
    if (folder / f"result-{spec['number'] - 1}.json").exists():  # or `kept` may have later saves
        unpack(folder, lost)
    predecessors = [node_path(path) for path in spec["predecessors"]]
    predecessors = [
        carried_of(folder),
        *(p for old in predecessors for p in (old, carried_of(old))),
    ]
    found = resume(folder, spec["number"], spec["checkpoints"], spec["rejected"], predecessors)
    found.notes.extend(f"its files in {own} are on another node's disk" for own in lost.values())
    return found
