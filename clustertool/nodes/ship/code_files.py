"""Which shipped files can change a result. Where we cannot tell, a file does. No I/O."""

from __future__ import annotations

import fnmatch
import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable

_LITTER = re.compile(
    r"(\.swp|~|\.DS_Store)$|(^|/)(\.ipynb_checkpoints|\.git|__pycache__|\.idea|\.vscode)/"
)
_LOGS = (".log", ".out")
_NOTE_NAMES = (
    "notes?|todos?|ideas|journal|diary|changelog|changes|history|news|licen[cs]e|copying|notice"
    "|contributing|authors|citation|code_of_conduct|agents|claude"
)
# Further down, a `notes.md` may be one of the prompts.
_NOTE = re.compile(
    rf"((.*/)?readme|{_NOTE_NAMES})(\.(md|markdown|rst|org|txt|cff))?|(.*/)?readme[\w.-]*\.md",
    re.IGNORECASE,
)
_SHELL = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", "Makefile")
_SETTINGS = (".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin", ".json")
_PACKAGING = ("setup.py", "setup.cfg", "pyproject.toml", "mkdocs.yml", "conf.py")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_NOTEBOOK_WORD = re.compile(r"[^\s=/'\"]*\.ipynb\b")
_FILLED_IN = re.compile(r"\$?\{+[^}]*\}+|\$\w+|^(?=\.ipynb)")
_MAKES_NOTEBOOK_NAME = re.compile(r"""(\}|%s|\+ *['"]|with_suffix\(['"])[\w-]*\.ipynb['"]""")
_IMPORTS_NOTEBOOKS = re.compile(r"\b(import_ipynb|importnb|ipynb\.fs|nbimporter)\b")


def is_temporary(path: str) -> bool:
    """What editors and other tools leave behind, in code or in data."""
    return bool(_LITTER.search(path))


def may_be_code(path: str) -> bool:
    return not (is_temporary(path) or path.endswith(_LOGS))


def is_aside(path: str) -> bool:
    """A notebook, or notes for people. It is code only if something uses it."""
    return path.endswith(".ipynb") or bool(_NOTE.fullmatch(path))


def used_of(
    aside: Collection[str], command: str, code: Iterable[str], read: Callable[[str], str]
) -> set[str]:
    """Those of the files `aside` that the command names, or the code, or a notebook so named."""
    used = _named_in_shell(aside, command)
    unread = [*used, *code]
    while unread and len(used) < len(aside):
        path = unread.pop()
        found = _named_in(aside, path, read) - used
        used |= found
        unread += found
    return used


def notebook_version(text: str) -> str | None:
    """Of what runs: running it by hand changes only its outputs. None if it is no notebook."""
    source = _notebook_source(text)
    return None if source is None else hashlib.sha256(json.dumps(source).encode()).hexdigest()


def _named_in(aside: Collection[str], path: str, read: Callable[[str], str]) -> set[str]:
    if posixpath.basename(path) in _PACKAGING or path.startswith("."):
        return set()
    if path.endswith(".ipynb"):
        cells = _notebook_source(read(path)) or []
        return _named_in_shell(aside, "\n".join(source for source, _ in cells))
    if path.endswith(_SHELL):
        return _named_in_shell(aside, _COMMENT.sub("", read(path)))
    if path.endswith(_SETTINGS):
        return _named(aside, read(path), r"(?![\w.])")
    if path.endswith(".py"):
        text = read(path)
        # In quotes, or "see README.md" in a docstring would count.
        named = _named(aside, text, r"['\"](?!['\"]{2})")
        return named | _imported(aside, text) | _notebooks_if(aside, _MAKES_NOTEBOOK_NAME, text)
    return set()


def _named_in_shell(aside: Collection[str], text: str) -> set[str]:
    """A notebook's name may be a pattern, or be filled in as the command runs."""
    patterns = {_FILLED_IN.sub("*", word) for word in _NOTEBOOK_WORD.findall(text)}
    matched = {
        path
        for path in aside
        if any(fnmatch.fnmatchcase(posixpath.basename(path), pattern) for pattern in patterns)
    }
    return matched | _named(aside, text, r"(?![\w.])") | _imported(aside, text)


def _named(aside: Collection[str], text: str, end: str) -> set[str]:
    names = {posixpath.basename(path) for path in aside}
    there = [name for name in names if name in text]
    text = _COMMENT.sub("", text) if there else ""
    named = {name for name in there if re.search(rf"(?<![\w.-]){re.escape(name)}{end}", text)}
    return {path for path in aside if posixpath.basename(path) in named}


def _imported(aside: Collection[str], text: str) -> set[str]:
    return _notebooks_if(aside, _IMPORTS_NOTEBOOKS, text)


def _notebooks_if(aside: Collection[str], sign: re.Pattern[str], text: str) -> set[str]:
    notebooks = {path for path in aside if path.endswith(".ipynb")}
    return notebooks if notebooks and sign.search(text) else set()


def _notebook_source(text: str) -> list[tuple[str, object]] | None:
    """Each cell of code, with the tags by which papermill finds the parameters."""
    try:
        return [
            ("".join(cell["source"]), cell.get("metadata", {}).get("tags", []))
            for cell in json.loads(text)["cells"]
            if cell["cell_type"] == "code"
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
