"""Make many files quickly, on a local disk or a network one."""

from __future__ import annotations

import fcntl
import os
import shutil
import stat
import sys
import time
from typing import Callable, Sequence, TypeVar

from ..files import read_bytes

SMALL_BYTES = 1 << 20
THREADS = 16  # a network disk is slow for each file, but not for many at once
SLOW_S = 0.001  # for one file
PATIENCE_S = 0.05
_FICLONE = 0x40049409

Item = TypeVar("Item")
Result = TypeVar("Result")


def copy_file(source: str, target: str, status: os.stat_result, added_mode: int = 0) -> None:
    """With the mode and the times of `status`."""
    if status.st_size <= SMALL_BYTES:
        rest = memoryview(read_bytes(source))
        descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        finally:
            os.close(descriptor)
    elif clone_file(source, target, status, added_mode):
        return
    else:
        shutil.copyfile(source, target)
    _set_status(target, status, added_mode)


def clone_file(source: str, target: str, status: os.stat_result, added_mode: int = 0) -> bool:
    """A copy that takes no time and no room. False unless the file system can, as XFS does."""
    if sys.platform != "linux":
        return False
    with open(source, "rb") as old, open(target, "xb") as new:
        try:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        except OSError:
            is_cloned = False
        else:
            is_cloned = True
    if is_cloned:
        _set_status(target, status, added_mode)
    else:
        os.unlink(target)
    return is_cloned


def for_each(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """In order, until the disk proves slow; then side by side."""
    results: list[Result] = []
    began = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - began > max(PATIENCE_S, done * SLOW_S):
            from concurrent.futures import ThreadPoolExecutor  # slow to import

            with ThreadPoolExecutor(THREADS) as threads:
                return [*results, *threads.map(work, items[done:])]
        results.append(work(item))
    return results


def _set_status(target: str, status: os.stat_result, added_mode: int) -> None:
    os.chmod(target, stat.S_IMODE(status.st_mode) | added_mode)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
