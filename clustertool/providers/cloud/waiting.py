"""Waiting for AWS, which is consistent only eventually. Every wait has a deadline."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from clustertool.providers.aws.api import AwsError

T = TypeVar("T")

CONSISTENT_S = 300  # as long as AWS advises to wait for something new to show
NEW_RESOURCE_S = 90


def rounds(limit_s: float, longest_pause_s: float = 5) -> Iterator[None]:
    """At once, and then after ever longer pauses, until the time is up."""
    give_up, pause_s = time.monotonic() + limit_s, 0.4
    yield
    while time.monotonic() < give_up:
        time.sleep(pause_s * random.uniform(0.8, 1.2))
        pause_s = min(1.5 * pause_s, longest_pause_s)
        yield


def once_known(work: Callable[[], T], codes: str) -> T:
    """Repeat it while it fails with `codes`, as it may just after something was made."""
    for _ in rounds(NEW_RESOURCE_S):
        try:
            return work()
        except AwsError as error:
            if not re.search(codes, error.code):
                raise
    return work()
