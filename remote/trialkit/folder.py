"""A folder of checkpoints named by step: which to resume from, publishing and pruning."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Iterator

_CHECKPOINT = re.compile(r"step-(\d+)\.pt")
_DRAFT = re.compile(r"\.step-(\d+)\.pt\.\d+\.tmp")


def default_folder() -> Path:
    return Path(os.environ.get("CLUSTERTOOL_CHECKPOINT_DIR") or "checkpoints")


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.pt"


def checkpoints_in(folder: Path) -> list[tuple[int, Path]]:
    """With their steps, oldest first."""
    return _numbered(folder, _CHECKPOINT)


def resume_point(asked: Path | None, folder: Path) -> Path | None:
    """What the script asks for, else what clustertool offers. A folder means its newest."""
    path = asked or _offered(folder)
    if path and (path.is_dir() or path == folder):
        return next((found for _, found in reversed(checkpoints_in(path))), None)
    return path


def may_be_stray(offered: Path) -> bool:
    """Found among an earlier attempt's files. What a first attempt gets, the user has named."""
    is_in_trial = Path(os.environ.get("CLUSTERTOOL_TRIAL_DIR", "")) in offered.parents
    return is_in_trial and os.environ.get("CLUSTERTOOL_ATTEMPT") != "1"


def trial_mark() -> str:
    """The same on every node and in every attempt, and for no other trial. Empty outside one."""
    cluster_and_sweep = Path(os.environ.get("CLUSTERTOOL_SWEEP_DIR", "")).parts[-3:]
    return "/".join([*cluster_and_sweep, os.environ.get("CLUSTERTOOL_TRIAL", "")])


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. Whenever the power fails, `path` is whole or as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Ranks on other nodes may save here too, and may have the same pid.
    draft = path.with_name(f".{path.name}.{int.from_bytes(os.urandom(6), 'big')}.tmp")
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        _sync(path.parent)


def prune(folder: Path, step: int, keep: int | None) -> None:
    """Counts back from `step`, so that another run's later files never push this run's out."""
    ours = [path for number, path in checkpoints_in(folder) if number <= step]
    abandoned = [path for number, path in _numbered(folder, _DRAFT) if number < step]
    for path in (ours[:-keep] if keep else []) + abandoned:
        path.unlink(missing_ok=True)


def _offered(folder: Path) -> Path | None:
    if not os.environ.get("CLUSTERTOOL_CHECKPOINT"):
        return None
    path = Path(os.environ["CLUSTERTOOL_CHECKPOINT"])
    is_here = path.exists() and path.parent.resolve() == folder.resolve()
    is_ours = is_here and _CHECKPOINT.fullmatch(path.name)
    # The trial's newest file may be something else: a best.pt, or another fold's checkpoint.
    return folder if may_be_stray(path) and not is_ours and checkpoints_in(folder) else path


def _numbered(folder: Path, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
    matches = map(pattern.fullmatch, os.listdir(folder) if folder.is_dir() else [])
    return sorted((int(match[1]), folder / match[0]) for match in matches if match)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
