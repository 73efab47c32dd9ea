"""Steps of a shutdown that may fail or hang, and must not hold up the steps after them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from clustertool.util.deadline import within

T = TypeVar("T")


def attempt(
    limit_s: float, work: Callable[[], T], stall_s: float = math.inf
) -> tuple[T | None, str]:
    """Its result, or else why there is none."""
    try:
        return within(limit_s, "it", work, stall_s), ""
    except Exception as error:
        return None, _cause_of(error)


def _cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error).partition("\n")[0].rstrip(".") or repr(error)
