"""Make a folder on a node match a list of files, sending only what it lacks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from clustertool.errors import NodeError
from clustertool.model.node_results import Shipped
from clustertool.model.text import size_text
from clustertool.nodes.agent import PATIENCE_S, Agent
from clustertool.nodes.protocol import CallResult, Missing, Patch, Receive
from clustertool.nodes.ship.workdir import Entry

# Nodes on the same storage take turns, so one may wait for the whole of another's upload.
UPLOAD_PATIENCE_S = 24 * 3600.0
CHUNK_BYTES = 1 << 20
MAX_PATCH_BYTES = 1 << 20  # it shares a channel with the trials, and cannot be resumed
LEAST_REPORTED_BYTES = 20_000_000
_ENTRY_BYTES = 200

# Given files and where to start in each, it yields the rest of their bytes, in order.
Reader = Callable[[list[tuple[Entry, int]]], Iterator[bytes]]


def patch_between(
    base: str, old: list[Entry], name: str, new: list[Entry], read: Reader
) -> Patch | None:
    """None if it would be large."""
    had, kept = set(old), {(entry.path, entry.kind) for entry in new}
    entries = [entry for entry in new if entry not in had]
    removed = [entry.path for entry in old if (entry.path, entry.kind) not in kept]
    files = {entry.version: entry for entry in entries if entry.kind == "file"}
    size = sum(file.size for file in files.values()) + _ENTRY_BYTES * (len(entries) + len(removed))
    if size > MAX_PATCH_BYTES:
        return None
    contents = {version: b"".join(read([(file, 0)])) for version, file in files.items()}
    return Patch(base, name, entries, removed, contents)


def mirror(agent: Agent, call: Receive, entries: list[Entry], read: Reader) -> Shipped:
    """The list is sent only if the call's patch does not apply."""
    with agent.open(call, UPLOAD_PATIENCE_S) as channel:
        if patched := channel.read_message(CallResult[Shipped | None]).result:
            return patched
        channel.upload(msgspec.json.encode(entries) + b"\n")
        missing = channel.read_message(Missing).missing
        channel.patience_s = PATIENCE_S
        by_path, unsent = {entry.path: entry for entry in entries}, bytearray()
        for chunk in read([(by_path[path], offset) for path, offset in missing]):
            unsent += chunk
            if len(unsent) >= CHUNK_BYTES // 4:  # a packet for each small file is slow
                channel.upload(bytes(unsent))
                unsent.clear()
        channel.upload(bytes(unsent))
        return channel.read_result(call)


def reporting(read: Reader, stage: str, report: Callable[[str], None]) -> Reader:
    """Reports each tenth of a large upload."""

    def counted(wanted: list[tuple[Entry, int]]) -> Iterator[bytes]:
        total, sent, shown = sum(entry.size - offset for entry, offset in wanted), 0, -1
        for chunk in read(wanted):
            if total >= LEAST_REPORTED_BYTES and (tenths := 10 * sent // total) > shown:
                shown = tenths
                report(f"{stage}, {10 * tenths}% of {size_text(total)}")
            sent += len(chunk)
            yield chunk

    return counted


def from_files(path_of: Callable[[Entry], Path | str]) -> Reader:
    def read(wanted: list[tuple[Entry, int]]) -> Iterator[bytes]:
        for entry, offset in wanted:
            try:
                with open(path_of(entry), "rb", buffering=0) as file:
                    remaining = entry.size - (offset and file.seek(offset))
                    while remaining:
                        chunk = file.read(min(remaining, CHUNK_BYTES))
                        if not chunk:
                            raise NodeError(f"{path_of(entry)} shrank while it was being sent")
                        remaining -= len(chunk)
                        yield chunk
            except OSError as error:
                raise NodeError(f"could not read {path_of(entry)}: {error.strerror}") from None

    return read
