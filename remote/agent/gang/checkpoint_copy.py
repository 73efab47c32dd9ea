"""Copy the lead's newest checkpoints to a node that cannot see its folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable

from .. import AgentError
from ..checkpoints.copies import remove
from ..checkpoints.directory import CheckpointDirectory
from ..trial_folder.own_links import own_links, path_within
from .wire import Wire


def send_checkpoints(wire: Wire, folder: Path, pattern: str, between: Callable[[], None]) -> None:
    """The newest of each family, since a script may load several."""
    directory = CheckpointDirectory(folder, pattern)
    heads = [family[0] for family in directory.scan() + directory.attachments]
    newest = [folder / f"{head.path}{ending}" for head in heads for ending in head.endings]
    newest += [folder / pointer.path for pointer in directory.pointers]
    for path in [*newest, *directory.links]:
        for one in [path, *(() if path.is_symlink() else sorted(path.rglob("*")))]:
            between()
            name = str(one.relative_to(folder))
            if one.is_symlink():
                wire.say(path=name, link=os.path.relpath(one.resolve(), one.parent.resolve()))
            elif one.is_file():
                with one.open("rb") as file:
                    status = os.fstat(file.fileno())
                    wire.say(path=name, size=status.st_size, modified=status.st_mtime_ns)
                    wire.send_file(file, status.st_size)


def receive_checkpoints(wire: Wire, folder: Path, hear: Callable[[], dict[str, Any]]) -> None:
    """Over what is there, so that a shard which only this node has stays."""
    while "path" in (item := hear()):
        target = folder / item["path"]
        real_path = os.path.normpath(target.parent.resolve() / target.name)
        if not path_within(str(folder.resolve()), own_links(folder), real_path):
            raise AgentError(f"the checkpoint {item['path']} would lie outside the trial's folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        remove(target)  # never written through: it may be a link to the code
        if "link" in item:
            target.symlink_to(item["link"])
            continue
        with target.open("wb") as file:
            wire.receive_file(file, item["size"])
        os.utime(target, ns=(item["modified"], item["modified"]))
