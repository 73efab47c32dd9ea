"""Which cluster and node this agent works for, and the marks that its processes carry."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import NamedTuple

OWNER = "CLUSTERTOOL_OWNER"
ATTEMPT_KEY = "CLUSTERTOOL_ATTEMPT_KEY"
NODE_TOKEN = "CLUSTERTOOL_NODE_TOKEN"
COMMAND = "CLUSTERTOOL_COMMAND"  # the user's own, although an agent started it
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
GPUS = "CLUSTERTOOL_GPUS"  # the same, by the node's own numbers
PART = "CLUSTERTOOL_PART"  # under a launcher: ENGINE for its own processes, else PROGRAM
ENGINE, PROGRAM = "engine", "program"
MARKS = (OWNER, ATTEMPT_KEY, NODE_TOKEN, COMMAND, VISIBLE_GPUS, GPUS, PART)
VISITED = "visited"  # in a node's folder: `run-command` and `put` touch it, if it is there


class Scope(NamedTuple):
    cluster: str
    node: str

    @property
    def owner(self) -> str:
        return f"{self.cluster}/{self.node}"

    @property
    def token(self) -> str:
        """Set on `local` nodes, which see only the processes that carry it."""
        return os.environ.get(NODE_TOKEN, "")

    @property
    def folder(self) -> Path:
        """Named for the node as well as the cluster, because nodes may share a home."""
        return _folder(os.path.expanduser("~"), self)


@functools.lru_cache(maxsize=8)
def _folder(home: str, scope: Scope) -> Path:
    return Path(home, ".clustertool", scope.cluster, "nodes", scope.node)
