"""A file's text, however it was saved, and never more of it than we are ready to hold."""

from __future__ import annotations

import json
import os
import re
import select
import stat
import time
from pathlib import Path

from clustertool.errors import InputError

MAX_FILE_BYTES = 4 << 20
PIPE_PATIENCE_S = 60

_MARKED = {"utf-8-sig": "UTF-8", "utf-16": "UTF-16", "utf-32": "UTF-32"}
_LINE_END = re.compile(r"\r\n?|\n")


def shown(path: Path) -> str:
    """The path as the user would type it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_text(path: Path, advice: str = "") -> str:
    return decoded(read_bytes(path, MAX_FILE_BYTES, advice), shown(path))


def read_bytes(path: Path, most: int, advice: str = "") -> bytes:
    try:
        # Without O_NONBLOCK, a named pipe that has no writer would never open.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            data = b"" if status.st_size > most else _take(descriptor, most + 1)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InputError(f"{shown(path)}: cannot be read: {error.strerror or error}.") from None
    if max(status.st_size, len(data)) > most:
        raise InputError(f"{shown(path)}: is larger than {most >> 20} MiB. {advice}".strip())
    if not data and stat.S_ISFIFO(status.st_mode):
        raise InputError(f"{shown(path)}: is a pipe with nothing in it. Name a file.")
    return data


def decoded(
    data: bytes, name: str, unmarked: str = "UTF-8", advice: str = "Save the file as UTF-8."
) -> str:
    """With plain line ends. `unmarked` is the encoding of a file with no byte-order mark."""
    marked = _MARKED.get(json.detect_encoding(data))  # its guesses without a mark are not taken
    encoding = marked or unmarked
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.findall(data[: error.start].decode(encoding, "replace"))) + 1
        why = ", as its byte-order mark says. Save it again." if marked else f". {advice}"
        raise InputError(f"{name}:{line}: is not {encoding}{why}") from None
    if "\0" in text:
        raise InputError(f"{name}:1: holds NUL bytes. {advice}")
    # Files that were joined with `cat` have a mark where each began.
    return _LINE_END.sub("\n", text).removeprefix("\ufeff").replace("\n\ufeff", "\n")


def _take(descriptor: int, size: int) -> bytes:
    data, give_up = bytearray(), time.monotonic() + PIPE_PATIENCE_S
    while len(data) < size:
        try:
            if not (chunk := os.read(descriptor, min(size - len(data), 1 << 20))):
                break
            data += chunk
        except BlockingIOError:  # as with `--sweep <(python make_sweep.py)`
            waiting = select.poll()
            waiting.register(descriptor, select.POLLIN)
            if not waiting.poll(1000 * max(0, give_up - time.monotonic())):
                raise OSError(f"it did not end within {PIPE_PATIENCE_S}s") from None
    return bytes(data)
