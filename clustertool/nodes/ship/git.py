"""Ask git about the user's repository, without changing it."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

GIT_S = 60
# As in a hook. They would make every folder's repository the same one.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


class GitError(Exception):
    """There is no git or no repository, or git has no answer."""


def git_bytes(folder: str | Path, *arguments: str, given: bytes = b"") -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _LOCATIONS}
    try:
        return subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            input=given,
            env=env | {"GIT_TERMINAL_PROMPT": "0", "GIT_NO_LAZY_FETCH": "1"},
            capture_output=True,
            timeout=GIT_S,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise GitError(str(error)) from None


def git(folder: str | Path, *arguments: str) -> str:
    return os.fsdecode(git_bytes(folder, *arguments))


def git_if_it_can(folder: str | Path, *arguments: str) -> str:
    try:
        return git(folder, *arguments).removesuffix("\n")
    except GitError:
        return ""


def split_nuls(text: str) -> list[str]:
    return text.split("\0")[:-1]


def top_of(folder: Path) -> Path | None:
    """The root of the repository that holds the folder."""
    return next((one for one in (folder, *folder.parents) if (one / ".git").exists()), None)


def tracked_in(folder: str | Path) -> list[str]:
    """Relative to that folder."""
    return split_nuls(git_if_it_can(folder, "ls-files", "-z"))
