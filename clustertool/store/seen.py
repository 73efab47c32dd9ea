"""What `status` has shown of a cluster on this machine. Losing it only repeats some news."""

from __future__ import annotations

import contextlib

import msgspec
from msgspec import Struct, field

from clustertool.errors import ClusterToolError
from clustertool.results.news import Look
from clustertool.store.cluster_state import FORMAT, StateFolder, read_stored
from clustertool.util.files import write_atomically

FILE = "seen.json"
LOCK_S = 2


class Seen(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    latest: Look = field(default_factory=Look)
    before: Look = field(default_factory=Look)  # the last news that `status` gave


def read_seen(state: StateFolder) -> Seen:
    with contextlib.suppress(ClusterToolError, OSError):
        return read_stored(state.path / FILE, Seen) or Seen()
    return Seen()


def remember(state: StateFolder, look: Look, had_news: bool) -> bool:
    """False if the state folder does not take it."""
    if not state.path.exists():
        return True
    try:
        with state.locked("seen", LOCK_S):
            seen = read_seen(state)
            after = Seen(
                latest=seen.latest.joined(look), before=seen.latest if had_news else seen.before
            )
            write_atomically(state.path / FILE, msgspec.json.encode(after))
    except (ClusterToolError, OSError):
        return False
    return True
