"""Which attempts of a trial have begun, as its storage knows it.

A supervisor whose store is behind may ask for an attempt that has run already. The claim keeps it
from running twice, and leads to its result.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from .. import FOLDER_FORMAT, AgentError
from ..files import make_private, node_path, read_json, refresh, write_bytes
from .records import AttemptRecord

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, StoredResult

CLAIMS = ".claims"


def claim_or_recall(spec: AttemptSpec, record: AttemptRecord) -> AttemptEnd | None:
    """None if the attempt is ours to run. Else how it ended, as far as can be known."""
    claims = node_path(f"{os.path.dirname(spec['folder'])}/{CLAIMS}/{spec['trial']}")
    mine = f"{claims}/{spec['number']}"
    make_private(claims)
    if spec["number"] > 1:
        refresh(claims)
    numbers = [int(name) for name in os.listdir(claims) if name.isdigit()]
    if numbers:
        _refuse_newer(claims, max(numbers))
    if spec["number"] not in numbers and max(numbers, default=0) > spec["number"]:
        return {"lost": "a later attempt had begun already", "is_blameless": True}
    try:
        claim: dict[str, Any] = {
            "format": FOLDER_FORMAT,
            "origin": spec["origin"],
            "version": spec["version"],
        }
        claim.update(ticket=spec["ticket"], setting=spec["setting"])  # to rebuild a store from
        write_bytes(mine, json.dumps(claim).encode(), os.O_EXCL)
    except FileExistsError:
        claim = read_json(mine) or {}
        lost: AttemptEnd = {
            "lost": "it had begun already, and left no result",
            "is_blameless": True,
        }
        result = _result_of(claim, spec["number"], spec["version"])
        _take_over(claim, spec["number"], result, record, spec["version"])
        end: AttemptEnd = result or {**lost, "survivors": True}
        end["origin"] = claim.get("origin")
        return end
    return _success_of_lost(claims, spec, record)


def _refuse_newer(claims: Path, number: int) -> None:
    claim = read_json(claims / str(number))
    if claim:
        folder = node_path(claim["origin"]["folder"]) if "origin" in claim else claims
        result = read_json(folder / f"result-{number}.json") or {}
        if max(claim.get("format", 1), result.get("format", 1)) > FOLDER_FORMAT:
            raise AgentError(f"{folder} was written by a newer clustertool. Upgrade this one")


def _success_of_lost(claims: Path, spec: AttemptSpec, record: AttemptRecord) -> AttemptEnd | None:
    """An attempt may finish just before its machine goes, and so pass for lost."""
    for number in (lost["number"] for lost in spec["unheard"] if not lost["was_given_up"]):
        claim = read_json(claims / str(number)) or {}
        result = _result_of(claim, number, spec["version"])
        if result.get("exit") == 0 and not any(map(result.get, ("stopped", "cause", "error"))):
            result["pulse"]["notes"] = [f"attempt {number} had finished, so nothing was run again"]
            _take_over(claim, number, result, record, spec["version"])
            result.update({"seconds": 0, "origin": claim["origin"]})
            return result
    return None


def _result_of(claim: dict[str, Any], number: int, version: str) -> StoredResult:
    if claim.get("version") != version:
        return {}
    folder = node_path(claim["origin"]["folder"])
    refresh(folder)
    return cast("StoredResult", read_json(folder / f"result-{number}.json") or {})


def _take_over(
    claim: dict[str, Any], number: int, result: StoredResult, record: AttemptRecord, version: str
) -> None:
    """Make the record tell of that attempt."""
    if claim.get("version") == version:
        with contextlib.suppress(OSError):
            metrics = node_path(claim["origin"]["folder"]) / f"metrics-{number}.jsonl"
            shutil.copyfile(metrics, record.points)
        record.write_pulse(result.pop("pulse", {}))
