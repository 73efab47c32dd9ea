"""JSON and CSV."""

from __future__ import annotations

import csv
import io
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from clustertool.results.ranking import Results
from clustertool.store.cluster_state import write_whole

if TYPE_CHECKING:
    from clustertool.api.cluster import Cluster
    from clustertool.api.sweep import SweepStatus
    from clustertool.model.cost import Cost
    from clustertool.model.node import NodeStatus

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def to_json(value: object) -> str:
    """NaN and infinity become null."""
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=2).decode()


def results_json(results: Results) -> str:
    fields = (
        "trial",
        "params",
        "state",
        "attempts",
        "node",
        "metrics",
        "reason",
        "seconds",
        "code",
        "history",
    )
    return to_json(
        [
            {field: getattr(result, field) for field in fields}
            | {"ranked": results.standing(result) if results.metric else None}
            for result in results
        ]
    )


def status_json(
    cluster: Cluster, nodes: list[NodeStatus], sweeps: list[SweepStatus], cost: Cost | None
) -> str:
    fields = ("name", "counts", "paused", "waiting_for", "stuck", "finishing", "hook_failures")

    def summary(sweep: SweepStatus) -> dict[str, Any]:
        trials = [
            {key: getattr(result, key) for key in ("trial", "state", "quiet_since", "history")}
            for result in sweep.eventful
        ]
        return {field: getattr(sweep, field) for field in fields} | {
            "trials": trials,
            "jobs": [
                {"trial": one.trial, "waiting": one.is_waiting, **msgspec.structs.asdict(one.job)}
                for one in sweep.running
                if one.job
            ],
            "warnings": sweep.warnings,
            "advice": sweep.advice,
        }

    return to_json(
        {
            "name": cluster.name,
            "provider": cluster.provider,
            "launched": cluster.is_launched,
            "nodes": nodes,
            "cost": cost,
            "sweeps": [summary(sweep) for sweep in sweeps],
        }
    )


def results_csv(results: Results) -> str:
    text = io.StringIO()
    records = results.records()
    rows = [list(records[0]), *(record.values() for record in records)] if records else []
    csv.writer(text).writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue()


def tables_of(results: Results) -> dict[str, str]:
    return {"results.json": results_json(results) + "\n", "results.csv": results_csv(results)}


def write_tables(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in tables_of(results).items():
        write_whole(folder / name, text.encode())


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    # A spreadsheet would run it as a formula; the apostrophe marks it as text.
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
