"""Commands with `{{placeholders}}`.

A value never becomes shell text. It travels in a variable, and its placeholder becomes a
reference to that variable, quoted to suit the place where it stands.
"""

from __future__ import annotations

import hashlib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from clustertool.model.command import hydra_quoting, hydra_syntax
from clustertool.model.command.arguments import truth_of, words_of
from clustertool.model.command.bash_syntax import ANY_PLACEHOLDER

NODE_BUILT_INS = ("node", "role", "rank", "hosts")
TRIAL_BUILT_INS = ("trial", "trial_dir", "checkpoint_dir", "sweep_dir")
FORMAT_BUILT_INS = ("args_json", "args_json_file", "interpreter")
WORD_LISTS = {  # words for every parameter, each name with this prefix
    **dict.fromkeys(("args", "args_no_equals", "args_no_boolean_flags", "flags"), "--"),
    "overrides": "",
    "args_append_hydra": "+",
    "args_override_hydra": "++",
}


class Placeholder(Struct, frozen=True):
    name: str
    quote: str  # the quote that is open where it stands, if any
    is_list: bool = False  # `{{name...}}`
    switch: tuple[str, str] | None = None  # `{{name?--on:--off}}`: for true, and for false


class _Text(NamedTuple):
    """Something of the user's, which must arrive as it is."""

    text: str
    quote: str = ""
    prefix: str = ""  # a name and its `=`, in which nothing is special within quotes


class _BuiltIn(NamedTuple):
    name: str
    quote: str
    is_escaped: bool = False  # it stands between Hydra's quotes


class Command(Struct, frozen=True):
    text: str
    parts: tuple[str | Placeholder, ...]
    marks: tuple[tuple[str, str], ...] = ()  # for `{{overrides}}`: Hydra's `+` or `++`, by name
    removals: tuple[str, ...] = ()  # and its `~name` words

    @property
    def placeholders(self) -> list[Placeholder]:
        return [part for part in self.parts if isinstance(part, Placeholder)]

    @property
    def names(self) -> set[str]:
        return {place.name for place in self.placeholders}

    def script(
        self,
        params: Mapping[str, str],
        typed: Mapping[str, object] | None = None,
        hydra: Collection[str] = (),
    ) -> tuple[str, dict[str, str]]:
        """The bash script, and the variables that carry the parameters.

        `hydra` are the words of the command that name programs which Hydra parses for.
        """
        variables = {f"CLUSTERTOOL_VALUE_{n}": text for n, text in enumerate(params.values())}
        by_text = {text: variable for variable, text in variables.items()}

        def fill(piece: _Text | _BuiltIn) -> str:
            if isinstance(piece, _BuiltIn):
                return _built_in(piece)
            variable = by_text.get(piece.text) or _variable_for(piece.text)
            variables[variable] = piece.text
            return _reference(variable, piece.quote, piece.prefix)

        pieces = self._pieces(params, {**params, **(typed or {})}, hydra)
        return "".join(p if isinstance(p, str) else fill(p) for p in pieces), variables

    def filled(
        self,
        params: Mapping[str, str],
        built_ins: Mapping[str, str],
        typed: Mapping[str, object] | None = None,
        hydra: Collection[str] = (),
    ) -> str:
        """For people to read. What only a node knows is shown as its variable."""

        def fill(piece: _Text | _BuiltIn) -> str:
            if isinstance(piece, _Text):
                value = piece.prefix + piece.text
            elif piece.name not in built_ins:
                return _built_in(piece)
            else:
                value = built_ins[piece.name]
                value = hydra_syntax.escaped(value) if piece.is_escaped else value
            if piece.quote == '"':
                return re.sub(r'([\\"$`])', r"\\\1", value)
            if piece.quote == "$'":
                return re.sub(r"([\\'])", r"\\\1", value)
            return value.replace("'", "'\\''") if piece.quote else shlex.quote(value)

        pieces = self._pieces(params, {**params, **(typed or {})}, hydra)
        return "".join(piece if isinstance(piece, str) else fill(piece) for piece in pieces)

    def _pieces(
        self, params: Mapping[str, str], typed: Mapping[str, object], hydra: Collection[str]
    ) -> Iterator[str | _Text | _BuiltIn]:
        """A `str` is shell text."""
        quoting, at = hydra_quoting.quoting(self.text, hydra, params), 0
        for part in self.parts:
            if isinstance(part, str):
                yield quoting.with_quotes(part, at)
                at += len(part)
                continue
            source = ANY_PLACEHOLDER.match(self.text, at)
            end = source.end() if source else at
            is_escaped, is_multirun = at in quoting.escaped, quoting.is_multirun
            if part.name in params:
                text, value = params[part.name], typed[part.name]
                if part.switch:
                    yield part.switch[not truth_of(text)]
                elif part.is_list:
                    yield from _spaced([_Text(word) for word in words_of(text, value)])
                elif is_escaped:
                    yield _Text(hydra_syntax.escaped(text, quoting.escaped[at]), part.quote)
                elif at in quoting.spelled:
                    yield _Text(hydra_syntax.spelled(text, value, is_multirun), part.quote)
                else:
                    yield _Text(text, part.quote)
            elif part.name in WORD_LISTS:
                shown = params
                if at in quoting.spelled:
                    spell = hydra_syntax.spelled
                    shown = {n: spell(text, typed[n], is_multirun) for n, text in params.items()}
                yield from _spaced(list(self._words(part.name, shown, typed)))
            else:
                yield _BuiltIn(part.name, part.quote, is_escaped)
            at = end

    def _words(
        self, form: str, params: Mapping[str, str], typed: Mapping[str, object]
    ) -> Iterator[str | _Text]:
        """For each parameter that no `...` or `?` passes."""
        marks = dict(self.marks) if form == "overrides" else {}
        passed = {place.name for place in self.placeholders if place.is_list or place.switch}
        for name, text in params.items():
            flag, value = marks.get(name, WORD_LISTS[form]) + name, typed[name]
            if name in passed or (form == "flags" and value is None):
                continue
            if form == "args_no_equals":
                yield from (shlex.quote(flag), _Text(text))
            elif form == "flags" and isinstance(value, list):
                yield shlex.quote(flag)
                yield from map(_Text, words_of(text, value))
            elif form in ("flags", "args_no_boolean_flags") and isinstance(value, bool):
                yield from [shlex.quote(flag)] * value
            else:
                yield _Text(text, prefix=f"{flag}=")
        yield from (shlex.quote(word) for word in self.removals if form == "overrides")


def variable_of(built_in: str) -> str:
    return f"CLUSTERTOOL_{built_in.upper()}"


def _spaced(words: list[_Text] | list[str | _Text]) -> Iterator[str | _Text]:
    for place, word in enumerate(words):
        yield from (" " * bool(place), word)


def _variable_for(text: str) -> str:
    """By its content, so that the scripts of a fresh start and of a resumption agree."""
    return f"CLUSTERTOOL_WORD_{hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}"


def _built_in(piece: _BuiltIn) -> str:
    return _reference(variable_of(piece.name) + r"//\"/\\\"" * piece.is_escaped, piece.quote)


def _reference(variable: str, quote: str, prefix: str = "") -> str:
    reference = f"{prefix}${{{variable}}}"
    if quote == '"':
        return reference
    return f'\'"{reference}"{quote}' if quote else f'"{reference}"'
