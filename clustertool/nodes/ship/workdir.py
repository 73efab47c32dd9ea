"""Which files of a folder are shipped."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import InputError
from clustertool.model.text import size_text
from clustertool.nodes.ship.file_kinds import is_source
from clustertool.nodes.ship.git import top_of, tracked_in
from clustertool.nodes.ship.gitignore import Rules, matches, rules_above, rules_in
from clustertool.nodes.ship.key_check import check_workdir
from clustertool.nodes.ship.tracked import TrackedFiles
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.util.home import state_home

MAX_FILES = 200_000
NEVER_SHIPPED = {".git", "__pycache__", RESULTS_FOLDER}
# Such as `runs -> /scratch/runs` beside the rule `runs/`, which to git means only a real folder.
OPTIONAL_LINK = "optional link"
MAX_LISTED = 8


class Entry(Struct, frozen=True, gc=False):
    path: str
    kind: str  # file, link or folder; before it is in a snapshot, perhaps OPTIONAL_LINK
    version: str = ""  # a link's target; for a file, something that changes with its content
    size: int = 0
    executable: bool = False


def list_workdir(config: ClusterConfig) -> list[Entry]:
    root = Path(config.workdir)
    entries: list[Entry] = []
    walk = _Walk(root, _apart(config), (data.path for data in config.data))
    for entry in walk.entries(rules_above(root)):
        entries.append(entry)
        if len(entries) > MAX_FILES:
            raise _too_much(root, f"more than {MAX_FILES:,} files", entries)
    total = sum(entry.size for entry in entries)
    if total > config.max_workdir_mb * 1_000_000:
        limit = f"{size_text(total)}, over the {config.max_workdir_mb} MB of `max_workdir_mb`"
        raise _too_much(root, limit, entries)
    check_workdir(config, {entry.path: entry.version for entry in entries if entry.kind == "file"})
    return entries


def repositories_in(root: Path, entries: list[Entry]) -> list[str]:
    """The shipped folders that have a repository, each empty or with its last slash."""
    folders = (f"{entry.path}/" for entry in entries if entry.kind == "folder")
    inner = [folder for folder in folders if os.path.exists(f"{root}/{folder}.git")]
    return [""] * bool(top_of(root)) + inner


def unshipped_notice(config: ClusterConfig, entries: list[Entry]) -> list[str]:
    """A notice, if files that git tracks are not shipped."""
    root, shipped = Path(config.workdir), {entry.path for entry in entries}
    apart = tuple(f"{path}/" for path in _apart(config))
    tracked = (
        top + path for top in repositories_in(root, entries) for path in tracked_in(root / top)
    )
    left = [
        path
        for path in dict.fromkeys(tracked)
        if path not in shipped
        and NEVER_SHIPPED.isdisjoint(path.split("/"))
        and os.path.lexists(f"{root}/{path}")
        and not (config.data and f"{os.path.realpath(f'{root}/{path}')}/".startswith(apart))
    ]
    left.sort(key=lambda path: not is_source(path))  # which a trial is likeliest to miss
    if len(left) > MAX_LISTED:
        more = len(left) - MAX_LISTED
        left[MAX_LISTED:] = [f"and {more:,} more (git ls-files -ci --exclude-standard)"]
    listing = "".join(f"\n  {path}" for path in left)
    return [
        f"git tracks these files, but they are ignored, and are not shipped:{listing}\n"
        "If trials need one, list it under `data` in the cluster file."
    ] * bool(left)


def outside_links(entries: Iterable[Entry]) -> dict[str, str]:
    """Where each link leads that names a place which the nodes must have."""
    return {e.path: e.version for e in entries if e.kind == "link" and os.path.isabs(e.version)}


def list_data(source: Path) -> list[Entry]:
    """Everything, whatever .gitignore says. A single file is listed under its own name."""
    if source.is_file():
        return [_file_entry(source.name, source.stat())]
    return list(_Walk(source).entries(None))


def identity_of(status: os.stat_result) -> str:
    """How the version of a workdir's file begins."""
    return f"{status.st_dev}:{status.st_ino}:"


def file_version(status: os.stat_result) -> str:
    """It changes with the content, even where a copy keeps the size and the time."""
    return f"{identity_of(status)}{status.st_size}-{status.st_mtime_ns}:{status.st_ctime_ns}"


def changed_at_ns(file: Entry) -> int:
    """Of a workdir's file, as it was listed."""
    return int(file.version.rpartition(":")[2])


class _Walk:
    """Paths are strings here: with thousands of files, pathlib would take most of the time."""

    def __init__(
        self, root: Path, apart: set[str] | None = None, data_paths: Iterable[str] = ()
    ) -> None:
        self._root = os.path.join(root, "")
        self._real_root = os.path.realpath(root)
        self._apart = apart or set()
        self._data_paths = [os.path.realpath(root / path) for path in data_paths]

    def entries(self, rules: Rules | None) -> Iterator[Entry]:
        """`rules` is None for data, of which nothing is left out."""
        try:
            yield from self._entries_in(
                self._root, rules, (self._real_root,), TrackedFiles(self._root)
            )
        except OSError as error:
            raise InputError(
                f"{error.filename}: cannot be shipped: {error.strerror}. Name it in .gitignore."
            ) from None

    def _entries_in(
        self,
        folder: str,
        rules: Rules | None,
        above: tuple[str, ...],
        tracked: TrackedFiles,
        is_in_ignored: bool = False,
    ) -> Iterator[Entry]:
        """`above` are the real paths of this folder, last, and of those that led to it."""
        with os.scandir(folder) as listing:
            found = {item.name: item for item in listing}
        if rules is not None and ".gitignore" in found:
            rules = rules + rules_in(Path(folder), ".gitignore")
        if ".git" in found:
            tracked = TrackedFiles(folder)
        real_folder, start = os.path.join(above[-1], ""), len(self._root)
        for base_name in sorted(found):
            item, is_link = found[base_name], found[base_name].is_symlink()
            real = os.path.realpath(item.path) if is_link else real_folder + base_name
            is_folder = os.path.isdir(item.path) if is_link else item.is_dir()
            kind, is_ignored = "link", False
            if rules is not None:
                if real in self._apart or item.name in NEVER_SHIPPED:
                    continue
                is_ignored = is_in_ignored or matches(item.path, is_folder, rules)
                if is_ignored and is_link:
                    is_wanted = not (is_in_ignored or matches(item.path, False, rules))
                    kind = self._ignored_link(item.path, real, above, is_wanted, tracked)
                if not kind or (is_ignored and not is_link and not _is_needed(item, tracked)):
                    continue
                if is_folder and _is_local_folder(item):
                    continue
            name = item.path[start:]
            if not name.isprintable() and any("\udc80" <= letter <= "\udcff" for letter in name):
                raise InputError(f"{name!r}: its name is not UTF-8. Rename it, or ignore it.")
            if is_link and (target := self._kept_target(item.path, real, rules is None, above)):
                yield Entry(name, kind, target)
            elif is_folder:
                yield Entry(name, "folder")
                yield from self._entries_in(item.path, rules, (*above, real), tracked, is_ignored)
            elif item.is_file():
                yield _file_entry(name, item.stat())

    def _ignored_link(
        self, link: str, real: str, above: tuple[str, ...], is_wanted: bool, tracked: TrackedFiles
    ) -> str:
        """Its kind, or nothing if it stays home. `is_wanted` if git would not ignore it."""
        target = self._kept_target(link, real, False, above)
        if not os.path.isabs(target):
            return "link" * bool(target and tracked.has(link))
        holds_data = any(path.startswith(f"{real}/") for path in self._data_paths)
        return OPTIONAL_LINK * (not holds_data and (is_wanted or tracked.has(link)))

    def _kept_target(self, link: str, real: str, is_data: bool, above: tuple[str, ...]) -> str:
        """Empty for a link that is followed."""
        if all(Path(path).is_relative_to(self._real_root) for path in (real, above[-1])):
            return os.path.relpath(real, above[-1])
        # `data -> /mnt/data` names a place that the nodes have too; `../lib` is more code.
        target = os.readlink(link)
        names_a_place = not is_data and os.path.isabs(target) and os.path.isdir(real)
        return target if names_a_place or not Path(real).exists() or real in above else ""


def _apart(config: ClusterConfig) -> set[str]:
    apart = {Path(config.workdir, data.path) for data in config.data} | {state_home()}
    apart |= {Path(data.source) for data in config.data if data.is_here}
    if config.shared and config.capabilities.on_this_machine:
        apart.add(Path(config.shared))
    return {os.path.realpath(path) for path in apart}


def _is_needed(item: os.DirEntry[str], tracked: TrackedFiles) -> bool:
    """Although it is ignored."""
    is_file = item.is_file()
    return tracked.has(item.path) and (tracked.is_shipped(item.path) if is_file else item.is_dir())


def _is_local_folder(item: os.DirEntry[str]) -> bool:
    """An environment works only where it was made, and a fetched trial is our own output."""
    is_trial = re.fullmatch("[0-9a-f]{12}(@.+)?", item.name)
    signs = ("params.json",) if is_trial else ("pyvenv.cfg", "conda-meta")
    return any(os.path.exists(f"{item.path}/{sign}") for sign in signs)


def _file_entry(name: str, status: os.stat_result) -> Entry:
    return Entry(name, "file", file_version(status), status.st_size, bool(status.st_mode & 0o100))


def _too_much(root: Path, what: str, entries: list[Entry]) -> InputError:
    folders = collections.Counter[str]()
    for entry in entries:
        if "/" in entry.path:
            folders[entry.path.partition("/")[0] + "/"] += entry.size
    files = collections.Counter({entry.path: entry.size for entry in entries})
    largest = sorted(folders.most_common(3) + files.most_common(5), key=lambda pair: -pair[1])
    largest = [(path, size) for path, size in largest if size * 100 >= largest[0][1]]
    listing = "".join(f"\n  {size_text(size):>9}  {path}" for path, size in largest)
    return InputError(
        f"{root} would ship {what}. The largest:{listing}\n"
        "Name them in .gitignore, or list them under `data:` in the cluster file."
    )
