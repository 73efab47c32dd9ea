"""Ranges of host names, such as `gpu[01-08]`: expanding them, and folding names back."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

from clustertool.errors import InputError

MAX_HOSTS = 10_000
MAX_NAME_CHARACTERS = 400  # DNS allows 253, and there may be a user and a port
_RANGE = re.compile(r"\[([0-9][0-9,\- ]*)\]")


def names_in(text: str) -> list[str]:
    """Names and ranges, with commas or spaces between them."""
    names: list[str] = []
    for word in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text):
        names += expand(word)
        if len(names) > MAX_HOSTS:
            raise InputError(f"`{_shown(text)}` names more than {MAX_HOSTS:,} hosts.")
    return names


def expand(pattern: str) -> list[str]:
    """`gpu[01-03,7]` gives gpu01, gpu02, gpu03 and gpu7."""
    pieces = _RANGE.split(pattern)
    spans = [_spans(piece, pattern) for piece in pieces[1::2]]
    widest = (max(max(width, len(str(span[-1]))) for span, width in one) for one in spans)
    if sum(map(len, pieces[::2])) + sum(widest) > MAX_NAME_CHARACTERS:
        raise InputError(f"`{_shown(pattern)}` has more than {MAX_NAME_CHARACTERS} characters.")
    if math.prod(sum(len(span) for span, _ in one) for one in spans) > MAX_HOSTS:
        raise InputError(f"`{_shown(pattern)}` names more than {MAX_HOSTS:,} hosts.")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[str(n).zfill(width) for span, width in one for n in span] for one in spans]
    return ["".join(parts) for parts in itertools.product(*choices)]


def fold(names: Iterable[str]) -> str:
    """The inverse of `expand`, in a form that `--hosts` takes."""
    groups: dict[tuple[str, str, bool], list[str]] = {}
    for name in names:
        match = re.fullmatch(r"([^\[\]]*?)([0-9]{1,9})([^0-9\[\]]*)", name)
        if match:
            groups.setdefault((match[1], match[3], True), []).append(match[2])
        else:
            groups[name, "", False] = []
    return ",".join(
        f"{head}[{_runs(numbers)}]{tail}" if len(numbers) > 1 else head + "".join(numbers) + tail
        for (head, tail, _), numbers in groups.items()
    )


def _spans(ranges: str, pattern: str) -> list[tuple[range, int]]:
    """Each with the width that its numbers are padded to."""
    spans = []
    for part in ranges.split(","):
        match = re.fullmatch(r" *([0-9]{1,9}) *(?:- *([0-9]{1,9}) *)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(
                f"`{_shown(pattern)}` has a bad range. Write it like [1-4] or [01-08,12]."
            )
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans


def _shown(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:80]}…"


def _runs(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=int):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
