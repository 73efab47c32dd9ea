"""Which programs of a command have their arguments parsed by Hydra, by the workdir's source."""

from __future__ import annotations

import ast
import fnmatch
import functools
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from clustertool.config.script import imports_of, parsed, source_files, source_of
from clustertool.model.command.bash_syntax import simple_commands, unquoted
from clustertool.model.command.hydra_quoting import OVERRIDE, is_filled

MAX_NESTING = 4  # of shell scripts

# Also the wrappers of NeMo, hydra-zen and Isaac Lab.
_ENTRY_POINT = re.compile(r"(^|\.)hydra[._](main|runner|task_config)$")
_READS_ARGUMENTS = re.compile(rb"sys\.argv|parse_(known_)?args|from_cli|import (sacred|fire|click)")
_OWN_SYNTAX = re.compile(r"\+\+?[\w./@-]+=|hydra[./][\w./]+=|\{\{args_\w+_hydra\}\}")
_OWN_FLAGS = re.compile(r"(--config-(name|path|dir)|--multirun|-c[npd])(=|$)")
_PASSES_ON = re.compile(rb"\$\{?[@*]")
_UNKNOWN = re.compile(r"\{\{.*?\}\}|\$\{.*?\}|\$\(.*\)|\$\w+")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


def hydra_programs(commands: Iterable[str], workdir: Path) -> tuple[str, ...]:
    """The words that name them. Only programs that get a `key=value` of ours are looked at."""
    project = _ProgramFinder(workdir)
    found: list[str] = []
    for words in (words for text in commands for words in simple_commands(text)):
        texts = [word[0] for word in words]
        start = next((n for n, text in enumerate(texts) if not OVERRIDE.match(text)), len(texts))
        if any(map(is_filled, texts[start + 1 :])):
            found += filter(None, [project.hydra_word(texts[start:], 0)])
    return tuple(dict.fromkeys(found))


def entry_point(tree: ast.Module) -> ast.expr | None:
    """The call of `hydra.main`, under whatever name it was imported, or the bare decorator."""
    names: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
    for node in ast.walk(tree):
        for use in [node] if isinstance(node, ast.Call) else getattr(node, "decorator_list", []):
            function = use.func if isinstance(use, ast.Call) else use
            if isinstance(function, ast.Name | ast.Attribute):
                first, dot, rest = ast.unparse(function).partition(".")
                if _ENTRY_POINT.search(names.get(first, first) + dot + rest):
                    return use
    return None


class _ProgramFinder:
    def __init__(self, root: Path) -> None:
        self._root = root

    def hydra_word(self, words: list[str], depth: int) -> str:
        """Of a simple command. Empty if it runs no such program."""
        plain = [unquoted(word) for word in words]
        is_marked = any(map(_OWN_SYNTAX.match, plain))
        for place, word in enumerate(plain):
            is_module = place > 0 and plain[place - 1] == "-m"
            if not OVERRIDE.match(word) and (files := self._files_of(word, is_module)):
                is_hydra = is_marked or all(self._is_hydra(file, depth) for file in files)
                return words[place] * is_hydra
        # It is installed on the nodes, so only its arguments can tell.
        is_named = any("hydra" in word.lower() and "=" not in word for word in plain)
        if not (is_marked or is_named or any(map(_OWN_FLAGS.match, plain))):
            return ""
        runners = ("env", "exec", "time", "nice")  # which may be followed by variables
        return next((w for w in words if w not in runners and not OVERRIDE.match(w)), "")

    def _files_of(self, word: str, is_module: bool) -> list[str]:
        """The command may `cd` first, or hold a variable, so several may fit."""
        pattern = posixpath.normpath(_UNKNOWN.sub("*", word)).lstrip("./")
        is_path = pattern.endswith((".py", ".sh", ".bash")) or word.startswith("./")
        if not is_path and (module := pattern if is_module else self._console_script(word)):
            stem = module.replace(".", "/")
            package = f"{stem}/__main__.py" if is_module else f"{stem}/__init__.py"
            return self._ending_with(f"{stem}.py") or self._ending_with(package)
        return self._ending_with(pattern.removeprefix("*/")) if is_path else []

    def _ending_with(self, pattern: str) -> list[str]:
        if "*" in pattern:
            return [file for file in self._files if fnmatch.fnmatch(f"/{file}", f"*/{pattern}")]
        if (self._root / pattern).is_file():
            return [pattern]
        return [file for file in self._files if file.endswith(f"/{pattern}")]

    def _console_script(self, name: str) -> str:
        entry = re.compile(rf"""(?:^|["'\s]){re.escape(name)}["']?\s*=\s*["']?([\w.]+):\w""")
        texts = (source_of(self._root / file).decode(errors="replace") for file in _PROJECT_FILES)
        return next((match[1] for text in texts if (match := entry.search(text))), "")

    def _is_hydra(self, file: str, depth: int) -> bool:
        source = source_of(self._root / file)
        if not (file.endswith(".py") or re.match(rb"#!.*python", source)):
            commands = simple_commands(source.decode(errors="replace"))
            is_open = depth < MAX_NESTING and _PASSES_ON.search(source)
            lines = ([word[0] for word in words] for words in commands if is_open)
            return any(self.hydra_word(words, depth + 1) for words in lines)
        if entry_point(parsed(source)):
            return True
        if _READS_ARGUMENTS.search(source):
            return b"hydra" in source and bool(re.search(rb"\bcompose\([^)]*overrides", source))
        modules = imports_of(file, self._root, set(self._files)).sources.values()
        return any(b"hydra" in module and entry_point(parsed(module)) for module in modules)

    @functools.cached_property
    def _files(self) -> list[str]:
        return source_files(self._root)
