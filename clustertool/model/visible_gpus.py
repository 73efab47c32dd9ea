"""The variables that choose a program's GPUs: reading the user's, and writing a trial's. No I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_AMD = ("amd", "integrated")


class Gpu(Struct, frozen=True):
    number: int
    uuid: str
    name: str
    used_mib: int | None
    total_mib: int | None
    use_percent: int | None
    kind: str = "nvidia"  # or mig, amd or integrated


def hides_all(env: Mapping[str, str]) -> bool:
    """Whatever GPUs the machine has."""
    return CUDA in env and HIP not in env and not re.match(r"\s*(\+?\d|GPU-|MIG-)", env[CUDA])


def visible(gpus: Sequence[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    """Those that a program with this environment would have, less integrated ones."""
    whole = sorted((gpu for gpu in gpus if gpu.kind != "mig"), key=lambda gpu: gpu.number)
    if any(gpu.kind in _AMD for gpu in gpus):
        # HIP counts among those that the runtime below it has left.
        left = _chosen(env[ROCR], whole, whole) if ROCR in env else whole
        listed = env.get(HIP, env.get(CUDA))
        left = left if listed is None else _chosen(listed, left, left)
        return [gpu for gpu in left if gpu.kind != "integrated"]
    return _chosen(env[CUDA], whole, gpus) if CUDA in env else whole


def variables(numbers: Sequence[int], gpus: Sequence[Gpu]) -> dict[str, str]:
    """For a trial that is to have those `numbers` of the node's `gpus`."""
    listed = ",".join(map(str, numbers))
    ours = {"CLUSTERTOOL_GPUS": listed}
    if any(gpu.kind == "amd" for gpu in gpus):
        # Ray refuses the first without the second, and vLLM wants the last two alike.
        among_them = ",".join(map(str, range(len(numbers))))
        return ours | {ROCR: listed, HIP: among_them, CUDA: among_them}
    instances = {gpu.number: gpu.uuid for gpu in gpus if gpu.kind == "mig"}
    # CUDA numbers GPUs fastest first unless told to count as nvidia-smi does.
    named = ",".join(instances.get(number, str(number)) for number in numbers)
    return ours | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", CUDA: named}


def _chosen(listed: str, numbered: Sequence[Gpu], named: Sequence[Gpu]) -> list[Gpu]:
    """As CUDA reads it: an entry that is not one device ends the list, and a repeat voids it."""
    chosen: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        if index := re.match(r"\+?\d+", entry):
            fits = numbered[int(index[0]) :][:1]
        else:
            is_uuid = entry.startswith(("GPU-", "MIG-"))
            fits = [gpu for gpu in named if is_uuid and gpu.uuid.lower().startswith(entry.lower())]
        if len(fits) != 1:
            break
        if fits[0] in chosen:
            return []
        chosen.append(fits[0])
    return chosen
