"""Notice that a trial wrote in what it shares with other trials behind a link.

The cluster's storage then has a note of that file or folder, so that later trials get their own.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from ..files import make_private, read_json, write_json
from ..trial_folder.own_links import SHARED
from .copy_files import for_each
from .link_views import MAX_LOOKS, OURS
from .output_names import is_output_file

NOTES = "outside"
CLOCK_SKEW_NS = 2 * 10**9  # between the trial's disk and the shared folder's
LEAST_LOOKS = 50  # in each of very many folders

_LOG = re.compile(r"\.(log|out|err|wandb)$|tfevents", re.I)


class Shared(NamedTuple):
    path: str  # in the trial's folder
    source: str
    facts: list[int]  # size and time at the start; of a link to outputs, 0 and its time
    whole: str = ""  # the data set that it is part of, if all of that is shared
    began: int = 0  # and then the time at which the trial got its link


def shared_save(storage: Path, folder: Path) -> str:
    """Why the attempt's result cannot be trusted, if so."""
    rows = [Shared(*row) for row in read_json(folder / SHARED) or []]
    linked_folders = sum(row.facts[:1] == [0] and not row.whole for row in rows)
    most = max(LEAST_LOOKS, MAX_LOOKS // max(1, linked_folders))

    def problem_with(row: Shared) -> str:
        facts = facts_of(row.source)
        if not (facts and row.facts) or facts == row.facts or not _is_still_shared(folder, row):
            return ""
        if row.whole or os.path.isdir(row.source):
            saved = _save_since(row, MAX_LOOKS if row.whole else most)
            return saved and _saved_in_folder(storage, row, saved)
        return _written_over(storage, folder, row)

    return next(filter(None, for_each(problem_with, rows)), "")


def facts_of(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def add_note(storage: Path, kind: str, path: str) -> None:
    file = storage / NOTES / f"{kind}-{zlib.crc32(os.fsencode(path)):08x}"
    if not file.exists():
        make_private(file.parent)
        write_json(file, path)


def notes_of(storage: Path, kind: str) -> set[str]:
    return set(filter(None, map(read_json, (storage / NOTES).glob(f"{kind}-*"))))


def times_of_sharing(storage: Path, data_set: str) -> list[range]:
    """In nanoseconds: when each attempt ran that saved in it."""
    notes = (note.split(" ", 2) for note in notes_of(storage, "shared"))
    return [range(int(began), int(ended)) for began, ended, path in notes if path == data_set]


def _saved_in_folder(storage: Path, row: Shared, saved: str) -> str:
    if row.began:
        add_note(storage, "shared", f"{row.began} {time.time_ns() + CLOCK_SKEW_NS} {row.whole}")
    add_note(storage, "written", row.whole or row.source)
    return (
        f"{saved} was saved in a data set or a large folder, where all trials shared it. "
        "Run fab resume. If this happens again, save in {{checkpoint_dir}} or another folder"
    )


def _written_over(storage: Path, folder: Path, row: Shared) -> str:
    add_note(storage, "written", row.source)
    os.unlink(f"{folder}/{row.path}")  # a later attempt must not take it for its own
    if _LOG.search(row.path):  # a run by hand may be adding to it, and no result depends on it
        return ""
    return (
        f"{row.source}, which all trials shared, was written over. "
        "From now on each gets a copy of it: fab resume"
    )


def _is_save(name: str) -> bool:
    return is_output_file(name) and "tfevents" not in name


def _is_still_shared(folder: Path, row: Shared) -> bool:
    try:
        return os.path.samefile(f"{folder}/{row.path}", row.source)
    except OSError:
        return False


def _save_since(row: Shared, most: int) -> str:
    """That file, or a newer save below that folder. Of a data set, only what changed is entered."""
    if not os.path.isdir(row.source):
        return row.source * _is_save(os.path.basename(row.source))
    waiting, looks, since = [row.source], 0, max(row.facts[1], row.began - CLOCK_SKEW_NS)
    while waiting and looks < most:
        with contextlib.suppress(OSError), os.scandir(waiting.pop(0)) as entries:
            for entry in itertools.islice(entries, most - looks):
                looks += 1
                if entry.is_dir(follow_symlinks=False):
                    is_unchanged = row.whole and entry.stat().st_mtime_ns <= row.facts[1]
                    waiting += [entry.path] * (not is_unchanged and not entry.name.startswith(OURS))
                elif _is_save(entry.name) and entry.stat().st_mtime_ns > since:
                    return entry.path
    return ""
