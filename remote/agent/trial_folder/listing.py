"""What lies in a folder, as rows that show whether any of it has changed since."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import Any, Iterator, List

# What `receive` keeps beside the folder that it fills. Another node may be busy with it.
_BOOKKEEPING = {"work.lock", "work.journal", "work.incoming"}

Listing = List[List[Any]]  # path, kind, size, modification time; in a seal, perhaps marks


def list_tree(root: Path, start: str = "") -> Iterator[list[Any]]:
    """Folders come before their contents."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for folder, folders, files in os.walk(root / start, onerror=fail):
        if "work" in folders:
            folders[:] = set(folders) - _BOOKKEEPING
            files[:] = set(files) - _BOOKKEEPING
        inner = f"{os.path.relpath(folder, root)}/"
        for name in sorted(folders + files):
            with contextlib.suppress(FileNotFoundError):
                yield describe(root, name if inner == "./" else inner + name)


def describe(root: Path, path: str) -> list[Any]:
    status = os.lstat(f"{root}/{path}")
    if stat.S_ISDIR(status.st_mode):
        return [path, "folder", 0, 0]
    kind = "link" if stat.S_ISLNK(status.st_mode) else "file"
    return [path, kind, status.st_size, status.st_mtime_ns]


def describe_if_there(root: Path, path: str) -> list[Any]:
    try:
        return describe(root, path)
    except OSError:
        return []


def is_unchanged(root: Path, path: str, *facts: Any) -> bool:
    return describe_if_there(root, path) == [path, *facts]
