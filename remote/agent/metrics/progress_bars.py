"""Progress bars, and how far a line says that a pass over the data has come. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple

_TQDM = re.compile(r" \[\d[\d:]*(?:<[\d:?]+)?, +[^\s,\]]+(?: [^\s,\]]+)?/[^\s,\]]+")
_TQDM_METER = re.compile(
    r":? *(?:(?:\d+%)?\|[^|]*\| *\S+|\d+% \S+|\d[\d.]*[A-Za-z]*(?: [A-Za-z]+)?)$"
)
_METER_LENGTH = 500
_KERAS = re.compile(r"(\d+)/(?:(\d+) (?:━|\[[=>.]+\])|Unknown )")
_DRAWN = re.compile(r"\[(?=[=#>.\- ]{5})[=#]*>?[.\- ]*\]|[━█]{3}")
# With the word before it. Not a date or a path, and not the `(580/1000)` after an accuracy.
_OUT_OF = re.compile(r"(?<![\w/.])(?<!% \()(?<!%\()(\d{1,12})\]? ?/ ?\[? *(\d{1,12})(?![\w/]|\.\d)")
_ANOTHER_COUNT = re.compile(r"\] ?\[ *\d+/\d")
_LAST_WORD = re.compile(r"([A-Za-z_]+)[ :=#\[(]*$")
_NO_BATCH = re.compile(
    r"(?i)\w*(?:epochs?|fold|run|seed|trial|round|episode|task|rank|patience|correct|acc\w*)|ep?"
)
_STEP = re.compile(r"(?i)\w*(?:steps?|iter\w*|updates?)|it")
_COUNTED = re.compile(r"(?i)(?<![a-z])(batch\w*|iter\w*|step)[ :=\[]+(\d{1,12})(?![\w.])")
_BATCH = re.compile(r"(?i)(?<![a-z])(batch(?:_id|_idx)?):? +(\d{1,12})(?![\w.])")
_IN_BRACKETS = re.compile(r"(\[) *(\d{1,12})\]")
_OF_BATCHES = re.compile(r"(?i)(?<![a-z])(?:batch|time|eta|data)(?![a-z])")


class Bar(NamedTuple):
    text: str  # without the meter, whose numbers are no metrics
    is_full: bool
    is_keras: bool = False
    rest: str = ""  # what the program printed straight after it


class PassProgress(NamedTuple):
    done: int
    total: int  # 0 if the line does not say
    is_bar: bool = False
    counts_steps: bool = False  # of the whole run, it may be
    is_timed: bool = False  # it speaks of batches, or of how long one takes


def progress_in(line: str, has_brackets: bool, has_meters: bool = False) -> PassProgress | None:
    """`[10/391]`, but not `Epoch 3/10`. `iter 10` counts only beside running means."""
    is_timed = has_meters or (has_brackets and bool(_OF_BATCHES.search(line)))
    for match in _OUT_OF.finditer(line) if "/" in line else ():
        before = _LAST_WORD.search(line, max(0, match.start() - 24), match.start())
        word, done, total = before[1] if before else "", int(match[1]), int(match[2])
        is_outer = _ANOTHER_COUNT.match(line, match.end())  # `[3/50][10/391]`
        if done <= total and not is_outer and not _NO_BATCH.fullmatch(word):
            is_bar = bool(_DRAWN.search(line) or (" [" in line and _TQDM.search(line)))
            return PassProgress(done, total, is_bar, bool(_STEP.fullmatch(word)), is_timed)
    is_counted = is_timed or (has_brackets and "poch" in line and "ter" in line)
    counted = _COUNTED.search(line) if is_counted else "atch" in line and _BATCH.search(line)
    counted = counted or (has_meters and _IN_BRACKETS.search(line))
    return PassProgress(int(counted[2]), 0, False, True, True) if counted else None


def bar_in(line: str) -> Bar | None:
    if keras := _KERAS.match(line):
        return Bar(line.partition(" - ")[2], keras[1] == keras[2], is_keras=True)
    rate = _TQDM.search(line) if " [" in line else None
    if not rate:
        return None
    head, tail = line[: rate.start()], line[rate.end() :]
    meter = _TQDM_METER.search(head, max(0, len(head) - _METER_LENGTH))
    end = _closing(tail)
    # A bar that was cut to a width may end in half a number.
    postfix, rest = (tail[:end], tail[end + 1 :]) if end >= 0 else (tail.rpartition(",")[0], "")
    label = head[: meter.start()] if meter else head
    return Bar(f"{label} {postfix}", "100%" in head, rest=rest.strip())


def _closing(text: str) -> int:
    depth = 0
    for bracket in re.finditer(r"[\[\]]", text):
        depth += 1 if bracket[0] == "[" else -1
        if depth < 0:
            return bracket.start()
    return -1
