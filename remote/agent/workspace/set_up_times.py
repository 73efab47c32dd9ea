"""When `setup`, `before` and trials ran.

What the first two wrote, and the packages that trials installed, would come again on a new disk.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import time
from typing import Iterator, NamedTuple

from ..files import read_bytes, write_bytes
from ..processes.logins import left_running
from ..processes.ownership import origin_of
from ..processes.table import read_table
from ..scope import COMMAND, VISITED, Scope

LONGEST_TICK_S = 0.02
WATCH_S = 0.25
_COPIER = re.compile(r"^(\S*/)?(scp .*-t|sftp-server|rsync --server)\b|@internal-sftp$")
_FILE = "set-up-times"


class Period(NamedTuple):
    """By the clock of the node's files."""

    began_ns: int
    ended_ns: int
    was_alone: bool  # else a trial or a person may have written meanwhile


@contextlib.contextmanager
def setting_up(scope: Scope) -> Iterator[None]:
    path = scope.folder / _FILE

    def now_ns() -> int:
        path.touch()
        return path.stat().st_ctime_ns

    def activity() -> list[int] | None:
        """It differs after a trial or a command that came and went. None while anyone is here."""
        marks = (scope.folder / name for name in ("attempts", VISITED))
        changed_ns = [mark.stat().st_ctime_ns if mark.exists() else 0 for mark in marks]
        return None if has_met.is_set() or _has_company() else changed_ns

    def watch() -> None:
        """For `ssh` and `scp`, which leave no mark. Seldom, where a look takes long."""
        pause_s = WATCH_S
        while before is not None and not has_ended.wait(pause_s):
            began = time.process_time()
            if _has_company():
                has_met.set()
                return
            pause_s = max(WATCH_S, 20 * (time.process_time() - began))

    has_met, has_ended = threading.Event(), threading.Event()
    if not (scope.folder / VISITED).exists():
        (scope.folder / VISITED).touch()
    before, last_ns = activity(), now_ns()
    # That clock moves in steps, and a file from just before must not count as set-up's.
    give_up = time.monotonic() + LONGEST_TICK_S
    while (began_ns := now_ns()) == last_ns and time.monotonic() < give_up:
        time.sleep(0.001)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
        with contextlib.suppress(OSError):
            _note(scope, Period(began_ns, now_ns(), before is not None and before == activity()))


def note_trial(scope: Scope, began: float) -> None:
    """It has just ended."""
    _note(scope, Period(int(began * 1e9), time.time_ns(), was_alone=False))


def _note(scope: Scope, period: Period) -> None:
    with contextlib.suppress(OSError):  # its files then count as the user's
        write_bytes(scope.folder / _FILE, json.dumps(period).encode() + b"\n", os.O_APPEND)


def periods(scope: Scope) -> list[Period]:
    """Without a record, all that is known is when each stage of `setup` ended."""
    found = []
    for line in read_bytes(scope.folder / _FILE).splitlines():
        with contextlib.suppress(ValueError, TypeError):
            found.append(Period(*json.loads(line)))
    ends = (stamp.stat().st_ctime_ns for stamp in scope.folder.glob("*.done"))
    first_ns = min((period.began_ns for period in found), default=None)
    return found + [Period(0, end, False) for end in ends if first_ns is None or end < first_ns]


def _has_company() -> bool:
    table, uid = read_table(), os.getuid()
    return bool(left_running(table, os.getpid())) or any(
        process.has_terminal
        or COMMAND in process.marks
        or _COPIER.search(process.command)
        or origin_of(process, table).attempt
        for process in table.values()
        if process.uid == uid
    )
