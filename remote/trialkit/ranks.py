"""Resume a rank from the random state that another rank saved.

Ranks that began alike must stay alike, since they may divide one shuffle between them. Ranks that
were seeded apart must stay apart, or all would draw the same batches.
"""

from __future__ import annotations

import hashlib
import os
import random
import sys
from typing import Callable


def origin() -> dict[str, str]:
    """This process's rank, and a mark of how each global generator stands."""
    import torch

    states = {"python": random.getstate(), "torch": torch.get_rng_state().tolist()}
    if "numpy" in sys.modules:
        inner = sys.modules["numpy"].random.get_state(legacy=False)["state"]
        states["numpy"] = [p.tolist() if hasattr(p, "tolist") else p for p in inner.values()]
    marks = {name: hashlib.sha256(repr(one).encode()).hexdigest() for name, one in states.items()}
    return {**marks, "rank": os.environ.get("RANK", "0")}


def branch_off(savers: dict[str, str], own: dict[str, str], step: int) -> None:
    """Once the saver's random state is restored. The first two are origins."""
    import torch

    seeders: dict[str, Callable[[int], object]] = {
        "python": random.seed,
        "torch": torch.manual_seed,
    }
    if "numpy" in sys.modules:
        seeders["numpy"] = sys.modules["numpy"].random.seed
    for name, seed in seeders.items() if savers["rank"] != own["rank"] else ():
        if savers.get(name) != own.get(name):
            seed(random.Random(f"{own.get(name)} {own['rank']} {step}").getrandbits(32))
