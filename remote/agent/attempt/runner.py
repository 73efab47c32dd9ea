"""Run an attempt's command, watch it, and stop all of it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import math
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..checkpoints.directory import CheckpointDirectory
from ..checkpoints.layouts import is_part_of_one
from ..checkpoints.save_in_progress import files_being_written, freeze_between_saves
from ..checkpoints.watcher import CheckpointWatcher, ReadOnlyWatcher
from ..files import write_bytes
from ..metrics.files import MetricFiles
from ..metrics.parser import MetricReader
from ..processes.ownership import is_engine
from ..processes.stop import terminate
from ..processes.table import Process, Table, read_table, with_descendants
from ..scope import ATTEMPT_KEY, OWNER, Scope
from ..spot_notice import notice_of
from ..trial_folder.own_links import own_links, path_within
from .output import Output
from .program import Program
from .records import AttemptRecord, StopRequest
from .role import PEER, RankRole
from .stacks import dump_stacks
from .watchdog import Watchdog, WatchdogLimits

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, Pulse

POLL_S = 0.2
START_S = 0.01  # no interpreter saves sooner
LEFTOVER_WAIT_S = 1.0  # lets a `tee` or a data loader's workers finish by themselves
BLOCKED_S = 2.0  # storage that takes this long over a look or a line holds the program up too
HUNG_S = 30.0  # after this, NFS may fail the writes that waited, for its lease has run out
SUSPENDED_S = 5.0  # between two looks: Slurm may hold a job still while another runs
MAX_NOTES = 20
_PR_SET_CHILD_SUBREAPER = 36


class Runner:
    """While the command runs, the main thread touches no shared storage: it can always stop it."""

    def __init__(
        self,
        scope: Scope,
        spec: AttemptSpec,
        record: AttemptRecord,
        folder: Path,
        log: str,
        role: RankRole,
    ) -> None:
        self._scope, self._spec, self._record, self._folder = scope, spec, record, folder
        self._role, self._log = role, log
        self._real_folder = f"{_real_path(os.path.dirname(folder))}/{folder.name}"
        self.pulse: Pulse = {"began": time.time(), "notes": []}
        self.watchdog = Watchdog(WatchdogLimits(**spec["limits"]), spec["metric"], time.monotonic())
        metrics = f"{folder}/metrics-{spec['number']}.jsonl"
        reader = MetricReader(spec["metric"], spec["pattern"])
        self._output = Output(log, [record.points, metrics] * role.leads, reader, self.watchdog)
        directory = CheckpointDirectory(folder, spec["checkpoints"])
        self._watcher = (CheckpointWatcher if role.keeps_folder else ReadOnlyWatcher)(
            directory,
            spec["keep_checkpoints"],
            self._open_files,
            self.note,
            is_first=spec["number"] == 1 or not role.keeps_folder,
            count_ranks=self._count_ranks,
        )
        self._program = Program(scope, spec, record, folder, role, self.note)
        self._metric_files = MetricFiles(
            folder, directory.metric_files, spec["metric"], self._output.take
        )
        self._published = ""
        self._changes = self._events = 0
        self._own_links = own_links(folder)
        self._hung_at = -math.inf
        self._stacks = ""
        self._exit: int | None = None
        self._exited = threading.Event()
        self._childless = threading.Event()
        self._stopping = threading.Event()
        self._interrupted = False
        self._reaping = threading.Thread(target=self._reap, daemon=True)
        self._looking: threading.Thread | None = None
        write_bytes(log, b"", os.O_APPEND)

    def note(self, text: str) -> None:
        """For the log and the trial's history, once."""
        if text not in self.pulse["notes"] and len(self.pulse["notes"]) < MAX_NOTES:
            self.pulse["notes"].append(text)
            self._output.note(text)

    def run(self, checkpoint: Path | None, shares_signals: bool = False) -> AttemptEnd:
        if request := self._reason_to_stop():
            self._role.halt((request["reason"], request["detail"]))
            unbegun: AttemptEnd = {
                "stopped": True,
                "cause": request["reason"],
                "detail": request["detail"],
            }
            return self._role.settle(unbegun, True)[0]
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_interrupted", True))
        adopts_orphans = _adopt_orphans()
        draining = self._start(checkpoint)
        self._watch()
        request = self._record.stop_request() or self._reason_to_stop()
        signalled = bool(request and request["signalled"])
        # When a node shuts down, the program gets the same signal as we do, and may exit with 0.
        interrupted = self._interrupted and not request
        was_hung = time.monotonic() - self._hung_at < 2 * HUNG_S
        is_clear = False
        if request or interrupted or self._exit:
            self._role.halt((request["reason"], request["detail"]) if request else (PEER, ""))
        if request and not signalled and not self._exited.is_set():
            is_clear = self._pick_a_moment(request["reason"])
        finished = self._exited.is_set() and not signalled and not self._interrupted
        self._stopping.set()
        is_over = finished and adopts_orphans and self._childless.wait(LEFTOVER_WAIT_S)
        # A second signal could break into the save that the first one began.
        has_its_signal = signalled or (interrupted and shares_signals)
        fates = set() if is_over else self._stop_processes(finished, has_its_signal)
        self._exited.wait(LEFTOVER_WAIT_S)
        draining.join(timeout=10)
        self._output.flush()

        end: AttemptEnd = {"survivors": "survived" in fates}
        if interrupted:
            end["lost"] = "something else on the node stopped it"
        elif finished and was_hung and (self._exit or self._output.error):
            end["lost"] = "it failed just after its shared storage had hung"
        else:
            end.update({"exit": self._exit, "stopped": not finished, "error": self._output.error})
            end.update(self._program.crash_facts(self._log) if finished else {})
        if request and not finished:
            end.update({"cause": request["reason"], "detail": request["detail"]})
        elif self.watchdog.has_diverged:  # it ended before we could stop it
            end["cause"], end["detail"] = self.watchdog.verdict(time.monotonic()) or ("", "")
        if request and signalled:  # by kill-python, which says until when it sends no KILL
            is_clear = time.monotonic() < request["gentle_until"]
        succeeded = finished and self._exit == 0
        end, is_at_rest = self._role.settle(
            end, succeeded or (is_clear and fates <= {"terminated"})
        )
        self._wind_up(end.get("exit") == 0 and not end.get("stopped"), is_at_rest)
        for thread in (self._reaping, self._looking) if is_over else ():
            if thread:
                thread.join(POLL_S)
        return end

    def publish(self) -> None:
        self.pulse["has_saved"] = bool(self._watcher.saves)
        self.pulse["has_reported"] = self.watchdog.has_reported
        self.pulse["is_under_way"] = self.watchdog.is_under_way
        text = json.dumps(self.pulse)
        if text != self._published:
            with contextlib.suppress(OSError):
                self._record.write_pulse(self.pulse)
                self._published = text

    def _start(self, checkpoint: Path | None) -> threading.Thread:
        self._watcher.begin()
        read_end = self._program.start(checkpoint)
        draining = threading.Thread(target=self._drain, args=(read_end,), daemon=True)
        draining.start()
        self._reaping.start()
        return draining

    def _drain(self, descriptor: int) -> None:
        try:
            self._output.drain(descriptor)
        finally:
            os.close(descriptor)  # this process may run thousands more

    def _watch(self) -> None:
        """Until it exits or is to be stopped."""
        before = time.monotonic()
        if self.pulse["notes"] or "checkpoint" in self.pulse or self._spec["gang"]:
            self.publish()
        if not self._exited.wait(START_S):
            self._watcher.follow()
        while not (self._is_over() or self._interrupted):
            if not self._looking:
                watch = self._watcher.watch
                self._looking = threading.Thread(target=watch, args=(self._stopping,), daemon=True)
                self._looking.start()
            now = time.monotonic()
            waits = (self._output.busy_since, self._watcher.busy_since)
            blocked_s = max(now - since if since else 0 for since in waits)
            if blocked_s > BLOCKED_S or now - before > SUSPENDED_S:
                self.watchdog.excuse(now - before, now)
            if blocked_s > HUNG_S:
                self._hung_at = now
            before = now
            self._note_checkpoints()
            if self._role.leads:
                self._metric_files.follow()
            has_heard = self._role.exchange_progress(self.watchdog.events, self.watchdog.chores)
            if has_heard and (self._exited.is_set() or not self._role.leads):
                self.watchdog.saw_movement(now)
            quiet_s = self.watchdog.quiet_s(now)
            since = self.pulse.get("quiet_since") or time.time() - quiet_s
            self.pulse["quiet_since"] = since if quiet_s else None
            self.publish()
            if self._reason_to_stop():
                return

    def _is_over(self) -> bool:
        """Waits for a moment."""
        return self._exited.wait(POLL_S) and bool(self._exit or self._role.may_end(POLL_S))

    def _note_checkpoints(self) -> None:
        if self._events != self.watchdog.events:
            self._watcher.progress_at = time.monotonic()
        if self._changes != self._watcher.changes:
            self._changes = self._watcher.changes
            self.watchdog.saw_checkpoint(time.monotonic())
            self.watchdog.chores += 1
        self._events = self.watchdog.events

    def _reason_to_stop(self) -> StopRequest | None:
        if request := self._record.stop_request():
            return request
        notice = notice_of(self._scope)
        verdict = ("noticed", notice) if notice else self.watchdog.verdict(time.monotonic())
        verdict = self._role.halted() or verdict
        if not verdict:
            return None
        with contextlib.suppress(OSError):  # a full disk must not keep it running
            self._record.ask_to_stop(verdict[0], detail=verdict[1])
        return {
            "reason": verdict[0],
            "detail": verdict[1],
            "signalled": False,
            "gentle_until": 0,
            "job_cause": "",
        }

    def _pick_a_moment(self, reason: str) -> bool:
        """True if the signal will cut no save short."""
        if reason == "stalled":
            self._stacks = dump_stacks(self._processes(), self._record.stacks)
        is_frozen = freeze_between_saves(
            self._processes,
            self._is_checkpoint,
            self._spec["stop_grace_s"],
            self._watcher.is_amid_a_save,
            self._watcher.is_hasty,
        )
        return is_frozen and not self._watcher.may_cut_a_save

    def _is_checkpoint(self, path: str) -> bool:
        inside = self._within(path)
        return self._watcher.knows(inside) or is_part_of_one(inside, self._spec["checkpoints"])

    def _wind_up(self, succeeded: bool, is_at_rest: bool) -> None:
        self._watcher.look(is_at_rest, guard=not succeeded)
        self._watcher.close()
        if self._role.leads:
            self._metric_files.finish()
        self._note_checkpoints()
        self.pulse["quiet_since"] = None
        with contextlib.suppress(OSError):
            if succeeded:
                self._watcher.drop_copies()
            if self._stacks:
                name = os.path.basename(self._log)[:-3].replace("attempt", "stack") + "txt"
                (self._folder / name).write_bytes(self._stacks.encode(errors="replace"))
                self._output.note(f"its Python stacks:\n{self._stacks.rstrip()}")
                self.note(f"its Python stacks are in {name}, and in the log")

    def _processes(self) -> list[Process]:
        return processes_of(read_table(), self._scope, self._spec["key"])

    def _count_ranks(self) -> int:
        """At most: a data loader's workers count too."""
        nodes = len(self._spec["gang"]["names"]) if self._spec["gang"] else 1
        return nodes * sum(process.is_python for process in self._processes())

    def _open_files(self) -> set[str] | None:
        paths = {self._within(path) for path in files_being_written(self._processes())}
        return None if self._exited.is_set() or self._stopping.is_set() else paths

    def _within(self, path: str) -> str:
        return path_within(self._real_folder, self._own_links, path) or ".elsewhere"

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self._program.pid:
                    self._exit = self._program.ended(status)
                    self._exited.set()
        self._childless.set()

    def _stop_processes(self, finished: bool, signalled: bool) -> set[str]:
        """Returns the fates that they met."""
        table = read_table() if finished else {}
        fates = terminate(
            lambda table: processes_of(table, self._scope, self._spec["key"]),
            self._spec["stop_grace_s"],
            None if signalled else signal.Signals["SIG" + self._spec["stop_signal"]],
        )
        for process, fate in fates:
            was_left = finished and not (is_engine(process, table) or process.is_exiting)
            if was_left or fate == "survived":
                self._output.note(f"left running by the command, {fate}: {process.command}")
        return {fate for _, fate in fates}


@functools.lru_cache(maxsize=8)
def _real_path(folder: str) -> str:
    return os.path.realpath(folder)


def processes_of(table: Table, scope: Scope, key: str) -> list[Process]:
    """Our descendants, and whatever carries the attempt's mark, with theirs."""
    marked = [
        process.pid
        for process in table.values()
        if (process.marks.get(OWNER), process.marks.get(ATTEMPT_KEY)) == (scope.owner, key)
    ]
    family = with_descendants([os.getpid(), *marked], table)
    return [p for p in family if p.pid != os.getpid() and p.uid == os.getuid()]


@functools.lru_cache(maxsize=None)
def _adopt_orphans() -> bool:
    """Keep descendants under us even if they detach and clear their environment."""
    if not sys.platform.startswith("linux"):
        return False
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
