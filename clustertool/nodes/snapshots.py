"""Frozen copies of the workdir on this machine, so that later edits reach no queued trial."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.document import lists_named_in
from clustertool.config.text import read_text
from clustertool.errors import InputError
from clustertool.nodes.workdir import Entry, changed_at_ns, identity_of
from clustertool.state import write_whole
from clustertool.sweep.model import Code

SETTLED_NS = 2 * 10**9  # a file that changes twice within its disk's clock tick keeps its times
SMALL_BYTES = 1 << 20

_NOT_CODE = (".ipynb", ".log", ".out", ".swp", "~", ".DS_Store")
_HOST_FILES = ("hosts", "hosts_alias", "hosts_address", "hostfile")
_YAML = (".yaml", ".yml")
_RESULTS = (b"trial,state,attempts,node,", b'[\n  {\n    "trial": ', b"#    trial    ")
_OUR_FILES = [
    (r"^command\s*:", r"^(parameters|trials|metric)\s*:"),
    (r"^name\s*:", r"^provider\s*:\s*['\"]?(local|ssh|aws|slurm)\b"),
]


class Snapshot(msgspec.Struct, frozen=True):
    entries: list[Entry]
    code: dict[str, str]  # the versions of the files that count as code


class _Frozen(msgspec.Struct, array_like=True, frozen=True, gc=False):
    listed: str  # the version that the workdir's file had
    blob: str
    size: int
    is_table: bool  # of results, which we wrote


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blobs = folder / "blobs"

    def take(self, config: ClusterConfig, listed: list[Entry], *apart: str | Path | None) -> Code:
        """`apart` are the sweep's own files, which are shipped but are no part of the code."""
        self._blobs.mkdir(parents=True, exist_ok=True)
        root = Path(config.workdir)
        frozen = self._freeze_all(root, [entry for entry in listed if entry.kind == "file"])
        named = {Path(file).absolute() for file in (config.file, *apart) if file}
        ours = {path: root / path for path, copy in frozen.items() if self._is_ours(path, copy)}
        lists = [found for file in {*named, *ours.values()} for found in lists_named_in(file)]
        named = {path.resolve() for path in (*named, *lists)}  # a row or a host more is no new code
        names = {path.name for path in named}  # since a path is slow to resolve
        outputs = _our_outputs()
        entries, code = [], {}
        for entry in listed:
            is_code = entry.kind != "folder" and _may_be_code(entry.path)
            if entry.kind == "file":
                copy = frozen[entry.path]
                is_code = is_code and not (copy.is_table or entry.version.startswith(outputs))
                entry = Entry(entry.path, "file", copy.blob, copy.size, entry.executable)
                is_code = is_code and entry.path not in ours
                if entry.path.rpartition("/")[2] in names or entry.path.endswith(_YAML):
                    is_code = is_code and (root / entry.path).resolve() not in named
            entries.append(entry)
            if is_code:
                code[entry.path] = f"{entry.version}{'x' * entry.executable}"
        encoded = msgspec.json.encode(Snapshot(entries, code))
        taken = Code(digest(encoded), digest(code))
        if not self._listing(taken).exists():
            write_whole(self._listing(taken), encoded)
        return taken

    def read(self, code: Code) -> Snapshot:
        return msgspec.json.decode(self._listing(code).read_bytes(), type=Snapshot)

    def has(self, code: Code) -> bool:
        return self._listing(code).exists()

    def is_whole(self, code: Code) -> bool:
        """One that was taken on another machine is here only as a listing, if at all."""
        return self.has(code) and all(path.exists() for path in self._paths(code))

    def add_listing(self, code: Code, encoded: bytes) -> None:
        write_whole(self._listing(code), encoded)

    def files(self, codes: Iterable[Code]) -> list[Entry]:
        """What another folder needs in order to hold these snapshots too; listings last."""
        paths = dict.fromkeys(path for code in codes for path in self._paths(code))
        return [
            Entry(str(p.relative_to(self._folder)), "file", p.name, p.stat().st_size) for p in paths
        ]

    def content(self, entry: Entry) -> Path:
        return self._blobs / entry.version

    def differences(self, old: Code, new: Code) -> list[str]:
        if not self.has(old):
            return ["its code, which is not on this machine to compare, was changed"]
        before, after = self.read(old).code, self.read(new).code
        verbs = {(False, True): "added", (True, False): "removed", (True, True): "changed"}
        return [
            f"{path} was {verbs[path in before, path in after]}"
            for path in sorted(before.keys() | after.keys())
            if before.get(path) != after.get(path)
        ]

    def keep_only(self, codes: Iterable[Code]) -> None:
        wanted = {path for code in set(codes) if self.has(code) for path in self._paths(code)}
        for path in {*self._folder.glob("*.json"), *self._blobs.glob("*")} - wanted:
            path.unlink()

    def _paths(self, code: Code) -> list[Path]:
        files = (entry for entry in self.read(code).entries if entry.kind == "file")
        return [*map(self.content, files), self._listing(code)]

    def _listing(self, code: Code) -> Path:
        return self._folder / f"{code.snapshot}.json"

    def _freeze_all(self, root: Path, files: list[Entry]) -> dict[str, _Frozen]:
        """By path. A file that has not changed since the last time is not read."""
        index, known = self._folder / "index", {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            known = msgspec.msgpack.decode(index.read_bytes(), type=dict[str, _Frozen])
        blobs, frozen, fresh = set(os.listdir(self._blobs)), {}, set()
        settled_ns = time.time_ns() - SETTLED_NS
        for file in files:
            copy = known.get(file.path)
            if not (copy and copy.listed == file.version and copy.blob in blobs):
                copy = self._freeze(f"{root}/{file.path}", file.version, blobs)
                if changed_at_ns(file) > settled_ns:
                    fresh.add(file.path)
            frozen[file.path] = copy
        settled = {path: copy for path, copy in frozen.items() if path not in fresh}
        if settled != known:
            write_whole(index, msgspec.msgpack.encode(settled))
        return frozen

    def _freeze(self, path: str, listed: str, blobs: set[str]) -> _Frozen:
        draft = f"{self._blobs}/draft"
        try:
            with open(path, "rb") as file:
                head = file.read(SMALL_BYTES)
            if len(head) < SMALL_BYTES:
                name, size = hashlib.sha256(head).hexdigest(), len(head)
                if name not in blobs:
                    with open(draft, "wb") as copy:
                        copy.write(head)
                    os.replace(draft, f"{self._blobs}/{name}")
            else:
                if (name := _file_digest(path)) not in blobs:
                    # Named for what was copied, in case the file is being written to.
                    name = _file_digest(shutil.copyfile(path, draft))
                    os.replace(draft, f"{self._blobs}/{name}")
                size = os.path.getsize(f"{self._blobs}/{name}")
        except (PermissionError, FileNotFoundError) as error:
            raise InputError(
                f"{path}: cannot be shipped: {error.strerror}. Name it in .gitignore."
            ) from None
        blobs.add(name)
        return _Frozen(listed, name, size, head.startswith(_RESULTS))

    def _is_ours(self, path: str, copy: _Frozen) -> bool:
        """A cluster file, a sweep file, or what `get-hosts` wrote."""
        if not path.endswith(_YAML):
            return path.rpartition("/")[2] in _HOST_FILES
        try:
            text = read_text(self._blobs / copy.blob)
        except InputError:
            return False
        return any(all(re.search(key, text, re.M | re.I) for key in keys) for keys in _OUR_FILES)


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:12]


def _may_be_code(path: str) -> bool:
    return not (path.endswith(_NOT_CODE) or ".ipynb_checkpoints/" in path)


def _our_outputs() -> tuple[str, ...]:
    """As in `fab run-grid-search > notes.txt`."""
    identities = []
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            identities.append(identity_of(os.fstat(stream)))
    return tuple(identities)


def _file_digest(path: str) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()
