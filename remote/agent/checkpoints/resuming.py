"""Before an attempt starts: put its folder in order, and choose what it resumes from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterable, NamedTuple

from ..files import refresh, write_bytes
from . import layouts
from .copies import move
from .directory import SET_ASIDE, CheckpointDirectory, exists
from .fenced_copy import seed
from .layouts import Checkpoint
from .pointers import Pointer, may_be_pointer
from .tracking import ResumableSaves, is_whole_copy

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
        move(checkpoint, _aside(folder, number) / checkpoint.path, folder / checkpoint.path)


def _aside(folder: Path, number: int) -> Path:
    return folder / SET_ASIDE / f"attempt-{number}"


class _Resumer:
    def __init__(
        self, folder: Path, number: int, pattern: str, rejected: list[str], predecessors: list[Path]
    ) -> None:
        self._directory = CheckpointDirectory(folder, pattern)
        self._number = number
        self._aside = _aside(folder, number)
        self._rejected = rejected
        self._predecessors = predecessors
        self._notes: list[str] = []
        self._doubt_notes: set[str] = set()  # those that tell of the doubted
        self._doubted: list[Checkpoint] = []
        self._pointers: dict[str, Pointer] = {}
        self._with_optimizer: dict[str, set[str]] = {}  # the stamps of such a save, by each

    def run(self) -> Resumption:
        chosen = self._settle(set(self._rejected))
        if not chosen and self._rejected:
            # Starting over is dear, so the only one gets a second try.
            put_back(self._directory.root, self._number, self._doubted)
            self._notes = [note for note in self._notes if note not in self._doubt_notes]
            self._doubted = []
            chosen = self._settle({s for s in self._rejected if self._rejected.count(s) > 1})
        self._repair_pointers(chosen)
        return Resumption(chosen, self._notes, self._doubted)

    def _settle(self, refused: set[str]) -> Checkpoint | None:
        chosen = self._choose(self._tidy(refused))
        for predecessor in () if chosen else self._predecessors:
            for _ in range(SEEDING_TRIES):
                if seed(self._directory, predecessor, refused):
                    break
            if chosen := self._choose(self._tidy(refused)):
                self._notes.append(f"{chosen.path} was copied from the folder {predecessor.name}")
                break
        return chosen

    def _choose(self, heads: list[Checkpoint]) -> Checkpoint | None:
        directory = self._directory

        def resume_priority(head: Checkpoint) -> tuple[bool, tuple[int, float]]:
            """Weights with their optimizer beside them are as good as one file with both."""
            tier, saved_at = directory.resume_priority(head)
            is_paired = tier > 1 and head.stamp in self._with_optimizer
            return tier == layouts.TOP_TIER or is_paired, (tier, saved_at)

        usable = [head for head in heads if directory.pattern or not layouts.is_companion(head)]
        best = max(usable, key=resume_priority, default=None)
        if best and best.stamp in self._with_optimizer:
            save = self._with_optimizer[best.stamp]
            return max((c for c in usable if c.stamp in save), key=directory.standing_in_a_save)
        return best

    def _tidy(self, refused: set[str]) -> list[Checkpoint]:
        """Returns each family's newest good member. Nothing newer is left in sight."""
        directory, heads = self._directory, {}
        survey = ResumableSaves(directory, refused)
        self._notes += [note for note in survey.notes if note not in self._notes]
        self._pointers.update({pointer.path: pointer for pointer in directory.pointers})
        for save in survey.saves:
            if any(part.role == "optimizer" for part in save.values()):
                stamps = {part.stamp for part in save.values()}
                self._with_optimizer.update(dict.fromkeys(stamps, stamps))
        refused = refused | survey.doubted
        vacated: set[str] = set()
        attachments = [family for family in directory.attachments if survey.is_in_a_save(family[0])]
        for family in survey.families + attachments:
            for checkpoint in family:
                stamp, why = checkpoint.stamp, ""
                if stamp in refused:
                    why = "crashed the resumed program"
                elif not (checkpoint.path in directory.attached or survey.is_verified(stamp)):
                    why = "" if directory.is_complete(checkpoint, family, True) else "is incomplete"
                if stamp in survey.broken and not why:
                    why = "is part of an incomplete save"
                if not why:
                    heads[layouts.family_of(checkpoint.path)] = checkpoint
                    break
                self._set_aside(checkpoint, why, is_doubted=stamp in refused)
                vacated.add(checkpoint.path)
        copies = [
            (holder, copy)
            for holder, copy in survey.copies
            if copy.stamp not in refused | survey.broken and copy.path not in self._pointers
            if copy.path not in holder.attached or survey.is_in_a_save(copy)
        ]
        self._restore(copies, heads, vacated)
        self._repair_links(vacated, heads)
        attached = directory.attached.union(*(holder.attached for holder, _ in copies))
        if any(may_be_pointer(head.path) for head in heads.values()):
            directory.scan()  # the first release kept copies of pointers, and one may be back now
            self._pointers.update({pointer.path: pointer for pointer in directory.pointers})
        return [c for c in heads.values() if c.path not in attached | self._pointers.keys()]

    def _restore(
        self,
        copies: Iterable[tuple[CheckpointDirectory, Checkpoint]],
        heads: dict[str, Checkpoint],
        vacated: set[str],
    ) -> None:
        directory = self._directory
        for holder, copy in copies:
            name, place = layouts.family_of(copy.path), directory.root / copy.path
            if (
                not (copy.is_folder or place.is_symlink())
                and name not in heads
                and place.is_file()
                and not place.stat().st_size
            ):  # too short to be known for one
                self._set_aside(directory.describe(copy.path), "is incomplete")
            is_newer = name not in heads or (
                copy.path in vacated and copy.saved_at > heads[name].saved_at
            )
            is_wanted = is_newer and not (place.is_symlink() or exists(place))
            is_good = is_wanted and is_whole_copy(holder, copy)
            if is_good and holder.copy(copy, place):
                directory.mark_rested(copy)
                self._notes.append(f"{copy.path} was restored from its last verified copy")
                heads[name] = copy

    def _set_aside(self, checkpoint: Checkpoint, why: str, is_doubted: bool = False) -> None:
        target = self._aside / checkpoint.path
        if exists(target):
            target = target.with_name(f"{target.name}.{checkpoint.stamp}")
        move(checkpoint, self._directory.root / checkpoint.path, target)
        where = self._aside.relative_to(self._directory.root)
        self._notes.append(f"{checkpoint.path} {why}, and was moved to {where}/")
        if is_doubted:
            self._doubt_notes.add(self._notes[-1])
            self._doubted.append(checkpoint)

    def _repair_pointers(self, chosen: Checkpoint | None) -> None:
        """A script that follows DeepSpeed's `latest`, or the like, finds what we chose."""
        directory, found = self._directory, dict(self._pointers)
        if chosen and layouts.is_deepspeeds(chosen.names):  # without it, that loads nothing
            path = f"{os.path.dirname(chosen.path)}/latest"
            if not os.path.lexists(directory.root / path):
                found.setdefault(path, Pointer(path, "", 0))
        families = directory.scan() if found else []
        present = {member.path for family in families for member in family}
        for path, pointer in found.items():
            heads = [family[0] for family in families if pointer.follows(family[0].path)]
            if chosen and os.path.dirname(chosen.path) == os.path.dirname(path):
                is_only_choice = not heads and not pointer.named.isdigit()
                heads = [chosen] if is_only_choice or pointer.follows(chosen.path) else heads
            if not heads:
                self._set_aside(
                    file := directory.describe(path), "names no checkpoint that is left"
                )
                self._doubted += [file] if self._doubted else []
                continue
            directory.mark_rested(heads[0])  # the pointer may be the only proof of that
            text = pointer.text_for(heads[0], present, str(directory.root))
            if text != pointer.text:
                draft = (directory.root / path).with_name(".pointer.new")
                write_bytes(draft, text.encode())
                draft.rename(directory.root / path)
            if not pointer.names(heads[0]):
                self._notes.append(f"{path} now names {heads[0].path}")

    def _repair_links(self, vacated: set[str], heads: dict[str, Checkpoint]) -> None:
        """A `last.ckpt` that led to what was set aside leads to the one before."""
        root = self._directory.root
        for link in (link for link in self._directory.links if vacated and not link.exists()):
            target = os.path.relpath(os.path.realpath(link), os.path.realpath(root))
            if target in vacated:
                link.unlink()
                if head := heads.get(layouts.family_of(target)):
                    link.symlink_to(os.path.relpath(root / head.path, link.parent))


def look_afresh(folder: Path) -> None:
    """NFS may still show what this node saw of the folder before another node wrote in it."""
    for place in (folder, folder / layouts.CHECKPOINT_DIR, folder / "work"):
        refresh(place)
