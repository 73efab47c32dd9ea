"""Polling with a deadline."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator


def rounds(limit_s: float, longest_pause_s: float = 5) -> Iterator[None]:
    """At once, and then after ever longer pauses, until the time is up."""
    give_up, pause_s = time.monotonic() + limit_s, 0.4
    yield
    while time.monotonic() < give_up:
        time.sleep(pause_s * random.uniform(0.8, 1.2))
        pause_s = min(1.5 * pause_s, longest_pause_s)
        yield
