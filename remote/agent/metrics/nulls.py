"""Runs of `null` in place of a metric's value. No I/O."""

from __future__ import annotations

from typing import Iterable


class Nulls:
    """A run is of a name, or of one split of it, as `acc::val`, if its lines name that."""

    def __init__(self) -> None:
        self._longest: dict[str, int] = {}  # of the runs that a value ended
        self._open: dict[str, int] = {}

    def saw(self, values: Iterable[str], nulls: Iterable[str]) -> None:
        for name in self._open.keys() & values if self._open else ():
            self._longest[name] = max(self._longest.get(name, 0), self._open.pop(name))
        for name in nulls:
            self._open[name] = self._open.get(name, 0) + 1

    def enough_to_void(self, name: str) -> int:
        return max(self._longest.get(name, 0), self._open.get(name, 0)) + 2

    def keep_only(self, name: str) -> None:
        """The others' lines are being skimmed, so their runs are not known."""
        self._open = {
            key: run
            for key, run in self._open.items()
            if name and key.partition("::")[0].endswith(name)
        }

    def runs(self) -> dict[str, list[int]]:
        """By name: the longest earlier run, and the closing one."""
        names = {**self._longest, **self._open}
        return {name: [self._longest.get(name, 0), self._open.get(name, 0)] for name in names}
