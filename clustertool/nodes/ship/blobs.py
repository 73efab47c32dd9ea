"""Copies of files on this machine, named for their content."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from clustertool.errors import InputError
from clustertool.nodes.ship.workdir import Entry, changed_at_ns
from clustertool.util.files import write_atomically

SETTLED_NS = 2 * 10**9  # a file that changes twice within its disk's clock tick keeps its times
SMALL_BYTES = 1 << 20

_RESULTS = (b"trial,state,attempts,node,", b'[\n  {\n    "trial": ', b"#    trial    ")

Edit = Callable[[Entry, bytes], bytes]


class FrozenFile(msgspec.Struct, array_like=True, frozen=True, gc=False):
    listed: str  # the version that the user's file had
    blob: str
    size: int
    is_table: bool  # of results, which we wrote


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, name: str) -> Path:
        return self._folder / name

    def freeze(
        self,
        root: Path,
        files: list[Entry],
        index: Path,
        copy: bool = True,
        edit: Edit | None = None,
    ) -> dict[str, FrozenFile]:
        """By path. What the `index` has seen is not read again. Without `copy`, it only names.

        `edit` gives what is kept of a small file, in place of its content.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        known = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            known = msgspec.msgpack.decode(index.read_bytes(), type=dict[str, FrozenFile])
        present = set(os.listdir(self._folder)) if copy else None
        frozen, fresh = {}, set()
        settled_ns = time.time_ns() - SETTLED_NS
        for file in files:
            one = known.get(file.path)
            if not (one and one.listed == file.version and _has(present, one.blob)):
                one = self._freeze(f"{root}/{file.path}", file, present, edit)
                if changed_at_ns(file) > settled_ns:
                    fresh.add(file.path)
            frozen[file.path] = one
        settled = {path: one for path, one in frozen.items() if path not in fresh}
        if settled != known:
            write_atomically(index, msgspec.msgpack.encode(settled))
        return frozen

    def add(self, content: bytes) -> str:
        """Returns its name."""
        name = hashlib.sha256(content).hexdigest()
        if not self.path(name).exists():
            write_atomically(self.path(name), content)
        return name

    def keep_only(self, names: Collection[str]) -> None:
        for path in self._folder.glob("*"):
            if path.name not in names:
                path.unlink()

    def _freeze(
        self, path: str, entry: Entry, present: set[str] | None, edit: Edit | None
    ) -> FrozenFile:
        draft = f"{self._folder}/draft"
        try:
            with open(path, "rb") as file:
                head = file.read(SMALL_BYTES)
            if len(head) < SMALL_BYTES:
                head = edit(entry, head) if edit else head
                name, size = hashlib.sha256(head).hexdigest(), len(head)
                if not _has(present, name):
                    with open(draft, "wb") as copy:
                        copy.write(head)
                    os.replace(draft, f"{self._folder}/{name}")
            else:
                if not _has(present, name := _file_digest(path)):
                    # Named for what was copied, in case the file is being written to.
                    name = _file_digest(shutil.copyfile(path, draft))
                    os.replace(draft, f"{self._folder}/{name}")
                size = os.path.getsize(path if present is None else f"{self._folder}/{name}")
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(
                f"{path}: cannot be shipped: {error.strerror}. Name it in .gitignore."
            ) from None
        if present is not None:
            present.add(name)
        return FrozenFile(entry.version, name, size, head.startswith(_RESULTS))


def _has(present: set[str] | None, name: str) -> bool:
    return present is None or name in present


def _file_digest(path: str) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()
