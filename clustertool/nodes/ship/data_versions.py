"""The versions of `data` that lies on this machine, each named for its content."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from clustertool.config.cluster_file import ClusterConfig, DataFolder
from clustertool.errors import NodeError
from clustertool.model.sweeps import DataEntry
from clustertool.nodes.ship.blobs import Blobs
from clustertool.nodes.ship.code_files import is_temporary
from clustertool.nodes.ship.key_check import MAX_DATA_FILE_BYTES, check_data
from clustertool.nodes.ship.mirror import Reader, from_files
from clustertool.nodes.ship.snapshots import digest
from clustertool.nodes.ship.workdir import Entry, file_version, list_data
from clustertool.util.files import write_atomically

# The files, their reader, and the name of the file if the source is just one.
Source = tuple[list[Entry], Reader, str]
_Listing = tuple[list[Entry], str]


def version_of(entries: list[Entry], file: str) -> str:
    return digest(
        [[entry for entry in entries if not is_temporary(entry.path + _slash(entry))], file]
    )


def list_without_keys(data: DataFolder, config: ClusterConfig) -> tuple[Path, str, list[Entry]]:
    root, file, listed = _list(data.source)
    small = (one for one in listed if one.kind == "file" and one.size <= MAX_DATA_FILE_BYTES)
    check_data(config, root, data.path, file, {one.path: one.version for one in small})
    return root, file, listed


class DataVersions:
    """A small source is copied, as code is. A large one is read where it lies."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blobs = Blobs(folder / "blobs")

    def take(self, data: DataFolder, config: ClusterConfig) -> DataEntry:
        root, file, listed = list_without_keys(data, config)
        copy = sum(entry.size for entry in listed) <= config.max_workdir_mb * 1_000_000
        entries = self._by_content(data.source, root, listed, copy)
        version = version_of(entries, file)
        if copy:
            write_atomically(self._listing(version), msgspec.json.encode((entries, file)))
        places = [entry.path for entry in listed] + [file]
        changed_at = max(os.lstat(f"{root}/{place}").st_ctime for place in places)
        return DataEntry(data.path, data.source, version=version, changed_at=changed_at)

    def open(self, data: DataEntry) -> Source:
        """As the source is now, unless there is a copy of that version."""
        if listing := self._read(data.version):
            return listing[0], from_files(lambda entry: self._blobs.path(entry.version)), listing[1]
        if not os.path.exists(data.source):
            raise NodeError(f"{data.source}, the `data` for {data.path}, does not exist")
        root, file, listed = _list(data.source)
        entries = self._by_content(data.source, root, listed, copy=False)
        return entries, _while_unchanged(root, listed), file

    def has(self, version: str) -> bool:
        return self._listing(version).exists()

    def add(self, version: str, entries: list[Entry], file: str, root: Path) -> None:
        """From a node's copy in `root`, if that is still what its listing and its name say."""
        files = [entry for entry in entries if entry.kind == "file"]
        present = {entry.path: entry for entry in list_data(root) if entry.kind == "file"}
        if version_of(entries, file) != version or any(one.path not in present for one in files):
            return
        index = self._folder / "index-added"
        frozen = self._blobs.freeze(root, [present[one.path] for one in files], index)
        index.unlink(missing_ok=True)
        if all(frozen[one.path].blob == one.version for one in files):
            write_atomically(self._listing(version), msgspec.json.encode((entries, file)))

    def keep_only(self, versions: Iterable[str]) -> None:
        listings = {version: self._read(version) or ([], "") for version in versions}
        for path in self._folder.glob("*.json"):
            if path.stem not in listings:
                path.unlink()
        self._blobs.keep_only({one.version for entries, _ in listings.values() for one in entries})

    def _by_content(self, source: str, root: Path, listed: list[Entry], copy: bool) -> list[Entry]:
        files = [entry for entry in listed if entry.kind == "file"]
        frozen = self._blobs.freeze(root, files, self._folder / f"index-{digest(source)}", copy)
        return [
            Entry(one.path, "file", frozen[one.path].blob, frozen[one.path].size, one.executable)
            if one.kind == "file"
            else one
            for one in listed
        ]

    def _read(self, version: str) -> _Listing | None:
        path = self._listing(version)
        return msgspec.json.decode(path.read_bytes(), type=_Listing) if path.exists() else None

    def _listing(self, version: str) -> Path:
        return self._folder / f"{version}.json"


def _slash(entry: Entry) -> str:
    return "/" * (entry.kind == "folder")


def _list(source: str) -> tuple[Path, str, list[Entry]]:
    path = Path(source)
    root, file = (path.parent, path.name) if path.is_file() else (path, "")
    return root, file, list_data(path)


def _while_unchanged(root: Path, listed: list[Entry]) -> Reader:
    """Or a node would hold an edit under the name of the version before it."""
    versions = {entry.path: entry.version for entry in listed}
    read = from_files(lambda entry: f"{root}/{entry.path}")

    def checked(wanted: list[tuple[Entry, int]]) -> Iterator[bytes]:
        for entry, offset in wanted:
            path = f"{root}/{entry.path}"
            for chunk in read([(entry, offset)]):
                if not os.path.exists(path) or file_version(os.stat(path)) != versions[entry.path]:
                    raise NodeError(f"{path} changed while it was being sent. Run this again")
                yield chunk

    return checked


def version_of_source(source: Source) -> str:
    entries, _, file = source
    return version_of(entries, file)
