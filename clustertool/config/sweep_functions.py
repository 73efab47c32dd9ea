"""Hydra's functions in `--set`: `range`, `choice`, `interval`, and those that change a sweep."""

from __future__ import annotations

import difflib
import inspect
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Any

from clustertool.config.document import from_python
from clustertool.config.item import Item
from clustertool.config.search import MAX_TRIALS
from clustertool.errors import InputError

WHERE = "--set"

# Other tools' words for a distribution, which nobody means as text.
_GUESSES = ("uniform", "loguniform", "log_uniform", "randint", "linspace", "logspace", "log")


@dataclass(frozen=True)
class _Range:
    """Its values are made only once we know that all of `--set` has not too many."""

    first: Decimal
    stride: Decimal
    count: int
    kind: type[int] | type[float]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Item]:
        for n in range(self.count):
            yield Item(str(self.kind(self.first + self.stride * n)), WHERE)


@dataclass(frozen=True)
class SweptValues:
    values: tuple[Item, ...] | _Range = ()
    bounds: tuple[float, float] | None = None  # of an interval, which has no `values`
    is_log: bool = False
    is_integer: bool = False


Term = Item | SweptValues


class _MisuseError(Exception):
    """Its text follows the function's name."""


def within_limit(terms: Iterable[Term], others: int = 0) -> list[Term]:
    """Stops as soon as they hold too many values, with the `others` that there are already."""
    taken = []
    for term in terms:
        others += size_of(term)
        if others > MAX_TRIALS:
            raise InputError(f"{WHERE}: there are more than {MAX_TRIALS:,} values. List fewer.")
        taken.append(term)
    return taken


def size_of(term: Term) -> int:
    return len(term.values) if isinstance(term, SweptValues) else 1


def is_function(word: str, name: str) -> bool:
    """Anything else with parentheses is text, such as `Linear(3,4)`."""
    if word in _FUNCTIONS:
        return True
    if word in _GUESSES or difflib.get_close_matches(word, _FUNCTIONS, cutoff=0.8):
        raise InputError(
            f"{WHERE}: `{name}`: there is no function `{word}`. Use range(1,9,2), choice(a,b), "
            "interval(0,1) or tag(log,interval(1e-5,1)); or put text in quotes."
        )
    return False


def call(function: str, positional: list[Term], named: dict[str, Term], name: str) -> Term:
    body, usage = _FUNCTIONS[function]
    try:
        inspect.signature(body).bind(*positional, **named)
    except TypeError:
        raise InputError(f"{WHERE}: `{name}`: write `{function}` as in {usage}.") from None
    try:
        return body(*positional, **named)
    except _MisuseError as error:
        raise InputError(f"{WHERE}: `{name}`: `{function}` {error}. Write {usage}.") from None


def as_parameter(terms: list[Term], name: str) -> Item:
    """What a sweep file would have in its place."""
    sweep = terms[0]
    if len(terms) > 1 or isinstance(sweep, Item) or sweep.bounds is None:
        try:
            return Item([replace(item, key=name) for item in _values(*terms)], WHERE, name)
        except _MisuseError:
            raise InputError(f"{WHERE}: `{name}` has an interval among other values.") from None
    kinds = ("log_uniform_values", "q_log_uniform_values") if sweep.is_log else _LINEAR
    low, high = sweep.bounds
    form = {"distribution": kinds[sweep.is_integer], "min": low, "max": high}
    return from_python(form, WHERE, name)


def _values(*terms: Term) -> tuple[Item, ...]:
    if not terms:
        raise _MisuseError("has no values")
    if any(isinstance(term, SweptValues) and term.bounds for term in terms):
        raise _MisuseError("cannot take an interval")
    return tuple(
        v for term in terms for v in (term.values if isinstance(term, SweptValues) else [term])
    )


def _number(term: Term) -> int | float:
    number = term.typed() if isinstance(term, Item) else None
    if isinstance(number, bool) or not isinstance(number, int | float):
        raise _MisuseError("takes numbers")
    return number


def _item(value: object) -> Item:
    return from_python(value, WHERE)


def _choice(*terms: Term) -> SweptValues:
    return SweptValues(_values(*terms))


def _range(start: Term, stop: Term | None = None, step: Term | None = None) -> SweptValues:
    ends = (0, _number(start)) if stop is None else (_number(start), _number(stop))
    numbers = (*ends, 1 if step is None else _number(step))
    kind = int if all(isinstance(number, int) for number in numbers) else float
    first, end, stride = (Decimal(repr(number)) for number in numbers)  # so that 3 * 0.1 is 0.3
    count = math.ceil((end - first) / stride) if stride else 0
    if count < 1:
        raise _MisuseError("has no values: it leaves out its end, and needs a step towards it")
    if count > MAX_TRIALS:
        raise _MisuseError(f"has more than {MAX_TRIALS:,} values")
    return SweptValues(_Range(first, stride, count, kind))


def _interval(start: Term, end: Term) -> SweptValues:
    if _number(start) >= _number(end):
        raise _MisuseError("must start below its end")
    return SweptValues(bounds=(_number(start), _number(end)))


def _tag(*terms: Term, sweep: Term | None = None) -> SweptValues:
    *tags, last = [*terms] if sweep is None and terms else [*terms, sweep]
    if not isinstance(last, SweptValues):
        raise _MisuseError("ends with a sweep")
    return replace(last, is_log=any(isinstance(tag, Item) and tag.value == "log" for tag in tags))


def _reordered(order: Callable[[list[Item]], list[Item]], *given: Term | None) -> Term:
    terms = [term for term in given if term is not None]
    if len(terms) == 1 and isinstance(only := terms[0], Item):
        if not isinstance(only.value, list):
            return only
        return _item([member.typed() for member in order(only.value)])
    return SweptValues(tuple(order([*_values(*terms)])))


def _sort(
    *terms: Term, sweep: Term | None = None, list: Term | None = None, reverse: Term | None = None
) -> Term:
    is_reversed = reverse is not None and _as_bool(
        reverse.typed() if isinstance(reverse, Item) else ""
    )
    try:
        return _reordered(partial(sorted, key=Item.typed, reverse=is_reversed), *terms, sweep, list)
    except TypeError:
        raise _MisuseError("takes only numbers, or only text") from None


def _shuffle(*terms: Term, sweep: Term | None = None, list: Term | None = None) -> Term:
    # The same order each time, or --trials would add other trials to the sweep on each run.
    return _reordered(lambda items: random.Random(0).sample(items, len(items)), *terms, sweep, list)


def _cast(convert: Callable[[Any], object], *given: Term, value: Term | None = None) -> Term:
    def deeply(typed: object) -> object:
        if isinstance(typed, list):
            return [deeply(member) for member in typed]
        if isinstance(typed, dict):
            return {key: deeply(member) for key, member in typed.items()}
        try:
            return convert(typed)
        except (TypeError, ValueError, OverflowError):
            raise _MisuseError(f"cannot convert {json.dumps(typed)}") from None

    terms = [*given] if value is None else [*given, value]
    if len(terms) == 1 and isinstance(only := terms[0], Item):
        return _item(deeply(only.typed()))
    if len(terms) == 1 and isinstance(sweep := terms[0], SweptValues) and sweep.bounds:
        if convert is int:
            low, high = map(int, sweep.bounds)
            return replace(sweep, bounds=(low, high), is_integer=True)
        if convert is float:
            return replace(sweep, is_integer=False)
    return SweptValues(tuple(_item(deeply(item.typed())) for item in _values(*terms)))


def _as_bool(value: object) -> bool:
    if not isinstance(value, str):
        return bool(value)
    if value.lower() not in ("true", "false"):
        raise _MisuseError("needs true or false")
    return value.lower() == "true"


def _as_str(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _needs_hydra(*_: Term, **__: Term) -> Term:
    raise _MisuseError("needs Hydra's own config files, which are not read here")


_LINEAR = ("uniform", "int_uniform")
_FUNCTIONS: dict[str, tuple[Callable[..., Term], str]] = {
    "choice": (_choice, "choice(a,b)"),
    "range": (_range, "range(1,9) or range(0,1,0.25)"),
    "interval": (_interval, "interval(0,0.5)"),
    "tag": (_tag, "tag(log,interval(1e-5,1e-2))"),
    "sort": (_sort, "sort(3,1,2) or sort(range(1,9),reverse=true)"),
    "shuffle": (_shuffle, "shuffle(range(1,9))"),
    "int": (partial(_cast, int), "int(interval(1,9))"),
    "float": (partial(_cast, float), "float(range(1,9))"),
    "str": (partial(_cast, _as_str), "str(1,2)"),
    "bool": (partial(_cast, _as_bool), "bool(0,1)"),
    "glob": (_needs_hydra, "the options out, as in db=mysql,sqlite"),
    "extend_list": (_needs_hydra, "it in quotes, to hand it on to Hydra"),
}
