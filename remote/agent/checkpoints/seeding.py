"""Give a fenced attempt what it needs of a folder whose writer may be alive. That is only read."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterator

from ..workspace import own_files
from . import layouts
from .integrity import mentioned
from .layouts import Checkpoint
from .shelf import SET_ASIDE, Shelf

FAMILIES = 8
SMALL_BYTES = 1 << 20
SMALL_FILES = 500


def seed(shelf: Shelf, predecessor: Path, refused: set[str]) -> bool:
    """False if the old writer got in the way."""
    if not predecessor.is_dir():
        return True
    source = Shelf(predecessor, shelf.pattern)
    families = source.scan()
    good: dict[str, tuple[Shelf, Checkpoint]] = {}
    for holder, checkpoint in _complete_in(source, families, refused):
        good.setdefault(layouts.family_of(checkpoint.path), (holder, checkpoint))
    if not good:
        return not families
    best = sorted(good.values(), key=lambda pair: pair[0].standing(pair[1]), reverse=True)
    wanted = best[:FAMILIES] + [pair for pair in best[FAMILIES:] if layouts.is_companion(pair[1])]
    holder, head = best[0]
    members = [member for family in families for member in family]
    earlier = [c for c in members if c.saved_at < head.saved_at and c.stamp not in refused]
    wanted += [(source, named) for named in mentioned(holder.root, head, earlier)[:FAMILIES]]
    heads = {name: checkpoint.path for name, (_, checkpoint) in good.items()}
    _copy_small_files(predecessor, shelf.root, {member.path for member in members}, heads)
    # Each is whole, so a copying that is cut short leaves at worst an earlier one to resume from.
    for holder, checkpoint in reversed(wanted):
        if not holder.copy(checkpoint, shelf.root / checkpoint.path):
            return False
        shelf.mark_rested(checkpoint)
    return True


def _complete_in(
    shelf: Shelf, families: list[list[Checkpoint]], refused: set[str]
) -> Iterator[tuple[Shelf, Checkpoint]]:
    """Each family's newest, then the copies."""
    for family in families:
        for checkpoint in (member for member in family if member.stamp not in refused):
            with contextlib.suppress(OSError):
                if shelf.is_complete(checkpoint, family, deep=True):
                    yield shelf, checkpoint
                    break
    yield from (pair for pair in shelf.kept() if pair[1].stamp not in refused)


def _copy_small_files(old: Path, new: Path, checkpoints: set[str], heads: dict[str, str]) -> None:
    """A script may need its `args.json`, or find its checkpoint through a `latest` link."""
    left = SMALL_FILES
    for path in own_files(old):
        parts = path.split("/")
        is_within = any("/".join(parts[:n]) in checkpoints for n in range(1, len(parts) + 1))
        is_scripts = len(parts) > 1 and parts[0] != SET_ASIDE and not is_within
        if not is_scripts or not all(map(layouts.is_searched, parts)):
            continue
        source, target = old / path, new / path
        with contextlib.suppress(OSError):
            if source.is_symlink():
                led_to = os.path.relpath(os.path.realpath(source), os.path.realpath(old))
                if head := heads.get(layouts.family_of(led_to)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.symlink_to(os.path.relpath(new / head, target.parent))
            elif left and _is_small_and_plain(source, path) and not os.path.lexists(target):
                left -= 1
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, target)


def _is_small_and_plain(file: Path, path: str) -> bool:
    is_small = file.is_file() and file.stat().st_size <= SMALL_BYTES
    return is_small and not layouts.is_checkpoint_file(path)
