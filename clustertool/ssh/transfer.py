"""Copy files as tar streams. SFTP would not do: a noisy login breaks it."""

from __future__ import annotations

import os
import posixpath
import shlex
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, cast

from clustertool.errors import NodeError
from clustertool.ssh.archive import extract
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.ssh.session import Session

PATIENCE_S = 300.0

# Unpacked aside and then moved, so that a broken copy never replaces a good file.
_PUT = """\
set -e
target={target}
if [ -d "$target" ] || {into_folder}; then target=$target/{name}; fi
mkdir -p "$(dirname "$target")"
draft=$(mktemp -d "$(dirname "$target")/.clustertool-put.XXXXXX")
trap 'rm -rf "$draft"' EXIT
tar -xf - -C "$draft"
[ -e "$draft/complete" ]
if [ -d "$target" ] && [ -d "$draft/item" ]; then cp -RPpf "$draft/item/." "$target"
elif [ -d "$target" ]; then echo "$target is a folder" >&2; exit 1
else mv -f "$draft/item" "$target"; fi
printf %s "$target\""""


def put(link: Link, source: Path, target: str, touch: str = "") -> str:
    """As scp does: into `target` if that is a folder, else under that name. Returns the path.

    The file `touch` gets a new date first, if it exists.
    """
    script = f"touch -c {remote_path(touch)} 2>/dev/null\n" if touch else ""
    script += _PUT.format(
        target=remote_path(target.rstrip("/") or target),
        into_folder="true" if target.endswith("/") else "false",
        name=shlex.quote(source.name),
    )
    with Session(link, script, shown=f"tar -xf - (from {source} to {target})") as session:
        session.patience_s = PATIENCE_S
        try:
            with tarfile.open(fileobj=cast(IO[bytes], session), mode="w|") as archive:
                archive.add(source.resolve(), "item", filter=_without_owner)
                archive.addfile(tarfile.TarInfo("complete"))
        except OSError as error:
            raise NodeError(f"could not read {error.filename}: {error.strerror}") from None
        return posixpath.normpath(os.fsdecode(session.finish(f"write {target}")))


def get(link: Link, source: str, folder: Path) -> list[Path]:
    """Copy a file or a folder into `folder`, following links on the host."""
    parent, name = posixpath.split(posixpath.normpath(source))
    if name in ("", "~", ".", ".."):
        parent, name = source, "."
    hint = " (patterns are not expanded; name a folder)" * bool(set("*?") & set(source))
    missing = shlex.quote(f"No such file or folder: {source}{hint}")
    script = (
        f"[ -e {remote_path(source)} ] || {{ echo {missing} >&2; exit 1; }}\n"
        f"cd {remote_path(parent)} && exec tar -chf - {shlex.quote('./' + name)}"
    )
    with Session(link, script) as session:
        session.patience_s = PATIENCE_S
        files = unpack(session, folder)
        session.finish(f"read {source}")
        return files


def unpack(session: Session, folder: Path, only: Collection[str] | None = None) -> list[Path]:
    try:
        return extract(cast(IO[bytes], session), folder, only)
    except tarfile.TarError:
        raise session.failure("could not copy") from None
    except OSError as error:
        raise NodeError(f"could not write {error.filename or folder}: {error.strerror}") from None


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Or a root login would give the files to whoever has our uid there."""
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member
