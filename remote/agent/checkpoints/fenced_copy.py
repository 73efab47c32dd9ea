"""Give a fenced attempt what it needs of a folder whose writer may be alive. That is only read."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path
from typing import Iterator

from ..files import write_bytes
from ..trial_folder.contents import own_files
from . import layouts
from .best import candidates
from .copies import Copy, copy_together
from .directory import SET_ASIDE, CheckpointDirectory
from .integrity import description, is_whole
from .layouts import Checkpoint
from .tracking import ResumableSaves, store_record

FAMILIES = 8
SMALL_BYTES = 1 << 20
SMALL_FILES = 500
NEAR_S = 60  # what was written so shortly before a checkpoint may belong to it


def seed(directory: CheckpointDirectory, predecessor: Path, refused: set[str]) -> bool:
    """False if the old writer got in the way."""
    if not predecessor.is_dir():
        return True
    source = CheckpointDirectory(predecessor, directory.pattern)
    survey = ResumableSaves(source, refused)
    refused = refused | survey.broken | survey.doubted
    good: dict[str, tuple[CheckpointDirectory, Checkpoint]] = {}
    for holder, checkpoint in _complete_in(source, survey, refused):
        good.setdefault(layouts.family_of(checkpoint.path), (holder, checkpoint))
    if not good:
        return not survey.families
    wanted = _wanted(source, survey, list(good.values()), refused)
    saved = [member for family in survey.families for member in family]
    saved += [one for family in source.attachments for one in family if survey.is_in_a_save(one)]
    left_out = source.environments | {one.path + end for one in saved for end in one.endings}
    heads = {name: checkpoint.path for name, (_, checkpoint) in good.items()}
    # The checkpoints come last, so that none is there without these.
    _copy_small_files(predecessor, directory.root, left_out, heads)
    for pointer in source.pointers:  # the resume points it at what has come along
        (directory.root / pointer.path).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(directory.root / pointer.path, pointer.text.encode())
    if not copy_together([Copy(holder, one, directory.root / one.path) for holder, one in wanted]):
        return False
    for _, checkpoint in wanted:
        directory.mark_rested(checkpoint)
    if survey.saves:
        store_record(directory, survey.tracker.record())
    return True


def _wanted(
    source: CheckpointDirectory,
    survey: ResumableSaves,
    heads: list[tuple[CheckpointDirectory, Checkpoint]],
    refused: set[str],
) -> list[tuple[CheckpointDirectory, Checkpoint]]:
    """All of the newest save, the likeliest other checkpoints, and those that the best names."""
    heads = sorted(heads, key=lambda pair: pair[0].resume_priority(pair[1]), reverse=True)
    wanted = heads[:FAMILIES] + [pair for pair in heads[FAMILIES:] if layouts.is_companion(pair[1])]
    holder, best = heads[0]
    texts = [description(holder.root, best)]
    named = [c for family in survey.families for c in candidates(source, texts, family)]
    earlier = [c for c in named if c.stamp not in refused and c.saved_at < best.saved_at]
    wanted += [(source, checkpoint) for checkpoint in earlier[:FAMILIES]]
    for family in (family for family in survey.families if layouts.may_be_shards(family)):
        sound = [c for c in family if c.stamp not in refused and source.is_complete(c, family)]
        wanted += [(source, shard) for shard in sound]
    for near in (family[0] for family in source.attachments if not survey.is_in_a_save(family[0])):
        is_near = 0 <= best.saved_at - near.saved_at < NEAR_S and near.size > SMALL_BYTES
        wanted += [(source, near)] if is_near and is_whole(source.root, near) is not False else []
    stamps = {checkpoint.stamp for _, checkpoint in wanted}
    for save in survey.saves:
        if any(part.stamp in stamps for part in save.values()):
            wanted += map(survey.source_of, save.values())
    return list({checkpoint.path: (holder, checkpoint) for holder, checkpoint in wanted}.values())


def _complete_in(
    directory: CheckpointDirectory, survey: ResumableSaves, refused: set[str]
) -> Iterator[tuple[CheckpointDirectory, Checkpoint]]:
    """Each family's newest, then the copies."""
    for family in survey.families:
        for checkpoint in (member for member in family if member.stamp not in refused):
            with contextlib.suppress(OSError):
                if directory.is_complete(checkpoint, family, deep=True):
                    yield directory, checkpoint
                    break
    pointing = {pointer.path for pointer in directory.pointers}
    for holder, copy in survey.copies:
        if copy.stamp not in refused and copy.path not in holder.attached | pointing:
            yield holder, copy


def _copy_small_files(old: Path, new: Path, left_out: set[str], heads: dict[str, str]) -> None:
    """A script may need its `args.json`, or find its checkpoint through a `latest` link."""
    left = SMALL_FILES
    for path in own_files(old):
        parts = path.split("/")
        is_within = any("/".join(parts[:n]) in left_out for n in range(1, len(parts) + 1))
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
