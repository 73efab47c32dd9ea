"""A node's slots and its status, from what an inspection saw there."""

from __future__ import annotations

import functools

from msgspec import Struct

from clustertool.model.node import Inspection, Node, NodeStatus, Occupant
from clustertool.model.visible_gpus import visible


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
