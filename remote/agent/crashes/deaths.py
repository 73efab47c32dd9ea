"""Decide what it means that a Python crashed, in a trial whose exit statuses show no crash.

It fails the trial if its starter cannot have handled that, and means nothing if the starter looked
at its status. Between those, it is a doubt: a script may also judge a child by its files.
"""

from __future__ import annotations

import enum
import functools
import os
import signal
from typing import NamedTuple

from .calls import STOPS, Handling
from .runs import Run, Runs, text_of
from .starters import only_waits, reads_status
from .trace import Death, Stack, StartedChild, Trace
from .verdict import CrashFinder

# A process ends so when it is told to, or when the one that it served has gone.
_TEARDOWN = ("KeyboardInterrupt", "BrokenPipeError", "EOFError", "ConnectionResetError")
_STOPPED = {128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)}


class Severity(enum.IntEnum):
    NONE = 0
    DOUBT = enum.auto()
    CRASH = enum.auto()


class PythonCrash(NamedTuple):
    weight: Severity
    death: Death
    start: StartedChild | None  # if it was a Process
    run: Run | None  # the command that it was, or was a part of


class StrictRuns(Runs):
    """Takes no command for a helper, and none as allowed to fail because nothing waited for it."""

    def __init__(self, trace: Trace, command: str, trial_folder: str) -> None:
        super().__init__(trace, command, trial_folder)
        self._trainers = set()
        self.reads_status = functools.lru_cache(maxsize=None)(_reads_status)

    def handling_of(self, run: Run) -> Handling | None:
        start = self._trace.starts.get(run.step.position)
        if start and not self._trace.calls.get(run.step.position):
            return Handling.TESTS if self.reads_status(start.stack, False) else Handling.DROPS
        return super().handling_of(run)


class Deaths:
    def __init__(self, trace: Trace, runs: StrictRuns, trial_folder: str) -> None:
        self._trace, self._runs = trace, runs
        self._judge = CrashFinder(trace, runs, trial_folder)
        self._may_stop = functools.lru_cache(maxsize=None)(_may_stop)
        self._only_waits = functools.lru_cache(maxsize=None)(_only_waits)

    def gravest(self) -> PythonCrash | None:
        findings = map(self._finding, self._trace.deaths.values())
        return max((one for one in findings if one.weight), key=lambda f: f.weight, default=None)

    def _finding(self, death: Death) -> PythonCrash:
        run, start = self._runs.all.get(death.caller), self._trace.starts.get(death.key)
        is_stopped = death.status in _STOPPED or (start and self._may_stop(start.stack))
        if death.error in _TEARDOWN or (not death.error and is_stopped):
            return PythonCrash(Severity.NONE, death, None, run)
        if start and start.kind != "command":
            return PythonCrash(self._of_process(start, run), death, start, run)
        return PythonCrash(self._of_program(death, run), death, None, run)

    def _of_process(self, start: StartedChild, run: Run | None) -> Severity:
        if self._runs.reads_status(start.stack, True) or (run and self._judge.excuses(run)):
            return Severity.NONE
        # A program that has loaded torch may have trained by itself, unless it starts workers.
        alike = (other for other in self._trace.starts.values() if other == start)
        is_helper = start.starter in self._trace.trainers and len(list(alike)) < 2
        if is_helper or start.kind == "daemon" or (run and self._serves_a_trainer(run)):
            return Severity.DOUBT
        return Severity.CRASH if self._only_waits(start.stack) else Severity.DOUBT

    def _of_program(self, death: Death, run: Run | None) -> Severity:
        if not run:
            return Severity.DOUBT
        if run.status is None and (not death.error or _starts_script(run, death.script)):
            run.status = death.status
        is_untraced = death.error and run.node.kind != "command"  # several, under a plain `sh`
        if not run.status or is_untraced:
            return Severity.NONE if self._judge.excuses(run) else Severity.DOUBT
        if not self._judge.is_crash(run):
            return Severity.NONE
        starts = (self._trace.starts.get(frame.step.position) for frame in (run, *run.callers()))
        start = next(filter(None, starts), None)
        is_sure = start and self._only_waits(start.stack) and not self._serves_a_trainer(run)
        return Severity.CRASH if is_sure else Severity.DOUBT

    def _serves_a_trainer(self, run: Run) -> bool:
        return any(frame.step.pid in self._trace.trainers for frame in (run, *run.callers()))


def _starts_script(run: Run, script: str) -> bool:
    """By its name or with `-m`."""
    name = os.path.basename(script)
    return bool(name) and any(
        name in (os.path.basename(word), word.rpartition(".")[2] + ".py") for word in run.words
    )


def _sources(stack: Stack) -> list[str]:
    return [text_of(file) for file in {frame.file for frame in stack} if file]


def _reads_status(stack: Stack, is_process: bool) -> bool:
    return any(reads_status(source, is_process) for source in _sources(stack))


def _may_stop(stack: Stack) -> bool:
    return any(map(STOPS.search, _sources(stack)))


def _only_waits(stack: Stack) -> bool:
    callees = ["", *(frame.function for frame in stack)]
    return bool(stack) and all(
        frame.file and only_waits(text_of(frame.file), frame.line, callee)
        for frame, callee in zip(stack, callees)
    )
