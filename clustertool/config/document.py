"""YAML or Python data as a tree of items that keep their text and their line."""

from __future__ import annotations

import codecs
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from clustertool.config.item import Item
from clustertool.errors import InputError

MAX_FILE_BYTES = 16 << 20
MAX_ITEMS = 2_000_000
MAX_DEPTH = 32

_YAML_HINTS = {
    "'\\t'": "Indent with spaces, not tabs.",
    "mapping values are not allowed": "Check the indentation, and quote text that holds `: `.",
}
_ODD_SPACE = re.compile("(?m)(?::|^[ -]*)[\u00a0\u202f\u3000]")  # as pasted from a web page
_BRACES_HINT = "Put quotes around text that starts with `{{`, or that holds it inside `[...]`."


def shown(path: Path) -> str:
    """The path as the user would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{shown(path)}: is larger than {MAX_FILE_BYTES >> 20} MiB.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{shown(path)}:{line}: is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{shown(path)}:1: holds NUL bytes. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_yaml(path: Path) -> Item:
    text, name = read_text(path), shown(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about reused anchors, which YAML allows
            root = YAML(typ="rt").compose(text)
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        problem = str(error).splitlines()[0]
        raise InputError(f"{name}:{line}: {problem}. Remove that character.") from None
    except RecursionError:
        raise InputError(f"{name}:1: is nested more than {MAX_DEPTH} deep.") from None
    if root is None:
        return Item({}, f"{name}:1")
    return _Converter(name, text).convert(root, "", 0)


def from_python(value: object, where: str, key: str = "") -> Item:
    if isinstance(value, Mapping):
        entries = {str(k): from_python(v, where, _join(key, str(k))) for k, v in value.items()}
        return Item(entries, where, key, source=json.dumps(value, default=str))
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's arrays and numbers
        return from_python(value.tolist(), where, key)
    if isinstance(value, list | tuple | range):
        items = [from_python(member, where, key) for member in value]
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
    if "{{" in "".join(text.split("\n")[line : line + 1]):
        hints.append(_BRACES_HINT)
    if odd := _ODD_SPACE.search(text):
        odd_line = text.count("\n", 0, odd.start()) + 1
        hints.insert(0, f"Line {odd_line} has a non-breaking space: type a plain one.")
    hint = hints[0] if hints else "Check the indentation, quotes and brackets."
    return InputError(f"{name}:{line + 1}: not valid YAML: {problem}. {hint}")


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


class _Converter:
    def __init__(self, name: str, text: str) -> None:
        self._name = name
        self._text = text
        self._count = 0

    def convert(self, node: Node, key: str, depth: int) -> Item:
        where = self._where(node)
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_ITEMS:
            raise InputError(f"{where}: nests or repeats too much. Does an alias refer to itself?")
        source = self._text[node.start_mark.index : node.end_mark.index]
        if isinstance(node, SequenceNode | MappingNode):
            source = source if node.flow_style and not node.anchor else ""
            if isinstance(node, MappingNode):
                return Item(self._entries(node, key, depth), where, key, source=source)
            items = [self.convert(member, key, depth + 1) for member in node.value]
            return Item(items, where, key, source=source)
        if str(node.tag).startswith("!"):
            raise InputError(f"{where}: `{node.tag}` is read as a YAML tag. Put it in quotes.")
        quoted = bool(getattr(node, "style", None))
        return Item(node.value.replace("\a", ""), where, key, quoted, source)

    def _entries(self, node: MappingNode, parent: str, depth: int) -> dict[str, Item]:
        own: dict[str, Item] = {}
        merged: dict[str, Item] = {}
        for key_node, value_node in node.value:
            where, key = self._where(key_node), key_node.value
            if not isinstance(key, str):
                raise InputError(f"{where}: this is read as a mapping. {_BRACES_HINT}")
            if key == "<<":
                for source in self.convert(value_node, parent, depth + 1).members():
                    merged = {**source.entries(), **merged}
            elif key in own:
                raise InputError(f"{where}: `{key}` is given twice. Keep one of them.")
            else:
                own[key] = self.convert(value_node, _join(parent, key), depth + 1)
                own[key].key_where = where
                if not own[key]:  # YAML places an empty value on the next line
                    own[key].where = where
        return {**merged, **own}

    def _where(self, node: Node) -> str:
        return f"{self._name}:{node.start_mark.line + 1}"
