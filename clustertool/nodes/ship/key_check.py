"""Refuse to copy keys to other machines, where root and colleagues could read them."""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import msgspec

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.nodes.ship.key_formats import LONGEST_KEY_BYTES, key_by_name, key_in
from clustertool.nodes.ship.tracked import TrackedFiles
from clustertool.store.cluster_state import StateFolder
from clustertool.util.files import write_atomically

CHUNK_BYTES = 1 << 20
MAX_DATA_FILE_BYTES = 32 << 10  # a key file is smaller, and most of a data set's files are not
MAX_ARCHIVE_BYTES = 20 << 20
MAX_UNPACKED_BYTES = 50 << 20
MAX_LISTED = 8
SETTLED_S = 2  # a file that changes twice within its disk's clock tick keeps its times

_FIXTURES = re.compile(
    r"(^|/)(([\w.]+[-_])?(tests|testdata|fixtures)|test|testing|__(tests|fixtures)__"
    r"|test[-_](data|certs|keys|files|resources))/"
)
_TEST_SOURCE = re.compile(r"((^|/)(test_\w+|conftest)|[_.]test)\.(py|go|js|ts|rs|cc|cpp)$")
_ZIP = (".zip", ".whl", ".egg")
_TAR = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

Found = dict[str, str]  # what each file holds, by its path


def check_workdir(config: ClusterConfig, versions: Mapping[str, str]) -> None:
    """`versions` has something that changes with each file's content, by its path."""
    _check(config, Path(config.workdir), lambda path: path, versions, "name it in .gitignore")


def check_data(
    config: ClusterConfig, root: Path, seen_at: str, file: str, versions: Mapping[str, str]
) -> None:
    """`seen_at` is the path at which a trial sees `root`, or else its one `file`."""
    way_out = "change `data`"
    _check(config, root, lambda path: seen_at if file else f"{seen_at}/{path}", versions, way_out)


def check_folder(config: ClusterConfig, root: Path) -> None:
    """For `put`, which follows no link. A file that is put by its own name goes on purpose."""
    if config.capabilities.on_this_machine:
        return
    files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    paths = [str(f.relative_to(root)) for f in files if f.is_file() and not f.is_symlink()]
    if found := _less_fixtures(root, {p: what for p in paths if (what := _scan(root, p))}):
        raise _refusal(root, found, "Move it out, or to send it on purpose, put that file alone.")


def _check(
    config: ClusterConfig,
    root: Path,
    seen: Callable[[str], str],
    versions: Mapping[str, str],
    way_out: str,
) -> None:
    if config.capabilities.on_this_machine or not versions:  # nothing leaves this machine
        return
    name = hashlib.sha256(os.fsencode(f"{root}\0{seen('')}")).hexdigest()[:12]
    found = _scan_changed(root, versions, StateFolder.of(config.name).path / f"scanned-{name}")
    unmeant = {p: what for p, what in found.items() if not _is_listed(seen(p), config.ship_keys)}
    if unmeant := _less_fixtures(root, unmeant):
        listed = ", ".join(seen(path) for path in list(unmeant)[:MAX_LISTED])
        raise _refusal(
            root,
            unmeant,
            f"Move it out, or {way_out}. A program can get it through `secrets`.\n"
            f"To ship it on purpose, add to the cluster file: ship_keys: [{listed}]",
        )


def _is_listed(path: str, patterns: tuple[str, ...]) -> bool:
    return any(
        path == one or path.startswith(f"{one}/") or fnmatch.fnmatchcase(path, one)
        for one in patterns
    )


def _less_fixtures(root: Path, found: Found) -> Found:
    """By where a file really lies: `tests/key` may be a link to `~/.ssh/id_rsa`."""
    tracked, real_root = TrackedFiles(str(root)), os.path.realpath(root)

    def is_fixture(path: str) -> bool:
        real = os.path.realpath(root / path)
        place = os.path.relpath(real, real_root)
        if place.startswith("../"):  # what lies above the link says nothing, as in /home/test
            place = _common_end(place, path)
        # A `test_s3.py` that was never committed is likelier a quick try, with a real key.
        is_test = bool(_TEST_SOURCE.search(place)) and tracked.has(f"{root}/{path}")
        return is_test or bool(_FIXTURES.search(place))

    return {path: what for path, what in found.items() if not is_fixture(path)}


def _common_end(*paths: str) -> str:
    backwards = os.path.commonpath(["/".join(path.split("/")[::-1]) for path in paths])
    return "/".join(backwards.split("/")[::-1])


def _refusal(root: Path, found: Found, advice: str) -> InputError:
    lines = [f"{root / path} holds {what}." for path, what in found.items()]
    if len(lines) > MAX_LISTED:
        lines[MAX_LISTED:] = [f"So do {len(lines) - MAX_LISTED:,} more files."]
    return InputError("\n".join([*lines, f"Keys are not copied to other machines. {advice}"]))


def _scan_changed(root: Path, versions: Mapping[str, str], index: Path) -> Found:
    """The `index` has the version of each file that was read and held no key."""
    known: dict[str, str] = {}
    with contextlib.suppress(OSError, msgspec.DecodeError):
        known = msgspec.msgpack.decode(index.read_bytes(), type=dict[str, str])
    clean, found, settled = {}, {}, time.time() - SETTLED_S
    for path, version in versions.items():
        if known.get(path) == version:
            clean[path] = version
        elif what := _scan(root, path):
            found[path] = what
        else:
            with contextlib.suppress(OSError):
                if os.stat(f"{root}/{path}").st_ctime < settled:
                    clean[path] = version
    if clean != known:
        with contextlib.suppress(OSError):  # before the first launch there is no folder for it
            write_atomically(index, msgspec.msgpack.encode(clean))
    return found


def _scan(root: Path, path: str) -> str:
    try:
        with open(f"{root}/{path}", "rb") as file:
            if path.endswith(_ZIP + _TAR) and os.fstat(file.fileno()).st_size <= MAX_ARCHIVE_BYTES:
                with contextlib.suppress(Exception):  # each decompressor fails in its own way
                    return _scan_archive(path, file)
                file.seek(0)
            return _scan_file(path, file)
    except OSError:  # whatever ships it says that it cannot be read
        return ""


def _scan_file(path: str, file: IO[bytes]) -> str:
    """All of a text, and the start of anything else, such as a model."""
    chunk = file.read(CHUNK_BYTES)
    what = key_in(chunk) or key_by_name(path, chunk)
    while not what and len(chunk) >= CHUNK_BYTES and b"\0" not in chunk:
        chunk = chunk[-LONGEST_KEY_BYTES:] + file.read(CHUNK_BYTES)
        what = key_in(chunk)
    return what


def _scan_archive(path: str, file: IO[bytes]) -> str:
    room = MAX_UNPACKED_BYTES
    for name, size, member in _members(path, file):
        if (room := room - size) < 0:
            break
        if not _FIXTURES.search(name) and (what := _scan_file(name, member)):
            return f"{what}, in {name}"
    return ""


def _members(path: str, file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    import tarfile  # slow to import, and most workdirs have no archive
    import zipfile

    if path.endswith(_ZIP):
        with zipfile.ZipFile(file) as zipped:
            for info in zipped.infolist():
                yield info.filename, info.file_size, zipped.open(info)
        return
    with tarfile.open(fileobj=file, mode="r|*") as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, member.size, content
