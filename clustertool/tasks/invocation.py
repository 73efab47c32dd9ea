"""What a running command has: its cluster, and a terminal to ask on."""

from __future__ import annotations

import functools
import getpass
import sys
from typing import TYPE_CHECKING

from clustertool.errors import ClusterToolError
from clustertool.tasks.output import note
from clustertool.tasks.terminal.ticker import aside

if TYPE_CHECKING:
    from clustertool.api.cluster import Cluster
    from clustertool.api.sweep import Sweep


class Invocation:
    """Handed to a task in place of Fabric's context."""

    def __init__(self, cluster_file: str | None) -> None:
        self.cluster_file = cluster_file
        self.on_terminal = sys.stdin is not None and sys.stdin.isatty()
        self._ask = _ask_secret if self.on_terminal else None

    @functools.cached_property
    def cluster(self) -> Cluster:
        return self._load(or_as_launched=False)

    def sweep(self, name: str | None) -> Sweep:
        """It says which version the name means."""
        sweep = self.cluster.sweep(name)
        while sweep.notices:
            note(sweep.notices.pop(0))
        return sweep

    def tolerate_a_broken_file(self) -> None:
        """A cluster file that is invalid, missing or hung must not keep a cluster running."""
        self.cluster = self._load(or_as_launched=True)

    def confirm(self, question: str, yes: bool) -> None:
        if self.on_terminal and not yes and not self.agrees(question):
            raise ClusterToolError("Nothing was changed.")

    def agrees(self, question: str) -> bool:
        """With no terminal to ask on, the answer is no."""
        if not self.on_terminal:
            return False
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def close(self) -> None:
        if "cluster" in self.__dict__:
            self.cluster.close()

    def _load(self, or_as_launched: bool) -> Cluster:
        from clustertool.api.cluster import Cluster

        cluster = Cluster.load(self.cluster_file, ask=self._ask, or_as_launched=or_as_launched)
        for text in cluster.notices:
            note(text)
        return cluster


def _ask_secret(question: str) -> str:
    try:
        with aside():
            return getpass.getpass(question)
    except EOFError:
        return ""
