"""What the nodes of one attempt have agreed on, and what its programs are told of that."""

from __future__ import annotations

import collections
from typing import Mapping, NamedTuple

from ..networks import INTERFACE_VARIABLES


class GangMembership(NamedTuple):
    rank: int  # of this node; 0 leads
    names: list[str]  # by node rank, as the next three
    addresses: list[str]
    processes: list[int]  # the ranks that run there
    slots: list[int]  # for the hostfile
    port: int  # free on the lead
    secret: str
    interface: str  # the rest is this node's own
    gpus: int
    join_timeout_s: float
    folder: str  # private, and gone with the attempt

    @property
    def address(self) -> str:
        return self.addresses[self.rank]

    @property
    def hostfile(self) -> str:
        return f"{self.folder}/hostfile"

    def first_rank(self, node: int) -> int:
        return sum(self.processes[:node])

    def hostfile_text(self) -> str:
        # DeepSpeed refuses an address that is listed twice.
        slots: dict[str, int] = collections.Counter()
        for address, count in zip(self.addresses, self.slots):
            slots[address] += count
        return "".join(f"{address} slots={count}\n" for address, count in slots.items())

    def variables(self, launcher: str, given: Mapping[str, str]) -> dict[str, str]:
        """An interface that is named in `given` stays."""
        # Left alone, gloo takes the address of the host's name, which is often 127.0.1.1.
        exactly = (f"={self.interface}", self.interface)
        found = {
            name: value
            for name, value in zip(INTERFACE_VARIABLES, exactly)
            if self.interface and name not in given
        }
        found.update(
            CLUSTERTOOL_RANK=str(self.rank),
            CLUSTERTOOL_HOSTS=",".join(self.addresses),
            CLUSTERTOOL_HOSTFILE=self.hostfile,
        )
        if launcher != "ray":  # whose workers would take them for their own
            found.update(
                RANK=str(self.rank),
                WORLD_SIZE=str(len(self.names)),
                LOCAL_RANK="0",
                LOCAL_WORLD_SIZE="1",
                NODE_RANK=str(self.rank),
                NNODES=str(len(self.names)),
                MASTER_ADDR=self.addresses[0],
                MASTER_PORT=str(self.port),
            )
        if not launcher and len(self.names) > 1:  # for startup/_clustertool_torch.py
            found["CLUSTERTOOL_NO_LAUNCHER"] = str(len(self.names))
        return found


def log_name(number: int, rank: int) -> str:
    return f"attempt-{number}.rank-{rank}.log" if rank else f"attempt-{number}.log"
