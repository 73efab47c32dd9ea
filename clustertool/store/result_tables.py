"""Saving results.json and results.csv in a folder."""

from __future__ import annotations

from pathlib import Path

from clustertool.results.export import PARTIAL, TABLES, tables_of
from clustertool.results.ranking import Results
from clustertool.util.files import write_atomically


def write_tables(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in tables_of(results).items():
        write_atomically(folder / name, text.encode())
    for name in TABLES:  # the other pair is older, and may name another winner
        (folder / (name if results.omitted else PARTIAL + name)).unlink(missing_ok=True)
