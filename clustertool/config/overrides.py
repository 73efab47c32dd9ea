"""`--set 'k=v k2=a,b'`: parameters given on the command line."""

from __future__ import annotations

import re

from clustertool.config.item import Item
from clustertool.errors import InputError

_WHERE = "--set"
_CLOSERS = {"[": "]", "{": "}", "(": ")", "'": "'", '"': '"'}


def read_overrides(text: str) -> dict[str, Item]:
    """Commas separate values. Quotes and brackets keep one together: k="a,b" and k=[1,2]."""
    overrides = {}
    for assignment in filter(None, _split(text, " \t\n")):
        name, equals, values = assignment.partition("=")
        if not name or not equals:
            raise InputError(
                f"{_WHERE}: `{assignment}` sets nothing. Write name=value or name=a,b."
            )
        overrides[name] = Item([_value(v, name) for v in _split(values, ",")], _WHERE, name)
    return overrides


def _value(text: str, name: str) -> Item:
    if not text:
        raise InputError(f'{_WHERE}: `{name}` has an empty value. For empty text, write {name}="".')
    if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text):
        return Item(text[1:-1], _WHERE, name, quoted=True)
    if text[0] + text[-1] == "[]":
        members = [part.strip() for part in _split(text[1:-1], ",") if part.strip()]
        return Item([_value(member, name) for member in members], _WHERE, name, source=text)
    return Item(text, _WHERE, name)


def _split(text: str, separators: str) -> list[str]:
    pieces = [""]
    expected: list[str] = []
    for character in text:
        if expected and character == expected[-1]:
            expected.pop()
        elif character in _CLOSERS and not (expected and expected[-1] in "'\""):
            expected.append(_CLOSERS[character])
        if character in separators and not expected:
            pieces.append("")
        else:
            pieces[-1] += character
    if expected:
        raise InputError(f"{_WHERE}: `{pieces[-1]}` lacks its closing {expected[-1]}.")
    return pieces
