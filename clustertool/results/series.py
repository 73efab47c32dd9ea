"""Which series a name stands for, where a program prints it for several things. No I/O.

The nodes keep them apart as `NAME::LABEL`. A label has a split, a word and a form, each if need
be: `acc::val`, `acc::val/top-5`, `loss::train/batches`. See remote/agent/metrics/labels.py.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

MARK = "::"
PLAIN = "plain"  # names the series that has no label
LEAST_SERIES = 3  # reports, beside which a single one is taken for a remark

_EVALUATION = ("val", "dev", "eval", "test")
_FORMS = ("batches", "means", "best", "settings", "wandb")
_RIVALS = ("second", "ema", "brackets")  # nothing says that these are the lesser
# Words for what is no result of the whole run.
_LESSER = frozenset(
    ("initial", "start", "starting", "baseline", "untrained", "target", "previous", "std", "fold")
)
_PART = re.compile(r"(?:fold|run|seed|task|client|horizon|class)-\d+")  # of which a mean is taken
_LEADING_WORDS = re.compile(r"(?i)(?:(?:(val|dev|eval|test)\w*|train(?:ing)?|avg|average|mean) )+")

# By series, then by source: how many values it has, and the last.
Found = Mapping[str, Mapping[str, tuple[int, float]]]


class Tier(enum.IntEnum):
    """In order of preference. All trials of a sweep are ranked in the same one."""

    VAL = enum.auto()
    NAMED_VAL = enum.auto()  # `Val Loss`, for `loss`
    EVAL = enum.auto()
    NAMED_EVAL = enum.auto()
    TEST = enum.auto()
    NAMED_TEST = enum.auto()
    BEST_EVALUATED = enum.auto()
    PLAIN = enum.auto()
    TRAIN = enum.auto()
    NAMED_MEAN = enum.auto()  # `Average loss`, beside the batches' `loss`
    MEANS = enum.auto()  # the running mean at the end of each pass of training
    BATCHES = enum.auto()
    BEST = enum.auto()
    WANDB = enum.auto()  # `wandb.log`, outside a W&B sweep file

    @property
    def is_of_training(self) -> bool:
        """Such a series comes first in a log, and evaluation may follow."""
        return self in (Tier.TRAIN, Tier.NAMED_MEAN, Tier.MEANS, Tier.BATCHES)


class SeriesOption(NamedTuple):
    series: str
    tier: Tier
    is_worded: bool = False  # as in `kl loss`, which yields to a plain `loss`


class _Label(NamedTuple):
    split: str
    word: str
    form: str


def base_of(name: str) -> str:
    return name.partition(MARK)[0] or name


def measure_of(name: str) -> str:
    """`loss`, for `Val Loss` and `loss::train` alike."""
    lead = _LEADING_WORDS.match(base_of(name))
    return base_of(name)[lead.end() if lead else 0 :].lower()


def full_name(series: str) -> str:
    """What chooses this series and no other."""
    return series if MARK in series else f"{series}{MARK}{PLAIN}"


def is_main(series: str) -> bool:
    """It is of a split or of batches, and not a class's, a remark or an echo of the settings."""
    label = _label_of(series)
    return label.form not in ("best", "settings", "wandb") and label.word in ("", *_RIVALS)


def by_base(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(base_of(name), []).append(name)
    return groups


def options_for(name: str, found: Found, borrows: bool = True) -> list[SeriesOption]:
    """The series that may rank under that name, best first. With `borrows`, other names' too."""
    if MARK in name:
        exact = name.removesuffix(MARK + PLAIN)
        return [SeriesOption(exact, Tier.PLAIN)] if exact in found else []
    if "wandb" in found.get(name, ()):  # the script itself has said what goes by that name
        return [SeriesOption(name, Tier.PLAIN)]
    own = [series for series in found if base_of(series) == name]
    options = [option for series in own if (option := _option(series))]
    if own[1:] and name in found and _is_a_remark(name, options, found):
        options = [o._replace(tier=Tier.BEST) if o.series == name else o for o in options]
    if borrows:
        options += filter(None, (_borrowed(name, series, bool(own)) for series in found))
    options = [
        o._replace(tier=Tier.BEST) if _came_before_training(o, options, found) else o
        for o in options
    ]
    return sorted(options, key=_preference)


def contenders(options: list[SeriesOption], tier: Tier | None) -> list[str]:
    """Of one trial, in the sweep's tier. More than one means that nothing tells which to take."""
    within = [option for option in options if option.tier is tier]
    found = [option.series for option in within if option.is_worded == within[0].is_worded]
    if tier and tier.is_of_training and found:  # `model accuracy` may well be of evaluation
        rivals = [o.series for o in options if o.is_worded and o.tier is Tier.PLAIN]
        parts = [one for one in rivals if _PART.fullmatch(_label_of(one).word)]
        is_their_mean = tier is Tier.NAMED_MEAN and len(parts) > 1
        found += [one for one in rivals if not (is_their_mean and one in parts)]
    elif found and _label_of(found[0]).word == "partial":  # too few batches to go by, unasked
        found += [o.series for o in options if o.tier is not tier and not o.is_worded]
    return found


def tier_among(trials: Iterable[list[SeriesOption]]) -> Tier | None:
    firsts = [options[0] for options in trials if options]
    return min(firsts, key=_preference).tier if firsts else None


def shown_names(found: Found, every: bool = False) -> dict[str, list[str]]:
    """By series. The one that a name stands for goes by that name, and the others by their own."""
    shown: dict[str, list[str]] = {}
    for base, names in by_base(found).items():
        if names == [base]:
            shown[base] = names
            continue
        options = options_for(base, {name: found[name] for name in names}, borrows=False)
        first = options[0].series if options else ""
        listed = [name for name in names if every or first in (name, "") or is_main(name)]
        for name in listed:
            is_alone = name == first and len(listed) == 1
            shown[name] = [base] * (name == first) + [full_name(name)] * (not is_alone)
    return shown


@functools.lru_cache(maxsize=4096)
def _label_of(series: str) -> _Label:
    parts = series.partition(MARK)[2].split("/")
    split = parts.pop(0) if parts[0] in ("train", *_EVALUATION) else ""
    form = parts.pop() if parts and parts[-1] in _FORMS else ""
    return _Label(split, "/".join(parts), form)


@functools.lru_cache(maxsize=4096)
def _option(series: str) -> SeriesOption | None:
    split, word, form = _label_of(series)
    if form == "settings":
        return None
    if form == "best" or word in _LESSER:
        tier = Tier.BEST_EVALUATED if split in _EVALUATION and form else Tier.BEST
    elif split in _EVALUATION:
        tier, word = Tier[_tier_name(split)], word or form
    else:
        tier = Tier[(form or split or PLAIN).upper()]
    return SeriesOption(series, tier, word not in ("", *_RIVALS))


def _borrowed(name: str, series: str, has_own: bool) -> SeriesOption | None:
    """`Test Loss` for `loss`; and for `eval/reward`, a `reward` under the heading `eval/`."""
    base, label = base_of(series), _label_of(series)
    if base == name or label.form:
        return None
    if not has_own and len(name) > len(base) + 1 and name.endswith(base):
        heading, mark = name[: -len(base) - 1].lower(), name[-len(base) - 1]
        is_its = heading == label.word or (not label.word and _split_of(heading) == label.split)
        return SeriesOption(series, Tier.PLAIN) if mark in "/_ ." and is_its else None
    if not has_own and base.lower() == f"best {name.lower()}" and not label.word:
        return SeriesOption(series, Tier.BEST)
    lead = base.lower().endswith(f" {name.lower()}") and _LEADING_WORDS.fullmatch(
        base[: -len(name)]
    )
    split = lead and (_split_of(lead[1] or "") or label.split)
    is_a_mean = lead and (has_own or "train" not in lead[0].lower())
    if is_a_mean and split not in _EVALUATION and not label.word:
        return SeriesOption(series, Tier.NAMED_MEAN)
    if not split or split not in _EVALUATION:
        return None
    return SeriesOption(
        series, Tier[f"NAMED_{_tier_name(split)}"], label.word not in ("", *_RIVALS)
    )


def _split_of(word: str) -> str | None:
    match = re.fullmatch(r"(train|val|eval|test)(?:ing|id?|id?ation|uation)?|dev", word.lower())
    return (match[1] or "dev") if match else None


def _tier_name(split: str) -> str:
    """A script that has both a dev and a validation set does not say which it goes by."""
    return "VAL" if split == "dev" else split.upper()


def _is_a_remark(name: str, options: list[SeriesOption], found: Found) -> bool:
    """A bar beside lines that sum up training, or one value before training began."""
    order, sources = list(found), found[name]
    training = [o.series for o in options if o.tier.is_of_training and not o.is_worded]
    if sources.keys() == {"bar"}:
        return any("line" in found[series] for series in training)
    return sum(count for count, _ in sources.values()) == 1 and any(
        order.index(series) > order.index(name)
        and max(count for count, _ in found[series].values()) >= LEAST_SERIES
        for series in training
    )


def _came_before_training(option: SeriesOption, options: list[SeriesOption], found: Found) -> bool:
    """One evaluation before all other lines, such as a sanity check, is of the untrained model."""
    sources = found[option.series]
    if option.tier >= Tier.BEST_EVALUATED or list(sources) != ["line"] or sources["line"][0] > 1:
        return False
    order = list(found)
    later = [
        order.index(o.series) > order.index(option.series)
        for o in options
        if o.tier is Tier.PLAIN and found[o.series].get("line", (0, 0))[0] >= LEAST_SERIES
    ]
    return bool(later) and all(later)


def _preference(option: SeriesOption) -> tuple[int, bool, Tier]:
    tier = option.tier
    return (
        (tier > Tier.BEST_EVALUATED) + (tier >= Tier.BEST) + (tier is Tier.WANDB),
        option.is_worded,
        tier,
    )
