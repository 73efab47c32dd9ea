"""Have a trial's shell traced, and ask afterwards whether a program in it crashed."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..files import TAIL_BYTES, TAIL_LINES, read_bytes, tail_of

if TYPE_CHECKING:
    from .runs import Run, Runs
    from .trace import Trace

SHOWN_CHARACTERS = 80
SEARCHED_BYTES = 1 << 20
# From its last frame, since what comes through a pipe may land anywhere in it.
_TRACEBACK = re.compile(
    rb'  File ".*", line \d+.*\n(?:.*\n){0,20}?(?:\[rank\d+\]: )?[\w.]*[A-Z]\w*(?:: .*|\r?)$', re.M
)
_TRACER = shlex.quote(str(Path(__file__).with_name("watch.sh")))
_OPERATOR = re.compile(r"[;&|(`\n]")
_NAME = re.compile(r"""(?:\w+=(?:[^\s'"\\]|'[^']*'|"[^"\\]*")*\s+)*(\S*)""")
_PYTHON = re.compile(r"(\S*/)?(python[\d.]*|torchrun)")
# Builtins and utilities that run no other command. watch.sh records none of them.
_SELF_CONTAINED = re.compile(
    r":|\[|true|false|echo|printf|exit|cd|export|sleep|date|seq|expr|printenv|nvidia-smi"
    r"|cat|head|tail|grep|cut|wc|ls|touch|mkdir|cp|mv|rm"
)
_FAILURE = re.compile(
    rb"^(ended\x1f[^\x1f]*\x1f\d*\x1f[0 ]*[1-9]|(waited|returned)\x1f[\w.]+\x1f[1-9]|listing)",
    re.M,
)


class Crash(NamedTuple):
    status: int
    command: str  # as the user wrote it, and where
    rank: int | None
    is_last: bool = False  # of the trial's command, so that its status needs no explanation


def needs_watching(command: str) -> bool:
    """False for one simple command that cannot lead to a traced shell: its status is enough."""
    line = re.sub(r"\\\n|\d?>&\d", " ", command).strip()
    if _OPERATOR.search(line) or not (name := _NAME.match(line)):
        return True
    return not (_PYTHON.fullmatch(name[1]) or _SELF_CONTAINED.fullmatch(name[1]))


def has_piped_jobs(command: str) -> bool:
    """Under `-c`, bash forgets how these ended."""
    return "|" in command and bool(re.search(r"(?<![&>|<])&(?![&>])", command))


def watched(command: str, trace: str, trial_folder: Path) -> str:
    """On the command's own first line, so that bash's messages keep their numbers."""
    folder = shlex.quote(str(trial_folder))
    # A lone Python needs these too, for the commands that it starts.
    exports = f"export CLUSTERTOOL_TRACE={shlex.quote(trace)} CLUSTERTOOL_WATCHED={folder}; "
    return exports + f"_ct_top=$LINENO; . {_TRACER}; " * needs_watching(command) + command


def examine(
    command: str, trace: str, trial_folder: Path, status: int = 0
) -> tuple[Crash | None, str]:
    """The crash that fails the trial. Or else one that may have been handled, as it is shown."""
    crash = find_crash(command, trace, trial_folder)
    if crash or status or b"died\x1f" not in (records := read_bytes(trace)):
        return crash, ""
    from .deaths import Deaths, Severity, StrictRuns
    from .runs import place_in
    from .trace import Trace

    events = Trace(os.fsdecode(records))
    runs = StrictRuns(events, command, str(trial_folder))
    if not (found := Deaths(events, runs, str(trial_folder)).gravest()):
        return None, ""
    death, source = found.death, ""
    if found.start:
        source = _printable(f"a Process ({place_in(found.start)})")
    elif found.run:
        source = _crash_of(found.run, runs, events).command
    if found.weight is Severity.CRASH:
        return Crash(death.status, source, int(death.rank) if death.rank.isdigit() else None), ""
    if death.place:
        return None, _printable(f"{death.error} at {death.place}")
    return None, f"exit {death.status} from {source}"


def find_crash(command: str, trace: str, trial_folder: Path) -> Crash | None:
    records = read_bytes(trace)
    if not _FAILURE.search(records):
        return None
    # These would slow every runner's start.
    from .runs import Runs
    from .trace import Trace
    from .verdict import CrashFinder

    events = Trace(os.fsdecode(records))
    runs = Runs(events, command, str(trial_folder))
    if not (run := CrashFinder(events, runs, str(trial_folder)).first_crash()):
        return None
    return _crash_of(run, runs, events)


def _crash_of(run: Run, runs: Runs, events: Trace) -> Crash:
    text = re.sub(r'"?\$\{CLUSTERTOOL_[^}]*\}"?', "…", " ".join(" ".join(run.node.words).split()))
    text = (
        text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS].rpartition(" ")[0] + " …"
    )
    place = runs.place_of(run)
    where = f" ({place})" if place else ""
    rank = events.shells[run.step.shell].rank
    shown = _printable(f"`{text}`{where}")
    is_followed = any(node.later for node in (run.node, *run.node.ancestors()))
    is_last = not (run.caller or place or is_followed)
    return Crash(run.status or 1, shown, int(rank) if rank.isdigit() else None, is_last)


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()


def tail_at_crash(log: str) -> str:
    """Up to Python's last traceback, since the commands after a crash print too."""
    data = read_bytes(log, last=SEARCHED_BYTES)
    ends = [found.end() for found in _TRACEBACK.finditer(data)]
    # Whole lines only: nobody could hide half of a secret.
    lines = data[: max(ends, default=0)].split(b"\n")[len(data) == SEARCHED_BYTES :][-TAIL_LINES:]
    lines = [line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines]
    while sum(map(len, lines)) > TAIL_BYTES:
        del lines[0]
    return b"\n".join(lines).decode(errors="replace") or tail_of(log)
