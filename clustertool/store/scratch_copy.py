"""Read a store whose folder is read-only or full. SQLite writes beside a file even to read it."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from clustertool.store import replica
from clustertool.store.cluster_state import StateFolder

ROOM_BYTES = 1 << 20


@contextlib.contextmanager
def readable(state: StateFolder) -> Iterator[None]:
    """If need be, `state.store` is a copy for that time, which a refresh can also write to."""
    store = state.store
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # then the store itself says what is wrong
            if store.exists() and not _is_writable(store):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), store.name)
                _copy(store, copy)
                stack.callback(setattr, state, "store", store)
                state.store = copy
        yield


def is_scratch(state: StateFolder) -> bool:
    """Whether what is written to its store now will be lost."""
    return state.store.parent != state.path


def _is_writable(store: Path) -> bool:
    is_allowed = all(os.access(path, os.W_OK) for path in (store, store.parent))
    return is_allowed and shutil.disk_usage(store.parent).free >= ROOM_BYTES


def _copy(store: Path, copy: Path) -> None:
    try:
        replica.copy_whole(store, copy)
    except sqlite3.Error:  # it opens while a supervisor has it open, so nobody is writing it
        shutil.copyfile(store, copy)
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{store}-wal", f"{copy}-wal")
