"""git's pack, pack index and index, after gitformat-pack(5) and gitformat-index(5). No I/O."""

from __future__ import annotations

import collections
import hashlib
import itertools
import os
import struct
import zlib
from typing import NamedTuple

SUBMODULE = 0o160000
SKIP_WORKTREE, INTENT_TO_ADD = 0x4000, 0x2000
_TYPES = {"commit": 1, "tree": 2, "blob": 3, "tag": 4}
_ASSUME_UNCHANGED, _EXTENDED = 0x8000, 0x4000


class Indexed(NamedTuple):
    path: str
    mode: int
    name: str  # of its object
    stage: int
    status: os.stat_result | None  # of a file that is known to match
    is_trusted: bool  # to match, whatever git finds there
    extended_flags: int


def name_of(algorithm: str, kind: str, body: bytes) -> str:
    return hashlib.new(algorithm, f"{kind} {len(body)}\0".encode() + body).hexdigest()


def pack(algorithm: str, named: dict[str, tuple[str, bytes]]) -> tuple[bytes, bytes]:
    """The pack and its index, of objects' kinds and bodies by name."""
    names = sorted(named)
    packed, sums, offsets = bytearray(struct.pack(">4sLL", b"PACK", 2, len(names))), [], []
    for kind, body in (named[name] for name in names):
        entry = _header(_TYPES[kind], len(body)) + zlib.compress(body, 1)
        sums.append(zlib.crc32(entry))
        offsets.append(len(packed))
        packed += entry
    checksum = hashlib.new(algorithm, packed).digest()
    firsts = collections.Counter(int(name[:2], 16) for name in names)
    table = b"".join(
        [
            struct.pack(
                ">4sL256L", b"\xfftOc", 2, *itertools.accumulate(firsts[n] for n in range(256))
            ),
            bytes.fromhex("".join(names)),
            struct.pack(f">{2 * len(names)}L", *sums, *offsets),
            checksum,
        ]
    )
    return bytes(packed) + checksum, table + hashlib.new(algorithm, table).digest()


def index(algorithm: str, entries: list[Indexed]) -> bytes:
    version = 3 if any(entry.extended_flags for entry in entries) else 2
    entries = sorted(entries, key=lambda entry: (os.fsencode(entry.path), entry.stage))
    body = struct.pack(">4sLL", b"DIRC", version, len(entries)) + b"".join(map(_indexed, entries))
    return body + hashlib.new(algorithm, body).digest()


def _indexed(entry: Indexed) -> bytes:
    """With `core.checkStat = minimal`, a copy's size and time are enough to pass for the file."""
    path, status = os.fsencode(entry.path), entry.status
    changed, size = (int(status.st_mtime), status.st_size & 0xFFFFFFFF) if status else (0, 0)
    flags = min(len(path), 0xFFF) | entry.stage << 12
    flags |= _ASSUME_UNCHANGED * entry.is_trusted | _EXTENDED * bool(entry.extended_flags)
    text = b"".join(
        [
            struct.pack(">10L", 0, 0, changed, 0, 0, 0, entry.mode, 0, 0, size),
            bytes.fromhex(entry.name),
            struct.pack(">H", flags),
            struct.pack(">H", entry.extended_flags) * bool(entry.extended_flags),
            path,
        ]
    )
    return text + b"\0" * (8 - len(text) % 8)


def _header(kind: int, size: int) -> bytes:
    header, size = bytearray([kind << 4 | size & 0xF]), size >> 4
    while size:
        header[-1] |= 0x80
        header.append(size & 0x7F)
        size >>= 7
    return bytes(header)
