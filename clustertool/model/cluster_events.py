"""What a user would want to hear of, and how far each `notify` address has been told."""

from __future__ import annotations

from enum import Enum

from msgspec import Struct

from clustertool.model.sweeps import TrialState


class EventKind(str, Enum):
    DONE = "done"  # a sweep came to its end by itself
    FAILED = "failed"  # a trial for good, a hook, or a whole sweep, of which no trial succeeded
    PAUSED = "paused"
    STALLED = "stalled"  # an attempt made no progress, or no node can take a sweep's trials
    NEEDS_LOGIN = "needs_login"
    BUDGET = "budget"  # most of it is spent, or all
    SHUTDOWN = "shutdown"
    RECLAIMED = "reclaimed"  # a worker, busy or idle

    def __str__(self) -> str:
        return self.value


# The cluster gets over a reclaim by itself, so only `status` tells of it.
NOTIFIED = tuple(kind for kind in EventKind if kind is not EventKind.RECLAIMED)


class ClusterEvent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It names no winner: a ranking is made from the store, and `metric` may change later."""

    key: str  # the same for the same happening, which is recorded only once
    kind: EventKind
    at: float
    sweep: str = ""
    trial: str = ""
    node: str = ""
    cause: str = ""  # in the user's words; may have several lines
    ends_sweep: bool = False
    ends_cluster: bool = False  # then `cause` follows "because"
    counts: dict[TrialState, int] = {}  # of its sweep's trials, if it ends that

    @property
    def kinds(self) -> tuple[EventKind, ...]:
        """Whoever waits for `done` is to hear of a sweep's end, however badly it went."""
        has_failed = self.ends_sweep and self.kind is not EventKind.DONE
        return (self.kind, EventKind.DONE) if has_failed else (self.kind,)


class Sent(Struct, frozen=True):
    """The last message about one subject."""

    up_to: int  # the position of its last event
    at: float


class Delivery(Struct, frozen=True):
    """Of one address, which it never holds."""

    since: int = 0  # events up to this position are not for it
    sent: dict[str, Sent] = {}  # by subject
    problem: str = ""  # why the last try failed, if it did
    failing_since: float = 0
    tries: int = 0  # that have failed in a row
    waiting: int = 0  # messages, at the last try


class DeliveryProblem(Struct, frozen=True):
    """An address that does not take its messages."""

    address: str  # as "address 2" or "$NAME", never the address itself
    cause: str
    since: float
    waiting: int  # messages
