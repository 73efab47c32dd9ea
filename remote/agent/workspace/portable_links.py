"""Let a trial on shared storage move although a link, such as `runs`, leads to one node's disk.

When an attempt stops unfinished, its newest save is copied to TRIAL.carried, beside its folder.
"""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Iterable

from ..checkpoints.directory import CheckpointDirectory
from ..checkpoints.fenced_copy import seed
from ..files import make_private, read_bytes
from ..trial_folder.own_links import own_links

_LOCAL_KINDS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}


def carried_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.carried")


def carry(folder: Path, pattern: str, is_finished: bool) -> None:
    """The trial has given back what it borrowed, so all that is behind its links is its own."""
    carried, draft = carried_of(folder), folder.with_name(f"{folder.name}.carrying")
    if is_finished:
        shutil.rmtree(carried, ignore_errors=True)
    elif any(_is_on_this_node_only(own, folder) for own in own_links(folder).values()):
        shutil.rmtree(draft, ignore_errors=True)
        make_private(draft)
        if seed(CheckpointDirectory(draft, pattern), folder, set()) and os.listdir(draft):
            shutil.rmtree(carried, ignore_errors=True)
            draft.rename(carried)
        shutil.rmtree(draft, ignore_errors=True)


def elsewhere(folder: Path) -> dict[str, str]:
    """The trial's own folders that this node does not have, by their links."""
    return {path: own for path, own in own_links(folder).items() if not os.path.isdir(own)}


def unpack(folder: Path, links: Iterable[str]) -> None:
    """In the place of those links. `borrow` then moves it behind new ones."""
    for path in links:
        if (carried_of(folder) / path).is_dir() and not os.path.lexists(folder / path):
            shutil.copytree(carried_of(folder) / path, folder / path, symlinks=True)


def _is_on_this_node_only(own: str, folder: Path) -> bool:
    mounts = os.fsdecode(read_bytes("/proc/self/mounts"))
    place, kind = mount_of(own, mounts)
    return kind in _LOCAL_KINDS and place != mount_of(os.path.realpath(folder), mounts)[0]


def mount_of(path: str, mounts: str) -> tuple[str, str]:
    """The place and the kind of the file system that holds it. A later mount covers an earlier."""
    found = ("", "")
    for _, place, kind, *_ in map(str.split, mounts.splitlines()):
        place = re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), place)
        if f"{path}/".startswith(os.path.join(place, "")) and len(place) >= len(found[0]):
            found = (place, kind)
    return found
