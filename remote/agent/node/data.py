"""The versions of staged data: link this node to one, through a copy where that fits."""

from __future__ import annotations

import contextlib
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from .. import NeedsLaunchError
from ..files import locked, make_private, node_path, read_json, refresh, write_json
from ..scope import Scope
from ..transfer.receive import stamp_of

if TYPE_CHECKING:
    from ..protocol import FindEarlierData, PruneData, ShowData

SCRATCH = Path("/opt/dlami/nvme")  # where the Deep Learning images mount an instance's own disks
COPYING_THREADS = 16  # a network disk is slow for each file, but not for many at once
KEPT_FREE = 0.2  # of the disk, for environments and whatever trials write


def show(scope: Scope, request: ShowData) -> bool:
    """True if the link leads to a copy."""
    source, path = node_path(request["folder"]), node_path(request["link"])
    refresh(source.parent)
    stamp = read_json(stamp_of(source))
    if not stamp:
        raise NeedsLaunchError("its `data` has not been uploaded. Run: fab launch")
    copies = [folder / source.name for folder in _caches(scope)] if request["cache"] else []
    with locked(path):
        current = [c for c in copies if read_json(stamp_of(c)) == stamp["version"] and c.is_dir()]
        if not current:
            _point(path, source / stamp["file"])
            current = [next((c for c in copies if _copy(source, c, stamp["bytes"])), source)]
            if current[0] != source:
                write_json(stamp_of(current[0]), stamp["version"])
        _point(path, current[0] / stamp["file"])
    return current[0] != source


def earlier(scope: Scope, request: FindEarlierData) -> str:
    """The last other version of the same data, which may have most of its files."""
    path = node_path(request["folder"])
    journals = path.parent.glob(f"{path.name.partition('-')[0]}-*.journal")
    others = [journal for journal in journals if journal.stem != path.name]
    last = max(others, key=os.path.getmtime, default=None)
    return str(last.with_suffix("")) if last else ""


def prune(scope: Scope, request: PruneData) -> None:
    """Remove the other versions. One of this round may be for a sweep that is on its way."""
    wanted = set(request["wanted"])
    root = node_path(request["folder"])
    for name in {path.stem for path in root.glob("*.journal")} - wanted:
        # One that is locked is being uploaded, or removed by another node.
        with contextlib.suppress(EOFError), locked(root / name, wait=False):
            if (read_json(stamp_of(root / name)) or {"round": -1})["round"] < request["round"]:
                _remove(root / name)
    for cache in _caches(scope):
        for name in {path.stem for path in cache.glob("*")} - wanted:
            _remove(cache / name)


def _remove(folder: Path) -> None:
    """The journal last, since it is how the folder is found."""
    stamp_of(folder).unlink(missing_ok=True)
    for path in (folder, folder.with_suffix(".incoming")):
        shutil.rmtree(path, ignore_errors=True)
    folder.with_suffix(".journal").unlink(missing_ok=True)


def _caches(scope: Scope) -> list[Path]:
    disks = [SCRATCH / scope.cluster] if os.access(SCRATCH, os.W_OK) else []
    return [disk / "data-cache" for disk in [*disks, scope.folder]]


def _point(link: Path, target: Path) -> None:
    draft = link.with_name(link.name + ".new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(target)
    draft.replace(link)


def _copy(source: Path, copy: Path, size: int) -> bool:
    """False if there is no room, and then nothing is left of the copy."""
    with contextlib.suppress(OSError):
        make_private(copy.parent)
        stamp_of(copy).unlink(missing_ok=True)
        shutil.rmtree(copy, ignore_errors=True)
        disk = shutil.disk_usage(copy.parent)
        if size <= disk.free - KEPT_FREE * disk.total:
            with ThreadPoolExecutor(COPYING_THREADS) as threads:
                jobs: list[Future[object]] = []
                shutil.copytree(
                    source,
                    copy,
                    symlinks=True,
                    copy_function=lambda a, b: jobs.append(threads.submit(shutil.copy, a, b)),
                )
            for job in jobs:
                job.result()
            return True
    shutil.rmtree(copy, ignore_errors=True)
    return False
