"""What `status` has shown of a cluster on this machine. Losing it only repeats some news."""

from __future__ import annotations

import contextlib

import msgspec
from msgspec import Struct, field

from clustertool.errors import ClusterToolError
from clustertool.results.news import Look, Outcome
from clustertool.store.cluster_state import FORMAT, StateFolder, read_stored
from clustertool.util.files import write_atomically

FILE, OUTCOMES = "seen.json", "winners.json"
LOCK_S = 2


class Seen(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    latest: Look = field(default_factory=Look)
    before: Look = field(default_factory=Look)  # the last news that `status` gave


class _Outcomes(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    by_sweep: dict[str, tuple[str, Outcome]] = {}  # each with what it was made from


class OutcomeCache:
    """News stays news while a script polls, which must not rank every sweep each time."""

    def __init__(self, state: StateFolder) -> None:
        self._path = state.path / OUTCOMES
        self._known: dict[str, tuple[str, Outcome]] = {}
        self._is_changed = False
        with contextlib.suppress(ClusterToolError, OSError):
            self._known = (read_stored(self._path, _Outcomes) or _Outcomes()).by_sweep

    def get(self, sweep: str, source: str) -> Outcome | None:
        made_from, outcome = self._known.get(sweep, ("", None))
        return outcome if made_from == source else None

    def put(self, sweep: str, source: str, outcome: Outcome) -> None:
        self._known[sweep], self._is_changed = (source, outcome), True

    def save(self) -> None:
        if self._is_changed:
            with contextlib.suppress(OSError):
                write_atomically(self._path, msgspec.json.encode(_Outcomes(by_sweep=self._known)))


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
