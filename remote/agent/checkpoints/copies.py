"""Copy, move and remove checkpoints, so that none is ever half there."""

from __future__ import annotations

import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple, Protocol, Sequence

from ..files import try_link
from .layouts import Checkpoint


class Directory(Protocol):
    root: Path

    def is_unchanged(self, checkpoint: Checkpoint) -> bool: ...


class Copy(NamedTuple):
    holder: Directory
    checkpoint: Checkpoint
    target: Path
    may_link: bool = False

    def draft(self, ending: str) -> Path:
        return self.target.with_name(f".{self.target.name}{ending}.copy")


def copy_together(copies: Sequence[Copy]) -> bool:
    """All or none. False if a writer changed one meanwhile."""
    unflushed: dict[Path, os.stat_result] = {}
    try:
        is_sound = all(_make_draft(copy, unflushed) for copy in copies)
        _publish(copies if is_sound else (), unflushed)
        return is_sound
    finally:
        _remove_drafts(copies)


def copy_each(copies: Sequence[Copy]) -> list[Copy]:
    """Returns those that no writer changed meanwhile."""
    unflushed: dict[Path, os.stat_result] = {}
    try:
        sound = [copy for copy in copies if _make_draft(copy, unflushed)]
        _publish(sound, unflushed)
        return sound
    finally:
        _remove_drafts(copies)


def move(checkpoint: Checkpoint, source: Path, target: Path) -> None:
    """Behind a link, one of them may be on another file system."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for ending in checkpoint.endings:
        if os.path.lexists(f"{source}{ending}"):
            remove(Path(f"{target}{ending}"))
            shutil.move(f"{source}{ending}", f"{target}{ending}", _copy_to_disk)


def flush(root: Path, checkpoint: Checkpoint) -> None:
    """After this, a power cut leaves it whole."""
    for name in checkpoint.names:
        _flush(Path(f"{root}/{checkpoint.path}{'/' * checkpoint.is_folder}{name}"))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _make_draft(copy: Copy, unflushed: dict[Path, os.stat_result]) -> bool:
    """`unflushed` gets the source's status for each file that is not yet on the disk."""
    holder, checkpoint, target, may_link = copy
    target.parent.mkdir(parents=True, exist_ok=True)
    for ending in checkpoint.endings:
        source, draft = f"{holder.root}/{checkpoint.path}{ending}", copy.draft(ending)
        remove(draft)
        try:
            if checkpoint.is_folder:
                shutil.copytree(source, draft, copy_function=_copy_to_disk)
            elif not (may_link and try_link(source, draft)):
                shutil.copyfile(source, draft)
                unflushed[draft] = os.stat(source)
        except OSError:
            if holder.is_unchanged(checkpoint):
                raise
            return False
    return holder.is_unchanged(checkpoint)


def _publish(copies: Sequence[Copy], unflushed: dict[Path, os.stat_result]) -> None:
    """Only now do we wait for the disk: the program could have saved over the rest meanwhile."""
    endings = [(copy, ending) for copy in copies for ending in copy.checkpoint.endings]
    for draft in (copy.draft(ending) for copy, ending in endings):
        if status := unflushed.get(draft):
            _flush(draft)
            draft.chmod(stat.S_IMODE(status.st_mode))
            os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
    for copy, ending in endings:
        target = copy.target.with_name(copy.target.name + ending)
        remove(target)
        copy.draft(ending).rename(target)


def _remove_drafts(copies: Sequence[Copy]) -> None:
    for copy in copies:
        for ending in copy.checkpoint.endings:
            remove(copy.draft(ending))


def _copy_to_disk(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    _flush(Path(target))
    shutil.copystat(source, target)


def _flush(file: Path) -> None:
    """Before its time is set: NFS dates a file by the write that reaches the server."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
