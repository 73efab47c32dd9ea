"""The GPUs that a cluster file asks a cloud for, written as on Slurm: `L4`, or `A100:8`."""

from __future__ import annotations

import re

from msgspec import Struct

from clustertool.config.item import Item


class GpuRequest(Struct, frozen=True):
    name: str  # in upper case. Only the cloud knows which there are.
    count: int = 1  # in one instance

    def __str__(self) -> str:
        return self.name if self.count == 1 else f"{self.name}:{self.count}"


def read_gpus(item: Item) -> tuple[GpuRequest, ...]:
    return tuple(dict.fromkeys(_request(member) for member in item.members() if member))


def _request(item: Item) -> GpuRequest:
    form = r"([A-Z][A-Z0-9 _-]{0,60}?) *(?:: *([1-9][0-9]?))?"
    match = isinstance(item.value, str) and re.fullmatch(form, item.text().strip().upper())
    if not match:
        raise item.wrong("a GPU's name such as L4, or A100:8 for eight in each instance")
    return GpuRequest(match[1], int(match[2] or 1))
