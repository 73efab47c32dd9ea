"""Which folder on this machine takes a cluster's results, so that no other's are replaced.

Trials' ids and sweeps' names repeat between clusters, so each folder names its source.
"""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.model.sweeps import Attempt, SweepRecord
from clustertool.results.lineage import by_trial
from clustertool.util.files import write_atomically

SOURCE_FILE = ".clustertool-source"
# They cover all of a trial's attempts, and the store points at the logs.
_RECORDS = (SOURCE_FILE, "params.json", "attempt-*.log", "result-*.json", "metrics-*.jsonl")
_STAY = (*_RECORDS, "node-[0-9]*", "before-attempt-*")


class _Source(msgspec.Struct, frozen=True, omit_defaults=True):
    cluster: str  # with its id, which a later cluster of the same name does not have
    sweep: str = ""
    run: float = 0  # of a trial: when the run began whose outputs are here
    found: tuple[str, ...] = ()  # of a node: what was there before, from who knows where

    def is_same(self, other: _Source) -> bool:
        return (self.cluster, self.sweep) == (other.cluster, other.sweep)


class _StoredPulse(msgspec.Struct):
    began: float = 0


class _Result(msgspec.Struct):
    seconds: float = 0
    pulse: _StoredPulse = msgspec.field(default_factory=_StoredPulse)


def sweep_folder(root: Path, sweep: SweepRecord, attempts: Sequence[Attempt], claims: bool) -> Path:
    """`root/SWEEP`, or `root/SWEEP@CLUSTER-ID` if that is another's.

    Trials' folders name their own source, so one that holds only those needs no claim.
    """
    source = _source_of(sweep)

    def is_free(folder: Path) -> bool:
        ours = by_trial(attempts)
        trials = [file.parent for file in folder.glob("*/params.json")]
        trials = [trial for trial in trials if "@" not in trial.name]
        if not trials:
            return not (folder / "results.json").exists()
        return all(
            marked.is_same(source)
            if (marked := _read(trial))
            else _may_be_from(trial, ours.get(trial.name, []))
            for trial in trials
        )

    with writing_in(root / sweep.name):
        choose = _claim if claims else _choose
        return choose(root / sweep.name, source.cluster, source, is_free)


def trial_folder(parent: Path, sweep: SweepRecord, attempts: Sequence[Attempt]) -> Path:
    """For the outputs of a trial, whose attempts are in order. An earlier run's are moved aside."""
    source, trial = _source_of(sweep), attempts[0].trial

    def is_free(folder: Path) -> bool:
        if around := _read(parent):
            return around.is_same(source)
        return _may_be_from(folder, attempts)

    with writing_in(parent):
        folder = _claim(parent / trial, f"{sweep.name}@{source.cluster}", source, is_free)
        first, known = _first_of_run(attempts), _read(folder) or source
        if known.run != first.started:
            if known.run or max(_results_in(folder), default=0) < first.number:
                _move_outputs(folder, f"before-attempt-{first.number}")
            _write(folder, replace(source, run=first.started))
        return folder


def node_folder(root: Path, node: str, cluster: str, remote: str) -> Path:
    """For `get`. What it would replace there and may not have brought is renamed."""
    with writing_in(root):
        unknown = [] if _read(root / node) else (root / node).glob("*")
        source = _Source(cluster, found=tuple(p.name for p in unknown if p.name != SOURCE_FILE))
        folder = _claim(root / node, cluster, source, lambda _: True)
        known, name = _read(folder) or source, posixpath.basename(posixpath.normpath(remote))
        in_the_way = [one for one in known.found if name in (one, "", "~", ".", "..")]
        for one in in_the_way:
            with contextlib.suppress(FileNotFoundError):
                (folder / one).rename(_unused(folder / f"{one}.earlier"))
        if in_the_way:
            _write(folder, replace(known, found=tuple(sorted({*known.found} - {*in_the_way}))))
        return folder


def _source_of(sweep: SweepRecord) -> _Source:
    return _Source(posixpath.basename(sweep.storage), sweep.name)


def _first_of_run(attempts: Sequence[Attempt]) -> Attempt:
    """The last one that began from the start, and not from a checkpoint."""
    return next((a for a in reversed(attempts) if a.pulse and not a.pulse.checkpoint), attempts[0])


def _choose(usual: Path, suffix: str, source: _Source, is_free: Callable[[Path], bool]) -> Path:
    """`is_free` decides for a folder that names no source."""
    apart = usual.with_name(f"{usual.name}@{suffix}")
    if apart.exists():  # it stays the one, since the store points at its logs
        return apart
    marked = _read(usual)
    return usual if (marked.is_same(source) if marked else is_free(usual)) else apart


def _claim(usual: Path, suffix: str, source: _Source, is_free: Callable[[Path], bool]) -> Path:
    for _ in range(2):  # another cluster may get there first
        _mark(folder := _choose(usual, suffix, source, is_free), source)
    return folder


def _mark(folder: Path, source: _Source) -> None:
    """Of two clusters that come at once, one wins."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (folder / SOURCE_FILE).open("xb") as file:
            file.write(msgspec.json.encode(source))
    except FileExistsError:
        if not _read(folder):  # as a full disk leaves it
            _write(folder, source)


def _write(folder: Path, source: _Source) -> None:
    write_atomically(folder / SOURCE_FILE, msgspec.json.encode(source))


def _read(folder: Path) -> _Source | None:
    file = folder / SOURCE_FILE
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=_Source) if file.is_file() else None
    return None


def _may_be_from(folder: Path, attempts: Sequence[Attempt]) -> bool:
    """The nodes' own records of the attempts tell, as no two have the same times."""
    ours = {attempt.number: attempt for attempt in attempts}

    def fits(result: _Result, attempt: Attempt | None) -> bool:
        if not attempt:
            return False
        began, seconds = attempt.pulse and attempt.pulse.began, attempt.end and attempt.end.seconds
        return began == result.pulse.began or seconds == result.seconds

    return bool(ours) and all(fits(one, ours.get(n)) for n, one in _results_in(folder).items())


def _results_in(folder: Path) -> dict[int, _Result]:
    results = {}
    for file in folder.glob("result-*.json"):
        with contextlib.suppress(ValueError, msgspec.DecodeError):  # the script's own file
            number = int(file.stem.removeprefix("result-"))
            results[number] = msgspec.json.decode(file.read_bytes(), type=_Result)
    return results


def _move_outputs(folder: Path, name: str) -> None:
    aside = _unused(folder / name)
    for path in list(folder.iterdir()):
        if not any(fnmatch.fnmatch(path.name, pattern) for pattern in _STAY):
            aside.mkdir(exist_ok=True)
            path.rename(aside / path.name)


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(one for one in itertools.chain([path], numbered) if not one.exists())


@contextlib.contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ClusterToolError(f"Could not write in {folder}: {error.strerror}") from None
