"""One end for an attempt, from those of its nodes. No I/O."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ..attempt.role import PEER

if TYPE_CHECKING:
    from ..protocol import AttemptEnd

# What gloo, NCCL and the store say in a rank whose partner has gone.
_BYSTANDER = re.compile(
    r"Connection (closed|reset) by peer|remote process exit|Broken pipe|ncclRemoteError"
    r"|Connection was likely closed|DistNetworkError",
    re.IGNORECASE,
)
_FROM_OUTSIDE = ("noticed", "killed")


def joint_end(ends: dict[int, AttemptEnd], is_served: bool) -> AttemptEnd:
    """`ends` is by node rank, in the order in which they stopped.

    With `is_served`, only the lead runs the user's command.
    """
    survivors = any(end.get("survivors") for end in ends.values())
    unwell = [end for end in ends.values() if not has_succeeded(end)]
    if not unwell or (is_served and has_succeeded(ends[0])):
        doubted = next(filter(None, (end.get("doubted_crash") for end in ends.values())), "")
        doubt: AttemptEnd = {"doubted_crash": doubted} if doubted else {}
        return {**ends[0], **doubt, "survivors": survivors, "node": "", "rank": 0}
    culprit = min(unwell, key=_innocence)
    if culprit.get("cause") == PEER:  # nobody failed, so a line must have broken
        culprit = {"lost": "its nodes lost contact with each other"}
    return {**culprit, "survivors": survivors}


def has_succeeded(end: AttemptEnd) -> bool:
    return end.get("exit") == 0 and not any(map(end.get, ("stopped", "cause", "error", "lost")))


def _innocence(end: AttemptEnd) -> int:
    """The others fail when a node goes, and that must not cost the trial a retry."""
    if end.get("lost"):
        return 0
    if end.get("cause") in _FROM_OUTSIDE:
        return 1
    if end.get("cause") == PEER:
        return 4
    return 3 if not end.get("cause") and _BYSTANDER.search(end.get("tail", "")) else 2
