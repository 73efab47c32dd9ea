"""Keep safe copies, in kept/, of the checkpoints that a program saves over."""

from __future__ import annotations

import shutil
from typing import Callable, Collection

from ..trial_folder.contents import KEPT
from . import layouts
from .copies import Copy, copy_each, remove
from .directory import CheckpointDirectory, exists
from .layouts import Checkpoint
from .saves import Save, SaveGroup

COPIES = 2  # the newest, and one to fall back on
GUARDED_SAVES = 4
SPARE_ROOM = 3  # times the checkpoint: a copy must never be what fills the disk


class SafeCopies:
    def __init__(self, directory: CheckpointDirectory, note: Callable[[str], None]) -> None:
        self.held: set[str] = set()  # the stamps of the copies
        self._directory, self._note = directory, note
        self._guarded: dict[str, Checkpoint] = {}  # the last that was copied, by family
        self._positions: dict[str, set[tuple[int, ...]]] = {}  # two at most, by family

    def knows(self, path: str) -> bool:
        return layouts.family_of(path) in self._positions

    def notice(self, checkpoints: list[Checkpoint]) -> None:
        for path in (checkpoint.path for checkpoint in checkpoints):
            seen = self._positions.setdefault(layouts.family_of(path), set())
            if len(seen) < 2:
                seen.add(layouts.position_of(path))

    def guard(
        self,
        done: list[list[Checkpoint]],
        attached: list[list[Checkpoint]],
        split_saves: list[SaveGroup],
        present: Collection[str],
    ) -> None:
        """The newest of each of these families is complete. `present` are all stamps in sight."""
        groups = {name: group for group in split_saves for name in group.order}

        def group_of(family: list[Checkpoint]) -> SaveGroup | None:
            return groups.get(layouts.series_of(family[0].path)[0])

        def is_at_risk(family: list[Checkpoint]) -> bool:
            """A script may delete the last model before the next one's optimizer is written."""
            is_alone = len(family) == 1 and not family[0].is_folder
            return self._is_exposed(family) or (is_alone and bool(group_of(family)))

        exposed = [
            family for family in done + list(filter(group_of, attached)) if is_at_risk(family)
        ]
        owners = [group_of(family) or family[0].path for family in exposed]
        guarded = list(dict.fromkeys(owners))[:GUARDED_SAVES]
        has_copied = False
        for owner in guarded:
            has_copied |= self._copy([f for f, other in zip(exposed, owners) if other == owner])
        safe = {layouts.family_of(f[0].path) for f in done + attached if not is_at_risk(f)}
        needless = safe & self._guarded.keys()
        for name in needless:
            del self._guarded[name]
        if has_copied or needless:
            most = {**dict.fromkeys(self._guarded, COPIES), **dict.fromkeys(needless, 0)}
            self._drop_copies(most, split_saves, present)

    def _is_exposed(self, family: list[Checkpoint]) -> bool:
        """A series may show only one member at a time, as Lightning's does."""
        positions = self._positions[layouts.family_of(family[0].path)]
        return layouts.may_be_overwritten(family) and len(positions) < 2

    def _copy(self, save: list[list[Checkpoint]]) -> bool:
        """True if that made a new copy."""
        directory, copies, taken = self._directory, [], 0
        # In the order in which they will be saved over.
        for family in sorted(save, key=lambda family: family[0].saved_at):
            newest = family[0]
            last = self._guarded.get(layouts.family_of(newest.path))
            target = directory.root / KEPT / newest.stamp / newest.path
            if (last and last.stamp == newest.stamp) or exists(target):
                continue
            # A script that publishes by rename never writes in this file again. On NFS,
            # startup/_clustertool_saves.py makes the same true of one that saves over its file.
            may_link = not self._is_exposed(family) or bool(
                last and last.path == newest.path and last.inode != newest.inode
            )
            if (
                may_link
                or shutil.disk_usage(directory.root).free - taken >= SPARE_ROOM * newest.size
            ):
                copies.append(Copy(directory, newest, target, may_link))
                taken += 0 if may_link else newest.size
            else:
                self._note(f"there is no room for a safe copy of {newest.path}")
        made = copy_each(copies)
        for copy in copies:
            if copy in made:
                self._guarded[layouts.family_of(copy.checkpoint.path)] = copy.checkpoint
            else:
                remove(directory.root / KEPT / copy.checkpoint.stamp)
        return bool(made)

    def _drop_copies(
        self, most: dict[str, int], split_saves: list[SaveGroup], present: Collection[str]
    ) -> None:
        """All but so many of each family, and those that make a whole save."""
        copies = self._directory.kept()
        self.held = {copy.stamp for _, copy in copies}
        spared = set()
        for group in split_saves:
            # What lies in its place will be saved over, so the last that is all copies stays too.
            whole = [save for save in group.saves if self.is_at_hand(save, present)][-COPIES:]
            whole += [save for save in group.saves if self.is_at_hand(save, ())][-1:]
            spared |= {part.stamp for save in whole for part in save.values()}
        for name, keep in most.items():
            alike = [(holder, c) for holder, c in copies if layouts.family_of(c.path) == name]
            for holder, copy in alike[keep:]:
                if not (keep and copy.stamp in spared):
                    remove(holder.root)
                    self.held.discard(copy.stamp)

    def is_at_hand(self, save: Save, present: Collection[str]) -> bool:
        return all(part.stamp in self.held or part.stamp in present for part in save.values())
