"""Give up on a disk that does not answer."""

from __future__ import annotations

import contextlib
import threading
from typing import Callable

DISK_S = 5.0


def try_within(work: Callable[[], object], seconds: float) -> bool:
    """Whether it was done in time. The disk may be full, read-only or hung."""
    done = threading.Event()

    def run() -> None:
        with contextlib.suppress(Exception):
            work()
            done.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return done.is_set()
