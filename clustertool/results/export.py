"""Results as JSON and CSV."""

from __future__ import annotations

import csv
import io
import json
import re
from typing import Any

import msgspec

from clustertool.results.ranking import Results

TABLES, PARTIAL = ("results.json", "results.csv"), "partial-"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def to_json(value: object) -> str:
    """NaN and infinity become null."""
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=2).decode()


def results_json(results: Results) -> str:
    results.check_whole("JSON")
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


def results_csv(results: Results) -> str:
    text = io.StringIO()
    records = results.records()
    rows = [list(records[0]), *(record.values() for record in records)] if records else []
    csv.writer(text).writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue()


def tables_of(results: Results) -> dict[str, str]:
    """The head of a ranking has other names, so that no program takes it for the whole."""
    prefix, listed = PARTIAL * bool(results.omitted), results.partial()
    texts = results_json(listed) + "\n", results_csv(listed)
    return {prefix + name: text for name, text in zip(TABLES, texts, strict=True)}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value)
    # A spreadsheet would run it as a formula; the apostrophe marks it as text.
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
