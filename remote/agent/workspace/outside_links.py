"""Give a trial its own folder in place of one that a link of the workdir leads to.

    /scratch/me/runs                                                 only read
    /scratch/me/.clustertool-NAME-ID/sweeps/SWEEP/TRIAL/work/runs    where its `work/runs` leads

The cluster's storage has a note of each such `.clustertool-NAME-ID`, so that it can be deleted.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Callable, NamedTuple

from .. import AgentError
from ..files import make_private, node_path, refresh, try_link, write_bytes, write_json
from ..scope import Scope
from ..trial_folder.own_links import LINKS, SHARED, own_links, recorded_links
from .copy_files import clone_file, copy_file, for_each
from .likely_writes import WriteGuess
from .link_views import OURS, ViewEntry, ViewPlanner
from .output_names import holds_outputs
from .own_folders import ForeignFolderError, claim_folder, require_own
from .shared_saves import NOTES, Shared, add_note, facts_of, notes_of

if TYPE_CHECKING:
    from ..protocol import Purge


class View(NamedTuple):
    path: str  # of the link, in the trial's folder
    source: str
    own: str  # empty if the link leads to the source itself
    missing: list[ViewEntry]
    watched: list[str]  # within a source that is shared as a whole

    def rows(self) -> list[list[str]]:
        """What it borrows."""
        if not self.own:
            return [[self.path, "link"]]
        kinds = {"folder": "folder", "link": "link", "whole": "link"}
        return [[f"{self.path}/{one.path}", kinds.get(one.how, "file")] for one in self.missing]


def open_views(
    storage: Path, folder: Path, targets: dict[str, str], guess: WriteGuess
) -> list[View]:
    """Make the links and the own folders. `fill` shows the sources in them."""
    planner = ViewPlanner(guess, notes_of(storage, "written"))
    known = recorded_links(folder)
    views: list[View] = []
    sources = {path: os.path.realpath(target) for path, target in targets.items()}
    for path in _in_order(sources):
        link, source, own = f"{folder}/{path}", sources[path], known.get(path, "")
        is_made = bool(own) and os.path.realpath(link) == own
        has_own_files = is_made or is_real_folder(link)
        if os.path.lexists(link) and not has_own_files:
            continue  # the script put something else there
        if not has_own_files and (inner := _within_a_view(views, source)):
            views.append(View(path, inner, "", [], []))
            continue
        root, name = _root_for(source, storage.name), os.path.basename(path)
        shown, watched = planner.plan(source, name, has_own_files) if root else (None, [])
        if shown is None:
            views += [] if has_own_files else [View(path, source, "", [], watched)]
            continue
        require_own(root)
        if not is_made:
            add_note(storage, "root", root)
            # Never the name of one on another node, or it would pass for this one there.
            trial = folder.name + f"-{os.urandom(3).hex()}" * bool(own)
            own = _new_folder(f"{root}/sweeps/{folder.parent.name}", trial, path)
            require_own(root)  # it goes whenever it is empty, so it may be new
            known[path] = own
            write_json(folder / LINKS, known)
            if has_own_files:
                _move_contents(link, own)
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(own, link)
        views.append(
            View(path, source, own, missing_from(own, shown) if has_own_files else shown, [])
        )
    return views


def fill(folder: Path, views: list[View]) -> None:
    shared: list[Shared] = []
    for view in views:
        if view.own:
            shared += _show(view)
            continue
        os.symlink(view.source, f"{folder}/{view.path}")
        began = os.lstat(f"{folder}/{view.path}").st_mtime_ns
        for inner in view.watched:
            path, source = (os.path.normpath(f"{top}/{inner}") for top in (view.path, view.source))
            shared.append(Shared(path, source, facts_of(source), view.source, began))
    write_bytes(folder / SHARED, json.dumps(shared).encode())


def show_here(
    storage: Path, folder: Path, targets: dict[str, str], guess: WriteGuess
) -> list[list[str]]:
    """Make the own folders that the lead made on another disk. Returns what they borrow."""
    planner = ViewPlanner(guess, notes_of(storage, "written"))
    rows = []
    for path, own in ((path, own) for path, own in own_links(folder).items() if path in targets):
        source = os.path.realpath(targets[path])
        claim_folder(_root_of(own))
        make_private(os.path.dirname(own))
        try:
            os.mkdir(own)
        except FileExistsError:  # the lead's disk, or what this node wrote in an earlier attempt
            continue
        else:
            shown = planner.plan(source, os.path.basename(path), True).shown or []
            view = View(path, source, own, shown, [])
            _show(view)
            rows += view.rows()
    return rows


def close_views(folder: Path) -> None:
    """Forget the own folders that hold nothing, and unlink those that this node does not have."""
    known = recorded_links(folder)
    kept = dict(known)
    for path, own in known.items():
        with contextlib.suppress(OSError):
            os.rmdir(own)
            del kept[path]
            _remove_empty_parents(own)
        if not os.path.isdir(own):
            with contextlib.suppress(OSError):
                if os.readlink(f"{folder}/{path}") == own:
                    os.unlink(f"{folder}/{path}")
    if kept != known:
        write_json(folder / LINKS, kept)


def delete_own_folders(scope: Scope, request: Purge) -> None:
    """Before the storage goes, which has the only list of them."""
    for storage in map(node_path, request["storages"]):
        try:
            require_own(storage)
        except ForeignFolderError:  # its list is not ours either; `clean` reports it
            continue
        refresh(storage / NOTES)
        for root in notes_of(storage, "root"):
            if os.path.basename(root) != f"{OURS}-{scope.cluster}":
                raise AgentError(f"{root} is not a folder of this cluster")
            require_own(root)
            for _ in range(3):  # nodes that share it delete side by side
                shutil.rmtree(root, ignore_errors=True)
            if os.path.lexists(root):
                raise AgentError(f"could not delete {root}")


def _in_order(sources: dict[str, str]) -> list[str]:
    """Outputs first, since the links share limits. A folder comes before those inside it."""

    def place(path: str) -> tuple[int, bool, str]:
        around = sum(sources[path].startswith(f"{other}/") for other in sources.values())
        return around, not holds_outputs(os.path.basename(path)), path

    return sorted(sources, key=place)


def _within_a_view(views: list[View], source: str) -> str:
    """What a script writes through one link, it may read through another."""
    for view in (view for view in views if view.own):
        inner = os.path.relpath(source, view.source)
        is_shown = inner == "." or ViewEntry(inner, "folder") in view.missing
        if is_shown or (not inner.startswith("..") and is_real_folder(f"{view.own}/{inner}")):
            return os.path.normpath(f"{view.own}/{inner}")
    return ""


def _root_for(source: str, cluster: str) -> str:
    """Beside the source, where no walk of it looks. Empty if the user cannot write in it."""
    if not (os.path.isdir(source) and os.access(source, os.W_OK)):
        return ""
    parent = os.path.dirname(source)
    is_usable = os.access(parent, os.W_OK) and os.stat(parent).st_dev == os.stat(source).st_dev
    return os.path.join(parent if is_usable else source, f"{OURS}-{cluster}")


def _root_of(own: str) -> Path:
    return next(folder for folder in Path(own).parents if folder.name.startswith(f"{OURS}-"))


def _new_folder(sweep: str, trial: str, path: str) -> str:
    """One that is there belongs to a folder on another node, whose attempt may be alive."""
    for number in itertools.count():
        own = f"{sweep}/{trial}{f'-{number}' * bool(number)}/{path}"
        with contextlib.suppress(FileExistsError, FileNotFoundError):  # another trial tidies up
            make_private(os.path.dirname(own))
            os.mkdir(own)
            break
    return own


def _remove_empty_parents(own: str) -> None:
    while not os.path.basename(own).startswith(f"{OURS}-"):
        own = os.path.dirname(own)
        os.rmdir(own)


def _move_contents(old: str, new: str) -> None:
    """What a fenced attempt was given of its predecessor's files."""
    for name in os.listdir(old):
        shutil.move(f"{old}/{name}", f"{new}/{name}")
    os.rmdir(old)


def missing_from(own: str, shown: list[ViewEntry]) -> list[ViewEntry]:
    """What an earlier attempt wrote stays, and nothing is made behind a link of its making."""
    missing, folders = [], {""}
    for one in (one for one in shown if os.path.dirname(one.path) in folders):
        place = f"{own}/{one.path}"
        is_missing = not os.path.lexists(place)
        missing += [one] * is_missing
        if one.how == "folder" and (is_missing or is_real_folder(place)):
            folders.add(one.path)
    return missing


def is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _show(view: View) -> list[Shared]:
    """Returns what is shared."""
    for one in (one for one in view.missing if one.how == "folder"):
        os.mkdir(f"{view.own}/{one.path}")
    others = [one for one in view.missing if one.how != "folder"]
    return [row for row in for_each(_maker(view), others) if row]


def _maker(view: View) -> Callable[[ViewEntry], Shared | None]:
    may_clone = True

    def make(one: ViewEntry) -> Shared | None:
        nonlocal may_clone
        source, target = f"{view.source}/{one.path}", f"{view.own}/{one.path}"
        if one.how == "link":
            with contextlib.suppress(FileNotFoundError):
                os.symlink(_link_text(view.source, source), target)
            return None
        if one.how == "whole":
            os.symlink(source, target)
            if not os.path.isdir(source):
                return None
            return Shared(f"{view.path}/{one.path}", source, [0, os.lstat(target).st_mtime_ns])
        if one.status:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if one.how == "copy":
                    copy_file(source, target, one.status)
                    return None
                if may_clone and clone_file(source, target, one.status):
                    return None
                may_clone = False
        # A hard link is a file to `find -type f` and `tar` too.
        if not try_link(source, target):
            os.symlink(source, target)
        return Shared(f"{view.path}/{one.path}", source, facts_of(source))

    return make


def _link_text(root: str, link: str) -> str:
    """`latest -> exp1` leads to the trial's own exp1."""
    real = os.path.realpath(link)
    is_inside = f"{real}/".startswith(os.path.join(root, ""))
    return os.path.relpath(real, os.path.dirname(link)) if is_inside else real
