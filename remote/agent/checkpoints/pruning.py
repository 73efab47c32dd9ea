"""`keep_checkpoints`: delete the old saves of the series that a resume would use."""

from __future__ import annotations

import contextlib
from typing import Callable

from . import layouts
from .best import candidates
from .copies import flush, remove
from .directory import CheckpointDirectory
from .integrity import description
from .layouts import Checkpoint
from .saves import SaveGroup

NAMING_HEADS = 4  # checkpoints that are read for the names of their best
COUNT_EVERY_S = 5


class RankFiles:
    """Remembers them, since amid the next save they look like a series of old and new."""

    def __init__(self, count_ranks: Callable[[], int]) -> None:
        self._count_ranks, self._most = count_ranks, 1
        self._counted = (-1, 0.0)
        self._names: set[str] = set()

    def names(self, families: list[list[Checkpoint]], changes: int, now: float) -> set[str]:
        # Between saves too, since ranks may exit as soon as they have saved.
        if (moment := (changes, now // COUNT_EVERY_S)) != self._counted:
            self._counted, self._most = moment, max(self._most, self._count_ranks())
        for family in families:
            self._names |= layouts.saved_by_ranks(family, self._most)
        return self._names


def prune(
    directory: CheckpointDirectory,
    keep: int,
    done: list[list[Checkpoint]],
    families: list[list[Checkpoint]],
    groups: list[SaveGroup],
    of_ranks: set[str],
) -> None:
    """`done` has the families whose newest member is complete, the likeliest first."""
    series = [family for family in done if not layouts.may_be_overwritten(family)]
    if not series:
        return
    lead = series[0]
    group = next((one for one in groups if _name_of(lead) in one.order), None)
    if group and group.is_open:  # until the new save is whole, the one before is the last
        return
    partners = [family for family in series if group and _name_of(family) in group.order]
    lead = max(partners or [lead], key=lambda family: directory.standing_in_a_save(family[0]))
    partners = [family for family in partners if family is not lead]
    has_companion = any(layouts.is_companion(family[0]) for family in partners)
    is_model = has_companion and layouts.model_score(lead[0].path)
    tier = layouts.TOP_TIER if is_model else directory.resume_priority(lead[0])[0]
    if tier < max(
        0 if directory.pattern else 3, *(directory.resume_priority(f[0])[0] for f in families)
    ):
        return  # another series may be the trial's results
    pruned = [lead, *(family for family in partners if _is_state(directory, family[0], lead[0]))]
    kept = [layouts.members_of_last_saves(family, keep) for family in pruned]
    old = [member for family, count in zip(pruned, kept) for member in family[count:]]
    if not old:
        return
    spared = of_ranks | {pointer.target.rpartition("/")[2] for pointer in directory.pointers}
    texts = [description(directory.root, family[0]) for family in done[:NAMING_HEADS]]
    spared |= {best.name for family in pruned for best in candidates(directory, texts, family)}
    # A save stays whole: with what is spared, and with an optimizer that is saved more rarely.
    whole = [member for member in old if member.name in spared]
    whole += [family[0] for family in families if layouts.is_companion(family[0])]
    positions = {layouts.position_of(member.path) for member in whole}
    spared |= {member.name for member in old if layouts.position_of(member.path) in positions}
    to_prune = [c for f, count in zip(pruned, kept) for c in layouts.to_prune(f, count, spared)]
    try:
        for family, count in zip(pruned, kept) if to_prune else ():
            for checkpoint in family[:count]:
                flush(directory.root, checkpoint)
    except FileNotFoundError:  # the program has gone on, and the next look will tell
        return
    for checkpoint in to_prune:
        _delete(directory, checkpoint)


def _name_of(family: list[Checkpoint]) -> str:
    return layouts.series_of(family[0].path)[0]


def _is_state(directory: CheckpointDirectory, partner: Checkpoint, lead: Checkpoint) -> bool:
    """Predictions and exports are written with a save too, and are the user's to delete."""
    if directory.pattern or layouts.is_companion(partner) or layouts.has_peers(partner.path):
        return True
    if partner.is_folder or directory.has_optimizer(partner):
        return True
    is_export = lead.is_folder or directory.has_optimizer(lead)
    return not is_export and bool(layouts.model_score(partner.path))


def _delete(directory: CheckpointDirectory, checkpoint: Checkpoint) -> None:
    for ending in reversed(checkpoint.endings):  # an index goes before its shards
        # Renamed first, so that half a folder is never taken for a checkpoint.
        entry = directory.root / f"{checkpoint.path}{ending}"
        doomed = entry.with_name(f".{entry.name}.pruned")
        with contextlib.suppress(FileNotFoundError):
            entry.rename(doomed)
            remove(doomed)
