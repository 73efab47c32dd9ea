"""The records that watch.sh wrote, as values. No I/O."""

from __future__ import annotations

import contextlib
import re
import signal
from typing import NamedTuple, Tuple

_FIELD, _NEWLINE, _VALUE = "\x1f", "\x1e", "\x1d"
_LISTED = re.compile(r"(\[\d+\][-+ ]?)? +(\d+) ([A-Z][\w ()-]*?)?(?:  |\| |\(core|$)")


class TracedShell(NamedTuple):
    caller: str  # the position of the step that started it
    folder: str
    script: str  # its $0
    top: str  # for the trial's command, the line of bash's on which that starts
    rank: str
    text: str  # for `bash -c`


class Step(NamedTuple):
    """A command that may be a program, as it was about to start."""

    order: int  # among all records
    position: str  # PID.COUNT
    shell: str
    previous: str  # the position of the step before it, in the same call
    caller: str  # and that of the function call or `source` around it
    fork: str  # for the first command of a subshell, its parent's position
    file: str
    line: int
    is_echo: bool  # it has the previous command's text, as all commands in a trap have
    options: str
    folder: str
    path: str
    values: dict[str, str]
    text: str

    @property
    def pid(self) -> str:
        return self.position.partition(".")[0]


class Ending(NamedTuple):
    """The PIPESTATUS that a process saw."""

    order: int
    pid: str
    statuses: list[int]
    before: str  # the command with which that process began, if it had only just been forked


class WaitedCommand(NamedTuple):
    """A command that Python code started, and waited for. It has a step and a shell of its own."""

    status: int
    file: str
    line: int


class Frame(NamedTuple):
    file: str  # empty for a library's, which ends the stack
    line: int
    function: str


Stack = Tuple[Frame, ...]  # the innermost first


class StartedChild(NamedTuple):
    """A child that the project's Python code started and left to run."""

    kind: str  # `command`, `process` or `daemon`
    starter: str
    stack: Stack


class Death(NamedTuple):
    """A crash, as that Python itself told of it, or else its starter, which knows no `error`."""

    key: str  # as in `Trace.starts`
    caller: str  # the position of the last step that led to it
    rank: str
    status: int
    error: str  # the exception's class
    place: str  # the project's innermost line
    script: str  # if the exception ended that


class Trace:
    def __init__(self, records: str) -> None:
        self.shells: dict[str, TracedShell] = {}
        self.steps: dict[str, Step] = {}  # by position, as the next two
        self.endings: dict[str, list[Ending]] = {}
        self.jobs: dict[str, str] = {}  # the last pid of the job that started there
        self.stages: dict[str, list[str]] = {}  # a job's pids, by the last
        self.exits: dict[str, int] = {}  # of jobs' processes, by pid
        self.waited_at: dict[str, int] = {}  # the order of the record
        self.killed: set[str] = set()  # by the script itself
        self.recipes: dict[str, list[str]] = {}  # the makefiles, by the shell that make started
        self.calls: dict[str, WaitedCommand | None] = {}  # by position; None if never waited for
        self.trainers: set[str] = set()  # Pythons that do more than launch others
        self.starts: dict[str, StartedChild] = {}  # by a command's position, or a Process's pid
        self.deaths: dict[str, Death] = {}
        self.inputs: dict[str, str] = {}  # by shell, the copy of a script that came through a pipe
        self._paths: dict[str, str] = {}  # by pid; a process writes its PATH only when it changes
        self._known_jobs: set[str] = set()
        self._listed: list[tuple[str, str]] = []  # the pids and states of the job being listed
        for order, line in enumerate(records.split("\n")):
            if _FIELD not in line:
                self._add_listed(line)
                continue
            with contextlib.suppress(ValueError, TypeError):  # torn
                self._add(order, *line.replace(_NEWLINE, "\n").split(_FIELD))

    def _add(self, order: int, kind: str, key: str, *fields: str) -> None:
        if kind == "shell":
            self.shells[key] = TracedShell(*fields)
        elif kind == "step":
            shell, previous, caller, fork, file, line, echo, options, folder, path, given, text = (
                fields
            )
            pid = key.partition(".")[0]
            path = self._paths[pid] = path or self._paths.get(pid, "")
            values = {v.partition("=")[0]: v.partition("=")[2] for v in given.split(_VALUE)}
            where = (shell, previous, caller, fork, file, int(line))
            self.steps[key] = Step(
                order, key, *where, bool(echo), options, folder, path, values, text
            )
        elif kind == "ended":
            pid, statuses, before = fields
            ending = Ending(order, pid, [int(status) for status in statuses.split()], before)
            # In bash 3, a process substitution speaks under its parent's pid, and before it.
            self.endings[key] = [*(e for e in self.endings.get(key, []) if e.pid != pid), ending]
        elif kind == "job":
            (pid,) = fields
            if pid not in self._known_jobs:
                self._known_jobs.add(pid)
                self.jobs.setdefault(key, pid)
        elif kind == "waited":
            (status,) = fields
            self.exits.setdefault(key, int(status))
            self.waited_at.setdefault(key, order)
        elif kind == "listing":
            for line in key.split("\n"):
                self._add_listed(line)
        elif kind == "killed":
            self.killed.add(key)
        elif kind == "recipe":
            (makefiles,) = fields
            self.recipes[key] = makefiles.split()
        elif kind == "call":
            caller, folder, path, rank, text = fields
            self.shells[key] = TracedShell(caller, folder, "", "", rank, text)
            self.calls[key] = None
            where = (key, "", "", "", "", 1)
            self.steps[key] = Step(order, key, *where, False, "", folder, path, {}, text)
        elif kind == "returned" and key in self.calls:
            status, file, line = fields
            self.calls[key] = WaitedCommand(int(status), file, int(line))
        elif kind == "trains":
            self.trainers.add(key)
        else:
            self._add_aside(kind, key, *fields)

    def _add_aside(self, kind: str, key: str, *fields: str) -> None:
        if kind == "started":
            how, starter, *frames = fields
            parts = (frame.split(_VALUE) for frame in frames)
            stack = tuple(Frame(file, int(line), function) for file, line, function in parts)
            self.starts[key] = StartedChild(how, starter, stack)
        elif kind == "died":
            caller, rank, status, *told = fields
            self.deaths.setdefault(key, Death(key, caller, rank, int(status), *told))
        elif kind == "input":
            (self.inputs[key],) = fields

    def _add_listed(self, line: str) -> None:
        """Of `jobs -l`, which leaves a state out if it is that of the job's first process."""
        found = _LISTED.match(line)
        if not found or not (found[1] or (self._listed and " | " in line)):
            return
        pid, state = found[2], (found[3] or "").strip()
        self._listed = [(pid, state)] if found[1] else [*self._listed, (pid, state)]
        self.stages[pid] = [earlier for earlier, _ in self._listed]
        if (status := _status_of(state or self._listed[0][1])) is not None:
            self.exits[pid] = status


def after(position: str, count: int) -> str:
    pid, _, number = position.partition(".")
    return f"{pid}.{int(number or 0) + count}"


def _status_of(state: str) -> int | None:
    if found := re.fullmatch(r"Done|(?:Exit |Done\()(\d+)\)?", state):
        return int(found[1] or 0)
    names = {
        (signal.strsignal(number) or "").partition(":")[0]: number for number in signal.Signals
    }
    is_alive = not state or state.startswith(("Running", "Stopped"))
    return None if is_alive or state not in names else 128 + names[state]
