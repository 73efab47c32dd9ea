"""Read metrics from saved files: for a preview, or again after a sweep's `metric` has changed.

The nodes' own program does it, run on this machine, so that the two cannot disagree.
"""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from clustertool.api import trial_files
from clustertool.errors import ClusterToolError, InputError, NodeError
from clustertool.model.plan import Metric
from clustertool.model.sweeps import Attempt, SweepRecord
from clustertool.nodes import tensorboard_events
from clustertool.nodes.agent import stream_here
from clustertool.nodes.protocol import ReadMetrics
from clustertool.providers.base import Provider
from clustertool.results.curves import AttemptRows, rows_by_attempt
from clustertool.results.series import base_of
from clustertool.results.summary import IN_THE_LOG, Row
from clustertool.supervisor import protocol as r
from clustertool.supervisor.client import NotLaunchedError

LOGS_AT_ONCE = 200
NOMINAL_S = 3600  # for a log of unknown length, so that its points keep their order
_SNIFFED_BYTES = 64


def read_file(path: Path, metric: Metric | None) -> list[Row]:
    """A log, an event file or a CSV file; or all of the last two kinds that are in a folder."""
    if not path.exists():
        raise InputError(f"--from: there is no {path}.")
    with tempfile.TemporaryDirectory() as folder:
        if path.is_dir():
            found = [*path.rglob("*.tfevents.*"), *path.rglob("metrics.csv")]
            paths = sorted((one for one in found if one.is_file()), key=lambda p: p.stat().st_mtime)
            if not paths:
                raise InputError(f"--from: {path} holds no event file or metrics.csv. Name a log.")
        elif path.is_file():
            paths = [path]
        else:  # a pipe, which can be read only once
            paths = [Path(folder, "log")]
            with path.open("rb") as source, paths[0].open("wb") as copy:
                shutil.copyfileobj(source, copy)
        points = [p for one in _points([(_kind(p), p) for p in paths], metric) for p in one]
    rows = [row for point in _timed(points, NOMINAL_S) for row in tensorboard_events.rows_of(point)]
    if any("unread" in row for row in rows):
        raise ClusterToolError("To read event files takes: pip install 'clustertool[search]'")
    return rows


def read_trial(
    provider: Provider, sweep: SweepRecord, trial: str, metric: Metric | None
) -> list[AttemptRows]:
    """Its logs, read now, with what its files have given."""
    with provider.context.store() as store:
        attempts = store.attempts(sweep.name, trial)
        stored = {attempt.key: store.points(attempt.key) for attempt in attempts}
    printed, problems = _read_logs(provider, sweep, attempts, metric)
    if problems and not printed:
        raise ClusterToolError(f"The log of trial {trial} cannot be read: {problems[0]}")

    def rows_of(attempt: Attempt) -> list[Row]:
        kept = [row for row in stored[attempt.key] if row.get("source", "line") not in IN_THE_LOG]
        rows = [row for sent in kept for row in tensorboard_events.rows_of(sent)]
        return rows + printed.get(attempt.key, [])

    return rows_by_attempt(attempts, rows_of)


def set_metric(provider: Provider, sweep: SweepRecord, metric: Metric) -> None:
    _tell(provider, sweep, metric, {})


def read_again(provider: Provider, sweep: SweepRecord, tried: set[str]) -> list[str]:
    """Bring the stale attempts up to date, but for those `tried`. Returns the problems."""
    context = provider.context
    metric, problems = sweep.plan.metric, []
    with context.store() as store:
        logs, events = store.stale(sweep.name)
    logs, events = ([a for a in stale if a.key not in tried] for stale in (logs, events))
    tried.update(attempt.key for attempt in logs + events)
    for start in range(0, len(logs) if metric else 0, LOGS_AT_ONCE):
        printed, failed = _read_logs(provider, sweep, logs[start : start + LOGS_AT_ONCE], metric)
        problems += failed
        if printed:
            batches = {key: [{"replaces": IN_THE_LOG}, *rows] for key, rows in printed.items()}
            _tell(provider, sweep, metric, batches)
    for attempt in events:
        with context.store() as store:
            sent = [row for row in store.points(attempt.key) if row.get("source") == "events"]
        rows = [row for one in sent for row in tensorboard_events.rows_of(one)]
        if any("events" in row for row in rows):
            break  # the library is not here either
        _tell(provider, sweep, metric, {attempt.key: [{"replaces": ["events"]}, *rows]})
    return list(dict.fromkeys(problems))


def _tell(
    provider: Provider, sweep: SweepRecord, metric: Metric | None, batches: dict[str, list[Row]]
) -> None:
    context = provider.context
    texts = {key: json.dumps(batch) for key, batch in batches.items()}
    try:
        context.hosting.client.ask(r.ReadAgain(sweep.name, metric, texts))
    except NotLaunchedError:
        # The user's own hosts are there after a shutdown too.
        if context.is_launched if context.config.capabilities.uses_own_logins else provider.nodes():
            raise
        with context.store() as store:  # after shutdown, nobody else writes it
            store.read_again(sweep, metric, texts)
    context.hosting.refresh()


def _read_logs(
    provider: Provider, sweep: SweepRecord, attempts: list[Attempt], metric: Metric | None
) -> tuple[dict[str, list[Row]], list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        logs, problems = trial_files.logs_here(provider, sweep, attempts, Path(folder))
        found = _points([("log", path) for path in logs.values()], metric)
        seconds = {attempt.key: attempt.seconds or 0 for attempt in attempts}
        rows = {key: _timed(one, seconds[key]) for key, one in zip(logs, found, strict=True)}
    return rows, problems


def _timed(points: list[Row], seconds: float) -> list[Row]:
    """A log holds no times, so they are spread over the run by their place in it."""
    for point in points:
        point["seconds"] = round(point.pop("share", 0) * seconds, 3)
    return points


def _kind(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_SNIFFED_BYTES)
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(f"--from: {path} is in UTF-16. Nodes read UTF-8, so save it as that.")
    if "tfevents" in path.name or b"brain.Event" in start:
        return "events"
    return "csv" if path.suffix.lower() in (".csv", ".tsv") else "log"


def _points(files: list[tuple[str, Path]], metric: Metric | None) -> Iterator[list[Row]]:
    if not files:
        return
    paths = [(kind, str(path.absolute())) for kind, path in files]
    name, pattern = (base_of(metric.name), metric.pattern) if metric else ("", "")
    try:
        yield from (one.points for one in stream_here(ReadMetrics(paths, name, pattern)))
    except NodeError as error:
        raise ClusterToolError(f"The metrics could not be read: {error}") from None
