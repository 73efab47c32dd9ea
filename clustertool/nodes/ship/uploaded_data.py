"""`data` as the user's machine left it on a master, which is then its source for other nodes.

Trials on the master can write in that copy. So only the files that were uploaded are passed on,
each once it is known to be unchanged.
"""

from __future__ import annotations

import functools
import hashlib
import os
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from clustertool.errors import NeedsLaunchError
from clustertool.model.sweeps import DataEntry
from clustertool.nodes.ship.data_versions import Source
from clustertool.nodes.ship.mirror import from_files
from clustertool.nodes.ship.workdir import Entry, file_version
from clustertool.ssh import transfer
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment

_AGAIN = "To upload it again, from a machine that has it: fab launch"


def leave_listing(link: Link, deployment: Deployment, folder: str, source: Source) -> None:
    entries, _, file = source
    with tempfile.TemporaryDirectory() as place:
        Path(place, "listing").write_bytes(msgspec.json.encode((entries, file)))
        transfer.put(link, Path(place, "listing"), _listing(deployment, folder))


def open_uploaded(deployment: Deployment, folder: str, data: DataEntry) -> Source:
    """On the master. `folder` has its copy."""
    root = Path(folder).expanduser()
    try:
        encoded = Path(_listing(deployment, folder)).expanduser().read_bytes()
        entries, file = msgspec.json.decode(encoded, type=tuple[list[Entry], str])
    except (OSError, msgspec.DecodeError):
        raise NeedsLaunchError(f"the master lacks the `data` for {data.path}. {_AGAIN}") from None
    read = from_files(lambda entry: root / entry.path)

    def is_intact(entry: Entry) -> bool:
        try:
            found = os.stat(root / entry.path)
            # A bucket names its files' versions in its own way.
            is_same = (
                data.is_in_s3 or _digest(root / entry.path, file_version(found)) == entry.version
            )
        except OSError:
            return False
        return is_same and found.st_size == entry.size

    def checked(wanted: list[tuple[Entry, int]]) -> Iterator[bytes]:
        for entry, offset in wanted:
            if not is_intact(entry):
                raise NeedsLaunchError(
                    f"{data.path}/{entry.path} has changed on the master since its upload. {_AGAIN}"
                )
            yield from read([(entry, offset)])

    return entries, checked, file


def _listing(deployment: Deployment, folder: str) -> str:
    return f"{deployment.supervisor_folder}/uploaded/{posixpath.basename(folder)}.json"


@functools.lru_cache(4096)
def _digest(path: Path, version: str) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()
