"""Before an attempt starts: put its folder in order, and choose what it resumes from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from ..files import refresh
from . import layouts
from .integrity import is_whole
from .layouts import Checkpoint
from .seeding import seed
from .shelf import SET_ASIDE, Shelf, remove

SEEDING_TRIES = 3  # the attempt that was given up may still be saving and deleting


class Resumption(NamedTuple):
    checkpoint: Checkpoint | None
    notes: list[str]
    doubted: list[Checkpoint]  # whole, but set aside because the program crashed on them


def resume(
    folder: Path, number: int, pattern: str, rejected: list[str], predecessors: list[Path]
) -> Resumption:
    """`rejected` has a checkpoint's stamp for each crash on it."""
    return _Resumer(folder, number, pattern, rejected, predecessors).run()


def put_back(folder: Path, number: int, doubted: list[Checkpoint]) -> None:
    """The program fails without them too, so they were not the cause."""
    for checkpoint in reversed(doubted):
        source = _aside(folder, number) / checkpoint.path
        if source.exists():
            remove(folder / checkpoint.path)
            source.rename(folder / checkpoint.path)


def _aside(folder: Path, number: int) -> Path:
    return folder / SET_ASIDE / f"attempt-{number}"


class _Resumer:
    def __init__(
        self, folder: Path, number: int, pattern: str, rejected: list[str], predecessors: list[Path]
    ) -> None:
        self._shelf = Shelf(folder, pattern)
        self._number = number
        self._aside = _aside(folder, number)
        self._rejected = rejected
        self._predecessors = predecessors
        self._notes: list[str] = []
        self._doubted: list[Checkpoint] = []

    def run(self) -> Resumption:
        chosen = self._settle(set(self._rejected))
        if not chosen and self._rejected:
            # Starting over is dear, so the only one gets a second try.
            put_back(self._shelf.root, self._number, self._doubted)
            self._notes = [note for note in self._notes if "crashed" not in note]
            self._doubted = []
            chosen = self._settle({s for s in self._rejected if self._rejected.count(s) > 1})
        return Resumption(chosen, self._notes, self._doubted)

    def _settle(self, refused: set[str]) -> Checkpoint | None:
        chosen = self._choose(self._tidy(refused))
        for predecessor in () if chosen else self._predecessors:
            for _ in range(SEEDING_TRIES):
                if seed(self._shelf, predecessor, refused):
                    break
            if chosen := self._choose(self._tidy(refused)):
                self._notes.append(f"{chosen.path} was copied from the folder {predecessor.name}")
                break
        return chosen

    def _choose(self, heads: list[Checkpoint]) -> Checkpoint | None:
        shelf = self._shelf
        usable = [head for head in heads if shelf.pattern or not layouts.is_companion(head)]
        return max(usable, key=shelf.standing, default=None)

    def _tidy(self, refused: set[str]) -> list[Checkpoint]:
        """Returns each family's newest good member. Nothing newer is left in sight."""
        shelf, heads = self._shelf, {}
        vacated: set[str] = set()
        for family in shelf.scan():
            for checkpoint in family:
                is_refused = checkpoint.stamp in refused
                if not is_refused and shelf.is_complete(checkpoint, family, deep=True):
                    heads[layouts.family_of(checkpoint.path)] = checkpoint
                    break
                self._set_aside(checkpoint, is_refused)
                vacated.add(checkpoint.path)
        for holder, copy in shelf.kept():
            name, place = layouts.family_of(copy.path), shelf.root / copy.path
            if (
                not (copy.is_folder or place.is_symlink())
                and name not in heads
                and place.is_file()
                and not place.stat().st_size
            ):
                self._set_aside(shelf.describe(copy.path), False)  # too short to be known for one
            is_newer = name not in heads or (
                copy.path in vacated and copy.saved_at > heads[name].saved_at
            )
            is_wanted = is_newer and copy.stamp not in refused and not os.path.lexists(place)
            is_good = is_wanted and is_whole(holder.root, copy, deep=True) is not False
            if is_good and holder.copy(copy, place):
                shelf.mark_rested(copy)
                self._notes.append(f"{copy.path} was restored from its last verified copy")
                heads[name] = copy
        self._mend_links(vacated, heads)
        return list(heads.values())

    def _set_aside(self, checkpoint: Checkpoint, is_doubted: bool) -> None:
        target = self._aside / checkpoint.path
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(target):
            target = target.with_name(f"{target.name}.{checkpoint.stamp}")
        (self._shelf.root / checkpoint.path).rename(target)
        why = "crashed the resumed program" if is_doubted else "is incomplete"
        where = self._aside.relative_to(self._shelf.root)
        self._notes.append(f"{checkpoint.path} {why}, and was moved to {where}/")
        if is_doubted:
            self._doubted.append(checkpoint)

    def _mend_links(self, vacated: set[str], heads: dict[str, Checkpoint]) -> None:
        """A `last.ckpt` that led to what was set aside leads to the one before."""
        root = self._shelf.root
        for link in (link for link in self._shelf.links if vacated and not link.exists()):
            target = os.path.relpath(os.path.realpath(link), os.path.realpath(root))
            if target in vacated:
                link.unlink()
                if head := heads.get(layouts.family_of(target)):
                    link.symlink_to(os.path.relpath(root / head.path, link.parent))


def look_afresh(folder: Path) -> None:
    """NFS may still show what this node saw of the folder before another node wrote in it."""
    for place in (folder, folder / layouts.CHECKPOINT_DIR, folder / "work"):
        refresh(place)
