"""Which of the old folders behind a link a trial may write in: those whose name it can spell.

A script makes that name of its command, its parameters and the text in its code, or of the time.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Iterator

from ..files import read_bytes
from .output_names import is_of_one_run, is_place_for_saves

# How likely a write is. GIVEN: by the command and the parameters. NUMBERED: but for its numbers.
GIVEN, SPELLED, NUMBERED, UNLIKELY = range(4)
MAX_FILES = 2_000
MAX_FILE_BYTES = 256 << 10
MAX_BYTES = 4 << 20

_SETTINGS = re.compile(r"\.(ya?ml|json|toml|ini|cfg|gin|sh)$")
_QUOTED = re.compile(r"\"[^\"\n]*\"|'[^'\n]*'")
_NAME = re.compile(r"[\w.+-]+")
_PIECE = re.compile(r"(\d+(?:\.\d+)?(?:e-?\d\d?(?!\d))?)|([a-z]+)")
# Libraries and loops make these, with no help from the script's text.
_STANDARD = re.compile(r"(checkpoint|ckpt|weight|model|snapshot|epoch|step|fold)s?[-_=]?\d*", re.I)


class Words:
    def __init__(self, text: str) -> None:
        self.names = set(_NAME.findall(text))
        pieces = set(_PIECE.findall(text.lower()))
        self.words = {word for _, word in pieces if word}
        self.numbers = {float(number) for number, _ in pieces if number}  # 1e-2 is 0.01


def likelihood(name: str, given: Words, code: Words) -> int:
    if name in given.names:
        return GIVEN
    if name in code.names or _STANDARD.fullmatch(name):
        return SPELLED
    own = Words(name)
    if is_of_one_run(name) or own.words - given.words - code.words:
        return UNLIKELY
    if own.numbers <= given.numbers:
        return GIVEN if own.numbers or own.words & given.words else SPELLED
    is_spelled = own.numbers & given.numbers and not own.numbers - given.numbers - code.numbers
    return SPELLED if is_spelled else NUMBERED


class WriteGuess:
    """For one trial. Its code is read only if a folder is not given to it whole."""

    def __init__(self, template: Path, folder: Path, command: str) -> None:
        self.trial = folder.name.partition(".")[0]
        self._template, self._folder, self._command = template, folder, command
        self._known = {"": GIVEN}

    def of(self, path: str) -> int:
        """`path` is a folder's, within the one that the link leads to."""
        if path not in self._known:
            parent, _, name = path.rpartition("/")
            own = GIVEN if self.trial in name else likelihood(name, *self._words)
            if parent and not is_of_one_run(name):  # a library may have named it
                own = min(own, NUMBERED)
            self._known[path] = max(own, self.of(parent))
        return self._known[path]

    def saves_below(self, name: str) -> bool:
        """It has a path such as `data/checkpoints` or `data/best.pt`."""
        path = re.compile(rf"{re.escape(name)}/([\w./{{}}-]+)")
        inner = path.findall(self._given()) + path.findall(_code_of(self._template))
        return any(map(is_place_for_saves, inner))

    @functools.cached_property
    def _words(self) -> tuple[Words, Words]:
        return Words(self._given()), Words(_code_of(self._template))

    def _given(self) -> str:
        parameters = read_bytes(self._folder / "params.json").decode(errors="replace")
        return f"{self._command} {parameters}"


@functools.lru_cache(maxsize=1)  # a runner runs one trial after another
def _code_of(template: Path) -> str:
    return " ".join(_texts(template))


def _texts(template: Path) -> Iterator[str]:
    """Files of settings, and the strings in Python files. The nearest come first."""
    waiting, files, size = [str(template)], 0, 0
    while waiting and files < MAX_FILES and size < MAX_BYTES:
        with contextlib.suppress(OSError), os.scandir(waiting.pop(0)) as entries:
            for _, entry in zip(range(MAX_FILES), entries):
                is_python = entry.name.endswith(".py")
                if entry.is_dir(follow_symlinks=False):
                    is_ours = not entry.name.startswith(".") and entry.name != "site-packages"
                    waiting += [entry.path] * is_ours
                elif (is_python or _SETTINGS.search(entry.name)) and entry.is_file():
                    text = read_bytes(entry.path, MAX_FILE_BYTES).decode(errors="replace")
                    files, size = files + 1, size + len(text)
                    yield " ".join(_QUOTED.findall(text)) if is_python else text
                if size >= MAX_BYTES:
                    return
