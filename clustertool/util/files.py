"""Private folders, file locks and atomic writes."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import secrets
import shutil
import time
from pathlib import Path


def damaged_copy_path(path: Path) -> Path:
    """Where a damaged file is kept."""
    return next(p for n in itertools.count(1) if not (p := Path(f"{path}.damaged-{n}")).exists())


def make_private_folder(folder: Path) -> None:
    """Those that are missing on the way too: whoever can write in one can swap what it holds."""
    if not folder.parent.is_dir():
        make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def lock_file(descriptor: int, wait_s: float, kind: int = fcntl.LOCK_EX) -> bool:
    deadline = time.monotonic() + wait_s
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """A reader, or a power cut, sees the old file or the new one."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def copy_atomically(path: Path, place: Path) -> None:
    """To a new file. The folder is never made: if it is missing, its storage is not mounted."""
    draft = place.with_name(f".{place.name}.new")
    with path.open("rb") as source, draft.open("wb") as target:
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())
    draft.replace(place)
