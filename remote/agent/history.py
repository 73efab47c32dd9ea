"""What the storage knows of sweeps and their attempts, from which a store can be rebuilt."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .attempt.claims import CLAIMS
from .files import make_private, node_path, read_bytes, read_json, refresh, send_message, write_json
from .scope import Scope

if TYPE_CHECKING:
    from .protocol import AttemptFound, DescribeSweep, ReadHistory

SIGN_OF_LIFE_S = 1.0


def describe_sweep(scope: Scope, request: DescribeSweep) -> None:
    path = _description_of(node_path(request["storage"]), request["record"]["name"])
    with contextlib.suppress(OSError):  # it is only a spare, and must not keep the sweep back
        make_private(path.parent)
        write_json(path, request["record"])


def read_history(scope: Scope, request: ReadHistory) -> None:
    """Send each sweep, and each attempt that is not `known` and was not run by the `others`."""
    others = request["others"]
    skipped, said_at = set(request["known"]), time.monotonic()
    for storage in request["storages"]:
        root = node_path(storage)
        for name in _names_in(root / "sweeps"):
            record, claims = read_json(_description_of(root, name)), root / "sweeps" / name / CLAIMS
            send_message({"event": "sweep", "sweep": name, "record": record})
            for trial in _names_in(claims):
                for number in filter(str.isdigit, _names_in(claims / trial)):
                    key = f"{name}.{trial}.{number}"
                    claim = key not in skipped and read_json(claims / trial / number)
                    if claim and "origin" in claim and claim["origin"]["node"] not in others:
                        send_message(_attempt(key, claim, number))
                if time.monotonic() - said_at > SIGN_OF_LIFE_S:
                    said_at = time.monotonic()
                    send_message({"event": "reading"})


def _attempt(key: str, claim: dict[str, Any], number: str) -> AttemptFound:
    folder = node_path(claim["origin"]["folder"])
    refresh(folder)
    result = read_json(folder / f"result-{number}.json")  # first: the metrics are then complete
    rows, offset = [], 0
    for line in read_bytes(folder / f"metrics-{number}.jsonl").split(b"\n")[:-1]:
        offset += len(line) + 1
        with contextlib.suppress(ValueError):  # torn by a full disk or a power cut
            rows.append((offset, json.loads(line)))
    return {
        "event": "attempt",
        "key": key,
        "ticket": claim.get("ticket"),
        "setting": claim.get("setting"),
        "result": result,
        "rows": rows,
        "offset": offset,
    }


def _description_of(storage: Path, sweep: str) -> Path:
    return storage / "descriptions" / f"{sweep}.json"


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith(".look-"))
    except (FileNotFoundError, NotADirectoryError):
        return []
