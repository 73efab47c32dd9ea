"""What the words around a value say of it: its split, and whether it is a report. No I/O."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

EVALUATION = ("val", "dev", "eval", "test")
BEST = "best"
SETTINGS = "settings"

SPLIT = (
    r"train(?:ing)?|val(?:i(?:d(?:at(?:ion|ing|or|e))?)?)?|dev|test(?:ing)?"
    r"|eval(?:uat(?:ion|ing|or|e))?|trn|tst|训练集?|验证集?|测试集?"
)
PART = "fold|run|seed|task|client|horizon"  # as in clustertool/results/series.py
SETTINGS_WORD = (
    r"namespace|args|arguments|config(?:uration)?s?|cfg|hparams|hyper[- _]?param(?:eter)?s"
    r"|param(?:eter)?s|settings|options|opts?|flags|overrides"
)

_SPLIT_BY_START = {
    **dict.fromkeys(("tr", "训练"), "train"),
    **dict.fromkeys(("te", "ts", "测试"), "test"),
    "ev": "eval",
    "de": "dev",
}
_IS_SPLIT = re.compile(rf"(?i){SPLIT}")
SPLIT_IN_A_NAME = re.compile(rf"(?i)(?<![a-z])({SPLIT})(?![a-z])")
# Not `train.py`, `data/test` or `test_run3`.
_SPLIT_IN_TEXT = re.compile(
    r"(?i)(?:(?<![\w./=-])|(?<=split=)|(?<=phase=)|(?<=mode=)|(?<=stage=)|(?<=--)"
    r"|(?<=(?<!\w)-)(?=\w+-(?!\w)))"
    rf"(?!(?:(?<=after )|(?<=before )|(?<=end of ))training)({SPLIT})"
    r"(?:_?(?:metrics|results?|stats|scores|set|epoch|step|end|loader)|_\d+)?(?![\w/=]|\.\w)"
    r"(?!(?<=training) +(?:is +)?(?:done|finished|complete|ended|stopped|took|time))"
)
_ASIDE = re.compile(
    r"(?i)(?<![\w./=-])(?<!INFO:)"  # which a logger's name follows
    r"(?:(?P<best>best(?![\w/.=-])|(?:(?:max|min)(?:imum)?|highest|lowest) *$"
    r"|(?:load|restor|resum)(?:ed|ing) (?:from )?checkpoint)"  # an earlier epoch's, too
    rf"|(?:\w*arguments|\w*config|{SETTINGS_WORD}|cmd|command|argv)['\"]?"
    r"(?= *(?:[:=] *)?\w*[({\[]| *(?::|=>)(?! *[-\d]))"
    r"|(?:(?<![a-z] )|(?<=INFO ))(?:config|cfg|args|hparams|settings|options)\]? +$"
    r"|(?:running|starting|launching)(?: \w+)? with:? +$|wandb: \t"
    r"|python[\d.]* +\S)"
)
_WORD_BEFORE = re.compile(r"(?:^|[\[(|,;]|(?<![=:])\s)((?i:top \d+)|[A-Za-z][\w'-]*) +$")
_FILLER = re.compile(
    r"(?i)info|debug|warning|final|current|the|an?|and|with|at|of|done|finished|completed?|end"
    r"|s|ms|sec|total|overall|epoch|phase|set|data|metrics|results?|new|best"
    r"|improved|saved|saving|reached|got|has|is|was|for|to|secs|seconds?|mins|minutes?|hours?"
)
_NUMBERED_PART = re.compile(rf"(?i)(?<![\w./-])({PART}) [#\[]?(\d{{1,5}})(?![\w-]|\.\d)")
_CLASS = re.compile(r"(?i)(?<![a-z])class ['\"\[]?(\w+)\W* $")
_IS_PART = re.compile(rf"(?:class|{PART})-")
_OF_A_BATCH = re.compile(r"(?i)(?:mini-?)?batch|step|iter|running")
_WORD_LENGTH = 30
_DIGITS_ALIKE = str.maketrans("023456789", "111111111")


class Label(NamedTuple):
    split: str = ""  # train, or one of EVALUATION
    word: str = ""  # whatever else tells it from other values of its name

    def series(self, name: str) -> str:
        """As clustertool/results/series.py reads it. `val_loss` needs no split beside its own."""
        parts = [part for part in ("" if split_named_in(name) else self.split, self.word) if part]
        return f"{name}::{'/'.join(parts)}" if parts else name


PLAIN = Label()


class Gap(NamedTuple):
    """The text between one value and the name of the next."""

    split: str
    aside: str  # BEST or SETTINGS
    aside_ends: int  # where its word does
    is_brief: bool  # `max`, which speaks of the next value alone
    word: str


@functools.lru_cache(maxsize=1024)  # a log says the same words over and over
def gap_of(text: str) -> Gap:
    return Gap(*_said_in(text.translate(_DIGITS_ALIKE)), _word_before(text))


@functools.lru_cache(maxsize=1024)  # which a time or a count among the words would defeat
def _said_in(text: str) -> tuple[str, str, int, bool]:
    aside = _ASIDE.search(text)
    kind = (aside.lastgroup or SETTINGS) if aside else ""
    is_brief = bool(aside and kind == BEST and aside[0].lower() != BEST)
    return split_in(text), kind, aside.end() if aside else 0, is_brief


def split_in(text: str) -> str:
    """The last that it mentions. In `Evaluating on test`, that is the one that says most."""
    found = [split_of(word) for word in _SPLIT_IN_TEXT.findall(text)]
    if found[-1:] == ["eval"] and found[-2:-1] in (["val"], ["dev"], ["test"]):
        found.pop()
    return found[-1] if found else ""


def split_of(word: str) -> str:
    if not _IS_SPLIT.fullmatch(word):
        return ""
    return _SPLIT_BY_START.get(word[:2].lower(), "val")


@functools.lru_cache(maxsize=1024)
def split_named_in(name: str) -> str:
    match = SPLIT_IN_A_NAME.search(name)
    return split_of(match[1]) if match else ""


def as_word(text: str) -> str:
    return re.sub(r"[^\w@.]+", "-", text.lower()).strip("-")[:_WORD_LENGTH]


def is_one_of_several(word: str) -> bool:
    return bool(_IS_PART.match(word))


def _word_before(gap: str) -> str:
    """As in `balanced accuracy`, where it may be part of the name."""
    start = max(0, len(gap) - _WORD_LENGTH)
    if part := _CLASS.search(gap, start):
        return as_word(f"class {part[1]}")
    match = _WORD_BEFORE.search(gap, start)
    word = re.sub("'s$", "", match[1]) if match else ""
    if not word or _FILLER.fullmatch(word) or _SPLIT_IN_TEXT.fullmatch(word):
        part = _NUMBERED_PART.search(gap)
        return f"{part[1].lower()}-{int(part[2])}" if part else ""
    return "batches" if _OF_A_BATCH.fullmatch(word) else as_word(word)
