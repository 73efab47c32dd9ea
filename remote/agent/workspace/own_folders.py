"""The cluster's folders in places where others can write: `shared.path`, and behind links.

Their names show in `ps`, so another account could make one first, and swap the code in it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import NamedTuple

from .. import AgentError
from ..files import AnyPath, make_private
from ..processes.table import user_name

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class ForeignFolderError(AgentError):
    pass


class Made(NamedTuple):
    """How a private folder of ours shows there. Some mounts map every owner, or fix every mode."""

    uid: int
    mode: int = 0o700


def why_unsafe(found: os.stat_result, ours: Made) -> str:
    """Why a folder cannot be trusted, if it cannot. Its owner may have let others read it."""
    if not stat.S_ISDIR(found.st_mode):
        return "is a link" if stat.S_ISLNK(found.st_mode) else "is not a folder"
    if found.st_uid != ours.uid:
        return f"belongs to another account ({user_name(found.st_uid)})"
    if found.st_mode & _OTHERS_WRITE & ~ours.mode:
        return f"can be written by others (mode {stat.S_IMODE(found.st_mode):o})"
    return ""


def claim_folder(folder: AnyPath) -> None:
    """Make it, or check the one that is there."""
    if not os.path.lexists(folder):
        make_private(folder)
    require_own(folder)  # someone may have come between the look and the making


def require_own(folder: AnyPath) -> None:
    """One that is missing passes, as does one in the user's own ~/.clustertool."""
    if os.path.dirname(folder) == os.path.expanduser("~/.clustertool"):
        return
    try:
        found = os.lstat(folder)
    except FileNotFoundError:
        return
    ours = Made(os.getuid())
    if why_unsafe(found, ours) and stat.S_ISDIR(found.st_mode):
        ours = _probe(os.fspath(folder), found)
    problem = why_unsafe(found, ours)
    if problem and os.path.lexists(folder):  # another node may have deleted it meanwhile
        is_mode = stat.S_ISDIR(found.st_mode) and found.st_uid == ours.uid
        fix = f"If you did that, run: chmod go-w {folder}. Otherwise have" if is_mode else "Have"
        raise ForeignFolderError(
            f"{folder} {problem}, so it is neither used nor deleted. "
            f"{fix} it removed, or choose a place that only you can write in"
        )


def _probe(folder: str, found: os.stat_result) -> Made:
    """Beside it, or else in it: root may have made it for us where we cannot write."""
    parent = os.path.dirname(folder)
    # Under the sticky bit, what shows as another's could not be removed again.
    for place in (folder,) if os.stat(parent).st_mode & stat.S_ISVTX else (parent, folder):
        try:
            return _make_one(f"{place}/.probe-{os.urandom(8).hex()}", found.st_mode)
        except OSError as error:
            # A full disk is when one wants to delete. Only its owner can write in a closed folder.
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT) and os.getuid() != 0
            if is_full and not found.st_mode & _OTHERS_WRITE and os.access(folder, os.W_OK):
                return Made(found.st_uid)
    return Made(os.getuid())


def _make_one(path: str, found_mode: int) -> Made:
    # The owner comes from a descriptor, since what a path names could be swapped.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        uid = os.fstat(descriptor).st_uid
    finally:
        os.close(descriptor)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    if not found_mode & _OTHERS_WRITE:
        return Made(uid)
    os.mkdir(f"{path}.d", 0o700)
    try:
        return Made(uid, os.lstat(f"{path}.d").st_mode)
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(f"{path}.d")
