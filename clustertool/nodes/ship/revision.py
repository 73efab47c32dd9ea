"""The git commit that a snapshot of the workdir was taken at."""

from __future__ import annotations

from clustertool.model.sweeps import DIRTY_SUFFIX
from clustertool.nodes.ship.git import GitError, git
from clustertool.nodes.ship.snapshots import Snapshot


def commit_of(workdir: str, snapshot: Snapshot) -> str:
    """With `-dirty` if the code differs from it. Empty where git cannot tell."""
    try:
        commit, _, prefix = git(workdir, "rev-parse", "HEAD", "--show-prefix").partition("\n")
        listing = git(workdir, "status", "--porcelain", "-z", "--no-renames", "-uall", "--", ".")
    except GitError:
        return ""
    not_code = {entry.path for entry in snapshot.entries if entry.kind != "folder"}
    not_code -= snapshot.code.keys()

    def is_code(change: str) -> bool:
        path = change[3:].removeprefix(prefix.removesuffix("\n"))
        if change.startswith("??"):  # git names a repository inside this one by its folder
            return path in snapshot.code or path.endswith("/")
        return path not in not_code  # so a deleted file counts, and a submodule

    return commit + DIRTY_SUFFIX * any(map(is_code, filter(None, listing.split("\0"))))
