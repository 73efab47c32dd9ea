"""The checkpoints in one trial's folder: finding, judging, copying and removing them.

kept/STAMP/PATH   a verified copy of one that the script overwrites in place
.rested.json      stamps of those that were seen finished, where the format cannot tell
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import Iterator

from ..files import read_json, try_link, write_json
from ..logbooks import is_logbook
from ..workspace import KEPT, RESTED, borrowed_rows
from . import layouts
from .integrity import has_optimizer, is_from_torch, is_whole
from .layouts import Checkpoint

SET_ASIDE = "set-aside"
MAX_RESTED = 200


class Shelf:
    def __init__(self, root: Path, pattern: str = "") -> None:
        self.root = root
        self.pattern = pattern
        self.links: list[Path] = []  # the script's own, as of the last scan
        self.logbooks: set[str] = set()  # files of metrics, as far as scans have met them
        self._rested: list[str] = read_json(f"{root}/{RESTED}") or []
        self._borrowed = {tuple(row) for row in borrowed_rows(root)}
        self.logbooks.update(row[0] for row in self._borrowed if is_logbook(row[0]))
        self._from_torch: dict[str, bool] = {}
        self._has_optimizer: dict[str, bool] = {}

    def scan(self) -> list[list[Checkpoint]]:
        """The families, each with its newest member first."""
        self.links = []
        return layouts.families(self._search(""))

    def kept(self) -> list[tuple[Shelf, Checkpoint]]:
        """The copies, the newest first, each with the folder that stands for the trial's."""
        found = []
        for folder in (self.root / KEPT).glob("[0-9a-f]*"):
            shelf = Shelf(folder, self.pattern)
            found += [(shelf, c) for family in shelf.scan() for c in family]
        whole = [(shelf, c) for shelf, c in found if c.stamp == shelf.root.name]
        return sorted(whole, key=lambda pair: -pair[1].saved_at)

    def is_complete(
        self, checkpoint: Checkpoint, family: list[Checkpoint], deep: bool = False
    ) -> bool:
        verdict = is_whole(self.root, checkpoint, deep)
        place = family.index(checkpoint)
        # A folder that is saved over can hold whole files of two different saves.
        is_mixable = checkpoint.is_folder and layouts.may_be_overwritten(family)
        if verdict is False or (verdict and not is_mixable):
            return verdict
        is_superseded = any(later.saved_at >= checkpoint.saved_at for later in family[:place])
        if checkpoint.stamp in self._rested or is_superseded:
            return not self.lacks_files(checkpoint, family)
        return False

    def lacks_files(self, checkpoint: Checkpoint, family: list[Checkpoint]) -> bool:
        """A folder with no mark of its own must hold what the one before it holds."""
        earlier = family[family.index(checkpoint) + 1 :][:1] if checkpoint.is_folder else []
        shapes = [{layouts.family_of(name) for name in c.names} for c in [checkpoint, *earlier]]
        return len(shapes) == 2 and shapes[0] < shapes[1]

    def mark_rested(self, checkpoint: Checkpoint) -> None:
        if checkpoint.stamp not in self._rested:
            self._rested = [*self._rested[-MAX_RESTED:], checkpoint.stamp]
            write_json(self.root / RESTED, self._rested)

    def standing(self, checkpoint: Checkpoint) -> tuple[int, float]:
        if self.pattern:
            return 0, checkpoint.saved_at
        stamp = checkpoint.stamp
        if not self._has_optimizer.get(stamp):
            self._has_optimizer[stamp] = has_optimizer(self.root, checkpoint)
        return layouts.standing(checkpoint, self._has_optimizer[stamp])

    def is_unchanged(self, checkpoint: Checkpoint) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return self.describe(checkpoint.path).stamp == checkpoint.stamp
        return False

    def copy(self, checkpoint: Checkpoint, target: Path, may_link: bool = False) -> bool:
        """All or nothing. False if its writer changed or removed it meanwhile."""
        source = self.root / checkpoint.path
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.copy")
        remove(draft)
        try:
            if checkpoint.is_folder:
                shutil.copytree(source, draft, copy_function=_copy_to_disk)
            elif not (may_link and try_link(source, draft)):
                _copy_to_disk(str(source), str(draft))
            if not self.is_unchanged(checkpoint):
                return False
            remove(target)
            draft.rename(target)
        except OSError:
            if self.is_unchanged(checkpoint):
                raise
            return False
        finally:
            remove(draft)
        return True

    def _search(self, folder: str) -> Iterator[Checkpoint]:
        for entry in _entries(f"{self.root}/{folder}"):
            path = f"{folder}/{entry.name}" if folder else entry.name
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if entry.is_symlink():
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
            return name.startswith(".") or name.endswith(".tmp")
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
        return layouts.is_checkpoint_folder(name, os.listdir(f"{self.root}/{path}"))

    def _as_file(self, path: str) -> Iterator[Checkpoint]:
        if is_logbook(path):
            self.logbooks.add(path)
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
            (f"{checkpoint.path}/{name}" if name else checkpoint.path, "file", size, changed)
            for name, size, changed in checkpoint.files
        }
        is_borrowed = rows <= self._borrowed and (
            bool(rows) or (checkpoint.path, "folder", 0, 0) in self._borrowed
        )
        return [] if is_borrowed else [checkpoint]

    def describe(self, path: str) -> Checkpoint:
        top = self.root / path
        status = top.lstat()
        if not stat.S_ISDIR(status.st_mode):
            file = ("", status.st_size, status.st_mtime_ns)
            return Checkpoint(path, False, (file,), status.st_ino)
        files = []
        for folder, _, names in os.walk(top):
            for inner in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    facts = inner.stat()
                    if is_logbook(inner.name):
                        self.logbooks.add(str(inner.relative_to(self.root)))
                    files.append((str(inner.relative_to(top)), facts.st_size, facts.st_mtime_ns))
        return Checkpoint(path, True, tuple(sorted(files)))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _copy_to_disk(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())
    shutil.copystat(source, target)  # last: NFS dates a file by the write that reaches the server
