"""While an attempt runs: notice its checkpoints, guard those it overwrites, prune old ones."""

from __future__ import annotations

import contextlib
import math
import shutil
import threading
import time
from typing import Callable, Collection

from ..workspace import KEPT
from . import layouts
from .integrity import is_whole, mentioned
from .layouts import Checkpoint
from .shelf import Shelf, remove

LOOK_EVERY_S = 0.5
IDLE_PER_LOOK = 20  # a large or slow folder is searched that much less often
FOLDER_REST_S = 2.0  # between two files of one save, nothing is open
COPIES = 2  # the newest, and one to fall back on
GUARDED_FAMILIES = 4
SPARE_ROOM = 3  # times the checkpoint: a copy must never be what fills the disk


class Custodian:
    def __init__(
        self,
        shelf: Shelf,
        keep: int,
        open_files: Callable[[], Collection[str] | None],
        note: Callable[[str], None],
        is_first: bool = False,
    ) -> None:
        """`open_files` lists what the program is writing; None once it no longer runs."""
        self.saves = 0  # complete checkpoints that this attempt has written
        self.changes = 0
        self.busy_since: float | None = None
        self.may_cut_a_folder = False  # as of the last `is_amid_a_folder`
        self._shelf, self._keep, self._open_files, self._note = shelf, keep, open_files, note
        self._turn = threading.Lock()
        present = [] if is_first else [c for family in shelf.scan() for c in family]
        self._inherited = {checkpoint.stamp for checkpoint in present}
        self._seen_at = dict.fromkeys(self._inherited, 0.0)
        self._complete: set[str] = set()
        self._guarded: dict[str, Checkpoint] = {}
        self._positions: dict[str, set[tuple[int, ...]]] = {}  # two at most, by family
        self._waits_since = math.inf  # for a moment to stop the program
        # When a growing folder last changed, and whether one was passed over. Another thread
        # reads the pair, so a look replaces it in one step.
        self._growth = (-math.inf, False)
        self._note_positions(present)

    def knows(self, path: str) -> bool:
        """A checkpoint has had such a name."""
        return layouts.family_of(path) in self._positions

    def watch(self, done: threading.Event) -> None:
        pause_s = 0.0
        while not done.wait(pause_s):
            pause_s = max(LOOK_EVERY_S, min(60.0, IDLE_PER_LOOK * self.look()))

    def look(self, is_at_rest: bool = False, guard: bool = True, prune: bool = True) -> float:
        """Returns how long the search took. With `is_at_rest`, no save was cut short."""
        with self._turn:
            self.busy_since = began = time.monotonic()
            search_s = 0.0
            try:
                families = self._shelf.scan()
                search_s = time.monotonic() - began
                self._notice(families)
                done = [family for family in families if self._is_done(family, is_at_rest)]
                self._note_growth([f for f in families if f[0].is_folder and f not in done])
                done.sort(key=lambda family: self._shelf.standing(family[0]), reverse=True)
                self.busy_since = None
                if guard:
                    self._guard(done)
                if prune:
                    self._prune(done, families)
            except OSError as error:
                self._note(f"its checkpoints could not be looked after: {error.strerror or error}")
            finally:
                self.busy_since = None
            return search_s

    def is_amid_a_folder(self) -> bool:
        """Some checkpoint of many files is still growing. It gives up on storage that hangs."""
        look = threading.Thread(target=self.look, args=(False, False, False), daemon=True)
        look.start()
        look.join(FOLDER_REST_S)
        if not look.is_alive():
            self._waits_since = min(self._waits_since, time.monotonic())
        changed_at, self.may_cut_a_folder = self._growth
        return time.monotonic() - changed_at < 2 * FOLDER_REST_S

    def drop_copies(self) -> None:
        with self._turn:
            shutil.rmtree(f"{self._shelf.root}/{KEPT}", ignore_errors=True)

    def _notice(self, families: list[list[Checkpoint]]) -> None:
        now, before = time.monotonic(), self._seen_at
        stamps = [checkpoint.stamp for family in families for checkpoint in family]
        self._seen_at = {stamp: before.get(stamp, now) for stamp in stamps}
        self.changes += bool(self._seen_at.keys() - before.keys())
        self._complete &= self._seen_at.keys()
        self._note_positions([checkpoint for family in families for checkpoint in family[:2]])

    def _note_growth(self, growing: list[list[Checkpoint]]) -> None:
        awaited = [self._seen_at[f[0].stamp] for f in growing if not self._never_rests(f)]
        self._growth = (max(awaited, default=-math.inf), len(awaited) < len(growing))

    def _never_rests(self, family: list[Checkpoint]) -> bool:
        """A save ended while we waited, and the next began at once. A resume can use the first."""
        return not layouts.may_be_overwritten(family) and any(
            member.stamp in self._complete and self._seen_at[member.stamp] > self._waits_since
            for member in family[1:2]
        )

    def _note_positions(self, checkpoints: list[Checkpoint]) -> None:
        for path in (checkpoint.path for checkpoint in checkpoints):
            seen = self._positions.setdefault(layouts.family_of(path), set())
            if len(seen) < 2:
                seen.add(layouts.position_of(path))

    def _is_exposed(self, family: list[Checkpoint]) -> bool:
        """A series may show only one member at a time, as Lightning's does."""
        positions = self._positions[layouts.family_of(family[0].path)]
        return layouts.may_be_overwritten(family) and len(positions) < 2

    def _is_done(self, family: list[Checkpoint], is_at_rest: bool) -> bool:
        """Whether its newest member is complete."""
        shelf, newest = self._shelf, family[0]
        if newest.stamp in self._complete:
            return True
        is_complete = shelf.is_complete(newest, family)
        is_possible = not is_complete and is_whole(shelf.root, newest) is not False
        if is_possible and (is_at_rest or self._rests(newest)):
            shelf.mark_rested(newest)
            is_complete = shelf.is_complete(newest, family)
        if not (is_complete and shelf.is_unchanged(newest)):
            earlier = [member for member in family[1:2] if member.stamp not in self._complete]
            for member in (member for member in earlier if shelf.is_complete(member, family)):
                self._count(member)
            return False
        self._count(newest)
        return True

    def _count(self, checkpoint: Checkpoint) -> None:
        self._complete.add(checkpoint.stamp)
        self.saves += checkpoint.stamp not in self._inherited

    def _rests(self, checkpoint: Checkpoint) -> bool:
        still_s = time.monotonic() - self._seen_at[checkpoint.stamp]
        writing = None if checkpoint.is_folder and still_s < FOLDER_REST_S else self._open_files()
        if writing is None:
            return False
        is_open = any(f"{path}/".startswith(f"{checkpoint.path}/") for path in writing)
        return not is_open and self._shelf.is_unchanged(checkpoint)

    def _guard(self, done: list[list[Checkpoint]]) -> None:
        shelf = self._shelf
        exposed = [family[0] for family in done if self._is_exposed(family)]
        for newest in exposed[:GUARDED_FAMILIES]:
            last, home = self._guarded.get(newest.path), shelf.root / KEPT / newest.stamp
            if (last and last.stamp == newest.stamp) or (home / newest.path).exists():
                continue
            # A script that publishes by rename never writes in this file again.
            may_link = bool(last and last.inode != newest.inode)
            if not may_link and shutil.disk_usage(shelf.root).free < SPARE_ROOM * newest.size:
                self._note(f"there is no room for a safe copy of {newest.path}")
            elif shelf.copy(newest, home / newest.path, may_link):
                self._guarded[newest.path] = newest
                self._drop_copies_of(newest.path, COPIES)
            else:
                remove(home)
        series = {layouts.family_of(f[0].path) for f in done if not self._is_exposed(f)}
        for path in [path for path in self._guarded if layouts.family_of(path) in series]:
            self._drop_copies_of(self._guarded.pop(path).path, 0)

    def _drop_copies_of(self, path: str, keep: int) -> None:
        name = layouts.family_of(path)
        copies = [holder for holder, c in self._shelf.kept() if layouts.family_of(c.path) == name]
        for holder in copies[keep:]:
            remove(holder.root)

    def _prune(self, done: list[list[Checkpoint]], families: list[list[Checkpoint]]) -> None:
        """Only the series that a resume would use: another may be the trial's results."""
        series = [family for family in done if not layouts.may_be_overwritten(family)]
        if not (self._keep and series):
            return
        family, shelf = series[0], self._shelf
        tiers = [shelf.standing(other[0])[0] for other in families]
        if shelf.standing(family[0])[0] < max(0 if shelf.pattern else 3, *tiers):
            return
        spared = {link.resolve().name for link in shelf.links}
        for head in [other[0] for other in done[:GUARDED_FAMILIES] if family[self._keep :]]:
            spared |= {named.name for named in mentioned(shelf.root, head, family[self._keep :])}
        for checkpoint in layouts.surplus(family, self._keep, spared):
            # Renamed first, so that half a folder is never taken for a checkpoint.
            doomed = (shelf.root / checkpoint.path).with_name(f".{checkpoint.name}.pruned")
            with contextlib.suppress(FileNotFoundError):
                (shelf.root / checkpoint.path).rename(doomed)
                remove(doomed)


class Onlooker(Custodian):
    """For a rank that works in the lead's folder, which must have one keeper."""

    def watch(self, done: threading.Event) -> None:
        pass

    def look(self, is_at_rest: bool = False, guard: bool = True, prune: bool = True) -> float:
        return 0

    def drop_copies(self) -> None:
        pass
