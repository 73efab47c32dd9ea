"""The numbers in a line of JSON, or in a dict that Python printed. No I/O."""

from __future__ import annotations

import ast
import json
import re
from typing import Any, Iterator

MAX_DEPTH = 50
MAX_LITERAL_BYTES = 1 << 18  # Python's parser needs a hundred times the text's size

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?))"
IS_NUMBER = re.compile(NUMBER)
NULLS = ("null", "None", "N/A", "n/a")
NULL = "|".join(NULLS)

_UNKNOWN = ""  # what is neither a number nor None


def mapping_in(text: str) -> dict[Any, Any] | None:
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        if len(text) > MAX_LITERAL_BYTES:
            return None
    try:
        return _literal(ast.parse(text, mode="eval").body)
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return None


def numbers_in(
    mapping: dict[Any, Any], prefix: str = "", depth: int = 0
) -> Iterator[tuple[str, float | None]]:
    """None for a null."""
    for key, value in mapping.items():
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], float):
            value = value[0]
        if value is None:
            yield f"{prefix}{key}", None
        elif isinstance(value, dict) and depth < MAX_DEPTH:
            yield from numbers_in(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, (int, float, str)) and IS_NUMBER.fullmatch(str(value).strip()):
            yield f"{prefix}{key}", float(str(value))


def _literal(node: ast.expr) -> dict[Any, Any] | None:
    """A printed dict, which may hold `nan`, `tensor(0.3)` and other things that are no literals."""
    if not isinstance(node, ast.Dict):
        return None
    return {
        key.value: _literal(value) or _scalar(value)
        for key, value in zip(node.keys, node.values)
        if isinstance(key, ast.Constant)
    }


def _scalar(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and node.args:
        called = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        is_number = re.match("(?i)(?:meta)?tensor|(?:device)?array|float|int", called)
        return _scalar(node.args[0]) if is_number else _UNKNOWN
    if isinstance(node, (ast.List, ast.Tuple)) and len(node.elts) == 1:
        only = _scalar(node.elts[0])
        return _UNKNOWN if only is None or isinstance(only, int) else only
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return f"-{_scalar(node.operand)}"
    if isinstance(node, ast.Name):
        return node.id
    return node.value if isinstance(node, ast.Constant) else _UNKNOWN
