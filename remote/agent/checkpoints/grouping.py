"""Learn which series a program saves together, from one look at its folder to the next. No I/O."""

from __future__ import annotations

import math
from typing import Any, Collection

from .saves import NEAR_S, Listing, Save, SaveGroup, SavePart, in_order, time_of

REPLAYED = 4  # versions of a numbered series that one look goes back over
REMEMBERED = 8  # saves


class SaveGrouper:
    """Learns the groups from looks at the trial's folder. Times are of any steady clock."""

    def __init__(self, record: Any = None) -> None:
        self.groups = [_group_from(entry) for entry in record or ()]
        self._looked_at = -math.inf
        self._listed: dict[str, str] = {}
        self._renewed: set[str] = set()  # the series of which the last look found a new version

    def record(self) -> list[dict[str, Any]]:
        """What a later attempt must know, as JSON."""
        return [
            {
                "is_ordered": group.is_ordered,
                "is_hasty": group.is_hasty,
                "saves": [in_order(save) for save in group.saves],
                "unfinished": [] if group.saves else [group.latest[name] for name in group.order],
            }
            for group in self.groups
        ]

    def observe(self, listing: Listing, now: float = 0, progress_at: float = -math.inf) -> None:
        window_s, self._looked_at = now - self._looked_at, now
        homes = {name: group for group in self.groups for name in group.order}
        new: set[SaveGroup] = set()
        young = {group for group in self.groups if group.is_first and window_s < math.inf}
        news = self._news(listing, homes)
        self._note_haste(news, homes)
        for part in news:
            if not (group := homes.get(part.series)):
                group = homes[part.series] = self._home_for(part, young)
                new |= set() if group.latest else {group}
                group.join(part, group in young)
                if group in new and group.latest and window_s < math.inf:
                    group.blind_s = window_s
            is_steady = group.still_s >= window_s and not group.is_hasty
            if strangers := group.add(part, listing, is_steady):
                homes.update(dict.fromkeys(strangers, self._split(group, strangers)))
        for group in (group for group in new | young if len(group.order) > 1):
            group.follow_first_writes()
        listed = {name: parts[0].stamp for name, parts in listing.items()}
        for group in list(self.groups):
            # A log that is held open changes all the time, and must not keep a save open.
            parts = [p for p in group.latest.values() if p.role != "attachment" or p.is_complete]
            if any(listed.get(part.series) != self._listed.get(part.series) for part in parts):
                group.changed_at = now
            group.still_s = now - group.changed_at
            self._part_twins(group)
            if (group.is_first or group.is_open) and group.is_overdue(now, progress_at):
                self.end_save(group)
        self._listed = listed
        self.groups = [group for group in self.groups if self._is_remembered(group, listing)]

    def is_leisurely(self) -> bool:
        """It has saved twice, and so far apart that looks and file times tell all."""
        leading = [g for g in self.groups if any(part.can_lead for part in g.latest.values())]
        has_paused = any(
            g.closed > 1 and g.saves[1:] and _pause_s(*g.saves[-2:]) > NEAR_S for g in leading
        )
        return has_paused and not any(group.is_hasty or group.is_first for group in leading)

    def end_save(self, group: SaveGroup) -> None:
        """The program has written all that it will of it."""
        group.is_first = False
        logs = [n for n, p in group.latest.items() if p.role == "attachment" and not p.is_complete]
        if logs and group.is_split_save:
            self._split(group, logs)
        if not (group.is_open and all(part.is_complete for part in group.latest.values())):
            return
        if awaited := group.awaited():
            self._split(group, awaited)
        else:
            group.is_ordered = False
        if group.is_open:
            group.close(dict(group.latest))

    def start_from(self, listing: Listing, now: float) -> None:
        """What an attempt is given is whole."""
        self.observe(listing)
        for group in self.groups:
            if gone := [name for name in group.order if name not in listing]:
                group.split_off(gone)
            group.is_first, group.changed_at, group.still_s = False, -math.inf, 0
            if group.is_open:
                group.close(dict(group.latest))
        self._looked_at, self._renewed = now, set()

    def forget_all_but_the_last_saves(self, spared: Collection[str]) -> None:
        for group in self.groups:
            old, new = group.saves[:-REMEMBERED], group.saves[-REMEMBERED:]
            usable = [save for save in old if all(p.stamp in spared for p in save.values())]
            group.saves = usable[-2:] + new

    def _note_haste(self, news: list[SavePart], homes: dict[str, SaveGroup]) -> None:
        """Two looks in a row have each found another version of a file that is saved over."""
        for part in (part for part in news if part.series in self._renewed & homes.keys()):
            seen = homes[part.series].latest[part.series]
            homes[part.series].is_hasty |= seen.path == part.path and seen.stamp != part.stamp
        self._renewed = {p.series for p in news if p.is_complete and p.role != "attachment"}

    def _news(self, listing: Listing, homes: dict[str, SaveGroup]) -> list[SavePart]:
        news = []
        for name, (newest, *older) in listing.items():
            seen = homes[name].latest[name] if name in homes else None
            if not seen or (newest.stamp, newest.is_complete) != (seen.stamp, seen.is_complete):
                since = seen.saved_at if seen else -math.inf
                was_open = bool(seen and not seen.is_complete)
                news += [
                    part
                    for part in reversed(older[: REPLAYED - 1])
                    if (since < part.saved_at or (was_open and since == part.saved_at))
                    and part.saved_at <= newest.saved_at
                ]
                news.append(newest)
        # File times are coarse, so the known order settles a tie.
        places = {name: group.order.index(name) for name, group in homes.items()} if news else {}
        return sorted(
            news,
            key=lambda p: (p.moment, p.position, places.get(p.series, math.inf), not p.can_lead),
        )

    def _home_for(self, part: SavePart, young: set[SaveGroup]) -> SaveGroup:
        def preference(group: SaveGroup) -> tuple[bool, float]:
            return any(one.can_lead for one in group.latest.values()), time_of(group.latest)

        for group in sorted(self.groups, key=preference, reverse=True):
            if group.latest and group.admits(part, group in young):
                return group
        self.groups.append(SaveGroup())
        return self.groups[-1]

    def _split(self, group: SaveGroup, names: Collection[str]) -> SaveGroup:
        self.groups.append(group.split_off(names))
        return self.groups[-1]

    def _part_twins(self, group: SaveGroup) -> None:
        """last.ckpt and epoch=3.ckpt are one state under two names, and neither needs the other."""
        states = [part for part in group.latest.values() if part.role == "state"]
        firsts = {part.subject: part.series for part in reversed(states)}
        if twins := [part.series for part in states if firsts[part.subject] != part.series]:
            was_first, other = group.is_first, self._split(group, twins)
            other.is_first = was_first

    def _is_remembered(self, group: SaveGroup, listing: Listing) -> bool:
        return group.is_split_save or any(name in listing for name in group.order)


def _pause_s(earlier: Save, later: Save) -> float:
    return min(part.saved_at for part in later.values()) - time_of(earlier)


def _save_from(rows: list[list[Any]]) -> Save:
    parts = [SavePart(*row) for row in rows]
    return {part.series: part._replace(position=tuple(part.position)) for part in parts}


def _group_from(entry: dict[str, Any]) -> SaveGroup:
    group = SaveGroup()
    group.saves = [_save_from(rows) for rows in entry["saves"]]
    group.latest = dict(group.last) or _save_from(entry.get("unfinished", []))
    group.order = list(group.latest)
    group.is_ordered, group.is_first = entry["is_ordered"], len(group.saves) == 1
    group.is_hasty = entry.get("is_hasty", False)
    return group
