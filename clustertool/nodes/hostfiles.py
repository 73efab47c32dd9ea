"""The files that `get-hosts` writes. No I/O."""

from __future__ import annotations

import collections
import ipaddress

from clustertool.model.node import Inspection, Node
from clustertool.model.slots import statuses


def private_address(node: Node, seen: Inspection) -> str:
    """The address by which the other nodes reach it: a private one if it has any."""
    if node.gpu_share or not seen.addresses:  # a `local` node listens on loopback only
        return node.address
    addresses = [ipaddress.ip_address(text) for text in seen.addresses]
    usable = [a for a in addresses if not (a.is_loopback or a.is_link_local)]
    return str(next(iter([a for a in usable if a.is_private] + usable + addresses)))


def host_files(seen: list[tuple[Node, Inspection]]) -> dict[str, str]:
    """Each file's text, by name. The master is first, as it is in `seen`."""
    rows = [(private_address(node, look), node.name) for node, look in seen]
    # DeepSpeed refuses an address that is listed twice, and MPI one with no slots.
    slots = collections.Counter[str]()
    for (address, _), status in zip(rows, statuses(list(seen)), strict=True):
        slots[address] += status.slots
    lines = {
        "hosts": [f"{address} {name}" for address, name in rows],
        "hosts_alias": [name for _, name in rows],
        "hosts_address": [address for address, _ in rows],
        "hostfile": [f"{address} slots={count}" for address, count in slots.items() if count],
    }
    return {name: "".join(line + "\n" for line in text) for name, text in lines.items()}
