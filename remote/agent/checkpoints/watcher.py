"""While an attempt runs: notice its checkpoints, guard those it overwrites, prune old ones."""

from __future__ import annotations

import math
import shutil
import threading
import time
from typing import Callable, Collection

from ..trial_folder.contents import KEPT
from . import layouts, saves, tracking
from .directory import CheckpointDirectory
from .grouping import SaveGrouper
from .integrity import is_whole
from .layouts import Checkpoint
from .pruning import RankFiles, prune
from .safe_copies import SafeCopies
from .saves import Listing, SaveGroup
from .write_order import WriteCounts, WriteOrder

LOOK_EVERY_S = 0.5
LOOK_CLOSELY_S = 0.05  # until the first save, and amid one: the order of its files must be seen
IDLE_PER_CLOSE_LOOK = 100
IDLE_PER_LOOK = 20  # a large or slow folder is searched that much less often
FOLDER_REST_S = 2.0  # between two files of one save, nothing is open


class CheckpointWatcher:
    def __init__(
        self,
        directory: CheckpointDirectory,
        keep: int,
        open_files: Callable[[], Collection[str] | None],
        note: Callable[[str], None],
        is_first: bool = False,
        count_ranks: Callable[[], int] = lambda: 1,
    ) -> None:
        """`open_files` lists what the program is writing; None once it no longer runs."""
        self.saves = 0  # complete checkpoints that this attempt has written
        self.changes = 0
        self.busy_since: float | None = None
        self.may_cut_a_save = False  # as of the last `is_amid_a_save`
        self.progress_at = -math.inf  # when the program last reported any
        self._directory, self._keep, self._open_files, self._note = (
            directory,
            keep,
            open_files,
            note,
        )
        self._ranks = RankFiles(count_ranks)
        self._turn = threading.Lock()
        families = [] if is_first else directory.scan()
        present = [checkpoint for family in families for checkpoint in family]
        self._tracker = SaveGrouper() if is_first else tracking.load_tracker(directory)
        self._tracker.start_from(
            tracking.listing_of(directory, families, lambda _: True), time.monotonic()
        )
        self._families = families  # as of the last look
        self._writes = WriteOrder(directory.root)
        self._record: object = None  # as last stored
        self._guard = SafeCopies(directory, note)
        self._closed_before: dict[SaveGroup, int] = {}  # when the wait for a moment began
        self._was_clear = False
        self._inherited = {checkpoint.stamp for checkpoint in present}
        self._seen_at = dict.fromkeys(self._inherited, 0.0)
        self._complete: set[str] = set()
        self._waits_since = math.inf  # for a moment to stop the program
        # When a growing folder last changed, and whether one was passed over. Another thread
        # reads the pair, so a look replaces it in one step.
        self._growth = (-math.inf, False)
        self._guard.notice(present)

    def knows(self, path: str) -> bool:
        """A checkpoint has had such a name."""
        return self._guard.knows(path)

    def begin(self) -> None:
        """Before the program starts."""
        self._writes.listen(self._directory.top_folders())

    def follow(self) -> None:
        """Once the program has run for a moment. One that ends sooner needs no thread."""
        self._writes.follow()

    def close(self) -> None:
        self._writes.close(is_needed_again=True)

    def watch(self, done: threading.Event) -> None:
        pause_s = search_at = 0.0
        while not done.wait(pause_s):
            is_brief = time.monotonic() < search_at and self._may_be_outrun()
            search_s, now = self.look(tidy=not is_brief, is_brief=is_brief), time.monotonic()
            pause_s = max(LOOK_EVERY_S, min(60.0, IDLE_PER_LOOK * search_s))
            search_at = search_at if is_brief else now + pause_s
            if not self.changes or any(g.is_under_way(now) for g in self._tracker.groups):
                idle = IDLE_PER_LOOK if self.changes else IDLE_PER_CLOSE_LOOK
                pause_s = min(pause_s, max(LOOK_CLOSELY_S, idle * search_s))
            if self._may_be_outrun():
                pause_s = max(LOOK_CLOSELY_S, IDLE_PER_LOOK * search_s * is_brief)

    def look(
        self,
        is_at_rest: bool = False,
        guard: bool = True,
        tidy: bool = True,
        is_brief: bool = False,
    ) -> float:
        """Returns how long the search took. With `is_at_rest`, no save was cut short."""
        with self._turn:
            self.busy_since = began = time.monotonic()
            search_s = 0.0
            try:
                glanced = self._directory.glance(self._families) if is_brief else None
                families, is_one_moment = glanced or self._directory.scan_one_moment()
                self._families = families
                turns = self._writes.turns()  # a file that changes from here on is not done
                search_s = time.monotonic() - began
                self._notice(families)
                done = [family for family in families if self._is_done(family, is_at_rest)]
                attached = [f for f in self._directory.attachments if self._is_done(f, is_at_rest)]
                if is_one_moment:
                    self._track(families, turns, began, is_at_rest)
                self._note_growth(
                    [f for f in families if f[0].is_folder and f not in done], is_one_moment
                )
                done.sort(
                    key=lambda family: self._directory.resume_priority(family[0]), reverse=True
                )
                self.busy_since = None
                if guard:
                    self._guard.guard(done, attached, self._split_saves(), self._seen_at)
                    self._store_record()
                if tidy and self._keep and is_one_moment:
                    of_ranks = self._ranks.names(families, self.changes, began)
                    prune(
                        self._directory, self._keep, done, families, self._split_saves(), of_ranks
                    )
            except OSError as error:
                self._note(f"its checkpoints could not be looked after: {error.strerror or error}")
            finally:
                self.busy_since = None
            return search_s

    def is_amid_a_save(self) -> bool:
        """A save of several files is still growing. It gives up on storage that hangs."""
        look = threading.Thread(target=self.look, args=(False, False, False), daemon=True)
        look.start()
        look.join(FOLDER_REST_S)
        if not look.is_alive():
            self._waits_since = min(self._waits_since, time.monotonic())
        changed_at, self.may_cut_a_save = self._growth
        is_amid = time.monotonic() - changed_at < 2 * FOLDER_REST_S
        self._was_clear = not (is_amid or self.may_cut_a_save)
        return is_amid

    def is_hasty(self) -> bool:
        """Its saves come so fast that a look at the running program says nothing of the next."""
        return any(group.is_hasty and group.still_s < LOOK_EVERY_S for group in self._split_saves())

    def drop_copies(self) -> None:
        with self._turn:
            shutil.rmtree(f"{self._directory.root}/{KEPT}", ignore_errors=True)

    def _notice(self, families: list[list[Checkpoint]]) -> None:
        now, before = time.monotonic(), self._seen_at
        stamps = [checkpoint.stamp for family in families for checkpoint in family]
        self.changes += any(stamp not in before for stamp in stamps)
        attached = [one for family in self._directory.attachments for one in family[:2]]
        stamps += [one.stamp for one in attached]
        self._seen_at = {stamp: before.get(stamp, now) for stamp in stamps}
        self._complete &= self._seen_at.keys()
        self._guard.notice([one for family in families for one in family[:2]] + attached)

    def _track(
        self, families: list[list[Checkpoint]], turns: WriteCounts, now: float, is_at_rest: bool
    ) -> None:
        listing: Listing = tracking.listing_of(
            self._directory, families, lambda family: family[0].stamp in self._complete
        )
        self._tracker.observe(tracking.with_turns(listing, turns), now, self.progress_at)
        if self._tracker.is_leisurely():
            self._writes.close()
        for group in self._split_saves() if is_at_rest and self._was_clear else ():
            # On our signal, a script may save its state without the exports that go with it.
            roles = {group.latest[name].role for name in group.awaited()}
            has_state = any(part.role == "state" for part in group.begun.values())
            if not roles or (has_state and roles <= {"weights", "attachment"}):
                self._tracker.end_save(group)

    def _split_saves(self) -> list[SaveGroup]:
        return [group for group in self._tracker.groups if group.is_split_save]

    def _may_be_outrun(self) -> bool:
        """It has just been saving, and we hold no copy of all of a recent save."""
        for group in self._split_saves():
            copied = [save for save in group.saves if self._guard.is_at_hand(save, ())]
            behind_s = saves.time_of(group.latest) - max(map(saves.time_of, copied), default=0)
            is_saving = group.still_s < LOOK_EVERY_S and (group.is_hasty or not copied)
            if is_saving and behind_s > LOOK_EVERY_S:
                return all(map(layouts.may_be_overwritten, self._families))
        return False

    def _store_record(self) -> None:
        """Also once the groups have fallen apart, or the next attempt would join them again."""
        self._tracker.forget_all_but_the_last_saves(self._guard.held | self._seen_at.keys())
        has_several = sum(len(group.order) for group in self._tracker.groups) > 1
        if has_several and (record := self._tracker.record()) != self._record:
            tracking.store_record(self._directory, record)
            self._record = record

    def _note_growth(self, growing: list[list[Checkpoint]], is_one_moment: bool) -> None:
        awaited = [self._seen_at[f[0].stamp] for f in growing if not self._never_rests(f)]
        may_cut, now = len(awaited) < len(growing), time.monotonic()
        for group in self._tracker.groups:
            if self._waits_since < math.inf and not group.is_first:
                self._closed_before.setdefault(group, group.closed)
            since = group.closed - self._closed_before.get(group, group.closed)
            recent = group.saves[-since:] if since > 1 else []
            is_restless = any(self._guard.is_at_hand(save, self._seen_at) for save in recent)
            # What changes faster than we can look is judged by the look at the frozen program.
            if not is_one_moment or (group.is_under_way(now) and is_restless):
                may_cut = True
            elif group.is_under_way(now):
                awaited.append(now)
        self._growth = (max(awaited, default=-math.inf), may_cut)

    def _never_rests(self, family: list[Checkpoint]) -> bool:
        """A save ended while we waited, and the next began at once. A resume can use the first."""
        return not layouts.may_be_overwritten(family) and any(
            member.stamp in self._complete and self._seen_at[member.stamp] > self._waits_since
            for member in family[1:2]
        )

    def _is_done(self, family: list[Checkpoint], is_at_rest: bool) -> bool:
        """Whether its newest member is complete."""
        directory, newest = self._directory, family[0]
        if newest.stamp in self._complete:
            return True
        is_complete = directory.is_complete(newest, family)
        is_possible = not is_complete and is_whole(directory.root, newest) is not False
        is_named = is_complete and any(pointer.names(newest) for pointer in directory.pointers)
        if is_named or (is_possible and (is_at_rest or self._rests(newest))):
            directory.mark_rested(newest)
            is_complete = directory.is_complete(newest, family)
        if not (is_complete and directory.is_unchanged(newest)):
            earlier = [member for member in family[1:2] if member.stamp not in self._complete]
            for member in (member for member in earlier if directory.is_complete(member, family)):
                self._count(member)
            return False
        self._count(newest)
        return True

    def _count(self, checkpoint: Checkpoint) -> None:
        self._complete.add(checkpoint.stamp)
        is_attached = checkpoint.path in self._directory.attached
        self.saves += checkpoint.stamp not in self._inherited and not is_attached

    def _rests(self, checkpoint: Checkpoint) -> bool:
        still_s = time.monotonic() - self._seen_at[checkpoint.stamp]
        writing = None if checkpoint.is_folder and still_s < FOLDER_REST_S else self._open_files()
        if writing is None:
            return False
        entries = tuple(f"{checkpoint.path}{ending}/" for ending in checkpoint.endings)
        is_open = any(f"{path}/".startswith(entries) for path in writing)
        return not is_open and self._directory.is_unchanged(checkpoint)


class ReadOnlyWatcher(CheckpointWatcher):
    """For a rank that works in the lead's folder, which only one watcher may change."""

    def begin(self) -> None:
        pass

    def watch(self, done: threading.Event) -> None:
        pass

    def look(
        self,
        is_at_rest: bool = False,
        guard: bool = True,
        tidy: bool = True,
        is_brief: bool = False,
    ) -> float:
        return 0

    def drop_copies(self) -> None:
        pass
