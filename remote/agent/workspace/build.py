"""A trial's own working directory, made from a template.

A trial borrows it: real folders and copies of the files, so that whatever it writes is its own.
A hard link would pass a write on to every trial, or be read-only, as would the script's copy of it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import stat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

from .. import AgentError
from ..files import read_json, try_link, write_bytes
from ..transfer import repository
from ..trial_folder.contents import BORROWED, borrowed_rows, own_files, repositories_in
from ..trial_folder.listing import Listing, describe, describe_if_there, is_unchanged
from ..trial_folder.own_links import SHARED, recorded_links
from .copy_files import SMALL_BYTES, clone_file, copy_file, for_each
from .template import (
    DATA,
    OUTSIDE,
    bulk_of,
    data_targets,
    environments_of,
    outside_targets,
    seal_of,
    storage_of,
)

if TYPE_CHECKING:
    from ..protocol import AttemptSpec


def borrow(template: Path, folder: Path, command: str = "") -> Listing:
    """Show the template in the trial's folder. What an earlier attempt wrote stays."""
    listing = read_json(seal_of(template))
    if listing is None:
        raise AgentError(f"the code in {template} is gone; `fab resume` ships it again")
    give_back(folder, borrowed_rows(folder))
    if os.path.isdir(f"{folder}/{listing[0][0]}"):
        _make_copies_writable(folder, listing)
    missing = _missing(folder, listing)
    rows = [row[:2] for row in missing]
    views = []
    targets, data_sets = outside_targets(template, listing), data_targets(template, listing)
    if targets or data_sets:  # most trials have no such link, and start sooner without these
        from . import data_views, outside_links
        from .likely_writes import WriteGuess

        storage, guess = storage_of(template), WriteGuess(template, folder, command)
        views = outside_links.open_views(storage, folder, targets, guess) if targets else []
        data = data_views.open_data(storage, folder, data_sets, guess) if data_sets else []
        rows += [[view.path, "folder"] for view in data if view.own]
        views += data
        rows += [row for view in views for row in view.rows()]
    # Listed first without their sizes: if we are cut short, all of them are taken back.
    write_bytes(f"{folder}/{BORROWED}", json.dumps(rows).encode())
    _show(template, folder, missing, bulk_of(listing))
    if views:
        outside_links.fill(folder, views)
    rows = [row for row in for_each(lambda row: describe_if_there(folder, row[0]), rows) if row]
    write_bytes(f"{folder}/{BORROWED}", b"\n" + json.dumps(rows).encode(), os.O_APPEND)
    return rows


@contextlib.contextmanager
def links_shown_here(template: Path, folder: Path, command: str) -> Iterator[None]:
    """For a node that works in the lead's folder, but may have a disk of its own behind a link."""
    rows = []
    if recorded_links(folder):
        from .likely_writes import WriteGuess
        from .outside_links import show_here

        targets = outside_targets(template, read_json(seal_of(template)) or [])
        rows = show_here(
            storage_of(template), folder, targets, WriteGuess(template, folder, command)
        )
        rows = [row for row in (describe_if_there(folder, row[0]) for row in rows) if row]
    try:
        yield
    finally:
        for row in reversed(_within_trial(folder, rows)):
            _remove_if_unchanged(folder, row)


def command_of(spec: AttemptSpec) -> str:
    """With its variables. It tells where behind a link the trial may write."""
    return " ".join([spec["script"], *spec["env"].values()])


def shared_write(template: Path, folder: Path, borrowed: Listing) -> str:
    """Why the attempt fails, if it wrote where other trials read."""
    problem = ""
    if os.path.exists(f"{folder}/{SHARED}"):
        from .shared_saves import shared_save

        problem = shared_save(storage_of(template), folder)
    if path := overwritten_link(template, folder, borrowed):
        return (
            f"{path}, which all trials share, was written over. "
            "Name it in .gitignore, so that each trial makes its own"
        )
    return problem


def overwritten_link(template: Path, folder: Path, borrowed: Listing) -> str:
    """A shared file that changed while the trial ran. Read-only does not stop root."""
    for row in (row for row in borrowed if row[2] > SMALL_BYTES and not is_unchanged(folder, *row)):
        with contextlib.suppress(OSError):
            if (folder / row[0]).samefile(template / row[0]):
                (folder / row[0]).unlink()  # a later attempt must not take it for its own
                return str(row[0])
    return ""


def give_back(folder: Path, borrowed: Listing) -> None:
    """Remove what was borrowed and not changed, which leaves the trial's own output."""
    links = recorded_links(folder)
    borrowed = _within_trial(folder, borrowed)
    remove = functools.partial(_remove_if_unchanged, folder)
    for_each(remove, [row for row in borrowed if row[1] != "folder"])
    for top in repositories_in(borrowed):
        repository.remove(f"{folder}/{top}")
    folders = [row for row in reversed(borrowed) if row[1] == "folder"]
    for row in folders:
        remove(row)
    if links:
        from .outside_links import close_views

        close_views(folder)
        for row in folders:  # those that held only such a link
            remove(row)
    for name in (SHARED, BORROWED):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{folder}/{name}")


def _within_trial(folder: Path, rows: Listing) -> Listing:
    """The script may have pointed a link at the user's own files, which look just the same."""
    if not (links := recorded_links(folder)):
        return rows
    homes = tuple(f"{home}/" for home in (os.path.realpath(folder), *links.values()))
    parents = {os.path.dirname(row[0]) for row in rows}
    ours = {path for path in parents if f"{os.path.realpath(folder / path)}/".startswith(homes)}
    return [row for row in rows if os.path.dirname(row[0]) in ours]


def _remove_if_unchanged(folder: Path, row: list[Any]) -> None:
    if len(row) == 2 or is_unchanged(folder, *row):
        with contextlib.suppress(OSError):  # a folder that holds output stays
            (os.rmdir if row[1] == "folder" else os.unlink)(f"{folder}/{row[0]}")


def _missing(folder: Path, listing: Listing) -> Listing:
    """The rows to show. An environment that `before` made is one link, like those of `setup`."""
    environments = environments_of(listing)
    missing, is_new = [], {"": False}  # by folder that is entered
    tops = repositories_in(listing)
    lent = {f"{top}{name}" for top in tops for name in (".git/objects", repository.DESCRIPTION)}
    for row in listing:
        path, parent = row[0], row[0].rpartition("/")[0]
        if parent not in is_new or OUTSIDE in row[4:] or DATA in row[4:] or path in lent:
            continue
        is_missing = is_new[parent] or not os.path.lexists(f"{folder}/{path}")
        if is_missing and path in environments:
            missing.append([path, "environment"])
            continue
        if is_missing:
            missing.append(row)
        if row[1] == "folder" and (is_missing or _may_be_filled(folder, path)):
            is_new[path] = is_missing
    return missing


def _may_be_filled(folder: Path, path: str) -> bool:
    """Not what an earlier attempt put in a folder's place, nor a repository that it made."""
    return describe(folder, path)[1] == "folder" and not path.endswith("/.git")


def _show(template: Path, folder: Path, rows: Listing, bulk: set[str]) -> None:
    def show(row: list[Any]) -> None:
        source, target = f"{template}/{row[0]}", f"{folder}/{row[0]}"
        if row[1] != "file":
            os.symlink(os.readlink(source) if row[1] == "link" else source, target)
            return
        status = os.lstat(source) if os.path.lexists(source) else None
        if not status or [status.st_size, status.st_mtime_ns] != row[2:4]:
            raise AgentError(f"a trial wrote over {source}; `fab resume` ships it again")
        if row[0] in bulk and clone_file(source, target, status, stat.S_IWUSR):
            return
        if not (row[0] in bulk and try_link(source, target)):
            copy_file(source, target, status, stat.S_IWUSR)

    for row in (row for row in rows if row[1] == "folder"):
        with contextlib.suppress(FileExistsError):  # it holds a link that leads outside
            os.mkdir(f"{folder}/{row[0]}")
    for_each(show, [row for row in rows if row[1] != "folder"])
    for top in repositories_in(rows):
        repository.lend_objects(f"{template}/{top}", f"{folder}/{top}")


def _make_copies_writable(folder: Path, listing: Listing) -> None:
    """Those that an earlier attempt made of read-only files, and that this one may make again."""
    sizes = {row[2] for row in listing if row[1] == "file"}
    for path in own_files(folder):
        with contextlib.suppress(OSError):
            status = os.lstat(f"{folder}/{path}")
            is_copy = status.st_size in sizes and status.st_nlink == 1
            if is_copy and not status.st_mode & stat.S_IWUSR:
                os.chmod(f"{folder}/{path}", stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
