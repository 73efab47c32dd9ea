"""The order in which a program writes its files, as Linux reports it (inotify).

Looks at a folder cannot tell which file begins a save if the program saves faster than we look,
and file times are too coarse to tell which of two came first.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import os
import select
import socket
import struct
import sys
import threading
from pathlib import Path
from typing import Collection, NamedTuple

from . import layouts

# A user has as few as 128 listeners and 8,192 watches, and their own programs need some.
MAX_LISTENERS = 64
MAX_FOLDERS = 96
MAX_OLD_FOLDERS = 48
MAX_FILES = 10_000
CLOSE_S = 0.2
BATCH_S = 0.002  # a large file is reported for each piece that is written

_WRITE = 0x2 | 0x80 | 0x100  # IN_MODIFY, IN_MOVED_TO, IN_CREATE
_OVERFLOW, _UNWATCHED, _IS_FOLDER = 0x4000, 0x8000, 0x40000000
_EVENT = struct.Struct("iIII")


class WriteCounts(NamedTuple):
    """Writes are counted from 1."""

    first: dict[str, int]  # by series
    last: dict[str, int]  # by path


class _Listener(NamedTuple):
    descriptor: int
    ticket: socket.socket


_idle: list[_Listener] = []  # closing one takes longer than a short trial


class WriteOrder:
    """It knows nothing before `listen`, after `close`, and where the system does not tell."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._listener: _Listener | None = None
        self._following: threading.Thread | None = None
        self._folders: dict[int, str] = {}
        self._turns, self._count = WriteCounts({}, {}), 0
        self._closed = threading.Event()
        self._is_needed_again = False

    def listen(self, folders: Collection[str]) -> None:
        """To these and what is below them. Call it before the program starts."""
        self._listener = _idle.pop() if _idle else _new_listener()
        self._watch(folders, MAX_OLD_FOLDERS)

    def follow(self) -> None:
        """From now on, a new folder is watched at once, before its files are saved over."""
        if listener := self._listener:
            self._following = threading.Thread(target=self._follow, args=(listener,), daemon=True)
            self._following.start()

    def turns(self) -> WriteCounts:
        """Of all that has been written up to now."""
        with self._lock:
            self._read()
            return WriteCounts(dict(self._turns.first), dict(self._turns.last))

    def close(self, is_needed_again: bool = False) -> None:
        """`is_needed_again`: by the next attempt that this process runs."""
        if self._listener and self._lock.acquire(timeout=CLOSE_S):  # storage may hang
            self._is_needed_again = is_needed_again
            self._stop()
            self._lock.release()
            if self._following:
                self._following.join(CLOSE_S)

    def _stop(self) -> None:
        self._closed.set()
        if self._listener:
            for watch in self._folders:  # which also wakes the thread
                _libc().inotify_rm_watch(self._listener.descriptor, watch)
            if not self._following:
                self._give_up(self._listener)
        self._listener, self._turns = None, WriteCounts({}, {})

    def _follow(self, listener: _Listener) -> None:
        poller = select.poll()
        poller.register(listener.descriptor, select.POLLIN)
        while not self._closed.wait(BATCH_S):
            poller.poll(1000)
            with self._lock:
                self._read()
        self._give_up(listener)

    def _give_up(self, listener: _Listener) -> None:
        if self._is_needed_again:
            _idle.append(listener)
        else:
            os.close(listener.descriptor)
            listener.ticket.close()

    def _read(self) -> None:
        while self._listener:
            try:
                events = os.read(self._listener.descriptor, 1 << 16)
            except BlockingIOError:
                return
            start = 0
            while start < len(events) and self._listener:
                watch, kind, _, length = _EVENT.unpack_from(events, start)
                start += _EVENT.size + length
                self._take(watch, kind, os.fsdecode(events[start - length : start].rstrip(b"\0")))

    def _take(self, watch: int, kind: int, name: str) -> None:
        if kind & _OVERFLOW or len(self._turns.last) > MAX_FILES:
            self._stop()
        elif kind & _UNWATCHED:
            self._folders.pop(watch, None)
        elif watch in self._folders and not kind & _IS_FOLDER:
            self._note(f"{self._folders[watch]}/{name}")
        elif watch in self._folders and layouts.is_searched(name):
            for path in self._watch([f"{self._folders[watch]}/{name}"], MAX_FOLDERS, is_new=True):
                self._note(path)

    def _note(self, path: str) -> None:
        self._count += 1
        if path not in self._turns.last:
            self._turns.first.setdefault(layouts.series_of(path)[0], self._count)
        self._turns.last[path] = self._count

    def _watch(self, folders: Collection[str], most: int, is_new: bool = False) -> list[str]:
        """Returns what was written in new folders before they were watched, the oldest first."""
        waiting, found = collections.deque(folders), []
        while waiting and self._listener and len(self._folders) < most:
            folder = waiting.popleft()
            place = f"{self._root}/{folder}"
            watch = _libc().inotify_add_watch(self._listener.descriptor, os.fsencode(place), _WRITE)
            if watch < 0:
                continue
            self._folders[watch] = folder
            with contextlib.suppress(OSError), os.scandir(place) as entries:
                for _, entry in zip(range(MAX_FILES), entries):
                    path = f"{folder}/{entry.name}"
                    if entry.is_dir(follow_symlinks=False):
                        waiting += [path] * layouts.is_searched(entry.name)
                    elif is_new:
                        found.append((entry.stat(follow_symlinks=False).st_mtime_ns, path))
        return [path for _, path in sorted(found)]


def _new_listener() -> _Listener | None:
    """Its ticket is one of a few names on this machine, free again however its holder ends."""
    if not sys.platform.startswith("linux"):
        return None
    ticket = socket.socket(socket.AF_UNIX)
    for number in range(MAX_LISTENERS):
        try:
            ticket.bind(f"\0clustertool-write-order-{os.getuid()}-{number}")
        except OSError:
            continue
        if (descriptor := _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) >= 0:
            return _Listener(descriptor, ticket)
        break
    ticket.close()
    return None


@functools.lru_cache(maxsize=None)
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
