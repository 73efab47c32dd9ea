"""Files that git tracks although an ignore rule matches them, like `data/` and `pkg/data/io.py`."""

from __future__ import annotations

import functools
import os
import posixpath

from clustertool.nodes.ship.file_kinds import (
    holds_a_secret,
    is_named_like_a_secret,
    is_source_or_settings,
)
from clustertool.nodes.ship.git import tracked_in


class TrackedFiles:
    """Of the repository that holds a folder. git is asked only once something there is ignored."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.join(folder, "")

    def has(self, path: str) -> bool:
        """That file, or any below that folder."""
        return path[len(self._folder) :] in self._paths

    def is_shipped(self, file: str) -> bool:
        name = file[len(self._folder) :]
        if not is_source_or_settings(name, os.path.getsize(file)) or is_named_like_a_secret(name):
            return False
        with open(file, "rb") as opened:
            return not holds_a_secret(name, opened.read())

    @functools.cached_property
    def _paths(self) -> set[str]:
        paths: set[str] = set()
        for path in tracked_in(self._folder):
            while path and path not in paths:
                paths.add(path)
                path = posixpath.dirname(path)
        return paths
