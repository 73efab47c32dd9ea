"""Unpack a node's tar stream. The node is not trusted.

tarfile's own `data` filter is missing from early releases of Python 3.10, and writes in place.
"""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import tarfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import IO, cast

from clustertool.errors import NodeError

RESERVE_BYTES = 100_000_000
SMALL_COPY_BYTES = 16 << 20  # such as logs, which may use the reserve
BLOCK_BYTES = 4096


def extract(stream: IO[bytes], folder: Path, only: Collection[str] | None = None) -> list[Path]:
    """Nothing is written, and no link points, outside `folder`, or its folders named in `only`."""
    written = []
    root, room = folder.resolve(), _DiskSpace()
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 18) as archive:
        for member in archive:
            try:
                path = _inside(root, only, member.name, member.isdir())
                twin = _inside(root, only, member.linkname) if member.islnk() else None
                _make_private(root if only is None else root / path.relative_to(root).parts[0])
                if member.isdir():
                    path.mkdir(parents=True, exist_ok=True)
                elif member.isfile() or member.islnk() or _only_descends(member):
                    if twin and (twin.is_symlink() or not twin.is_file()):
                        continue
                    room.take(path, twin.stat().st_size if twin else member.size, root)
                    _write(archive, member, twin, path)
                    written.append(folder / path.relative_to(root))
            # A NUL in a name, a time beyond any clock, or links that lead to each other.
            except (ValueError, OverflowError, RuntimeError) as error:
                raise NodeError(f"it sent an impossible file, {member.name!r}: {error}") from None
    return written


def _make_private(folder: Path) -> None:
    """As on the node, since a log holds whatever was printed. One that is there keeps its mode."""
    folder.mkdir(0o700, parents=True, exist_ok=True)


class _DiskSpace:
    """A copy stops short of a full disk, on which the store could not be saved."""

    def __init__(self) -> None:
        self._taken = 0

    def take(self, path: Path, size: int, root: Path) -> None:
        self._taken += size + BLOCK_BYTES
        if self._taken <= SMALL_COPY_BYTES:
            return
        disk = shutil.disk_usage(root)
        if disk.total and size > disk.free - min(RESERVE_BYTES, disk.total // 100):
            free = f"{disk.free / 1e6:,.0f} MB free"
            words = f"its {size / 1e6:,.0f} MB would fill this disk, which has {free}"
            raise OSError(errno.ENOSPC, f"{words}. Make room, or choose another folder", str(path))


def _only_descends(member: tarfile.TarInfo) -> bool:
    """Such a link cannot leave its folder, whatever other links come later."""
    target = member.linkname
    return member.issym() and not target.startswith("/") and ".." not in target.split("/")


def _inside(root: Path, only: Collection[str] | None, name: str, is_folder: bool = False) -> Path:
    parts = PurePosixPath(name).parts
    path, fence = root.joinpath(*parts), root if only is None else root.joinpath(*parts[:1])
    is_named = only is None or (bool(parts) and parts[0] in only)
    if is_named and not name.startswith("/") and ".." not in parts:
        # The fence itself must stay a folder: as a link, it would lead the next copy astray.
        is_within = is_folder if path == fence else path.parent.resolve().is_relative_to(fence)
        if is_within:
            return path
    raise NodeError(f"it sent a path outside the target folder: {name!r}")


def _write(
    archive: tarfile.TarFile, member: tarfile.TarInfo, twin: Path | None, path: Path
) -> None:
    """By rename, so that nothing is written through a link, and no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".clustertool-{secrets.token_hex(8)}")
    try:
        if member.issym():
            draft.symlink_to(member.linkname)
        else:
            source = twin.open("rb") if twin else cast(IO[bytes], archive.extractfile(member))
            mode = member.mode & 0o755 | 0o600  # less the umask
            with source, open(draft, "xb", opener=lambda p, flags: os.open(p, flags, mode)) as file:
                shutil.copyfileobj(source, file)
            os.utime(draft, (member.mtime, member.mtime))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
