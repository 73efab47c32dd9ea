"""What a trial is shown of a folder outside the workdir, such as `/scratch/me/runs`.

Only a real folder keeps new files to itself, and only a copy may be written over. Both cost time
at every start, so they go to what a script is likely to write in, and then to the newest. A large
data set stays one link: `os.walk` would not enter links to its parts.
"""

from __future__ import annotations

import collections
import contextlib
import os
import stat
import time
from typing import Collection, NamedTuple

from .copy_files import SMALL_BYTES
from .likely_writes import GIVEN, NUMBERED, SPELLED, UNLIKELY, WriteGuess
from .output_names import (
    holds_outputs,
    is_data_name,
    is_of_a_save,
    is_of_one_run,
    is_output_file,
    is_output_name,
)

MAX_ENTRIES = (
    5_000  # made one by one for a trial, in all its views; more where it is likely to write
)
MAX_NAMES = 50_000  # directly in a folder of outputs, where each needs at least a link
MAX_LOOKS = 100_000  # at names, for a trial
MAX_WRITTEN_ENTRIES = 200_000  # of a data set that trials are known to save in
MAX_WATCHED = 100
SAMPLED_RUNS = 8
SAMPLED_ENTRIES = 200  # of each
COPIED_BYTES = 16 << 20
COPIED_OUTPUT_BYTES = 256 << 20
COPIED_LAST_RUN_BYTES = 4 << 30
LIVE_RUN_S = 6 * 3600
OURS = ".clustertool"


class ViewEntry(NamedTuple):
    path: str  # within the folder
    how: str  # folder, copy, file (the same one), link (as it is there), or whole (a link to it)
    status: os.stat_result | None = None  # of a copy or a file


class ViewPlan(NamedTuple):
    shown: list[ViewEntry] | None  # None for a data set that stays one link
    watched: list[str]  # in that: where a script is most likely to save all the same


class _Listing(NamedTuple):
    found: list[tuple[str, os.DirEntry[str]]]  # folders come before their contents
    is_complete: bool

    @property
    def names(self) -> list[str]:
        return [entry.name for _, entry in self.found]

    def folders_in(self, folder: str) -> list[str]:
        inner = (path for path, entry in self.found if entry.is_dir(follow_symlinks=False))
        return [path for path in inner if os.path.dirname(path) == folder]


class ViewPlanner:
    """For one start of one trial, whose links share the limits."""

    def __init__(self, guess: WriteGuess, written: Collection[str]) -> None:
        """`written` are the real paths of shared files and folders that trials have saved in."""
        self._guess, self._written = guess, written
        self._looks_left = MAX_LOOKS
        # Each has its own, so that no number of newer runs can crowd out the trial's folder.
        self._left = {GIVEN: 4 * MAX_ENTRIES, SPELLED: 4 * MAX_ENTRIES}
        self._left.update({NUMBERED: MAX_ENTRIES // 2, UNLIKELY: MAX_ENTRIES})

    def plan(self, folder: str, name: str, has_own_files: bool) -> ViewPlan:
        """`name` is the link's."""
        survey = self._survey(folder, "")
        names = f"{name}/{os.path.basename(folder)}"
        contents = survey.names
        # `faces -> /prepared/output` is a data set, so the target's name alone is not enough.
        is_plausible = survey.is_complete or any(map(is_output_file, contents))
        is_output = holds_outputs(names if is_plausible else name, contents)
        if not (is_output or survey.is_complete or is_data_name(names)):
            is_output = _are_runs(folder, survey.folders_in(""))
        is_written = has_own_files or folder in self._written
        if is_written and not (survey.is_complete or is_output):
            survey = self._survey(folder, "", extra=MAX_WRITTEN_ENTRIES)
        shown = None
        if survey.is_complete:
            shown = self._all_of(survey, UNLIKELY)
        elif is_output or has_own_files or (is_written and not is_data_name(names)):
            shown = self._part_of(folder, "", MAX_NAMES)
        if shown is None:
            return ViewPlan(None, _likely_written(survey))
        return ViewPlan(self._with_copies(folder, shown, is_output), [])

    def _survey(self, root: str, start: str, chance: int = UNLIKELY, extra: int = 0) -> _Listing:
        """No further than could be shown."""
        looks = MAX_ENTRIES if chance <= SPELLED else self._looks_left
        survey = _survey(root, start, max(0, min(self._left[chance], MAX_ENTRIES, looks)) + extra)
        self._looks_left -= 0 if extra else len(survey.found) + 1
        return survey

    def _all_of(self, survey: _Listing, chance: int) -> list[ViewEntry]:
        self._left[chance] -= len(survey.found)
        return [shown for path, entry in survey.found for shown in _as_shown(path, entry)]

    def _part_of(self, root: str, folder: str, most: int) -> list[ViewEntry] | None:
        """None if the folder itself has more names than that."""
        entries: list[os.DirEntry[str]] = []
        with contextlib.suppress(OSError), os.scandir(f"{root}/{folder}") as listing:
            for entry in (entry for entry in listing if not entry.name.startswith(OURS)):
                entries.append(entry)
                if len(entries) > most:
                    return None
        self._left[self._guess.of(folder[:-1])] -= len(entries) if folder else 0
        inner = [entry for entry in entries if entry.is_dir(follow_symlinks=False)]
        others = [entry for entry in entries if not entry.is_dir(follow_symlinks=False)]
        shown = [one for entry in others for one in _as_shown(folder + entry.name, entry)]
        inner.sort(key=lambda entry: (self._guess.of(folder + entry.name), -_changed(entry)))
        for path in (folder + entry.name for entry in inner):
            contents = self._contents_of(root, path)
            shown += [ViewEntry(path, "whole" if contents is None else "folder"), *(contents or ())]
        return shown

    def _contents_of(self, root: str, path: str) -> list[ViewEntry] | None:
        """None if it is to be one link."""
        chance, name = self._guess.of(path), os.path.basename(path)
        if f"{root}/{path}" in self._written:
            survey = self._survey(root, f"{path}/", chance, MAX_WRITTEN_ENTRIES)
            return self._all_of(survey, chance) if survey.is_complete else None
        if self._left[chance] <= 0 or (chance > SPELLED and self._looks_left <= 0):
            return None
        survey = self._survey(root, f"{path}/", chance)
        if survey.is_complete:
            return self._all_of(survey, chance)
        is_entered = holds_outputs(name, survey.names)
        if chance <= SPELLED and not (is_entered or is_data_name(name)):
            # A run's `samples` has no folders, so it stays whole under a walk.
            is_flat = not any(entry.is_dir() for _, entry in survey.found)
            is_entered = ("/" in path and is_flat) or any(is_of_a_save(p) for p, _ in survey.found)
            is_entered = is_entered or _are_runs(root, survey.folders_in(path))
        return self._part_of(root, f"{path}/", self._left[chance]) if is_entered else None

    def _with_copies(self, root: str, shown: list[ViewEntry], is_output: bool) -> list[ViewEntry]:
        files = [(one.path, one.status) for one in shown if one.status]
        files.sort(key=lambda file: -file[1].st_mtime_ns)
        trial = self._guess.trial
        copied = {p for p, _ in files if trial in p or f"{root}/{p}" in self._written}
        files = [file for file in files if file[0] not in copied and file[1].st_mode & 0o222]
        room = {False: COPIED_OUTPUT_BYTES if is_output else COPIED_BYTES}
        room[True] = COPIED_LAST_RUN_BYTES
        recent = [file for file in files if not _is_of_a_past_run(*file)]
        saves = (path for path, _ in recent if is_output_file(os.path.basename(path)))
        last_run = os.path.dirname(next(saves, "/")) if is_output else "/"
        likely = set()
        if is_output and sum(status.st_size for _, status in recent) > room[False]:
            recent.sort(key=lambda file: self._place_of(file[0]))
            likely = {path for path, _ in recent if self._is_likely_save(path)}
        for path, status in recent:
            is_ample = path in likely or os.path.dirname(path) == last_run
            if status.st_size <= room[is_ample]:
                room[is_ample] -= status.st_size
                copied.add(path)
        return [one._replace(how="copy") if one.path in copied else one for one in shown]

    def _place_of(self, path: str) -> tuple[int, bool]:
        """Every run of a script saves over its `best.pt`, but few get as far as `epoch_90.pt`."""
        folder, _, name = path.rpartition("/")
        return self._guess.of(folder), any(map(str.isdigit, name))

    def _is_likely_save(self, path: str) -> bool:
        return is_of_a_save(path) and self._guess.of(os.path.dirname(path)) <= SPELLED


def _survey(root: str, start: str, most: int) -> _Listing:
    """Level by level."""
    found: list[tuple[str, os.DirEntry[str]]] = []
    waiting = collections.deque([start])
    while waiting:
        folder = waiting.popleft()
        with contextlib.suppress(OSError), os.scandir(f"{root}/{folder}") as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(OURS)):
                if len(found) >= most:
                    return _Listing(found, False)
                found.append((folder + entry.name, entry))
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{folder}{entry.name}/")
    return _Listing(found, True)


def _are_runs(root: str, folders: list[str]) -> bool:
    """Whatever they are called: most have a save near their top."""
    samples = [_survey(root, f"{path}/", SAMPLED_ENTRIES) for path in folders[:SAMPLED_RUNS]]
    runs = sum(any(map(is_output_file, sample.names)) for sample in samples)
    return runs > 1 and 2 * runs > len(samples)


def _is_of_a_past_run(path: str, status: os.stat_result) -> bool:
    """Not worth a copy: it is large, its folder is named for one run, and that run has ended."""
    is_old = time.time() - status.st_mtime > LIVE_RUN_S
    return is_old and status.st_size > SMALL_BYTES and is_of_one_run(os.path.dirname(path))


def watched_in(data_set: str) -> list[str]:
    """After a short look, since each trial with `data` takes it."""
    return _likely_written(_survey(data_set, "", SAMPLED_ENTRIES))


def _likely_written(survey: _Listing) -> list[str]:
    saves = [path for path, entry in survey.found if is_output_file(entry.name)]
    folders = [path for path, entry in survey.found if entry.is_dir(follow_symlinks=False)]
    folders.sort(key=lambda path: not is_output_name(path))
    return ["", *saves[:MAX_WATCHED], *folders[:MAX_WATCHED]]


def _as_shown(path: str, entry: os.DirEntry[str]) -> list[ViewEntry]:
    if entry.is_symlink():
        return [ViewEntry(path, "link")]
    if entry.is_dir():
        return [ViewEntry(path, "folder")]
    try:
        status = entry.stat()
    except OSError:  # it has just been removed
        return []
    return [
        ViewEntry(path, "file", status)
        if stat.S_ISREG(status.st_mode)
        else ViewEntry(path, "whole")
    ]


def _changed(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_mtime_ns
    except OSError:
        return 0
