"""Waiting for AWS, which is consistent only eventually. Every wait has a deadline."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from clustertool.providers.aws.api import AwsError
from clustertool.util.waiting import rounds

T = TypeVar("T")

CONSISTENT_S = 300  # as long as AWS advises to wait for something new to show
NEW_RESOURCE_S = 90


def once_known(work: Callable[[], T], codes: str) -> T:
    """Repeat it while it fails with `codes`, as it may just after something was made."""
    for _ in rounds(NEW_RESOURCE_S):
        try:
            return work()
        except AwsError as error:
            if not re.search(codes, error.code):
                raise
    return work()
