"""Keep a cluster's calls of squeue `poll` apart, whichever process or login node makes them."""

from __future__ import annotations

import contextlib

from ..files import read_json, write_json
from ..scope import Scope


def wait_s(scope: Scope, poll_s: float, now: float) -> float:
    """Until squeue may be called again."""
    with contextlib.suppress(OSError, TypeError):
        since_s = now - read_json(scope.folder / "listed")
        if since_s > -poll_s:  # else a clock is wrong, and waiting for it could take any time
            return float(min(poll_s, max(0.0, poll_s - since_s)))
    return 0.0


def note_listing(scope: Scope, now: float) -> None:
    with contextlib.suppress(OSError):
        write_json(scope.folder / "listed", now)
