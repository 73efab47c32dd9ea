"""Snapshots on shared storage, where trials can write: each file is checked against its name.

The store names a listing by its digest, and the listing names each file by its own.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import stat
from pathlib import Path
from typing import NoReturn

import msgspec

from clustertool.errors import NeedsLaunchError
from clustertool.model.sweeps import Code
from clustertool.nodes.ship.snapshots import Snapshot, Snapshots, digest
from clustertool.nodes.ship.workdir import Entry


class CheckedSnapshots(Snapshots):
    def __init__(self, folder: Path, copies: Path) -> None:
        """Files are handed on from `copies`, since the originals could change after the check."""
        super().__init__(folder)
        self._copies = copies

    def read(self, code: Code) -> Snapshot:
        path = self._listing(code)
        encoded = path.read_bytes() if _is_file(path) else b""
        if digest(encoded, len(code.snapshot)) != code.snapshot:
            _refuse(path, "the list of the code's files")
        return msgspec.json.decode(encoded, type=Snapshot)

    def content(self, entry: Entry) -> Path:
        copy, path = self._copies / entry.version, super().content(entry)
        if copy.exists():
            return copy
        if not _is_file(path) or path.stat().st_size != entry.size:
            _refuse(path, entry.path)
        self._copies.mkdir(mode=0o700, exist_ok=True)
        draft, hasher = self._copies / f".{secrets.token_hex(4)}", hashlib.sha256()
        try:
            with path.open("rb") as source, draft.open("wb") as target:
                while chunk := source.read(1 << 20):
                    hasher.update(chunk)
                    target.write(chunk)
            if hasher.hexdigest() != entry.version:
                _refuse(path, entry.path)
            return draft.replace(copy)
        finally:
            draft.unlink(missing_ok=True)


def _is_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(os.lstat(path).st_mode)
    except FileNotFoundError:
        return False


def _refuse(path: Path, what: str) -> NoReturn:
    with contextlib.suppress(OSError):
        path.unlink()  # so that the next upload does not pass it over
    raise NeedsLaunchError(
        f"{what} is missing on the shared storage, or is not as it was uploaded, so it is not "
        "used. To upload it again, from the machine that submitted it: fab launch"
    )
