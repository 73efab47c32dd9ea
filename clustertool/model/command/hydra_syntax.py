"""Which values Hydra's override grammar takes as they are, and how to spell the others."""

from __future__ import annotations

import re

from clustertool.model.space import MAX_DEPTH

_ESCAPE = r"\\[\\()\[\]{}:=, \t]"
_PLAIN = r"[A-Za-z0-9_/\\+.$%*@?| \t-]"
_PRIMITIVE = re.compile(rf"(?:\$\{{[^}}]+\}}|{_ESCAPE}|{_PLAIN}|:)+")
_KEY = re.compile(rf"(?:{_ESCAPE}|(?!\$\{{){_PLAIN})+")
_QUOTED = re.compile(r""""(?:\\[\s\S]|[^"\\])*"|'(?:\\[\s\S]|[^'\\])*'""")
_CASTS = ("int", "float", "str", "bool", "json_str", "extend_list")
_SWEEP = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\(.*\)")
_OPENER = re.compile(rf"(?:\[|\{{|(?:{'|'.join(_CASTS)})[ \t]*\()[ \t]*")
_CLOSERS = {"[": "]", "{": "}", "(": ")"}


def is_readable(text: str, is_multirun: bool = False) -> bool:
    """As one value; with `--multirun`, as a sweep too."""
    if text != text.strip():  # Hydra would drop the spaces
        return False
    if not text or (is_multirun and _SWEEP.fullmatch(text)):
        return True
    if is_multirun and _end_of_element(f"[{text}]", 0, 0) == len(text) + 2:
        return True
    return _end_of_element(text, 0, 0) == len(text)


def spelled(text: str, typed: object, is_multirun: bool = False) -> str:
    """What Hydra can read stays as it was written: it may be meant as a list, or be in quotes."""
    if is_readable(text, is_multirun):
        return text
    return _from_typed(typed if typed is None or isinstance(typed, list | dict) else text)


def escaped(text: str, is_last: bool = True) -> str:
    """For a place between double quotes. Backslashes count only before a quote."""
    return re.sub(r'(\\*)("|\Z)' if is_last else r'(\\*)(")', _doubled, text)


def _doubled(match: re.Match[str]) -> str:
    return match[1] * 2 + (match[2] and '\\"')


def _from_typed(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_from_typed, value))}]"
    if isinstance(value, dict):
        keys = (re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key) for key in value)
        members = map(_from_typed, value.values())
        return "{" + ",".join(f"{k}:{v}" for k, v in zip(keys, members, strict=True)) + "}"
    if isinstance(value, str):
        return f'"{escaped(value)}"'
    return "null" if value is None else str(value)


def _end_of_element(text: str, at: int, depth: int) -> int:
    """-1 if none starts there."""
    if not (opener := _OPENER.match(text, at)):
        match = _QUOTED.match(text, at) or _PRIMITIVE.match(text, at)
        return match.end() if match else -1
    closer, at = _CLOSERS[opener[0].strip()[-1]], opener.end()
    if text.startswith(closer, at):
        return -1 if closer == ")" else at + 1
    while depth < MAX_DEPTH:
        if closer == "}":
            if not (key := _KEY.match(text, at)) or not text.startswith(":", key.end()):
                break
            at = _after_spaces(text, key.end() + 1)
        if (at := _end_of_element(text, at, depth + 1)) < 0:
            break
        at = _after_spaces(text, at)
        if text.startswith(closer, at):
            return at + 1
        if not text.startswith(",", at):
            break
        at = _after_spaces(text, at + 1)
    return -1


def _after_spaces(text: str, at: int) -> int:
    return len(text) - len(text[at:].lstrip(" \t"))
