"""YAML or Python data as a tree of items that keep their text and their line."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.scanner import Scanner

from clustertool.config.item import MAX_VALUES, NO_COMMA, Item
from clustertool.config.text import read_text, shown
from clustertool.errors import InputError
from clustertool.model.space import MAX_DEPTH

MAX_EXPANDED_CHARACTERS = 50_000_000

_YAML_HINTS = {
    "'\\t'": "Use spaces, not tabs.",
    "mapping values are not allowed": "Check the indentation, and quote text that holds `: `.",
    "'`'": "Remove the ``` lines, and quote text that starts with a backtick.",
    "expected a single document": "Remove the `---` line.",
    "unknown escape character": "Put text with backslashes in single quotes.",
}
_ODD_SPACE = re.compile("(?m)(?::|^[ -]*)[\u00a0\u202f\u3000]")  # as pasted from a web page
_BRACES_HINT = "Put quotes around text that starts with `{{`, or that holds it inside `[...]`."
_BRACKETS_HINT = 'Put quotes around text with brackets, as in ["gpu[1-4]", "[fd00::1]:22"].'
_BRACKETS = re.compile(r"\w\[[0-9]|\[[0-9a-fA-F]*:[0-9a-fA-F]*:")
_BLANK = re.compile(r"[ \t]+")
_NAMES_A_LIST = re.compile(r"hosts_file|\.(csv|tsv|tab|txt)\b", re.IGNORECASE)
_AFTER_BLOCK_SIGN = re.compile(r"([:-][ \t][|>][-+]?) *\t[ \t]*(?=\n)")
_CONTINUED = re.compile(r"(?<=\s)\\[ \t]*\n")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_COMMA_NUMBER = re.compile(r"(?<![^\s\[;])[-+]?(0|[1-9][0-9]*),([0-9]+)(?=[,;]\s|\s*\])")


def read_yaml(path: Path) -> Item:
    text = read_text(path, "Many trials fit in a CSV file: `trials: FILE.csv`.")
    return parse_yaml(text, shown(path))


def parse_yaml(text: str, name: str) -> Item:
    text += "" if text.endswith("\n") else "\n"  # or a block at the end would lack its own
    text = _AFTER_BLOCK_SIGN.sub(r"\1", text)
    root = _composed(text, name)
    if root is None:
        return Item({}, f"{name}:1")
    converter = _Converter(name, text)
    converter.measure(root, 0, {})
    return converter.convert(root, "")


def lists_named_in(path: Path) -> list[Path]:
    """The table of trials that a sweep file names, or a cluster file's `hosts_file`."""
    try:
        if not (path.is_file() and _NAMES_A_LIST.search(read_text(path))):  # parsing is slow
            return []
        root = read_yaml(path)
        members = (*root.get("trials").members(), *root.get("hosts_file").members())
        return [m.path(path.parent, must_exist=False) for m in members if isinstance(m.value, str)]
    except InputError:
        return []


def _composed(text: str, name: str) -> Node | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about reused anchors, which YAML allows
            yaml = YAML(typ="base", pure=True)
            yaml.Scanner = _Scanner
            root: Node | None = yaml.compose(text)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = str(error).splitlines()[0]
        raise InputError(f"{name}:{line}: {problem}. Remove that character.") from None
    except RecursionError as error:
        line = error.args[0] if isinstance(error, _TooDeepError) else 1
        raise InputError(f"{name}:{line}: is nested more than {MAX_DEPTH} deep.") from None
    return root


def from_python(value: object, where: str, key: str = "") -> Item:
    _count(value, where, 0, {})
    return _from_python(value, where, key)


def _count(value: object, where: str, depth: int, known: dict[int, int]) -> int:
    """Of the values in it, without making them: a `range` may be long, and a list hold itself."""
    if depth > MAX_DEPTH:
        raise InputError(f"{where}: is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, range):
        count = len(value[: MAX_VALUES + 1])
    elif isinstance(value, Mapping | list | tuple):
        if id(value) not in known:
            members = value.values() if isinstance(value, Mapping) else value
            known[id(value)] = sum(_count(member, where, depth + 1, known) for member in members)
        count = 1 + known[id(value)]
    else:
        count = math.prod(getattr(value, "shape", ()))
    if count > MAX_VALUES:
        raise InputError(f"{where}: has more than {MAX_VALUES:,} values. List fewer.")
    return count


def _from_python(value: object, where: str, key: str) -> Item:
    if isinstance(value, Mapping):
        entries = {str(k): _from_python(v, where, _join(key, str(k))) for k, v in value.items()}
        return Item(entries, where, key, source=json.dumps(value, default=str))
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return _from_python(value.tolist(), where, key)
    if isinstance(value, list | tuple | range):
        items = [_from_python(member, where, key) for member in value]
        return Item(items, where, key, source=json.dumps(list(value), default=str))
    if isinstance(value, str | os.PathLike):
        return Item(str(value), where, key, quoted=True)
    if value is None or isinstance(value, int | float):
        return Item(str(value) if value is not None else "null", where, key)
    raise InputError(f"{where}: `{key}` is a {type(value).__name__}. Give text or a number.")


def _syntax_error(error: MarkedYAMLError, text: str, name: str) -> InputError:
    unclosed = error.context_mark and any(w in (error.context or "") for w in ("quoted", "flow"))
    mark = error.context_mark if unclosed else error.problem_mark or error.context_mark
    line = mark.line if mark else 0
    problem = ", ".join(filter(None, [error.context, error.problem]))
    hints = [hint for sign, hint in _YAML_HINTS.items() if sign in problem]
    written = "".join(text.split("\n", line + 1)[line : line + 1])
    if "{{" in written:
        hints.append(_BRACES_HINT)
    if _BRACKETS.search(written):
        hints.append(_BRACKETS_HINT)
    if odd := _ODD_SPACE.search(text):
        odd_line = text.count("\n", 0, odd.start()) + 1
        hints.insert(0, f"Line {odd_line} has a non-breaking space: type a plain one.")
    hint = hints[0] if hints else "Check the indentation, quotes and brackets."
    return InputError(f"{name}:{line + 1}: not valid YAML: {problem}. {hint}")


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


def _scalar(value: str, style: str, source: str, where: str) -> str:
    if style == '"' and _HALF_CHARACTER.search(value):  # JSON writes an emoji as two escapes
        try:
            return value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise InputError(f"{where}: a \\u escape is half a character. Remove it.") from None
    if style in ("", "|", ">") and _CONTINUED.search(source):
        # A command's line goes on after `\`, though spaces follow it or YAML has folded it.
        value = _CONTINUED.sub("\\\\\n", value)
        return value if style == "|" else re.sub(r"(?<= )\\ +", "", value)
    return value


def _refuse_decimal_commas(item: Item) -> None:
    """`[0,1]` is two values, but nobody means four by `[0,1, 0,2]`, or two by `[0,001]`."""
    if any(member.quoted or not isinstance(member.value, str) for member in item.members()):
        return
    pairs = _COMMA_NUMBER.findall(item.source)
    fractions = [after for before, after in pairs if before == "0"]
    if len(fractions) > 1 or any(after[0] == "0" and after[1:] for _, after in pairs):
        raise item.error(
            f"`{item.key}` seems to have commas inside its numbers. {NO_COMMA} "
            "If each comma does end a value, put a space after it."
        )


class _TooDeepError(RecursionError):
    """With the line."""


class _Scanner(Scanner):
    def fetch_flow_collection_start(self, *args: Any, **keywords: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # the library's time grows with the square of it
            raise _TooDeepError(self.reader.line + 1)
        super().fetch_flow_collection_start(*args, **keywords)

    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it is no indentation, but the library allows none."""
        while True:
            super().scan_to_next_token()
            text, at = self.reader.buffer, self.reader.pointer
            if text[at] != "\t":
                return
            blank = _BLANK.match(text, at)
            assert blank
            before = "" if self.flow_level else text[at - self.reader.column : at]
            is_between = self.flow_level or before.rstrip().endswith((":", "-"))
            if not (is_between or text[blank.end()] in "#\n"):
                return
            self.reader.forward(len(blank[0]))


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int


class _Converter:
    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._text = text

    def measure(self, node: Node, depth: int, known: dict[int, _Size]) -> _Size:
        """What it comes to with its aliases written out, which is found without doing so."""
        if depth > MAX_DEPTH:
            raise InputError(
                f"{self._where(node)}: is nested more than {MAX_DEPTH} deep. "
                "Does an alias refer to itself?"
            )
        if isinstance(node.value, str):
            return _Size(1, len(node.value), 0)
        if id(node) not in known or depth + known[id(node)].depth > MAX_DEPTH:
            members = chain(*node.value) if isinstance(node, MappingNode) else node.value
            sizes = [self.measure(member, depth + 1, known) for member in members]
            known[id(node)] = size = _Size(
                1 + sum(size.values for size in sizes),
                sum(size.characters for size in sizes),
                max((size.depth + 1 for size in sizes), default=0),
            )
            if size.values > MAX_VALUES or size.characters > MAX_EXPANDED_CHARACTERS:
                raise InputError(
                    f"{self._where(node)}: with its aliases written out, this has more than "
                    f"{MAX_VALUES:,} values or {MAX_EXPANDED_CHARACTERS:,} characters."
                )
        return known[id(node)]

    def convert(self, node: Node, key: str) -> Item:
        where = self._where(node)
        source = self._text[node.start_mark.index : node.end_mark.index]
        if isinstance(node, SequenceNode | MappingNode):
            source = source if node.flow_style and not node.anchor else ""
            if isinstance(node, MappingNode):
                return Item(self._entries(node, key), where, key, source=source)
            item = Item([self.convert(m, key) for m in node.value], where, key, source=source)
            _refuse_decimal_commas(item)
            return item
        if str(node.tag).startswith("!"):
            raise InputError(f"{where}: `{node.tag}` is read as a YAML tag. Put it in quotes.")
        style = getattr(node, "style", None) or ""
        return Item(_scalar(node.value, style, source, where), where, key, bool(style), source)

    def _entries(self, node: MappingNode, parent: str) -> dict[str, Item]:
        own: dict[str, Item] = {}
        merged: dict[str, Item] = {}
        for key_node, value_node in node.value:
            where, key = self._where(key_node), key_node.value
            if not isinstance(key, str):
                hint = _BRACES_HINT if isinstance(key_node, MappingNode) else _BRACKETS_HINT
                raise InputError(f"{where}: this is read as a mapping. {hint}")
            start = key_node.start_mark.index
            splits_number = re.match("[0-9],[0-9]", self._text[max(0, start - 2) : start + 1])
            if splits_number and not value_node.value:  # as in {max_price: 0,60}
                raise InputError(f"{where}: the comma before `{key}` ends a value. {NO_COMMA}")
            if key == "<<":
                for source in self.convert(value_node, parent).members():
                    merged = {**source.entries(), **merged}
            elif key in own:
                raise InputError(f"{where}: `{key}` is given twice. Keep one of them.")
            else:
                own[key] = self.convert(value_node, _join(parent, key))
                own[key].key_where = where
                if not own[key]:  # YAML places an empty value on the next line
                    own[key].where = where
        return {**merged, **own}

    def _where(self, node: Node) -> str:
        return f"{self._name}:{node.start_mark.line + 1}"
