"""How a shell script such as `train.sh` starts Python, and how a value can get through it."""

from __future__ import annotations

import re
from collections.abc import Collection

from msgspec import Struct

from clustertool.config.script import PythonCall, find_script
from clustertool.model.command.bash_syntax import simple_commands, unquoted

_ALL_ARGUMENTS = re.compile(r"\$\{?[@*]")
_VARIABLE = re.compile(r"\$\{?(\w+)(?::?[-=]([^}]*))?\}?")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)")


class ValueSource(Struct, frozen=True):
    """Where a flag's value comes from."""

    variable: str  # of the environment, or the number of an argument; empty if it is fixed
    default: str


class Wrapper(Struct, frozen=True):
    script: str  # the Python file that it runs
    flags: dict[str, ValueSource]  # what it gives that, by flag or by Hydra's key
    passes_on: bool  # with "$@"
    arguments: dict[int, tuple[str, str]]  # its own, by place: what it calls each, and the default


def wrapper_of(source: bytes, files: Collection[str]) -> Wrapper | None:
    """For the training script among those that it runs: the one that gets the most arguments."""
    commands = simple_commands(source.decode(errors="replace"))
    assigned: dict[str, ValueSource] = {}
    arguments: dict[int, tuple[str, str]] = {}
    found: list[Wrapper] = []
    for words in ([unquoted(word[0]) for word in command] for command in commands):
        if words[0] in ("for", "read") or words[1:2] in (["for"], ["read"]):
            assigned |= dict.fromkeys(words, ValueSource("", ""))  # it sets that variable itself
        for before, word in zip(["", *words], words, strict=False):
            name = word.partition("=")[0] if "=" in word else before * before.startswith("-")
            for use in _VARIABLE.finditer(word):
                if use[1].isdigit() and int(use[1]) and not word.startswith("{"):
                    arguments.setdefault(int(use[1]), (name, use[2] or ""))
        for place, word in enumerate(words):
            if assignment := _ASSIGNMENT.fullmatch(word):
                assigned[assignment[1]] = _source_of(assignment[2], assigned)
            elif script := _script(word, words[place - 1 : place] == ["-m"], files):
                rest = words[place + 1 :]
                flags = {flag: _source_of(value, assigned) for flag, value in _pairs(rest).items()}
                passes_on = any(map(_ALL_ARGUMENTS.search, rest))
                found.append(Wrapper(script, flags, passes_on, arguments))
                break
    return max(found, key=lambda one: (one.passes_on, len(one.flags)), default=None)


def _script(word: str, is_module: bool, files: Collection[str]) -> str | None:
    path = re.sub(r"^.*(\$\w+|[})])/", "", word)  # as after "$(dirname "$0")"
    is_python = is_module or path.endswith(".py")
    return find_script(PythonCall("", path, is_module), files) if is_python else None


def _pairs(words: list[str]) -> dict[str, str]:
    pairs = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if equals or word.startswith("-"):
            pairs[flag.lstrip("+")] = value if equals or following.startswith("--") else following
    return pairs


def _source_of(value: str, assigned: dict[str, ValueSource]) -> ValueSource:
    if not (use := _VARIABLE.fullmatch(value)):
        return ValueSource("", value)
    return assigned.get(use[1]) or ValueSource(use[1], use[2] or "")
