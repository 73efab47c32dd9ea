"""The lowest and highest of a flood of values, found without parsing each line. No I/O."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Sequence

_NUMBER = re.compile(rb"\d*\.?\d+(?:[eE][-+]?\d+)?")


def extreme_places(values: Sequence[float]) -> set[int]:
    """Of the earliest lowest and the earliest highest."""
    finite = [n for n, value in enumerate(values) if math.isfinite(value)]
    return {pick(finite, key=values.__getitem__) for pick in (min, max)} if finite else set()


def extreme_lines(lines: Sequence[bytes], last_values: Sequence[float]) -> set[int]:
    """The lines differ only in their digits, so each number stands where the last line's does.

    A value that is not printed as it is, such as a fraction's, may come from any of the numbers.
    """
    numbers = list(_NUMBER.finditer(lines[-1]))
    sizes = {abs(value) for value in last_values}
    own = [number for number in numbers if float(number[0]) in sizes]
    places: set[int] = set()
    for number in own if own and sizes <= {float(one[0]) for one in own} else numbers:
        span = slice(*number.span())
        with contextlib.suppress(ValueError):  # a line that was put together from two
            places |= extreme_places([float(line[span]) for line in lines])
    return places
