"""A node, and what an inspection sees on it."""

from __future__ import annotations

import hashlib
import re

from msgspec import Struct

from clustertool.model.ssh_target import Target
from clustertool.model.visible_gpus import Gpu

MAX_BLOCKER_CHARACTERS = 100


class Instance(Struct, frozen=True):
    id: str
    type: str
    market: str
    zone: str


class Node(Struct, frozen=True, kw_only=True):
    name: str
    role: str
    rank: int
    address: str
    target: Target
    slots: int | None = None  # None: one a GPU, else one
    shares_gpus: bool = True  # else `slots` gives at most one a GPU
    gpus: tuple[int, ...] | None = None  # None: all
    gpu_share: tuple[int, int] | None = None  # (i, n): n nodes divide one machine's GPUs
    gpu_variables: tuple[tuple[str, str], ...] = ()  # the user's, which choose those GPUs
    nfs: str | None = None  # the export that it mounts at `shared.path`
    instance: Instance | None = None
    watches_notices: bool = False
    expected_gpus: int = 0  # that its instance type has; `setup` may install their driver

    @property
    def key(self) -> str:
        """The name, fit for a path."""
        plain = re.sub(r"[^A-Za-z0-9.-]", "_", self.name)[:80]
        suffix = "" if plain == self.name else hashlib.sha256(self.name.encode()).hexdigest()[:6]
        return plain + suffix


class Occupant(Struct, frozen=True):
    pid: int
    kind: str  # trial, other-trial, gpu, gpu-memory, python, pattern or cpu
    user: str
    command: str
    cpu_percent: float = 0
    gpus: tuple[int, ...] = ()
    attempt: str = ""

    def describe(self) -> str:
        if self.kind == "gpu-memory":
            return f"something out of sight, such as another container ({self.command})"
        command = short_command(self.command)[:MAX_BLOCKER_CHARACTERS]
        if self.kind == "other-trial":
            command = "a trial of another cluster or node"
        return f"{self.user}: {command} (pid {self.pid})"


class Inspection(Struct, frozen=True):
    occupants: tuple[Occupant, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    other_gpus: tuple[Gpu, ...] = ()  # integrated ones, and MIG instances
    unlisted: tuple[Occupant, ...] = ()  # use of a GPU that no process explains
    presumed: tuple[tuple[int, str], ...] = ()  # GPUs, and our attempts that may explain their use
    gpu_error: str = ""
    addresses: tuple[str, ...] = ()
    sessions: int = 0  # logins, commands and transfers over SSH that are under way
    cpu_percent: float | None = None  # of all its cores

    @property
    def devices(self) -> tuple[Gpu, ...]:
        return self.gpus + self.other_gpus


class NodeStatus(Struct, frozen=True, kw_only=True):
    name: str
    role: str
    address: str
    state: str  # idle, busy or unreachable
    slots: int = 0
    gpus: tuple[Gpu, ...] = ()
    occupants: tuple[Occupant, ...] = ()
    error: str | None = None
    instance: Instance | None = None
    cpu_percent: float | None = None  # of all its cores


def name_of(rank: int) -> str:
    """Where we make the nodes, and so name them."""
    return f"worker-{rank}" if rank else "master"


def role_of(rank: int) -> str:
    return "worker" if rank else "master"


def short_command(command: str) -> str:
    """On one line, and without the program's folder."""
    program, _, arguments = " ".join(command.split()).partition(" ")
    return f"{program.rpartition('/')[2]} {arguments}".strip()


def node_variables(node: Node, nodes: list[Node]) -> dict[str, str]:
    return {
        "CLUSTERTOOL_NODE": node.name,
        "CLUSTERTOOL_ROLE": node.role,
        "CLUSTERTOOL_RANK": str(node.rank),
        "CLUSTERTOOL_HOSTS": ",".join(other.address for other in nodes),
    }
