"""Which files a program saves together, and which of their versions make a whole save. No I/O.

A series is one file that is saved over, or its numbered versions. Series that are written in turn,
such as model.pt and optimizer.pt, are a group, and a save has one version of each. A series that
the program passes over is no part of its saves, and leaves the group.
"""

from __future__ import annotations

import math
from typing import Callable, Collection, Dict, Iterable, List, NamedTuple

NEAR_S = 2.0  # between two files of one save, besides what the last save took
FIRST_WEIGHTS_S = 5.0  # for the optimizer that may follow the first weights
PATIENCE_S = 60.0
MAX_UNFINISHED = 3  # saves in a row that a file may be open through, before it counts as a log


class SavePart(NamedTuple):
    """One version of a series."""

    series: str
    path: str
    stamp: str
    saved_at: float
    position: tuple[int, ...] = ()
    kind: str = ""  # only series of one kind are saved together
    role: str = "weights"  # or "state", which holds its optimizer, "optimizer" or "attachment"
    subject: str = ""  # its name without the words that any checkpoint may have
    has_peers: bool = False  # other ranks write theirs at the same time
    is_complete: bool = True
    may_be_a_log: bool = False  # programs hold files of its format open, and add to them
    turn: int = 0  # of its last write among all of the attempt's, if the system told
    first_turn: int = 0  # of its series' first write

    @property
    def moment(self) -> tuple[float, int]:
        """File times are coarse, so two writes may have the same."""
        return self.saved_at, self.turn

    @property
    def can_lead(self) -> bool:
        """A script could be told to resume from it."""
        return self.role in ("weights", "state")


Save = Dict[str, SavePart]  # by series
Listing = Dict[str, List[SavePart]]  # what is there now of each series, the newest first


def time_of(save: Save) -> float:
    return max((part.saved_at for part in save.values()), default=0)


class SaveGroup:
    def __init__(self) -> None:
        self.order: list[str] = []  # its series, as the program writes them
        self.saves: list[Save] = []  # whole ones, the newest last
        self.begun: Save = {}  # the complete parts of the next
        self.latest: Save = {}  # of each series, complete or not
        self.is_ordered = True
        self.is_first = True  # its first save may have more parts to come
        self.is_hasty = False  # it saves about as often as we look, so looks miss whole saves
        self.blind_s = 0.0  # how long nobody had looked, if its first files showed all at once
        self.closed = 0  # saves that were seen to end
        self._unfinished: dict[str, set[str]] = {}  # stamps since each was last complete
        self.changed_at = -math.inf
        self.still_s = 0.0  # for how long looks have found no change

    @property
    def last(self) -> Save:
        return self.saves[-1] if self.saves else {}

    @property
    def is_split_save(self) -> bool:
        return len(self.order) > 1 and any(part.can_lead for part in self.latest.values())

    @property
    def is_open(self) -> bool:
        """A save has begun, and is not whole."""
        return any(part.stamp != _stamp(self.last, name) for name, part in self.latest.items())

    def admits(self, part: SavePart, was_first: bool) -> bool:
        """Whether a new series belongs to this group's save. `was_first`: at the last look."""
        others = list(self.latest.values())
        if any(other.kind != part.kind for other in others):
            return part.role == "optimizer" and "best" not in part.kind + others[0].kind
        is_unfinished = was_first or self.is_first or self.begun or self._lacks_weights()
        if is_unfinished or part.role == "optimizer":
            return True
        period_s = time_of(self.last) - time_of(self.saves[-2]) if self.saves[1:] else math.inf
        return part.saved_at - time_of(self.latest) <= min(NEAR_S, period_s / 4)

    def join(self, part: SavePart, was_first: bool) -> None:
        """The save that it follows was not whole after all."""
        if self.saves and not self.is_open:
            self.begun = dict(self.saves.pop())
        if was_first:  # nor were any that it may have followed between two looks
            self.saves = []
        self.order.append(part.series)
        self.is_ordered &= not part.has_peers

    def add(self, part: SavePart, listing: Listing, is_steady: bool) -> list[str]:
        """Returns the series that turn out not to belong. `is_steady`: no write was missed."""
        name = part.series
        previous = self.latest.get(name)
        if self.blind_s and previous and previous.is_complete:
            self._check_the_order(part.saved_at - previous.saved_at)
        before, self.latest[name] = self.begun.get(name), part
        if not part.is_complete:
            return []
        self._unfinished.pop(name, None)
        self.is_first &= not before and name not in self.last
        passed_over = self._passed_over(before, listing) if before else []
        self.begun[name] = part
        for later in self.order[self.order.index(name) + 1 :] if self.is_ordered else ():
            other = self.begun.get(later)
            if other and other.moment < part.moment and not self._are_paired(part, other):
                del self.begun[later]  # it ended a save whose start no look has seen
        missing = [other for other in self.order if other not in self.begun]
        if all(self._was_a_prelude(other, name, listing) for other in missing):
            passed_over += missing
        staying = {n: self.begun.get(n) for n in self.order if n not in passed_over}
        save = {n: one for n, one in staying.items() if one}
        if len(save) == len(staying) and self._is_one_save(save, listing, is_steady):
            self.close(save)
        return passed_over

    def close(self, save: Save) -> None:
        stamps = {part.stamp for part in save.values()}
        earlier = [old for old in self.saves if {part.stamp for part in old.values()} != stamps]
        self.saves, self.begun = [*earlier, save], {}
        self.order.sort(key=lambda name: save[name].moment if name in save else (math.inf, 0))
        self.closed += 1

    def split_off(self, names: Collection[str]) -> SaveGroup:
        other = SaveGroup()
        other.is_ordered, other.is_first, other.changed_at = self.is_ordered, False, self.changed_at
        other.is_hasty = self.is_hasty
        rest = [name for name in self.order if name not in names]
        leaving = [name for name in self.order if name in names]
        saves, begun, latest = self.saves, self.begun, self.latest
        for group, order in ((other, leaving), (self, rest)):
            group.order, group.latest = order, _only(latest, order)
            group.saves = [_only(save, order) for save in saves if _only(save, order)]
            group.begun = _only(begun, order)
            if order and len(group.begun) == len(order):
                group.close(group.begun)
        return other

    def awaited(self) -> list[str]:
        """The series that the open save has not touched."""
        if not self.saves and self.is_ordered:  # then only their times tell
            began = self.latest[self.order[0]].saved_at
            return [name for name in self.order if self.latest[name].saved_at < began]
        return [name for name in self.order if self.latest[name].stamp == _stamp(self.last, name)]

    def behind(self) -> list[str]:
        """The series that were written since the last whole save, but before the open one."""
        began, last = self.latest[self.order[0]].moment, self.last
        parts = self.latest.values() if self.is_open and self.is_ordered else ()
        return [p.series for p in parts if p.moment < began and p.stamp != _stamp(last, p.series)]

    def follow_first_writes(self) -> None:
        """Its files showed at some point of a later save, but the system told which was first."""
        parts = sorted(self.latest.values(), key=lambda part: part.first_turn)
        if not (self.is_ordered and parts[0].first_turn) or self._are_paired(*parts):
            return
        self.blind_s = 0
        if [part.series for part in parts] != self.order:
            self.order, self.saves, self.begun = [part.series for part in parts], [], {}
            for part in (p for p in parts if p.is_complete and p.moment >= parts[0].moment):
                self.begun[part.series] = part

    def is_doubtful(self, save: Save) -> bool:
        """Nobody saw it, and by their times its first file may as well be that of the next."""
        first, *others = (save[name] for name in self.order if name in save)
        was_told = any(part.turn for earlier in self.saves for part in earlier.values())
        is_tied = any(part.moment == first.moment and not part.position for part in others)
        return self.is_hasty and self.is_ordered and was_told and is_tied

    def is_overdue(self, now: float, progress_at: float) -> bool:
        """The program has gone on with its training, so this save will get no more parts."""
        times = [part.saved_at for part in self.last.values()]
        gap_s = NEAR_S + 2 * (max(times) - min(times) if times else 0)
        has_gone_on = progress_at - self.changed_at > gap_s
        is_late = now - self.changed_at > gap_s + PATIENCE_S
        if self.is_open and any(self.latest[n].role == "optimizer" for n in self.awaited()):
            return has_gone_on and is_late
        return has_gone_on or is_late

    def is_under_way(self, now: float) -> bool:
        """A signal now could come between two parts of a save."""
        roles = {part.role for part in self.latest.values()}
        if self.is_open:
            return self.is_split_save
        if self._lacks_weights():
            return self.is_first
        rest_s = NEAR_S if roles & {"state", "optimizer"} else FIRST_WEIGHTS_S
        is_resumable = any(
            p.role != "attachment" and p.kind != "best" for p in self.latest.values()
        )
        is_unproven = self.is_first or self.blind_s > 0
        return is_unproven and is_resumable and now - self.changed_at < rest_s

    def _check_the_order(self, period_s: float) -> None:
        """If it saves faster than we looked, what we took for a save may be the halves of two."""
        blind_s, self.blind_s = self.blind_s, 0
        parts = in_order(self.latest)
        if period_s > blind_s or not self.is_ordered or self._are_paired(*parts):
            return
        for place, (one, following) in enumerate(zip(parts, parts[1:]), 1):
            is_usually_last = one.role == "optimizer" and following.can_lead
            share = 0.1 if is_usually_last else math.inf if following.role == "optimizer" else 0.6
            if following.saved_at - one.saved_at > share * period_s:
                first = [part.series for part in parts[place:]]
                self.order = first + [name for name in self.order if name not in first]
                self.saves, self.begun = [], {p.series: p for p in parts[place:] if p.is_complete}
                return

    def _lacks_weights(self) -> bool:
        parts = self.latest.values()
        return any(p.role == "optimizer" for p in parts) and not any(p.can_lead for p in parts)

    def _passed_over(self, before: SavePart, listing: Listing) -> list[str]:
        """`before` has been followed by its next version, and these were not written between."""
        names = []
        for name in (name for name in self.order if name != before.series):
            head = listing[name][0] if name in listing else None
            if not head or head.saved_at < before.saved_at:
                names.append(name)
            elif head.may_be_a_log and not head.is_complete:  # a look may come amid its save
                self._unfinished.setdefault(name, set()).add(head.stamp)
                is_log = len(self._unfinished[name]) >= MAX_UNFINISHED
                names += [name] if is_log or not self._times_saved(name) else []
        return names

    def _was_a_prelude(self, name: str, written: str, listing: Listing) -> bool:
        """It came before the first save and not again, as a copy of the initial weights does."""
        part = self.latest[name]
        is_as_it_was = name in listing and listing[name][0].stamp == _stamp(self.last, name)
        is_earlier = self.order.index(name) < self.order.index(written) and self.is_ordered
        is_needed = part.role == "optimizer" or not any(p.can_lead for p in self.begun.values())
        return is_as_it_was and is_earlier and self._times_saved(name) < 2 and not is_needed

    def _times_saved(self, name: str) -> int:
        return sum(name in save for save in self.saves)

    def _are_paired(self, *parts: SavePart) -> bool:
        """By their numbers, which say nothing of a file that is saved over."""
        is_new = all(p.series not in self.last or self.last[p.series].path != p.path for p in parts)
        return is_new and bool(parts[0].position) and len({part.position for part in parts}) == 1

    def _is_one_save(self, save: Save, listing: Listing, is_steady: bool) -> bool:
        parts = list(save.values())
        if self._are_paired(*parts):
            return True
        positions = {part.position for part in parts if part.position}
        went_in_step = [part.position for part in self.last.values() if part.position]
        if len(positions) > 1 and len(went_in_step) > 1 and len(set(went_in_step)) == 1:
            return False
        for part in parts:
            later = [one for one in listing.get(part.series, ()) if one.saved_at > part.saved_at]
            if any(one.position in positions - {part.position} for one in later):
                return False
        return is_steady or all(_is_listed(part, listing) for part in parts)


def newest_save(group: SaveGroup, is_usable: Callable[[SavePart], bool]) -> Save | None:
    """Of those whose every part `is_usable`. A doubtful one serves if no other does."""
    for save in sorted(group.saves, key=lambda s: (not group.is_doubtful(s), time_of(s)))[::-1]:
        if all(map(is_usable, save.values())):
            return save
    return None


def later_than(save: Save, versions: Iterable[SavePart]) -> set[str]:
    """The stamps of what must be out of sight, if a script is to find only this save."""

    def is_later(part: SavePart) -> bool:
        if own := save.get(part.series):
            return part.stamp != own.stamp and part.saved_at >= own.saved_at
        return bool(part.position) and part.saved_at > time_of(save)

    return {part.stamp for part in versions if is_later(part)}


def nearest_in_time(versions: Iterable[SavePart]) -> Save:
    """The likeliest save, where nobody saw the order: what fits the newest optimizer."""
    listing: Listing = {}
    for part in sorted(set(versions), key=lambda part: -part.saved_at):
        listing.setdefault(part.series, []).append(part)
    moments = [parts[0].saved_at for parts in listing.values() if parts[0].role == "optimizer"]
    return {
        name: min(parts, key=lambda part: abs(part.saved_at - min(moments)))
        for name, parts in listing.items()
        if moments
    }


def _stamp(save: Save, name: str) -> str:
    return save[name].stamp if name in save else ""


def _only(save: Save, names: Collection[str]) -> Save:
    return {name: save[name] for name in names if name in save}


def in_order(save: Save) -> list[SavePart]:
    return sorted(save.values(), key=lambda part: part.moment)


def _is_listed(part: SavePart, listing: Listing) -> bool:
    return any(one.stamp == part.stamp for one in listing.get(part.series, ()))
