"""A node, what was seen on it, and the slots that follow from that. No I/O."""

from __future__ import annotations

import functools
import hashlib
import re

from msgspec import Struct

from clustertool.model.ssh_target import Target
from clustertool.model.visible_gpus import Gpu, visible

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


def gpus_of(node: Node, seen: Inspection) -> list[int]:
    present = [gpu.number for gpu in visible(seen.devices, dict(node.gpu_variables))]
    if node.gpu_share:
        index, count = node.gpu_share
        return [gpu for gpu in present if node.gpus is None or gpu in node.gpus][index::count]
    return present if node.gpus is None else list(node.gpus)


def is_spare(node: Node, seen: Inspection) -> bool:
    """It has no GPU, so by default it leaves the trials to nodes that have."""
    by_default = bool(node.gpu_share) or (node.role == "master" and node.slots is None)
    return by_default and not (gpus_of(node, seen) or node.expected_gpus)


def occupants_of(node: Node, seen: Inspection) -> list[Occupant]:
    """A `local` node does not see what runs on the GPUs of its neighbours."""
    own = set(gpus_of(node, seen))
    listed = [o for o in seen.occupants if not (node.gpu_share and o.gpus) or own & set(o.gpus)]
    return listed + [o for o in seen.unlisted if own & set(o.gpus)]


def slots_of(node: Node, seen: Inspection) -> list[Slot]:
    gpus = gpus_of(node, seen)
    count = node.slots if node.slots is not None else len(gpus) or 1
    if gpus and not node.shares_gpus:
        count = min(count, len(gpus))
    others = [occupant for occupant in occupants_of(node, seen) if occupant.kind != "trial"]
    if seen.gpu_error and node.gpus != ():
        return [Slot(None, seen.gpu_error)] * count
    if not gpus:
        return [Slot(None, f"in use by {others[0].describe()}" if others else "")] * count

    def blocker(gpu: int) -> str:
        if gpu not in (present.number for present in seen.devices):
            return f"it has no GPU {gpu}: correct its `gpus` in the cluster file"
        users = [occupant for occupant in others if gpu in occupant.gpus]
        return f"GPU {gpu} is in use by {users[0].describe()}" if users else ""

    return [
        Slot(gpu, blocker(gpu), tuple(attempt for on, attempt in seen.presumed if on == gpu))
        for gpu in (gpus[i % len(gpus)] for i in range(count))
    ]


def statuses(seen: list[tuple[Node, Inspection | Exception]]) -> list[NodeStatus]:
    any_gpus = any(isinstance(look, Inspection) and gpus_of(node, look) for node, look in seen)

    def status(node: Node, look: Inspection | Exception) -> NodeStatus:
        known = functools.partial(
            NodeStatus, name=node.name, role=node.role, address=node.address, instance=node.instance
        )
        if isinstance(look, Exception):
            return known(state="unreachable", error=str(look))
        occupants = occupants_of(node, look)
        return known(
            state="busy" if occupants else "idle",
            slots=0 if any_gpus and is_spare(node, look) else len(slots_of(node, look)),
            gpus=tuple(gpu for gpu in look.devices if gpu.number in gpus_of(node, look)),
            occupants=tuple(occupants),
            error=look.gpu_error or None,
            cpu_percent=look.cpu_percent,
        )

    return [status(node, look) for node, look in seen]


class Slot(Struct, frozen=True):
    gpu: int | None
    blocker: str = ""  # someone else's process
    presumes: tuple[str, ...] = ()  # our attempts, to which the GPU's use was put down
