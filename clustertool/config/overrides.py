"""`--set 'k=v k2=a,b'`: parameters given on the command line, in Hydra's override syntax.

Hydra's own parser keeps no value's text: it would hand `1e-2` on as `0.01`.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace

from clustertool.config import sweep_functions
from clustertool.config.item import Item
from clustertool.config.search import check_count
from clustertool.config.sweep_functions import WHERE, SweptValues, Term, size_of, within_limit
from clustertool.errors import InputError
from clustertool.model.space import MAX_DEPTH

MAX_CHARACTERS = 1_000_000

_CLOSERS = {"[": "]", "{": "}", "(": ")", "'": "'", '"': '"'}
_ESCAPED = "\\()[]{}:=, \t"
_ESCAPE = re.compile(rf"\\([{re.escape(_ESCAPED)}])")
_CALL = re.compile(r"([A-Za-z_]\w*)\((.*)\)", re.DOTALL)
_NAMED = re.compile(r"([A-Za-z_]\w*)\s*=(.*)", re.DOTALL)
_STARTS_OVERRIDE = re.compile(r"~|[^=,'\"\[{(]+=")


@dataclass
class Overrides:
    changes: dict[str, Item] = field(default_factory=dict)  # as under `parameters`
    removals: dict[str, str] = field(default_factory=dict)  # `~name`, as written, by name


def read_overrides(text: str, is_whole_grid: bool = False) -> Overrides:
    """Commas separate values. Quotes and brackets keep one together: k="a,b" and k=[1,2]."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{WHERE}: has more than {MAX_CHARACTERS:,} characters. Use a sweep file.")
    overrides, count = Overrides(), 0
    changes: dict[str, list[Term]] = {}
    for assignment in _assignments(text):
        key, equals, values = assignment.partition("=")
        name = key.lstrip("+~")
        if not name or not (equals or key.startswith("~")):
            raise InputError(f"{WHERE}: `{assignment}` sets nothing. Write name=value or name=a,b.")
        # The last word on a name counts.
        overrides.removals.pop(name, None)
        for earlier in {name, f"+{name}", f"++{name}"} - {key}:
            changes.pop(earlier, None)
        if key.startswith("~"):
            overrides.removals[name] = assignment
        else:
            changes[key] = within_limit(
                (_term(value, name, 0) for value in _split(values, ",")), count
            )
            count += sum(map(size_of, changes[key]))
    if is_whole_grid:  # before the values of its ranges are made
        sizes = (sum(map(size_of, terms)) or 1 for terms in changes.values())
        check_count(Item("", WHERE), math.prod(sizes))
    for key, terms in changes.items():
        overrides.changes[key] = sweep_functions.as_parameter(terms, key.lstrip("+"))
    return overrides


def _assignments(text: str) -> list[str]:
    """Spaces end an override, except beside a comma between its values."""
    found: list[str] = []
    for word in filter(None, _split(text, " \t\n")):
        is_open = bool(found) and found[-1].endswith(",") and not _STARTS_OVERRIDE.match(word)
        if is_open or (found and word.startswith(",")):
            found[-1] += word
        else:
            found.append(word)
    return found


def _term(text: str, name: str, depth: int) -> Term:
    text = text.lstrip() if text.endswith(("\\ ", "\\\t")) else text.strip()
    if not text:
        raise InputError(f'{WHERE}: `{name}` has an empty value. For empty text, write {name}="".')
    if depth > MAX_DEPTH:
        raise InputError(f"{WHERE}: `{name}` is nested more than {MAX_DEPTH} deep.")
    if (quote := text[0]) in "'\"" and _end_of_group(text, 0) == len(text):
        # Backslashes escape only where they stand before a quote.
        inner = re.sub(rf"(\\+)({quote}|\Z)", lambda m: m[1][: len(m[1]) // 2] + m[2], text[1:-1])
        return Item(inner, WHERE, name, quoted=True)
    if text[0] in "[{" and _end_of_group(text, 0) == len(text):
        parts = [part for part in _split(text[1:-1], ",") if part.strip()]
        if text[0] == "[":
            return Item([_element(part, name, depth) for part in parts], WHERE, name, source=text)
        pairs = [_split(part, ":") for part in parts]
        if all(len(pair) > 1 for pair in pairs):
            entries = {
                key.strip().strip("'\""): _element(":".join(rest), name, depth)
                for key, *rest in pairs
            }
            return Item(entries, WHERE, name, source=text)
    call = _CALL.fullmatch(text)
    is_whole = call and _end_of_group(text, len(call[1])) == len(text)
    if call and is_whole and sweep_functions.is_function(call[1], name):
        return _call(call[1], call[2], name, depth)
    item = Item(_ESCAPE.sub(r"\1", text), WHERE, name)
    return replace(item, quoted=True) if item.value != text else item


def _element(text: str, name: str, depth: int) -> Item:
    term = _term(text, name, depth + 1)
    if isinstance(term, SweptValues):
        raise InputError(f"{WHERE}: `{text.strip()}` is a sweep, so it cannot be part of a value.")
    return term


def _call(function: str, arguments: str, name: str, depth: int) -> Term:
    written = _split(arguments, ",") if arguments.strip() else []
    keys = [_NAMED.fullmatch(argument.strip()) for argument in written]
    pairs = zip(keys, written, strict=True)
    terms = within_limit(_term(key[2] if key else text, name, depth + 1) for key, text in pairs)
    positional = [term for key, term in zip(keys, terms, strict=True) if not key]
    named = {key[1]: term for key, term in zip(keys, terms, strict=True) if key}
    return sweep_functions.call(function, positional, named, name)


def _split(text: str, separators: str) -> list[str]:
    pieces, start, at = [], 0, 0
    while at < len(text):
        if text[at] in separators:
            pieces.append(text[start:at])
            start = at = at + 1
        elif text[at] in _CLOSERS:
            at = _end_of_group(text, at)
        else:
            at += 2 if _ESCAPE.match(text, at) else 1
    return [*pieces, text[start:]]


def _end_of_group(text: str, start: int) -> int:
    """Just past what closes the quote or bracket at `start`."""
    expected, at = [_CLOSERS[text[start]]], start + 1
    while expected and at < len(text):
        if text[at] == "\\":
            at += 1
        elif text[at] == expected[-1]:
            expected.pop()
        elif text[at] in _CLOSERS and expected[-1] not in "'\"":
            expected.append(_CLOSERS[text[at]])
        at += 1
    if expected:
        raise InputError(f"{WHERE}: `{text[start:][:200]}` lacks its closing {expected[-1]}.")
    return at
