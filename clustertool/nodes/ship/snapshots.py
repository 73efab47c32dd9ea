"""Frozen copies of the workdir on this machine, so that later edits reach no queued trial."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.document import lists_named_in
from clustertool.config.notify import file_without_addresses
from clustertool.config.providers import provider_names
from clustertool.config.text import read_text
from clustertool.errors import InputError
from clustertool.model.sweep_versions import VERBS
from clustertool.model.sweeps import Code
from clustertool.nodes.ship.blobs import Blobs, FrozenFile
from clustertool.nodes.ship.code_files import is_aside, may_be_code, notebook_version, used_of
from clustertool.nodes.ship.repositories import descriptions
from clustertool.nodes.ship.workdir import OPTIONAL_LINK, Entry, identity_of
from clustertool.util.files import write_atomically

MAX_SEARCHED_BYTES = 1 << 20  # a larger file, unless it is a notebook, is data and names nothing
NAME_DIGITS = 32  # a listing is checked against its name, so no other may be found that fits

_HOST_FILES = ("hosts", "hosts_alias", "hosts_address", "hostfile")
_YAML = (".yaml", ".yml")
_YAML_OR_COPY = re.compile(r"\.ya?ml\b[^/]*$")  # such as cluster.yaml~ or cluster.yaml.bak
_YAML_SWAP = re.compile(r"\.ya?ml\.sw[a-p]$")  # Vim's, while the file is open
_OUR_FILES = [
    (r"^command\s*:", r"^(parameters|trials|metric)\s*:"),
    (r"^name\s*:", rf"""^provider\s*:\s*['"]?({"|".join(provider_names())})\b"""),
]


class Snapshot(msgspec.Struct, frozen=True):
    entries: list[Entry]
    code: dict[str, str]  # the versions of the files that count as code
    optional_links: dict[str, str] = {}  # their targets; a node that lacks one does without


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blobs = Blobs(folder / "blobs")

    def take(
        self,
        config: ClusterConfig,
        listed: list[Entry],
        *apart: str | Path | None,
        command: str = "",
    ) -> Code:
        """`apart` are the sweep's own files, which are shipped but are no part of the code.

        `command` is all that the sweep says to its program, which may name a notebook.
        """
        root = Path(config.workdir)
        files = [entry for entry in listed if entry.kind == "file"]
        cluster_file = _identities([config.file] if config.file else [])

        def without_secrets(file: Entry, content: bytes) -> bytes:
            if _YAML_SWAP.search(file.path) and b"notify" in content:
                return b""
            may_be_ours = _YAML_OR_COPY.search(file.path) or file.version.startswith(cluster_file)
            return file_without_addresses(content) if may_be_ours else content

        frozen = self._blobs.freeze(root, files, self._folder / "index", edit=without_secrets)
        named = {Path(file).absolute() for file in (config.file, *apart) if file}
        ours = {path: root / path for path, copy in frozen.items() if self._is_ours(path, copy)}
        lists = [found for file in {*named, *ours.values()} for found in lists_named_in(file)]
        named = {path.resolve() for path in (*named, *lists)}  # a row or a host more is no new code
        names = {path.name for path in named}  # since a path is slow to resolve
        outputs = _our_outputs()
        entries, code, aside = [], {}, {}
        for entry in listed:
            is_code = entry.kind != "folder" and may_be_code(entry.path)
            if entry.kind == "file":
                copy = frozen[entry.path]
                is_code = is_code and not (copy.is_table or entry.version.startswith(outputs))
                entry = Entry(entry.path, "file", copy.blob, copy.size, entry.executable)
                is_code = is_code and entry.path not in ours
                if entry.path.rpartition("/")[2] in names or entry.path.endswith(_YAML):
                    is_code = is_code and (root / entry.path).resolve() not in named
            entries.append(entry)
            if is_code and entry.kind == "file" and is_aside(entry.path):
                aside[entry.path] = entry
            elif is_code:
                code[entry.path] = f"{entry.version}{'x' * entry.executable}"
        if aside and command:
            used = self._used(aside, [entry for entry in entries if entry.path in code], command)
            code |= dict(sorted(used.items()))
        optional = {entry.path: entry.version for entry in entries if entry.kind == OPTIONAL_LINK}
        entries = [entry for entry in entries if entry.path not in optional]
        for path, content in descriptions(root, listed).items():
            entries.append(Entry(path, "file", self._blobs.add(content), len(content)))
        encoded = msgspec.json.encode(Snapshot(entries, code, optional))
        taken = Code(digest(encoded, NAME_DIGITS), digest(code))
        if not self._listing(taken).exists():
            write_atomically(self._listing(taken), encoded)
        return taken

    def read(self, code: Code) -> Snapshot:
        return msgspec.json.decode(self._listing(code).read_bytes(), type=Snapshot)

    def has(self, code: Code) -> bool:
        return self._listing(code).exists()

    def is_whole(self, code: Code) -> bool:
        """One that was taken on another machine is here only as a listing, if at all."""
        return self.has(code) and all(path.exists() for path in self._paths(code))

    def add_listing(self, code: Code, encoded: bytes) -> None:
        write_atomically(self._listing(code), encoded)

    def files(self, codes: Iterable[Code]) -> list[Entry]:
        """What another folder needs in order to hold these snapshots too; listings last."""
        paths = dict.fromkeys(path for code in codes for path in self._paths(code))
        return [
            Entry(str(p.relative_to(self._folder)), "file", p.name, p.stat().st_size) for p in paths
        ]

    def content(self, entry: Entry) -> Path:
        return self._blobs.path(entry.version)

    def differences(self, old: Code, new: Code) -> list[str]:
        """In the files that count as code for `new`, or did for `old` and are no mere notes."""
        if not self.has(old):
            return ["its code, which is not on this machine to compare, was changed"]
        before, after = self.read(old), self.read(new)
        had, has = (
            {**{entry.path: entry for entry in one.entries}, **one.optional_links}
            for one in (before, after)
        )
        paths = after.code.keys() | {path for path in before.code if not is_aside(path)}
        return [
            f"{path} was {VERBS[path in had, path in has]}"
            for path in sorted(paths)
            if before.code.get(path) != after.code.get(path) and had.get(path) != has.get(path)
        ]

    def keep_only(self, codes: Iterable[Code]) -> None:
        wanted = {path for code in set(codes) if self.has(code) for path in self._paths(code)}
        for path in set(self._folder.glob("*.json")) - wanted:
            path.unlink()
        self._blobs.keep_only({path.name for path in wanted})

    def _paths(self, code: Code) -> list[Path]:
        files = (entry for entry in self.read(code).entries if entry.kind == "file")
        return [*map(self.content, files), self._listing(code)]

    def _listing(self, code: Code) -> Path:
        return self._folder / f"{code.snapshot}.json"

    def _used(self, aside: dict[str, Entry], code: list[Entry], command: str) -> dict[str, str]:
        """The versions of those notes and notebooks that count as code."""
        files = {e.path: e for e in code if e.kind == "file" and e.size <= MAX_SEARCHED_BYTES}

        def read(path: str) -> str:
            return self.content(aside.get(path) or files[path]).read_text("utf-8", "replace")

        return {
            path: (path.endswith(".ipynb") and notebook_version(read(path))) or aside[path].version
            for path in used_of(aside, command, files, read)
        }

    def _is_ours(self, path: str, copy: FrozenFile) -> bool:
        """A cluster file, a sweep file, or what `get-hosts` wrote."""
        if not path.endswith(_YAML):
            return path.rpartition("/")[2] in _HOST_FILES
        try:
            text = read_text(self._blobs.path(copy.blob))
        except InputError:
            return False
        return any(all(re.search(key, text, re.M | re.I) for key in keys) for keys in _OUR_FILES)


def digest(value: object, digits: int = 12) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:digits]


def _our_outputs() -> tuple[str, ...]:
    """As in `fab run-grid-search > notes.txt`."""
    return _identities((1, 2))


def _identities(files: Iterable[str | int]) -> tuple[str, ...]:
    identities = []
    for file in files:
        with contextlib.suppress(OSError):
            identities.append(identity_of(os.stat(file)))
    return tuple(identities)
