"""Tell a trial's own files from those that it borrowed, and from ours."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Iterator

from ..files import read_bytes
from ..transfer import repository
from .listing import Listing, list_tree
from .own_links import LINKS, SHARED, own_links

BORROWED = ".borrowed.json"
RESTED = ".rested.json"
KEPT = "kept"


def borrowed_rows(folder: Path) -> Listing:
    for line in reversed(read_bytes(f"{folder}/{BORROWED}").splitlines()):
        with contextlib.suppress(ValueError):
            return list(json.loads(line))
    return []


def own_files(folder: Path) -> Iterator[str]:
    """What the trial wrote, whether or not it still runs."""
    rows, links = borrowed_rows(folder), own_links(folder)
    borrowed = {tuple(row) for row in rows}
    repositories = tuple(f"{top}.git/" for top in repositories_in(rows))
    for start in ("", *links):
        for row in list_tree(folder, start):
            parts = row[0].split("/")
            internal = parts[0] in (BORROWED, RESTED, KEPT, LINKS, SHARED) or "__pycache__" in parts
            internal = internal or row[0] in links or row[0].startswith(repositories)
            if row[1] != "folder" and tuple(row) not in borrowed and not internal:
                yield row[0]


def repositories_in(listing: Listing) -> list[str]:
    """The folders, each with its last slash, whose `.git` we built."""
    built = repository.BUILT
    return [row[0][: -len(built)] for row in listing if row[0].endswith(f"/{built}")]
