"""What the storage knows of sweeps and their attempts, for a store that is behind or lost."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..attempt.claims import CLAIMS
from ..attempt.records import AttemptRecord
from ..files import make_private, node_path, refresh, send_message, write_json
from ..scope import Scope

if TYPE_CHECKING:
    from ..protocol import AttemptFound, DescribeSweep, ReadHistory

SIGN_OF_LIFE_S = 1.0


def describe_sweep(scope: Scope, request: DescribeSweep) -> None:
    path = _description_of(node_path(request["storage"]), request["record"]["name"])
    with contextlib.suppress(OSError):  # it is only a spare, and must not keep the sweep back
        make_private(path.parent)
        write_json(path, request["record"])


def read_history(scope: Scope, request: ReadHistory) -> None:
    """Send each sweep of the `storages`, then the attempts of those and of the `sweep_folders`."""
    folders = [node_path(folder) for folder in request["sweep_folders"]]
    # Whole storages are read before they are deleted, so a record that is refused must show.
    strict = bool(request["storages"])
    for root in map(node_path, request["storages"]):
        for name in _names_in(root / "sweeps"):
            record = _read_object(_description_of(root, name), strict)
            send_message({"event": "sweep", "sweep": name, "record": record})
            folders.append(root / "sweeps" / name)
    known, said_at = set(request["known"]), time.monotonic()
    for sweep in folders:
        refresh(sweep / CLAIMS)
        for trial in _names_in(sweep / CLAIMS):
            for number in _unknown_attempts(sweep, trial, known):
                # Any trial can write here, and none may keep the others' results out.
                with contextlib.suppress(LookupError, TypeError, ValueError):
                    claim = json.loads(_read(sweep / CLAIMS / trial / str(number), strict))
                    if claim["origin"]["node"] not in request["others"]:
                        send_message(_attempt(scope, sweep, trial, number, claim, strict))
            if time.monotonic() - said_at > SIGN_OF_LIFE_S:
                said_at = time.monotonic()
                send_message({"event": "reading"})


def _unknown_attempts(sweep: Path, trial: str, known: set[str]) -> list[int]:
    key = f"{sweep.name}.{trial}"
    names = [] if key in known else _names_in(sweep / CLAIMS / trial)
    return sorted(int(name) for name in names if name.isdecimal() and f"{key}.{name}" not in known)


def _attempt(
    scope: Scope, sweep: Path, trial: str, number: int, claim: dict[str, Any], strict: bool
) -> AttemptFound:
    fence = int(claim["origin"]["fence"])
    folder = sweep / (f"{trial}.{fence}" if fence else trial)
    refresh(folder)
    # First, since the metrics are then complete.
    result = _read_object(folder / f"result-{number}.json", strict)
    rows, offset = [], 0
    for line in _read(folder / f"metrics-{number}.jsonl", strict).split(b"\n")[:-1]:
        offset += len(line) + 1
        if row := _parse_object(line):  # it may be torn by a full disk or a power cut
            rows.append((offset, row))
    params = {name: typed for name, (_, typed) in dict(claim.get("setting") or {}).items()}
    its_node = Scope(scope.cluster, claim["origin"]["node"])
    return {
        "event": "attempt",
        "sweep": sweep.name,
        "trial": trial,
        "number": number,
        "node": claim["origin"]["node"],
        "fence": fence,
        "version": claim["version"],
        # The first release kept them only in the folder, where the program may change them.
        "params": params or _read_object(folder / "params.json", strict=False) or {},
        "ticket": claim.get("ticket"),
        "setting": claim.get("setting"),
        "result": result,
        "rows": rows,
        "is_unheard": AttemptRecord(its_node, f"{sweep.name}.{trial}.{number}").is_claimed(),
    }


def _description_of(storage: Path, sweep: str) -> Path:
    return storage / "descriptions" / f"{sweep}.json"


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith(".look-"))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _read(path: Path, strict: bool) -> bytes:
    """Only a plain file: a pipe would hang the reader, and a link may lead to a secret."""
    try:
        return path.read_bytes() if stat.S_ISREG(path.lstat().st_mode) else b""
    except (FileNotFoundError, NotADirectoryError):
        return b""
    except PermissionError:
        if strict:
            raise
        return b""


def _read_object(path: Path, strict: bool) -> dict[str, Any] | None:
    return _parse_object(_read(path, strict))


def _parse_object(data: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    return None
