"""Follow the files that a program keeps its metrics in: TensorBoard's events and metrics.csv."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from pathlib import Path

    from .tails import NewPoints, Tail

LOOK_EVERY_S = 0.5
IDLE_PER_LOOK = 20


def metric_file_kind(path: str) -> str:
    """Its key in `tails.READERS`. Empty for any other file."""
    name = path.rpartition("/")[2]
    return "csv" if name == "metrics.csv" else "events" if ".tfevents." in name else ""


class MetricFiles:
    def __init__(
        self,
        folder: Path,
        found: set[str],
        metric: str,
        on_points: Callable[[str, NewPoints, float], None],
    ) -> None:
        """The search for checkpoints keeps adding to `found`, so there is no second search.

        What they hold now is an earlier attempt's, or came with the code.
        """
        self._folder, self._found = folder, found
        self._metric, self._on_points = metric, on_points
        self._tails: dict[str, Tail] = {}
        self._done = threading.Event()
        self._thread: threading.Thread | None = None
        for path in sorted(self._found):
            with contextlib.suppress(OSError):
                if (self._folder / path).is_file():
                    self._tail(path).skip()

    def follow(self) -> None:
        """Touches no storage."""
        if self._found and not self._thread:
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """The program has ended."""
        self._done.set()
        if self._thread:
            self._thread.join()
        self._look(is_over=True)

    def _watch(self) -> None:
        pause_s = 0.0
        while not self._done.wait(pause_s):
            began = time.monotonic()
            self._look()
            pause_s = max(LOOK_EVERY_S, min(5.0, IDLE_PER_LOOK * (time.monotonic() - began)))

    def _look(self, is_over: bool = False) -> None:
        changed = {}
        for path in self._found.copy():
            with contextlib.suppress(OSError):
                status = os.stat(self._folder / path)
                if stat.S_ISREG(status.st_mode):  # a named pipe would never open
                    changed[path] = status.st_mtime
        for path in sorted(changed, key=lambda path: (changed[path], path)):
            tail = self._tail(path)
            with contextlib.suppress(OSError):  # it may be moved or removed at any time
                for points in tail.read(is_over):
                    self._on_points(path, points, changed[path])

    def _tail(self, path: str) -> Tail:
        from .tails import READERS  # most trials have no such file, and start sooner without

        if path not in self._tails:
            self._tails[path] = READERS[metric_file_kind(path)](self._folder / path, self._metric)
        return self._tails[path]
