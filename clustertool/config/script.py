"""What a training script's source says of it. It is only read, and never run."""

from __future__ import annotations

import ast
import collections
import contextlib
import itertools
import os
import posixpath
import re
import shlex
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct

MAX_SOURCE_BYTES = 1 << 20
MAX_MODULES = 200
MAX_ENTRIES = 100_000
MAX_SYNTAX_ERRORS = 30  # in one file; each costs another parse

_PYTHON = re.compile(r"(.*/)?python[0-9.]*")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_HARMLESS = re.compile(r"\w+=.*|env|exec|time|nice")
_MAY_CHANGE_PYTHON = ("source", ".", "conda", "mamba", "micromamba", "module", "export")
_FIELD = re.compile(r"\{[^{}]*\}|%[-+ #0-9.]*[dfgesr]")
_NOT_CODE = re.compile(r"\.|(__pycache__|node_modules|site-packages|clustertool-results)$")
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
_PRINTERS = ("print", "info", "write", "log")


class PythonCall(Struct, frozen=True):
    """How a command starts Python."""

    python: str
    script: str = ""  # a path, or with `is_module` a dotted name
    is_module: bool = False


class ScriptImports(Struct, frozen=True):
    sources: dict[str, bytes]  # the script and the modules of the workdir that it imports
    required: dict[str, str]  # by package: the file that imports it
    possible: dict[str, str]  # imported only in a function, which may never be called


def python_call(command: str) -> PythonCall | None:
    """None if there is none, or if the command itself may choose another environment."""
    words = shlex.shlex(command.replace("\\\n", " ").replace("\n", "\n;"), None, True, True)
    words.whitespace_split = True
    parts: list[list[str]] = [[]]
    with contextlib.suppress(ValueError):
        for word in words:
            if word in (";", "&&", "||", "|", "&", "(", ")"):
                parts.append([])
            elif word.startswith(("PATH=", "PYTHONPATH=")):
                return None
            elif parts[-1] or not _HARMLESS.fullmatch(word):
                parts[-1].append(word)
    for program, *arguments in filter(None, parts):
        if program in _MAY_CHANGE_PYTHON:
            return None
        if _PYTHON.fullmatch(program) or program in (*_LAUNCHERS, "{{interpreter}}"):
            python = program if _PYTHON.fullmatch(program) else ""
            for before, word in zip(["", *arguments], arguments, strict=False):
                is_module = before == "-m" and not word.startswith("torch.distributed.")
                if (is_module or word.endswith(".py")) and "{{" not in word and "$" not in word:
                    return PythonCall(python, word, is_module)
            return PythonCall(python)
    return None


def find_script(call: PythonCall, files: Collection[str]) -> str | None:
    """Among the workdir's files. The command may `cd` first, so the path's end is enough."""
    stem = call.script.replace(".", "/")
    names = [f"{stem}.py", f"{stem}/__main__.py"] if call.is_module else [call.script]
    ends = tuple(f"/{posixpath.normpath(name)}" for name in names)
    return min((file for file in files if f"/{file}".endswith(ends)), key=len, default=None)


def parsed(source: bytes) -> ast.Module:
    """Without the statements that this Python cannot read; the nodes' may be newer."""
    lines = source.splitlines()
    with warnings.catch_warnings(), contextlib.suppress(ValueError, RecursionError):
        warnings.simplefilter("ignore")
        for _ in range(MAX_SYNTAX_ERRORS):
            try:
                return ast.parse(b"\n".join(lines))
            except SyntaxError as error:
                lines = _without_statement(lines, min(error.lineno or 1, len(lines)) - 1)
    return ast.Module([], [])


def _without_statement(lines: list[bytes], at: int) -> list[bytes]:
    """With `pass` in its place. Where that did not help, it replaces the statement around it."""
    filled = [n for n, line in enumerate(lines) if line.strip() and line.lstrip()[:1] != b"#"]
    depths = {n: len(lines[n]) - len(lines[n].lstrip()) for n in filled}
    earlier = [n for n in reversed(filled) if n <= at]
    if not earlier:
        return []
    start = earlier[0]
    if lines[start].strip() == b"pass":
        around = (n for n in earlier if depths[n] < depths[start] or lines[n].lstrip()[:1] == b"@")
        start = next(around, start)
    depth = depths[start]
    later = (n for n in filled if n > start and depths[n] <= depth)
    end = next((n for n in later if lines[n].lstrip()[:1] not in b")]}"), len(lines))
    is_handler = re.match(rb"\s*except\b", lines[start])  # its `try` needs one
    stub = lines[start][:depth] + (b"except Exception: pass" if is_handler else b"pass")
    return [*lines[:start], stub, *[b""] * (end - start - 1), *lines[end:]]


def source_of(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= MAX_SOURCE_BYTES:
            return path.read_bytes()
    return b""


def imports_of(
    script: str, root: Path, files: Collection[str], most: int = MAX_MODULES
) -> ScriptImports:
    """Any name that the workdir may supply is taken as its own: scripts add to `sys.path`."""
    own = {part for file in files if file.endswith(".py") for part in file[:-3].split("/")}
    needs, waiting = ScriptImports({}, {}, {}), [script]
    while waiting and len(needs.sources) < most:
        if (file := waiting.pop(0)) in needs.sources:
            continue
        needs.sources[file] = source_of(root / file)
        for module, level, is_certain in _imports(parsed(needs.sources[file]).body, True):
            package = module.partition(".")[0]
            if not level and package not in own:
                (needs.required if is_certain else needs.possible).setdefault(package, file)
            elif is_certain:
                folders = [file + "/.." * level] if level else [f"{script}/..", ".", "src"]
                waiting += (path for path in _files_of(module, folders) if path in files)
    return needs


def _files_of(module: str, folders: list[str]) -> Iterator[str]:
    parts = module.split(".")
    for folder in folders:
        for count in range(1, len(parts) + 1):
            stem = posixpath.normpath(posixpath.join(folder, *parts[:count]))
            yield from (f"{stem}.py", f"{stem}/__init__.py")


def _imports(body: list[ast.stmt], is_certain: bool) -> Iterator[tuple[str, int, bool]]:
    """Those under `try` or `if` are left out: the script can do without them."""
    for node in body:
        if isinstance(node, ast.Import):
            yield from ((alias.name, 0, is_certain) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield ".".join(filter(None, [node.module, alias.name])), node.level, is_certain
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield from _imports(node.body, is_certain and isinstance(node, ast.ClassDef))
        elif isinstance(node, ast.With) or (
            isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        ):
            yield from _imports(node.body, is_certain)


def sample_output(tree: ast.Module) -> str:
    """What its `print` and logging calls would write, with a number in each field."""
    texts = (" ".join(_text(word) or "{}" for word in c.args) for c in calls_of(tree, _PRINTERS))
    return "".join(f"{_FIELD.sub(_number, text)}\n" for text in texts if text)


def _number(field: re.Match[str]) -> str:
    return "1" if field[0].endswith(("d", "d}")) else "0.5"


def _text(node: ast.expr) -> str:
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(_text(part) or "{}" for part in parts)
        case ast.Call(func=ast.Attribute(value=template, attr="format")):
            return _text(template)
        case ast.BinOp(left=template, op=ast.Mod()):
            return _text(template)
    return ""


def calls_of(tree: ast.Module, names: Collection[str] = ()) -> list[ast.Call]:
    """Of the functions or methods with these names, or all, in the order of the source."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    if names:
        calls = [c for c in calls if getattr(c.func, "attr", getattr(c.func, "id", "")) in names]
    return sorted(calls, key=lambda call: call.lineno)


def literal(node: ast.expr | None) -> object:
    with contextlib.suppress(ValueError, TypeError):
        return ast.literal_eval(node) if node else None
    return None


def source_files(root: Path) -> list[str]:
    """The Python and shell files. Breadth first, since a data set may lie below."""
    files, folders, count = [], collections.deque([""]), 0
    while folders and count < MAX_ENTRIES:
        folder = folders.popleft()
        if folder and any(os.path.exists(root / folder / sign) for sign in _ENVIRONMENT_SIGNS):
            continue
        with contextlib.suppress(OSError), os.scandir(root / folder) as listing:
            for entry in sorted(itertools.islice(listing, MAX_ENTRIES // 10), key=lambda e: e.name):
                count += 1
                if entry.name.endswith((".py", ".sh", ".bash")):
                    files.append(folder + entry.name)
                elif entry.is_dir(follow_symlinks=False) and not _NOT_CODE.match(entry.name):
                    folders.append(f"{folder}{entry.name}/")
    return files
