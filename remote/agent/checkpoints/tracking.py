"""Tell grouping.py what a trial's folder holds, and keep what it learns in kept/saves.json."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Collection

from ..files import read_json, write_json
from ..trial_folder.contents import KEPT
from . import layouts, saves
from .directory import CheckpointDirectory
from .grouping import REPLAYED, SaveGrouper
from .integrity import is_whole
from .layouts import Checkpoint
from .saves import Listing, Save, SaveGroup, SavePart
from .write_order import WriteCounts

RECORD = f"{KEPT}/saves.json"


def load_tracker(directory: CheckpointDirectory) -> SaveGrouper:
    with contextlib.suppress(TypeError, LookupError):  # the folder can do without its record
        return SaveGrouper(read_json(directory.root / RECORD))
    return SaveGrouper()


def store_record(directory: CheckpointDirectory, record: object) -> None:
    (directory.root / KEPT).mkdir(exist_ok=True)
    write_json(directory.root / RECORD, record)


def listing_of(
    directory: CheckpointDirectory,
    families: list[list[Checkpoint]],
    is_complete: Callable[[list[Checkpoint]], bool],
    depth: int = REPLAYED,
) -> Listing:
    """With the attachments of the scan that found `families`."""
    listing: Listing = {}
    for family in families + directory.attachments:
        is_attached = family[0].path in directory.attached
        head = part_of(directory, family[0], is_attached)
        parts = [head._replace(is_complete=is_complete(family))]
        for older in family[1:depth]:  # of the head's role, so that none has to be opened
            position = layouts.series_of(older.path)[1]
            facts = (older.path, older.stamp, older.saved_at, position)
            parts.append(
                SavePart(head.series, *facts, head.kind, head.role, head.subject, head.has_peers)
            )
        if parts[0].series in listing:  # a folder a step
            parts = sorted(listing[parts[0].series] + parts, key=lambda part: -part.saved_at)
        listing[parts[0].series] = parts
    return listing


def with_turns(listing: Listing, turns: WriteCounts) -> Listing:
    return {
        name: [
            part._replace(turn=turns.last.get(part.path, 0), first_turn=turns.first.get(name, 0))
            for part in parts
        ]
        for name, parts in listing.items()
    }


def part_of(
    directory: CheckpointDirectory, checkpoint: Checkpoint, is_attached: bool = False
) -> SavePart:
    path = checkpoint.path
    series, position = layouts.series_of(path)
    if layouts.is_companion(checkpoint) and (is_attached or not directory.pattern):
        role = "optimizer" if layouts.is_optimizer(checkpoint) else "attachment"
    elif is_attached:
        role = "attachment"
    else:
        role = "state" if checkpoint.is_folder or directory.has_optimizer(checkpoint) else "weights"
    kind = "best" if "best" in checkpoint.name.lower() else ""
    kind += "folders" if checkpoint.is_folder and layouts.position_of(checkpoint.name) else ""
    subject, has_peers = layouts.subject_of(path), layouts.has_peers(path)
    stamp, saved_at = checkpoint.stamp, checkpoint.saved_at
    part = SavePart(series, path, stamp, saved_at, position, kind, role, subject, has_peers)
    return part._replace(may_be_a_log=role != "optimizer" and layouts.may_be_a_log(path))


class ResumableSaves:
    """Which split saves a folder can give to a resume. It only reads."""

    def __init__(self, directory: CheckpointDirectory, refused: Collection[str]) -> None:
        self.families, is_one_moment = directory.scan_one_moment()
        self.copies = directory.kept()
        self.tracker = load_tracker(directory)
        self.saves: list[Save] = []  # the newest of each group
        self.broken: set[str] = set()  # stamps of the parts of saves that were cut short
        self.doubted: set[str] = set()  # and of whole ones that have a refused part
        self.notes: list[str] = []
        self._directory = directory
        self._was_watched = bool(self.tracker.groups)
        self._is_sound = functools.lru_cache(maxsize=None)(self._check)
        everything = self.families + directory.attachments
        self._live = {c.stamp: (c, family) for family in everything for c in family}
        self._copied = {copy.stamp: (holder, copy) for holder, copy in self.copies}
        listing = listing_of(
            directory, self.families, lambda f: self._is_complete(f[0], f), 1 << 30
        )
        if is_one_moment or not self._was_watched:
            self.tracker.observe(listing)
        versions = [part for parts in listing.values() for part in parts]
        versions += [part_of(holder, copy) for holder, copy in self.copies]
        groups = [group for group in self.tracker.groups if group.is_split_save]
        self._series = {name for group in groups for name in group.order}
        for group in groups:
            self._choose(group, [part for part in versions if part.series in group.order], refused)
        self.broken |= _ahead_of_their_optimizer(listing)

    def is_in_a_save(self, checkpoint: Checkpoint) -> bool:
        return layouts.series_of(checkpoint.path)[0] in self._series

    def is_verified(self, stamp: str) -> bool:
        """It lies in its place, and has been read to its end."""
        is_chosen = any(part.stamp == stamp for save in self.saves for part in save.values())
        return is_chosen and stamp in self._live

    def source_of(self, part: SavePart) -> tuple[CheckpointDirectory, Checkpoint]:
        """A copy if there is one, since nothing writes in that."""
        if part.stamp in self._copied and is_whole_copy(*self._copied[part.stamp]):
            return self._copied[part.stamp]
        return self._directory, self._live[part.stamp][0]

    def _choose(self, group: SaveGroup, versions: list[SavePart], refused: Collection[str]) -> None:
        if not self._was_watched and any(part.stamp in self._copied for part in versions):
            sound = {part.stamp: part for part in versions if self._is_sound(part.stamp)}
            likeliest = saves.nearest_in_time(sound.values())
            if len(likeliest) == len(group.order):
                moment = saves.time_of(likeliest)
                group.saves = [s for s in group.saves if saves.time_of(s) < moment] + [likeliest]
        whole = saves.newest_save(group, lambda part: self._is_sound(part.stamp))
        if not whole:
            self._make_do(group, versions, refused)
            return
        self.broken |= saves.later_than(whole, versions)
        chosen = saves.newest_save(
            group, lambda part: part.stamp not in refused and self._is_sound(part.stamp)
        )
        if chosen:
            self.saves.append(chosen)
        left = saves.later_than(chosen, versions) if chosen else {p.stamp for p in versions}
        self.doubted |= left - self.broken

    def _make_do(
        self, group: SaveGroup, versions: list[SavePart], refused: Collection[str]
    ) -> None:
        """No whole save is left. Weights can do without another file, but not their optimizer."""
        behind = group.behind()
        awaited = group.awaited() + behind if group.is_open else []
        lacking = [
            part
            for name, part in group.latest.items()
            if name in awaited or not self._is_sound(part.stamp)
        ]
        has_state = any(p.role == "state" and p not in lacking for p in group.latest.values())
        # Other weights that are saved as often are no mere export.
        is_mixed = any(p.can_lead and (group.is_hasty or p.series in behind) for p in lacking)
        if (is_mixed or any(part.role == "optimizer" for part in lacking)) and not has_state:
            self.broken |= {part.stamp for part in group.latest.values()}
            self.broken |= {part.stamp for part in versions if part.stamp in self._copied}
            return
        rest = {name: part for name, part in group.latest.items() if self._is_sound(part.stamp)}
        if rest and not any(part.stamp in refused for part in rest.values()):
            self.saves.append(rest)
        if stale := [group.latest[name].path for name in awaited if name in rest]:
            self.notes.append(f"{stale[0]} may be of an earlier save, of which no copy is left")

    def _is_complete(self, one: Checkpoint, family: list[Checkpoint], deep: bool = False) -> bool:
        if one.path in self._directory.attached and not self._was_watched:  # nobody saw it closed
            return is_whole(self._directory.root, one, deep) is not False
        return self._directory.is_complete(one, family, deep)

    def _check(self, stamp: str) -> bool:
        with contextlib.suppress(OSError):
            if stamp in self._live:
                if self._is_complete(*self._live[stamp], deep=True):
                    return True
                del self._live[stamp]
            if stamp in self._copied:
                return is_whole_copy(*self._copied[stamp])
        return False


def is_whole_copy(holder: CheckpointDirectory, copy: Checkpoint) -> bool:
    return is_whole(holder.root, copy, deep=True) is not False


def _ahead_of_their_optimizer(listing: Listing) -> set[str]:
    """Where only every so many numbered weights get an optimizer, those since the last that did."""
    ahead: set[str] = set()
    series = [parts for parts in listing.values() if parts[1:] and len(parts[0].position) == 1]
    for newest, earlier, *_ in (parts for parts in series if parts[0].role == "optimizer"):
        next_due = (2 * sum(newest.position) - sum(earlier.position),)
        for weights in (parts for parts in series if parts[0].role == "weights"):
            match = [part for part in weights if part.position == newest.position]
            is_in_step = match and earlier.saved_at <= match[0].saved_at
            if is_in_step and weights[0].position <= next_due and newest.is_complete:
                later = [part for part in weights if part.position > newest.position]
                ahead |= {part.stamp for part in later if part.saved_at >= newest.saved_at}
    return ahead
