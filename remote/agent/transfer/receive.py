"""Make a folder match the controller's list of files, asking only for what is not here.

A journal beside the folder says which version of each file we put there. It is appended to
after every file, and a file in flight is kept, so an interrupted upload goes on where it broke.
When the folder holds a whole snapshot, the journal's last line names it. The next one can then
come as a patch, with no list.
"""

from __future__ import annotations

import binascii
import contextlib
import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from ..files import (
    locked,
    make_private,
    node_path,
    read_bytes,
    read_json,
    read_message,
    refresh,
    remove_flat_folder,
    send_message,
    try_link,
    write_json,
)
from ..scope import Scope
from . import repository

if TYPE_CHECKING:
    from ..protocol import ApplyPatch, CopySnapshot, DataStamp, Patch, Receive, Shipped, Stamp

CHUNK_BYTES = 1 << 20
TURN_S = 4.0  # how long a patch waits for other nodes with the same home


class Entry(NamedTuple):
    path: str
    kind: str  # file, link or folder
    version: str  # a link's target; for a file, anything that changes with its content
    size: int
    executable: bool


def receive(scope: Scope, request: Receive) -> Shipped:
    patch, reuse = request["patch"], request["reuse"]
    with _opened(request["folder"]) as journal:
        shipped = _apply(journal, patch) if patch else None
        if shipped:
            return shipped
        send_message({"result": None})  # as `take_patch` says that it needs the list
        wanted = [Entry(**entry) for entry in read_message()]
        removed = 0 if request["add"] else journal.remove_all_but(wanted)
        spare = _Journal(node_path(reuse)) if reuse else None
        take = journal.link if request["link"] else journal.copy
        missing = [e for e in journal.lacking(wanted) if not (spare and take(e, spare))]
        offsets = [journal.received_bytes(entry) for entry in missing]
        send_message({"missing": [(e.path, offset) for e, offset in zip(missing, offsets)]})
        for entry, offset in zip(missing, offsets):
            journal.fill(entry, sys.stdin.buffer.read, offset)
        journal.compact(patch["name"] if patch else "")
    return _shipped(missing, removed, sum(offsets))


def take_patch(scope: Scope, request: ApplyPatch) -> Shipped | None:
    """For the resident agent. None if the folder needs the whole list."""
    give_up = time.monotonic() + TURN_S
    while time.monotonic() < give_up:
        # With no input to watch, `locked` gives up at once.
        with contextlib.suppress(EOFError), _opened(request["folder"]) as journal:
            return _apply(journal, request["patch"])
        time.sleep(0.02)
    return None


def take_snapshot(scope: Scope, request: CopySnapshot) -> Shipped | None:
    """From the copy on the shared storage. None if this node does not see it as it was uploaded.

    Trials can write there, so the listing and each file are checked against their names.
    """
    name = request["name"]
    import hashlib  # slow to load, and a patch never needs it

    source = node_path(request["snapshots"])
    refresh(source)
    refresh(source / "blobs")
    listing = read_bytes(source / f"{name}.json")
    as_json = b'"' + binascii.b2a_base64(listing, newline=False) + b'"'  # which its name is of
    if not hashlib.sha256(as_json).hexdigest().startswith(name):
        return None
    wanted = [Entry(**entry) for entry in json.loads(listing)["entries"]]
    with _opened(request["folder"]) as journal:
        removed = journal.remove_all_but(wanted)
        missing = journal.lacking(wanted)
        for entry in missing:
            try:
                with open(source / "blobs" / entry.version, "rb") as blob:
                    if not journal.fill_if_genuine(entry, blob.read, hashlib.sha256()):
                        return None
            except (FileNotFoundError, EOFError):
                return None
        journal.compact(name)
    return _shipped(missing, removed)


def stamp(scope: Scope, request: Stamp) -> DataStamp | None:
    """Set or read the controller's note of what a folder has received in full."""
    root = node_path(request["folder"])
    note = stamp_of(root)
    refresh(root.parent)
    if request["value"] is not None:
        write_json(note, request["value"])
    return read_json(note) if root.is_dir() else None


def shipped_files(folder: str) -> dict[str, list[int]]:
    """Each with the size and the time of change that we left it with."""
    lines = _read_lines(f"{folder}.journal")
    return {line[0]: line[-2:] for line in lines if line[1] in ("file", "link")}


def stamp_of(folder: Path) -> Path:
    return folder.with_name(folder.name + ".staged")


def _apply(journal: _Journal, patch: Patch) -> Shipped | None:
    """None, with nothing changed, unless the folder is exactly as we left it at either snapshot."""
    name, contents = patch["name"], patch["contents"]
    if journal.snapshot not in (patch["base"], name) or not journal.is_intact():
        return None
    if journal.snapshot == name:
        return _shipped([], 0)
    count = journal.remove(patch["removed"])
    missing = journal.lacking([Entry(**entry) for entry in patch["entries"]])
    for entry in missing:
        content = binascii.a2b_base64(contents[entry.version])
        journal.fill(entry, lambda _: content)  # noqa: B023
    if patch["removed"] or journal.is_bloated:
        journal.compact(name)
    else:
        journal.seal(name)
    return _shipped(missing, count)


def _shipped(files: list[Entry], removed: int, spared_bytes: int = 0) -> Shipped:
    files = [entry for entry in files if repository.top_of(entry.path) is None]
    size = max(0, sum(entry.size for entry in files) - spared_bytes)
    return {"files": len(files), "bytes": size, "removed": removed}


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[_Journal]:
    gc.disable()  # this process is about to end, and a collection would copy a forked parent
    root = node_path(folder)
    with locked(root):
        make_private(root)
        with contextlib.closing(_Journal(root)) as journal:
            yield journal


class _Journal:
    """Paths are strings here: with thousands of files, pathlib would take most of the time."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._file, self._drafts = f"{root}.journal", f"{root}.incoming"
        self._appending: int | None = None
        self._has_drafts = False
        lines = _read_lines(self._file)
        self._known = {line[0]: line for line in lines}
        self._known.pop("", None)
        self.snapshot = lines[-1][-1] if lines and lines[-1][0] == "" else None
        self.is_bloated = len(lines) > 2 * len(self._known)

    def close(self) -> None:
        if self._appending is not None:
            os.close(self._appending)
            self._appending = None

    def has(self, entry: Entry) -> bool:
        return entry.path in self._known and self._known[entry.path] == self._facts(entry)

    def is_intact(self) -> bool:
        root, lstat = os.open(self._root, os.O_RDONLY), os.lstat
        try:
            for path, facts in self._known.items():
                status = lstat(path, dir_fd=root)
                is_same = facts[-1] == status.st_mtime_ns and facts[-2] == status.st_size
                if not is_same and facts[1] != "folder":
                    return False
        except OSError:
            return False
        finally:
            os.close(root)
        return True

    def lacking(self, wanted: list[Entry]) -> list[Entry]:
        """The files that are not as wanted. Folders and links are made here and now."""
        missing = []
        for entry in (entry for entry in wanted if not self.has(entry)):
            if entry.kind == "file":
                missing.append(entry)
            elif entry.kind == "link":
                draft = self._new_draft(entry)
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(draft)
                os.symlink(entry.version, draft)
                self._publish(entry, draft)
            else:
                os.makedirs(f"{self._root}/{entry.path}", exist_ok=True)
                self._note(entry)
        return missing

    def link(self, entry: Entry, spare: _Journal) -> bool:
        if not spare.has(entry):
            return False
        draft = self._new_draft(entry) + ".link"
        if not try_link(f"{spare._root}/{entry.path}", draft):
            return self.copy(entry, spare)
        self._publish(entry, draft)
        return True

    def copy(self, entry: Entry, spare: _Journal) -> bool:
        if not spare.has(entry):
            return False
        with contextlib.suppress(FileNotFoundError, EOFError):
            with open(f"{spare._root}/{entry.path}", "rb", buffering=0) as source:
                draft = self._write(entry, source.read, 0)
            if spare.has(entry):  # it was not replaced while we copied
                self._publish(entry, draft)
                return True
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._draft(entry))
        return False

    def received_bytes(self, entry: Entry) -> int:
        if entry.size <= CHUNK_BYTES:
            return 0
        try:
            return os.stat(self._draft(entry)).st_size
        except FileNotFoundError:
            return 0

    def fill(self, entry: Entry, read: Callable[[int], bytes], offset: int = 0) -> None:
        self._publish(entry, self._write(entry, read, offset))

    def fill_if_genuine(self, entry: Entry, read: Callable[[int], bytes], hasher: Any) -> bool:
        """Its version is its digest. Nothing false is left for an upload to go on from."""

        def hashed(size: int) -> bytes:
            hasher.update(chunk := read(size))
            return chunk

        try:
            draft = self._write(entry, hashed, 0)
            if is_genuine := hasher.hexdigest() == entry.version:
                self._publish(entry, draft)
            return bool(is_genuine)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._draft(entry))

    def remove_all_but(self, wanted: list[Entry]) -> int:
        kept = {(entry.path, entry.kind) for entry in wanted}
        return self.remove([p for p, facts in self._known.items() if (p, facts[1]) not in kept])

    def remove(self, paths: list[str]) -> int:
        """Only what we put there goes; a folder stays while it holds anything else."""
        removed = 0
        for path in sorted(self._known.keys() & paths, reverse=True):
            is_folder = self._known.pop(path)[1] == "folder"
            if (top := repository.top_of(path)) is not None:
                repository.remove(f"{self._root}/{top}")
            with contextlib.suppress(OSError):
                (os.rmdir if is_folder else os.unlink)(f"{self._root}/{path}")
                removed += not is_folder
        return removed

    def seal(self, snapshot: str) -> None:
        """Whatever is appended later undoes it."""
        self._build_repositories()
        self._append(["", "snapshot", snapshot])
        remove_flat_folder(self._drafts)

    def compact(self, snapshot: str) -> None:
        self._build_repositories()
        self.close()
        lines = list(self._known.values())
        lines += [["", "snapshot", snapshot]] if snapshot else []
        os.makedirs(self._drafts, exist_ok=True)
        with open(f"{self._drafts}/journal", "w") as draft:
            draft.write("\n".join(map(json.dumps, lines)))
        os.replace(draft.name, self._file)
        remove_flat_folder(self._drafts)

    def _build_repositories(self) -> None:
        for path in (path for path in self._known if path.endswith(repository.DESCRIPTION)):
            if (top := repository.top_of(path)) is not None:
                repository.build(f"{self._root}/{top}", self._known[path][2])

    def _draft(self, entry: Entry) -> str:
        """Only a large file is worth going on with, so only that needs a name of its own."""
        if entry.size <= CHUNK_BYTES:
            return f"{self._drafts}/{entry.kind}-{os.getpid()}-{id(self):x}"
        import hashlib  # slow to load, and a patch never needs it

        return f"{self._drafts}/{hashlib.sha256(json.dumps(entry).encode()).hexdigest()[:32]}"

    def _new_draft(self, entry: Entry) -> str:
        if not self._has_drafts:
            os.makedirs(self._drafts, exist_ok=True)
            self._has_drafts = True
        return self._draft(entry)

    def _write(self, entry: Entry, read: Callable[[int], bytes], offset: int) -> str:
        draft, remaining = self._new_draft(entry), entry.size - offset
        with open(draft, "ab" if offset else "wb", buffering=CHUNK_BYTES >> 4) as file:
            while remaining:
                chunk = read(min(remaining, CHUNK_BYTES))
                if not chunk:
                    raise EOFError
                file.write(chunk)
                remaining -= len(chunk)
            os.fchmod(file.fileno(), 0o755 if entry.executable else 0o644)
        return draft

    def _publish(self, entry: Entry, draft: str) -> None:
        target = f"{self._root}/{entry.path}"
        try:
            os.replace(draft, target)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(draft, target)
        self._note(entry)

    def _note(self, entry: Entry) -> None:
        self._known[entry.path] = self._facts(entry)
        self._append(self._known[entry.path])

    def _append(self, line: list[Any]) -> None:
        if self._appending is None:
            self._appending = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        rest = f"\n{json.dumps(line)}".encode()
        while rest:
            rest = rest[os.write(self._appending, rest) :]

    def _facts(self, entry: Entry) -> list[Any]:
        """Its line. With the size and time on this node, a file edited here is sent again."""
        try:
            status = os.lstat(f"{self._root}/{entry.path}")
        except OSError:
            return [entry.path, ""]
        stamp = [] if entry.kind == "folder" else [status.st_size, status.st_mtime_ns]
        return [entry.path, entry.kind, entry.version, entry.executable, *stamp]


def _read_lines(path: str) -> list[list[Any]]:
    try:
        with open(path, "rb") as file:
            text = file.read().strip()
    except FileNotFoundError:
        return []
    with contextlib.suppress(ValueError):
        return list(json.loads(b"[" + text.replace(b"\n", b",") + b"]"))  # far quicker as one
    lines = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):  # it was torn by an interruption
            lines.append(json.loads(line))
    return lines
