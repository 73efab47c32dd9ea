"""The checkpoints in one trial's folder: finding and judging them.

kept/STAMP/PATH   a verified copy of one that the script overwrites in place
kept/saves.json   which files are saved together, and the last whole saves: see tracking.py
.rested.json      stamps of those that were seen finished, where the format cannot tell
"""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import Iterator

from ..files import read_bytes, read_json, write_json
from ..metrics.files import metric_file_kind
from ..trial_folder.contents import KEPT, RESTED, borrowed_rows
from ..trial_folder.own_links import own_links
from . import layouts, pointers
from .copies import Copy, copy_together
from .integrity import has_optimizer, is_from_torch, is_whole
from .layouts import Checkpoint
from .pointers import Pointer

SET_ASIDE = "set-aside"
GLANCES = 4
MAX_RESTED = 200
MAX_ATTACHED = 1000
MAX_ITEMS = 8  # of a numbered folder, to look for Orbax in
_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


class CheckpointDirectory:
    def __init__(self, root: Path, pattern: str = "") -> None:
        self.root = root
        self.pattern = pattern
        self.links: list[Path] = []  # the script's own, as of the last scan
        self.pointers: list[Pointer] = []  # likewise
        self.notes_on_the_best: list[str] = []  # likewise: files such as best.json
        # Files that no script resumes from, but that may be saved with one: state.json, a shard.
        self.attachments: list[list[Checkpoint]] = []
        self.attached: set[str] = set()
        self.environments: set[str] = set()  # folders that hold a Python of their own
        self._own_links: dict[str, str] = {}
        self._may_be_attached: dict[str, bool | None] = {}
        self._may_point: list[str] = []
        self._heads: dict[str, str] = {}  # their stamps, by path
        self.metric_files: set[str] = set()  # files of metrics, as far as scans have met them
        self._rested: list[str] = read_json(f"{root}/{RESTED}") or []
        self._borrowed = {tuple(row) for row in borrowed_rows(root)}
        self.metric_files.update(row[0] for row in self._borrowed if metric_file_kind(row[0]))
        self._from_torch: dict[str, bool] = {}
        self._has_optimizer: dict[str, bool] = {}

    def scan(self) -> list[list[Checkpoint]]:
        """The families, each with its newest member first."""
        self.links, self._may_be_attached, self._may_point = [], {}, []
        self._own_links, self.notes_on_the_best = own_links(self.root), []
        found = list(self._search(""))
        read = filter(None, map(self._read_pointer, self._may_point))
        self.pointers = [one for one in read if any(one.follows(c.path) for c in found)]
        pointing = {pointer.path for pointer in self.pointers}
        found = [checkpoint for checkpoint in found if checkpoint.path not in pointing]
        self.attachments = layouts.families(self._attached_to(found, pointing))
        self.attached = {member.path for family in self.attachments for member in family}
        return layouts.families(found)

    def scan_one_moment(self) -> tuple[list[list[Checkpoint]], bool]:
        """Also whether these were all the newest at one time: a program saves on during a scan."""
        for _ in range(2):
            families, before = self.scan(), self._heads
            if self._are_heads_as_before(families):
                return families, True
        is_in_place = self._heads.keys() == before.keys()
        return (is_in_place and self.glance(families)) or (families, False)

    def glance(
        self, families: list[list[Checkpoint]]
    ) -> tuple[list[list[Checkpoint]], bool] | None:
        """The same without a search, which is only for files that are all saved over."""
        if not all(map(layouts.may_be_overwritten, families + self.attachments)):
            return None
        with contextlib.suppress(FileNotFoundError):
            for _ in range(GLANCES):
                families, self.attachments = (
                    [[self.describe(family[0].path), *family[1:]] for family in some]
                    for some in (families, self.attachments)
                )
                if self._are_heads_as_before(families):
                    return families, True
        return None

    def _are_heads_as_before(self, families: list[list[Checkpoint]]) -> bool:
        before = self._heads
        self._heads = {family[0].path: family[0].stamp for family in families + self.attachments}
        return self._heads == before or len(self._heads) < 2

    def top_folders(self) -> list[str]:
        """Where a search begins, and the trial's own folders behind links."""
        names = [e.name for e in _entries(str(self.root)) if e.is_dir(follow_symlinks=False)]
        return [name for name in names if name not in (KEPT, SET_ASIDE)] + [*own_links(self.root)]

    def kept(self) -> list[tuple[CheckpointDirectory, Checkpoint]]:
        """The copies, the newest first, each with the folder that stands for the trial's."""
        found = []
        for folder in (self.root / KEPT).glob("[0-9a-f]*"):
            directory = CheckpointDirectory(folder, self.pattern)
            copies = [c for family in directory.scan() for c in family]
            if not copies:  # an attachment lies alone there, with no checkpoint to be found by
                directory.attached = set(directory._may_be_attached)
                with contextlib.suppress(FileNotFoundError):
                    copies = [directory.describe(path) for path in directory.attached]
            found += [(directory, copy) for copy in copies]
        whole = [(directory, c) for directory, c in found if c.stamp == directory.root.name]
        return sorted(whole, key=lambda pair: -pair[1].saved_at)

    def is_complete(
        self, checkpoint: Checkpoint, family: list[Checkpoint], deep: bool = False
    ) -> bool:
        verdict = is_whole(self.root, checkpoint, deep)
        place = family.index(checkpoint)
        # A folder that is saved over can hold whole files of two different saves.
        is_mixable = checkpoint.is_folder and layouts.may_be_overwritten(family)
        is_marked = bool(verdict) and not is_mixable
        # Other ranks' files, and Accelerate's custom ones, come after the one that marks its end.
        if verdict is False or (is_marked and not layouts.has_fewer_files(*family[place:][:2])):
            return is_marked
        is_over = (
            checkpoint.stamp in self._rested
            or any(p.names(checkpoint) and p.saved_at >= checkpoint.saved_at for p in self.pointers)
            or any(later.saved_at >= checkpoint.saved_at for later in family[:place])
        )
        return is_over and (is_marked or not self.lacks_files(checkpoint, family))

    def lacks_files(self, checkpoint: Checkpoint, family: list[Checkpoint]) -> bool:
        """A folder with no mark of its own must hold what the one before it holds."""
        earlier = family[family.index(checkpoint) + 1 :][:1] if checkpoint.is_folder else []
        shapes = [{layouts.family_of(name) for name in c.names} for c in [checkpoint, *earlier]]
        return len(shapes) == 2 and shapes[0] < shapes[1]

    def mark_rested(self, checkpoint: Checkpoint) -> None:
        if checkpoint.stamp not in self._rested:
            self._rested = [*self._rested[-MAX_RESTED:], checkpoint.stamp]
            write_json(self.root / RESTED, self._rested)

    def resume_priority(self, checkpoint: Checkpoint) -> tuple[int, float]:
        if self.pattern:
            return 0, checkpoint.saved_at
        return layouts.resume_priority(checkpoint, self.has_optimizer(checkpoint))

    def standing_in_a_save(self, checkpoint: Checkpoint) -> tuple[int, int, float]:
        """The order in which its files were written says nothing."""
        tier, saved_at = self.resume_priority(checkpoint)
        return tier, layouts.model_score(checkpoint.path), saved_at

    def has_optimizer(self, checkpoint: Checkpoint) -> bool:
        stamp = checkpoint.stamp
        if stamp not in self._has_optimizer:
            self._has_optimizer[stamp] = has_optimizer(self.root, checkpoint)
        return self._has_optimizer[stamp]

    def is_unchanged(self, checkpoint: Checkpoint) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.describe(checkpoint.path).stamp == checkpoint.stamp
        return False

    def copy(self, checkpoint: Checkpoint, target: Path) -> bool:
        """All or nothing. False if its writer changed or removed it meanwhile."""
        return copy_together([Copy(self, checkpoint, target)])

    def _search(self, folder: str) -> Iterator[Checkpoint]:
        entries = _entries(f"{self.root}/{folder}")
        if folder != "work" and any(entry.name in _ENVIRONMENT for entry in entries):
            self.environments.add(folder)
            return
        prefixes = layouts.prefixes_in(entry.name for entry in entries if not entry.is_symlink())
        yield from self._as_prefixes(folder, prefixes)
        taken = {prefix + ending for prefix, endings in prefixes.items() for ending in endings}
        for entry in (entry for entry in entries if entry.name not in taken):
            path = f"{folder}/{entry.name}" if folder else entry.name
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if path in self._own_links:  # the link stays where it is, so it is no checkpoint
                    is_searched = self.pattern or layouts.is_searched(entry.name)
                    yield from self._search(path) if is_searched else ()
                elif entry.is_symlink():
                    self.links.append(Path(entry.path))
                elif not entry.is_dir():
                    yield from self._as_file(path) if folder else ()
                elif path in (KEPT, SET_ASIDE) or self._is_draft(entry.name):
                    continue
                elif self._is_folder_of_one(path, entry.name):
                    yield from self._unless_borrowed(self.describe(path))
                elif self.pattern or layouts.is_searched(entry.name):
                    yield from self._search(path)

    def _is_draft(self, name: str) -> bool:
        if self.pattern:
            return name.startswith(".") or name.endswith(".tmp") or layouts.is_librarys_draft(name)
        return layouts.is_draft(name)

    def _is_folder_of_one(self, path: str, name: str) -> bool:
        if self.pattern:
            is_ours = path in ("work", layouts.CHECKPOINT_DIR) and self.pattern != path
            if is_ours or not layouts.matches(path, self.pattern):
                return False
            inner = (f"{path}/{name}" for name in os.listdir(f"{self.root}/{path}"))
            return not any(
                layouts.matches(p, self.pattern) and layouts.position_of(p.rpartition("/")[2])
                for p in inner
            )
        top = f"{self.root}/{path}"
        contents = os.listdir(top)
        items = contents[:MAX_ITEMS] if name.isdecimal() else []
        marks = (f"{item}/{mark}" for item in items for mark in ("checkpoint", "_METADATA"))
        is_orbaxs = layouts.is_older_orbaxs(
            name, (m for m in marks if os.path.exists(f"{top}/{m}"))
        )
        return is_orbaxs or layouts.is_checkpoint_folder(name, contents)

    def _as_prefixes(self, folder: str, prefixes: dict[str, list[str]]) -> Iterator[Checkpoint]:
        for name, endings in prefixes.items():
            path = f"{folder}/{name}"
            if self.pattern:
                is_one = any(layouts.matches(path + end, self.pattern) for end in ["", *endings])
            else:
                is_one = not path.endswith("/variables/variables")  # an exported SavedModel
            if folder and is_one and not self._is_draft(name):
                with contextlib.suppress(FileNotFoundError):
                    yield from self._unless_borrowed(self._describe_prefix(path, endings))

    def _attached_to(self, found: list[Checkpoint], pointing: set[str]) -> Iterator[Checkpoint]:
        folders = {os.path.dirname(checkpoint.path) for checkpoint in found}
        taken = pointing | {checkpoint.path for checkpoint in found}
        paths = [
            path
            for path, is_sure in (self._may_be_attached.items() if found else ())
            if (is_sure or os.path.dirname(path) in folders) and path not in taken
        ]
        for path in paths if len(paths) <= MAX_ATTACHED else ():  # so many are a data set
            with contextlib.suppress(FileNotFoundError):
                if (self.root / path).is_file():
                    yield from self._unless_borrowed(self.describe(path))

    def _read_pointer(self, path: str) -> Pointer | None:
        with contextlib.suppress(OSError, UnicodeDecodeError):
            if (self.root / path).is_file():
                for file in self._unless_borrowed(self.describe(path)):
                    if file.size <= pointers.MAX_BYTES:
                        text = read_bytes(self.root / path).decode().strip("\0")
                        return Pointer(path, text, file.saved_at)
        return None

    def _as_file(self, path: str) -> Iterator[Checkpoint]:
        if metric_file_kind(path):
            self.metric_files.add(path)
        if pointers.may_be_pointer(path):
            self._may_point.append(path)
        if layouts.may_be_a_note_on_the_best(path):
            self.notes_on_the_best.append(path)
        is_attached = layouts.may_be_attached(path)
        if is_attached is not False and all(map(layouts.is_searched, path.split("/")[:-1])):
            self._may_be_attached[path] = is_attached
        if self.pattern:
            is_draft = self._is_draft(path.rpartition("/")[2])
            verdict: bool | None = layouts.matches(path, self.pattern) and not is_draft
        else:
            verdict = layouts.is_checkpoint_file(path)
        if verdict is None:
            verdict = self._from_torch.get(path)
        if verdict is False or not (self.root / path).is_file():
            return
        for checkpoint in self._unless_borrowed(self.describe(path)):
            if verdict is None and checkpoint.size:
                verdict = self._from_torch[path] = is_from_torch(self.root / path)
            if verdict:
                yield checkpoint

    def _unless_borrowed(self, checkpoint: Checkpoint) -> list[Checkpoint]:
        """What came with the code, such as last week's model.pt, is not this trial's."""
        rows = {
            (checkpoint.path + "/" * checkpoint.is_folder + name, "file", size, changed)
            for name, size, changed in checkpoint.files
        }
        is_borrowed = rows <= self._borrowed and (
            bool(rows) or (checkpoint.path, "folder", 0, 0) in self._borrowed
        )
        return [] if is_borrowed else [checkpoint]

    def describe(self, path: str) -> Checkpoint:
        top = self.root / path
        if not os.path.lexists(top) and (endings := endings_of(top)):
            return self._describe_prefix(path, endings)
        status = top.lstat()
        if not stat.S_ISDIR(status.st_mode):
            file = ("", status.st_size, status.st_mtime_ns)
            return Checkpoint(path, False, (file,), status.st_ino)
        files = []
        for folder, _, names in os.walk(top):
            for inner in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    facts = inner.stat()
                    if metric_file_kind(inner.name):
                        self.metric_files.add(str(inner.relative_to(self.root)))
                    files.append((str(inner.relative_to(top)), facts.st_size, facts.st_mtime_ns))
        return Checkpoint(path, True, tuple(sorted(files)))

    def _describe_prefix(self, path: str, endings: list[str]) -> Checkpoint:
        facts = {ending: os.stat(f"{self.root}/{path}{ending}") for ending in sorted(endings)}
        return Checkpoint(
            path, False, tuple((e, f.st_size, f.st_mtime_ns) for e, f in facts.items())
        )


def endings_of(prefix: Path) -> list[str]:
    """Those of TensorFlow's files, if it is the prefix of such a checkpoint."""
    names = (entry.name for entry in _entries(str(prefix.parent)))
    return layouts.prefixes_in(n for n in names if n.startswith(prefix.name)).get(prefix.name, [])


def exists(checkpoint: Path) -> bool:
    return checkpoint.exists() or bool(endings_of(checkpoint))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
