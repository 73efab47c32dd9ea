"""A value as several words, for `nargs='+'`, or as a flag that is there or not."""

from __future__ import annotations

import json
import re
import shlex

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0", "null", "none", "~", ""), False),
}
_MEMBER = re.compile(r"""\s*('(?:[^']|'')*'|"(?:\\.|[^"\\])*"|[^,]*[^,\s])\s*(?:,|$)""")


def truth_of(text: str) -> bool | None:
    return _TRUTHS.get(text.strip().lower())


def words_of(text: str, typed: object) -> list[str]:
    """A list's members. Text is split as it would be at a prompt, but nothing in it is expanded."""
    is_bracketed = text.startswith("[") and text.endswith("]")
    written = _MEMBER.findall(text[1:-1]) if is_bracketed else []
    if isinstance(typed, list):
        if len(written) != len(typed):
            written = [""] * len(typed)
        return [_member(*pair) for pair in zip(written, typed, strict=True)]
    if is_bracketed:  # a cell of a table
        return [word[1:-1] if word[0] in "'\"" and word[1:] else word for word in written]
    if not isinstance(typed, str):
        return [] if typed is None else [text]
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _member(written: str, typed: object) -> str:
    """A number keeps its text, as it does alone."""
    if isinstance(typed, str):
        return typed
    return written if re.fullmatch(r"[\w.+-]+", written) else json.dumps(typed)
