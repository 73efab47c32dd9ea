"""What would be lost with this node: work, logins and files."""

from __future__ import annotations

import itertools
import os
import re
from typing import TYPE_CHECKING

from ..processes.logins import sessions, started_by_hand
from ..processes.table import read_table
from ..scope import Scope
from .inspection import inspect
from .user_files import written_since_set_up

if TYPE_CHECKING:
    from ..protocol import FindUse, NodeUse

NAMED_FILES = 3
COMMAND_CHARACTERS = 300


def find_use(scope: Scope, request: FindUse) -> NodeUse:
    use = _processes(scope, request)
    if use["busy"] or use["logins"]:
        return use
    files = list(itertools.islice(written_since_set_up(scope, request), NAMED_FILES))
    # Again, since the walk may have taken minutes.
    return {**_processes(scope, request), "files": [_printable(path) for path in files]}


def _processes(scope: Scope, request: FindUse) -> NodeUse:
    seen = inspect(scope, {"rules": request["rules"], "callers": []})
    table, ignored = read_table(), request["rules"]["ignore"]
    found = {p.pid: p for find in (sessions, started_by_hand) for p in find(table, os.getpid())}
    # A shell's children say more of what it is for.
    commands = [found[pid].command for pid in sorted(found, reverse=True)]
    return {
        "busy": [_printable(one["command"]) for one in seen["occupants"] + seen["unlisted"]],
        "logins": [_printable(c) for c in commands if not any(re.search(p, c) for p in ignored)],
        "files": [],
    }


def _printable(text: str) -> str:
    return os.fsencode(text).decode(errors="replace")[:COMMAND_CHARACTERS]
