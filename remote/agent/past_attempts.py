"""What the shared storage knows of a sweep's attempts, for a store that is behind."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .attempt.claims import CLAIMS
from .files import node_path, refresh, send_message
from .scope import Scope

if TYPE_CHECKING:
    from .protocol import PastAttempt, ReadPastAttempts


def tell_past_attempts(scope: Scope, request: ReadPastAttempts) -> None:
    """One message for each attempt of the trials that are not `settled`."""
    for sweep in request["sweeps"]:
        folder = node_path(sweep["folder"])
        refresh(folder / CLAIMS)
        for trial in sorted(set(_names(folder / CLAIMS)) - set(sweep["settled"])):
            numbers = (int(name) for name in _names(folder / CLAIMS / trial) if name.isdecimal())
            for number in sorted(numbers):
                # Any trial can write here, and none may keep the others' results out.
                with contextlib.suppress(LookupError, TypeError, ValueError):
                    send_message(_attempt(sweep["name"], folder, trial, number))


def _attempt(name: str, sweep: Path, trial: str, number: int) -> PastAttempt:
    claim = json.loads(_read(sweep / CLAIMS / trial / str(number)))
    fence = int(claim["origin"]["fence"])
    folder = sweep / (f"{trial}.{fence}" if fence else trial)
    refresh(folder)
    result = _parsed(_read(folder / f"result-{number}.json"))
    params = {param: typed for param, (_, typed) in dict(claim.get("setting") or {}).items()}
    rows, offset = [], 0
    for line in _read(folder / f"metrics-{number}.jsonl").splitlines(keepends=True):
        if line.endswith(b"\n"):
            offset += len(line)
            if row := _parsed(line):
                rows.append((offset, row))
    return {
        "sweep": name,
        "trial": trial,
        "number": number,
        "node": claim["origin"]["node"],
        "fence": fence,
        "version": claim["version"],
        # The first release kept them only in the folder, where the program may change them.
        "params": params or _parsed(_read(folder / "params.json")) or {},
        "end": result,
        "pulse": result and (result.get("pulse") or None),
        "rows": rows,
    }


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes() if stat.S_ISREG(path.lstat().st_mode) else b""
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return b""


def _parsed(data: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    return None
