"""Where a command's `key={{value}}` words need quotes that reach Hydra."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from clustertool.model.command.bash_syntax import PLACEHOLDER, simple_commands, unquoted
from clustertool.model.command.hydra_syntax import is_readable

ALL_OVERRIDES = ("{{overrides}}", "{{args_append_hydra}}", "{{args_override_hydra}}")
OVERRIDE = re.compile(r"""(["']?)(?:\+{0,2}|~)(?:[A-Za-z_]|\{\{)(?:[\w./@{}-])*=""")

_PATH = re.compile(r"checkpoint|hostfile|.*_(dir|file|checkpoint)")
_ANY_PATH = "/="  # only the node knows it, so it is taken to need quotes
_CHECKPOINT_VARIABLE = re.compile(r"\$\{?CLUSTERTOOL_(CHECKPOINT|\w+_DIR)\b\}?")


@dataclass
class Quoting:
    """By offset in the command."""

    quotes: dict[int, str] = field(default_factory=dict)  # shell text for a `"`, to put in there
    escaped: dict[int, bool] = field(default_factory=dict)  # between those; whether it is last
    spelled: set[int] = field(default_factory=set)  # placeholders that are whole values
    is_multirun: bool = False

    def with_quotes(self, text: str, start: int) -> str:
        for at in sorted(self.quotes, reverse=True):
            if start <= at <= start + len(text):
                text = text[: at - start] + self.quotes[at] + text[at - start :]
        return text


def quoting(command: str, programs: Collection[str], params: Mapping[str, str]) -> Quoting:
    found = Quoting()
    for words in simple_commands(command) if programs else ():
        place = next((n for n, word in enumerate(words) if word[0] in programs), len(words))
        arguments = words[place + 1 :]
        found.is_multirun |= any(word[0] in ("-m", "--multirun") for word in arguments)
        for word in arguments:
            if word[0] in ALL_OVERRIDES:
                found.spelled.add(word.start())
            elif head := OVERRIDE.match(command, word.start(), word.end()):
                _quote(found, word, head, params)
    return found


def is_filled(word: str) -> bool:
    """Whether it is an override with a value of ours."""
    has_value = PLACEHOLDER.search(word) or _CHECKPOINT_VARIABLE.search(word)
    return word in ALL_OVERRIDES or bool(OVERRIDE.match(word) and has_value)


def _quote(
    found: Quoting, word: re.Match[str], head: re.Match[str], params: Mapping[str, str]
) -> None:
    def sample(place: re.Match[str]) -> str:
        if place[1] in params:
            return params[place[1]]
        return _ANY_PATH if _PATH.fullmatch(place[1]) else "a,b" if place[1] == "hosts" else "a"

    places = list(PLACEHOLDER.finditer(word.string, head.end(), word.end()))
    value = _CHECKPOINT_VARIABLE.sub(_ANY_PATH, unquoted(word[0]).partition("=")[2])
    literal = PLACEHOLDER.sub("x", value)
    if not is_filled(word[0]) or is_readable(PLACEHOLDER.sub(sample, value), found.is_multirun):
        return
    if re.search(r"""['"\\]|^~""", literal):  # the user's own quoting, or bash's tilde
        return
    if PLACEHOLDER.fullmatch(value) and places[0][1] in params:
        found.spelled.add(places[0].start())
    elif not literal.startswith(("[", "{")):
        found.quotes |= {head.end(): '"' if head[1] == "'" else '\\"', word.end(): '\\"'}
        for place in places:
            is_last = not word.string[place.end() : word.end()].strip("'\"")
            found.escaped[place.start()] = is_last
    else:
        for place in places:
            before, after = word.string[: place.start()], word.string[place.end() :]
            if not (re.search(r"[\[,:] *$", before) and re.match(r" *[\],}]", after)):
                continue
            if place[1] in params:
                found.spelled.add(place.start())
            elif sample(place) == _ANY_PATH:
                is_single = before.count("'", word.start()) % 2
                found.quotes |= dict.fromkeys(place.span(), '"' if is_single else '\\"')
                found.escaped[place.start()] = True
