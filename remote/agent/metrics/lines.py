"""The numbers in one line of text. No I/O."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, Dict, Match, Sequence

from .labels import (
    BEST,
    PLAIN,
    SETTINGS,
    SPLIT,
    Label,
    as_word,
    gap_of,
    is_one_of_several,
    split_in,
    split_named_in,
    split_of,
)
from .mappings import IS_NUMBER, NULL, NUMBER, mapping_in, numbers_in

_COUNTER_NAMES = ("epoch", "step", "iter", "iteration")
COUNTERS = frozenset((*_COUNTER_NAMES, "global_step"))
MAX_LINE_BYTES = 16 * 1024  # of text; JSON may be longer
MAX_REPEATS = 30  # of names in one line

# What may not follow a number: a unit, or the rest of a time, version, date, ratio or change.
# But `30.5dB` is a value, since unlike `9s` and `9ms`, such a unit comes in one size only.
_END = r"(?:dB|bp[bcd]|nats|px)?(?![\w/:]|[.-]\d|\.[eE][-+]?\d| / \d| ?-+> ?-?\d)"
_GROUPED = r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?!,\d)"
_UNGROUPED = rf"(?![-+]?\d+,\d){NUMBER}"
_START = r"(?<![\w./@-])"
# "train loss" and "val loss" are two metrics, and neither is "loss".
_SPLITS = r"train(?:ing)?|val(?:i|id|idation)?|test|eval|dev|best|avg|average|mean"
_SPLIT = rf"(?i:{_SPLITS}) "
_EVALUATED = r"(?i:val(?:i|id|idation)?|test|eval|dev) "
_NAME = rf"{_START}((?:{_SPLIT}){{0,2}}[A-Za-z_][\w./@-]*)"
_IS = r"['\"]? *[=:][ \t]*"
_DECIMAL = r"(?=[-+]?(?:[\d,]*\.\d|\d+[eE]|(?i:nan|inf)))"
_CALL = r"(?:(?:meta)?tensor|(?:Device)?[Aa]rray|tf\.Tensor|np\.float\d+)\("
_ONLY_ELEMENT = r"\[{1,2} *(?=[^\s,\]]+ *\])"
# `[18.]` is a value, where `GPUs: [0]` is none.
_WRAPPER = (
    rf"(?:{_CALL}(?:{_ONLY_ELEMENT})?|{_ONLY_ELEMENT}(?!\d+ *\])(?:{_CALL})?"
    r"|\((?=-?\d+\.[\de-]*,\))|<tf\.Tensor: shape=\(\), dtype=\w+, numpy=)?['\"]?"
)
_FRACTION = r"(\d+)(?:\.0)? ?/ ?(\d+)(?![\w/]|[.,]\d)(?: ?\((\d+(?:\.\d+)?) ?%\))?"
_VALUE = rf"(?:{_FRACTION}|{_WRAPPER}({_GROUPED}|{_UNGROUPED}){_END})"
_A_LIST = r"(?<==)\d+(?:,\d+)+(?![\d,]|\.\d)"  # `layers=128,256`
_PAIR = re.compile(rf"{_NAME}(?: (?:value|is))?{_IS}(?!{_A_LIST}){_VALUE}")
# Only a loss is read without `=` or `:`, and only with a decimal point: `iter 5: loss 2.31`.
_BARE_LOSS = re.compile(
    rf"{_START}((?:{_SPLIT}){{0,2}}(?:[a-z]+[_/.])?[Ll]oss)(?: is)? +{_DECIMAL}{_VALUE}"
)
# What may stand between a name that is known and its value.
_IDLE_WORDS = r"(?: +(?i:value|score|is|was|of|so far|now|this epoch|reached)| *[(\[]%[)\]]){0,3}"
_QUALIFIER = r" +(?i:mean|avg|average|overall|metric|result)| *\([A-Za-z][\w@-]{1,20}(?: avg)?\)"
_PHRASE = (
    rf" *[(\[](?i:{SPLIT})(?: set)?[)\]]| +(?i:{SPLIT})"
    r"| +(?:on|of|for|at|after|in|over) (?:(?!\d\.\d)[^:=,|;]){1,60}?"
    rf"|{_QUALIFIER}"
)
# Where the name is known, an arrow or dots may lead to its value, and `73%` needs no point.
_LEADS_TO = rf" *(?:[-=]+>|\.{{3,}}) *|[ \t]+(?:{_DECIMAL}|(?=\d+ ?%(?![|\w])))"
_OF_A_SPLIT = rf"((?i:{SPLIT})) ?[:=] *({NUMBER})%?"
_TWO = r"(-?\d+\.\d+) ?/ ?(-?\d+\.\d+)(?![\w/.])"
_ITEM = re.compile(r"(?<![^\[ ])\(('[^']{1,100}'), ")  # of an OrderedDict
_REPEATED_SPLIT = re.compile(r"(?i)^(train|val|test|eval)\w* (?=(train|val|test|eval)\w*[_/.])")
_AFTER_A_SPLIT = re.compile(rf"{_START}{_SPLIT}$")
_COUNTER = re.compile(
    rf"(?i)(?<![\w./-])(?<!per )({'|'.join(_COUNTER_NAMES)})[ :=\[]+(\d+)(?![\w]|\.\d)"
)
_EPOCH_OF_BATCHES = re.compile(r"[Tt]rain: \[?(\d{1,9})(?:/\d+)?\]? ?\[ *\d+/")  # `Train: 7 [4/6]`
_SPLIT_COUNTER = re.compile(rf"(?i)(?:train(?:ing)? )?({'|'.join(_COUNTER_NAMES)})")
_HEADS_ITS_LINE = re.compile(rf"(?i)(?:{SPLIT})(?: (?:epoch|step|iter\w*|batch))?")
_NO_MEASURE = re.compile(r"(?i)time|size|step|every|sample|num|batch|lr|freq|speed|len|sec")
_SPLIT_KEY = re.compile(r"(?i)split|phase|mode|stage|(?:sub|data)?set|type|prefix|event|tag")
_MESSAGE_KEY = re.compile(r"(?i)event|name|msg|message|loader")
_TRAINING_KEY = re.compile(r"(?i)(?:is_?)?train(?:ing)?")
# Such words announce this line's result, and are no aside.
_ANNOUNCES = {
    BEST: re.compile(r"(?i)new best\b[^:=]{0,30}?\b(?:epoch|step)[ :=]+\d"),
    SETTINGS: re.compile(r"(?i)(?:finished|completed|ended|done) with \w+: *\w+ ?[=:]"),
}
_NULL = re.compile(NULL)
_ENDS_ASIDE = re.compile(r"\||[-=]>")
_LAST_SPLIT = re.compile(
    rf"(?i)(?:[(\[]|(?:on|for)(?: the)? |[=:] ?|[|,] )({SPLIT})(?:[)\]]| set|$)"
)
_SPLIT_FIELD = re.compile(rf"(?i)(?<![\w.-])(?:split|phase|mode|stage)=['\"]?({SPLIT})(?![\w/.])")
_SPLIT_AFTER = re.compile(rf"(?i)[\d%] *[(\[]({SPLIT})(?: set)?[)\]]")
_OTHER_SPLIT = re.compile(rf"(?i)%? *\((?:{SPLIT})\)[ ,/|]+({NUMBER})%? *\(({SPLIT})\)")
_BRACKET = re.compile(
    rf"%? *(?:\(|\[(?=\d+\.\d+%?\])) *(?:((?i:avg|average)[:=]? *)|mean[:=]? *)?({NUMBER})%? *[)\]]"
)
_SUBJECT = re.compile(r" {4}([\w-]+): +$")  # a class, aligned at the start of its line
_LETTER = re.compile("[A-Za-z]")
_EMA = re.compile(r"(?<![\w-])EMA(?![\w-])")
_LOGURU_PLACE = re.compile(r"\| [\w.]+:[\w<>]+:\d+ - ")  # module:function:line


class Values(Dict[str, float]):
    """Those of one line."""

    others: Sequence[Values] = ()  # further values of the same names, as in `top-5 acc`
    nulls: Sequence[str] = ()

    def __init__(self) -> None:
        self.labels: dict[str, Label] = {}
        self.brackets: dict[str, float] = {}  # the second number of `Acc@1 40.0 (76.1)`

    def put(self, name: str, value: float, label: Label, bracket: float | None = None) -> None:
        """The plainest of a name's values comes first."""
        if name in self:
            known = [
                (one.labels.get(name, PLAIN), one[name])
                for one in (self, *self.others)
                if name in one
            ]
            series = label.series(name)
            if any(series == old.series(name) and repr(value) == repr(v) for old, v in known):
                return
            if any(label == old for old, _ in known):
                if label.word == SETTINGS:
                    return
                word = f"second/{BEST}" if label.word == BEST else f"{label.word}-second"
                label = label._replace(word=word.lstrip("-"))
            other = Values()
            self.others = [*self.others[:MAX_REPEATS], other]
            if label.word or not known[0][0].word:
                other.put(name, value, label, bracket)
                return
            other.put(name, self[name], self.labels.pop(name), self.brackets.pop(name, None))
        self[name] = value
        if label != PLAIN:
            self.labels[name] = label
        if bracket is not None:
            self.brackets[name] = bracket

    @property
    def are_meters(self) -> bool:
        """A split's values with brackets, where the loss's is too large to be a deviation."""
        return len(self.brackets) > 1 and any(
            "loss" in name.lower() and self.labels.get(name, PLAIN).split and 4 * mean > self[name]
            for name, mean in self.brackets.items()
        )

    def drop(self, name: str) -> None:
        for one in (self, *self.others):
            for held in (one, one.labels, one.brackets):
                held.pop(name, None)


def parse_line(line: str) -> Values:
    start = line.find("{", 0, MAX_LINE_BYTES) if line.endswith("}") else -1  # after any prefix
    mapping = mapping_in(line[start:]) if start >= 0 else None
    if mapping is None:
        return _parse_text(line) if len(line) <= MAX_LINE_BYTES else Values()
    values = _parse_text(line[:start]) if start else Values()
    gap = gap_of(line[: start + 1])
    label = Label(_split_among(mapping) or gap.split, gap.aside)
    nulls = []
    for name, number in numbers_in(mapping):
        if number is None:
            nulls.append(label.series(name))
            continue
        values[name] = number
        if label != PLAIN:
            values.labels[name] = label
    values.nulls = [] if gap.aside else nulls
    return values


def _split_among(mapping: dict[Any, Any]) -> str:
    """`"split": "val"`, or else `"event": "val_end"` or `"train": false`."""
    texts = [(str(key), text) for key, text in mapping.items() if isinstance(text, str)]
    named = [split_of(text) for key, text in texts if _SPLIT_KEY.fullmatch(key)]
    named += (split_in(t) for key, t in texts if _MESSAGE_KEY.fullmatch(key) and t.isidentifier())
    named += (
        "train" if flag else "eval"
        for key, flag in mapping.items()
        if isinstance(flag, bool) and _TRAINING_KEY.fullmatch(str(key))
    )
    return next(filter(None, named), "")


def number_in(text: str | None) -> float | None:
    """What a user's pattern matched."""
    text = (text or "").strip(" \t'\"").rstrip(",;%)]}").rstrip("'\"")
    if fraction := re.fullmatch(r"(\d+) ?/ ?(\d+)", text):
        return _percent(fraction[1], fraction[2])
    if re.fullmatch(_GROUPED, text):
        text = text.replace(",", "")
    text = text if IS_NUMBER.fullmatch(text) else text.rstrip(".")
    return float(text) if IS_NUMBER.fullmatch(text) else None


def spellings_of(name: str) -> str:
    """A pattern for `acc1`, `Acc@1` and `ACC_1` alike."""
    letters = re.findall(r"[^\W_]", re.sub("(?i)accuracy", "acc", name))
    joined = r"[-_@ ]?".join(letters).lower().replace("a[-_@ ]?c[-_@ ]?c", "acc(?:uracy)?")
    return f"(?i:{joined})" if letters else re.escape(name)


class NamedValueFinder:
    """Finds one name that is known beforehand, which may then hold anything and lack its `=`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def add(self, line: str, values: Values) -> None:
        if self._name and self._name in line:
            self._add(re.escape(self._name), line, values)
            if _NULL.search(line):
                values.nulls = self._nulls_in(line)

    def _nulls_in(self, line: str) -> list[str]:
        """Each is of the series that a number in its place would be of."""
        own = re.escape(self._name)
        line, count = re.subn(rf"({_START}{own}{_IS})(?:{NULL})\b", r"\1nan", line)
        values = _parse_text(line) if count else Values()
        if count and self._name not in values:
            self._add(own, line, values)
        labels = {name: values.labels.get(name, PLAIN) for name in values}
        return [
            Label(label.split).series(name)
            for name, label in labels.items()
            if name.endswith(self._name)
            and math.isnan(values[name])
            and label.word not in (BEST, SETTINGS)
        ]

    def add_respelled(self, line: str, values: Values) -> None:
        self._add(self._spellings, line, values)

    @functools.cached_property
    def _spellings(self) -> str:
        return spellings_of(self._name)

    def _add(self, name: str, line: str, values: Values) -> None:
        line = _plainer(line)
        if not re.search(name, line):  # which spares most trials the compiling of the rest
            return
        after = rf"'?(?:{_PHRASE})??{_IDLE_WORDS}(?:{_IS}(?:\[(?=\d+\]))?|{_LEADS_TO})"
        if both := re.search(rf"{_START}{name}:? +{_OF_A_SPLIT}[ ,;|]+{_OF_A_SPLIT}{_END}", line):
            for split, number in (both.group(1, 2), both.group(3, 4)):  # `acc train: 1 val: 2`
                values.put(self._name, float(number), Label(split_of(split)))
            return
        own = [
            match
            for match in re.finditer(rf"{_START}((?:{_EVALUATED})?{name}){after}{_VALUE}", line)
            if not _AFTER_A_SPLIT.search(line, max(0, match.start() - 12), match.start())
        ]
        _add(own, values, self._name)
        if own:
            return
        splits = rf"((?i:{SPLIT})) ?/ ?((?i:{SPLIT}))"  # `train/val acc: 0.9/0.7`
        if pair := re.search(rf"(?:{splits} {name}|{_START}{name} ?\({splits}\)){_IS}{_TWO}", line):
            first, second, *numbers = filter(None, pair.groups())
            for split, number in zip((first, second), numbers):
                values.put(self._name, float(number), Label(split_of(split)))
        elif pair := re.search(rf"{_START}{name}{_IS}{_TWO}", line):
            for number in pair.groups():  # of two splits, and nothing says which is which
                values.put(self._name, float(number), PLAIN)


def _parse_text(line: str) -> Values:
    line, values = _plainer(line), Values()
    values.update((name.lower(), float(count)) for name, count in _COUNTER.findall(line))
    if epoch := "rain: " in line and _EPOCH_OF_BATCHES.search(line):
        values.setdefault("epoch", float(epoch[1]))
    matches = list(_PAIR.finditer(line)) if "=" in line or ":" in line else []
    if "oss " in line:
        bare = list(_BARE_LOSS.finditer(line))
        matches = sorted([*matches, *bare], key=lambda match: match.start()) if bare else matches
    _add(matches, values)
    return values


def _plainer(line: str) -> str:
    line = _ITEM.sub(r"\1: (", line).replace(": (", ": ") if "('" in line else line
    return _LOGURU_PLACE.sub("| ", line) if " - " in line else line


def _add(matches: list[Match[str]], values: Values, known: str = "") -> None:
    """A word such as `Test:` or `best` speaks of the values after it."""
    if not matches:
        return
    line = matches[0].string
    last = _LAST_SPLIT.search(line, matches[-1].end())  # `acc: 0.9 (test)`
    splits_follow = bool(last and _SPLIT_AFTER.match(line, matches[-1].end() - 1))
    last = last or (_SPLIT_FIELD.search(line) if "=" in line else None)
    said, lent, aside = split_of(last[1]) if last else "", "", ""
    done, least_depth, part = 0, 0, ""
    subject = _SUBJECT.search(line, 0, matches[0].start()) if "    " in line else None
    its_word = gap_of(f"{subject[1]} ").word if subject else ""
    is_ema = "EMA" in line and _EMA.search(line)
    for match in matches:
        name, counter, own_split, heads, lends = _name_of(_known_as(known, match[1]))
        gap = gap_of(line[done : match.start()])
        if gap.aside and not gap.is_brief and not _ANNOUNCES[gap.aside].search(line, done):
            aside, least_depth = gap.aside, _depth_after(line, done + gap.aside_ends)
        if aside and _has_left(line, match.start(), least_depth, done if not gap.aside else None):
            aside = ""
        if is_one_of_several(gap.word) and match is matches[0]:
            part = gap.word  # `Fold 2 loss: 0.3, acc: 0.9`
        elif part and _LETTER.search(line, done, match.start()):
            part = ""
        done = match.end()
        if gap.split or heads:
            said, lent = own_split if heads else gap.split, ""
        if splits_follow and (after := _SPLIT_AFTER.search(line, done - 1)):
            said = split_of(after[1])  # `acc: 0.9 (train), acc: 0.7 (val)`
        # In `val_loss: 0.5 acc: 0.8`, `val` speaks of both; in `val_loss: 0.5 loss: 0.3`, not.
        lent = own_split if lends else lent
        is_lent = lent and not own_split and not _has_twin(name, lent, matches)
        word = BEST if gap.is_brief else gap.word or part or its_word
        label = Label(lent if is_lent else said, aside or word)
        if known:
            label = _with_phrase(label, line[match.end(1) : match.start(2 if match[2] else 5)])
        if name.endswith(".py") or (counter and line.endswith("per ", 0, match.start())):
            continue  # `train.py:12`, `steps per epoch = 61`
        if counter:
            values[counter] = float(match[2] or match[5].replace(",", ""))
            values.labels.update({counter: label} if aside == SETTINGS else {})
        elif (value := _value(match)) is not None:
            bracket = _BRACKET.match(line, done)
            second = float(bracket[2]) if bracket else None
            if bracket and bracket[1]:
                value, second = float(bracket[2]), None  # it says that it is the mean
            label = label._replace(word="ema") if is_ema and not label.word else label
            values.put(name, value, label, second)
            if other := splits_follow and _OTHER_SPLIT.match(line, done):
                values.put(name, float(other[1]), label._replace(split=split_of(other[2])))


@functools.lru_cache(maxsize=1024)
def _name_of(text: str) -> tuple[str, str, str, bool, bool]:
    """The name, the counter that it is, its split, and whether that is the line's or the next's."""
    name = _REPEATED_SPLIT.sub("", text) if " " in text else text
    counter, split = _SPLIT_COUNTER.fullmatch(name), split_named_in(name)
    heads = bool(_HEADS_ITS_LINE.fullmatch(name))
    lends = bool(split) and not (heads or _NO_MEASURE.search(name) or BEST in name.lower())
    return name, counter[1].lower() if counter else "", split, heads, lends


def _known_as(known: str, found: str) -> str:
    """The sweep's own spelling, but `val mse` stays another name than `mse`."""
    lead = re.match(_EVALUATED, found) if known and not re.match(_EVALUATED, known) else None
    return lead[0] + known if lead else known or found


def _has_twin(name: str, split: str, matches: list[Match[str]]) -> bool:
    ending = name.lower()
    if len(matches) == 1:
        return False
    names = (match[1].lower() for match in matches[:MAX_REPEATS])
    return any(other.endswith(ending) and split_named_in(other) == split for other in names)


def _with_phrase(label: Label, phrase: str) -> Label:
    """`accuracy on the test set`, or `accuracy of plane`."""
    if split := split_in(phrase.rstrip(" =:")):
        return label._replace(split=split)
    if qualifier := re.match(_QUALIFIER, phrase):
        return label._replace(word=label.word or as_word(qualifier[0]))
    subject = re.match(r" +(?:on|of|for|in) +(?:the +)?([^:=]*[A-Za-z][^:=]*)", phrase)
    words = re.sub(r"\b(?:is|was|epoch|step|iter\w*|\d+)\b", "", subject[1]) if subject else ""
    return label._replace(word=label.word or as_word(words))


def _depth(line: str, end: int) -> int:
    return sum(line.count(a, 0, end) - line.count(b, 0, end) for a, b in ("()", "[]", "{}"))


def _depth_after(line: str, end: int) -> int:
    """Of brackets, with any that the word opens: `Namespace(`."""
    return _depth(line, end) + bool(re.match(r"[ :=]*\w*[({\[]", line[end : end + 40]))


def _has_left(line: str, start: int, least_depth: int, since: int | None) -> bool:
    """An aside ends with its brackets, or at a bar or an arrow."""
    is_parted = since is not None and _ENDS_ASIDE.search(line, since, start)
    return bool(is_parted) or _depth(line, start) < least_depth


def _value(match: Match[str]) -> float | None:
    """`9912/10000 (99%)` is 99.12: in the unit that was printed, and finer, so that it ranks."""
    name, part, whole, printed, number = match.groups()
    if number:
        return float(number.replace(",", ""))
    percent = _percent(part, whole)
    if printed and not abs(percent - float(printed)) <= 1:
        return float(printed)
    return percent if printed or "acc" in name.lower() else None


def _percent(part: str, whole: str) -> float:
    return 100 * float(part) / float(whole) if float(whole) else float("nan")
