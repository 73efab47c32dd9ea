"""`fetch` and `logs`: trials' files, from the copies here or from the nodes."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.node import Node
from clustertool.model.sweeps import Attempt, SweepRecord
from clustertool.nodes.trial_files import (
    Fetched,
    LogChunk,
    download_attempts,
    log_name,
    parts_apart,
    stream_log,
)
from clustertool.providers.base import Provider
from clustertool.providers.context import Context
from clustertool.providers.save_results import folder_here
from clustertool.results.lineage import by_trial
from clustertool.results.ranking import Results
from clustertool.ssh.commands import remote_path
from clustertool.ssh.session import Session
from clustertool.ssh.transfer import PATIENCE_S
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.store.result_folders import trial_folder, writing_in
from clustertool.store.result_tables import write_tables

FOLLOW_S = 0.3
CHUNK_BYTES = 1 << 20


def fetch(
    provider: Provider, sweep: SweepRecord, trial: str | None, output: Path | None
) -> list[Fetched]:
    """The folder of each trial's last attempt, less the code and data that it was only shown."""
    context = provider.context
    if sweep.files_deleted:
        raise ClusterToolError(f"The files of {sweep.name} went with shutdown --delete-storage.")
    with context.store() as store:
        trials = by_trial(store.attempts(sweep.name, trial))
    with provider.file_servers() as nodes:
        if not trials:
            return []
        folder = output or folder_here(context, sweep, claims=False)
        last = [
            replace(attempts[-1], trial=trial_folder(folder, sweep, attempts).name)
            for attempts in trials.values()
        ]
        fetched = download_attempts(context.node_group(), sweep, last, nodes, folder, outputs=True)
    return [replace(one, trial=name) for name, one in zip(trials, fetched, strict=True)]


def rewrite_tables(context: Context, sweep: SweepRecord, results: Results) -> None:
    """Those that `shutdown` saved beside the logs, which may now name the wrong winner."""
    with context.store() as store:
        logs = filter(None, (store.saved_log(one.key) for one in store.attempts(sweep.name)))
        roots = {Path(RESULTS_FOLDER).absolute(), *(log.parents[2] for log in logs)}
    for folder in (folder_here(context, sweep, root, claims=False) for root in roots):
        if (folder / "results.json").exists():
            with writing_in(folder):
                write_tables(results, folder)


def logs_here(
    provider: Provider, sweep: SweepRecord, attempts: list[Attempt], folder: Path
) -> tuple[dict[str, Path], list[str]]:
    """By attempt: its saved log, or else a copy in `folder`. And why any is missing."""
    context = provider.context
    with context.store() as store:
        logs = {a.key: log for a in attempts if (log := store.saved_log(a.key))}
    wanted, problems = [attempt for attempt in attempts if attempt.key not in logs], []
    if wanted and sweep.files_deleted:
        return logs, ["the logs went with shutdown --delete-storage"]
    try:
        with provider.file_servers() if wanted else contextlib.nullcontext([]) as nodes:
            fetched = download_attempts(
                context.node_group(), sweep, wanted, nodes, folder, outputs=False
            )
    except ClusterToolError as error:
        return logs, [str(error)]
    for attempt, result in zip(wanted, fetched, strict=True):
        log = result.folder / log_name(attempt)
        if log in result.files:
            logs[attempt.key] = log
        elif result.error and attempt.pulse:
            problems.append(result.error)
        else:  # it never got as far as a log
            logs[attempt.key] = Path(os.devnull)
    return logs, problems


def log_ends(provider: Provider, attempts: list[Attempt], size: int) -> dict[str, bytes]:
    """By trial: the last bytes of each log that is saved here, or runs on a node that answers."""
    context = provider.context
    ends: dict[str, bytes] = {}
    running: dict[str, list[Attempt]] = {}
    with context.store() as store:
        for attempt in attempts:
            if log := store.saved_log(attempt.key):
                with contextlib.suppress(OSError), log.open("rb") as file:
                    file.seek(max(0, log.stat().st_size - size))
                    ends[attempt.trial] = file.read()
            elif not (attempt.end or attempt.abandoned):
                running.setdefault(attempt.node, []).append(attempt)

    def read(node: Node) -> None:
        for attempt in running[node.name]:
            path = remote_path(f"{attempt.folder}/{log_name(attempt)}")
            with Session(context.pool.link(node.target), f"tail -c {size} {path}; true") as session:
                session.patience_s = PATIENCE_S
                ends[attempt.trial] = session.finish("read the log")

    with contextlib.suppress(ClusterToolError):
        if nodes := running and [node for node in provider.nodes() if node.name in running]:
            context.node_group().each(nodes, read)
    return ends


def read_logs(
    provider: Provider,
    sweep: SweepRecord,
    trial: str | None,
    rank: int,
    goes_on: Callable[[], bool],
) -> Iterator[LogChunk]:
    """Every attempt's log, in order. It looks for more for as long as `goes_on`."""
    context = provider.context
    offsets: dict[str, int] = {}
    finished: set[str] = set()
    with contextlib.ExitStack() as stack:
        nodes: list[Node] = []
        while True:
            again = goes_on()  # asked first, so that the last round reads the last lines
            with context.store() as store:
                attempts = [a for a in store.attempts(sweep.name, trial) if a.key not in finished]
                saved = {attempt.key: store.saved_log(attempt.key) for attempt in attempts}
            for attempt in attempts:
                if (place := _place_of(attempt, rank)) is None:
                    continue
                node, part = attempt.hosts[place], parts_apart(attempt).get(place, attempt)
                name, offset = log_name(attempt, rank), offsets.get(attempt.key, 0)
                copy = saved[attempt.key]
                copy = copy and copy.parent / part.trial.partition("/")[2] / name
                copy = copy if copy and copy.exists() else None
                if not copy and not nodes:
                    nodes = stack.enter_context(provider.file_servers())
                source = (
                    _file(copy, offset)
                    if copy
                    else stream_log(context.pool, sweep, part, name, nodes, offset)
                )
                try:
                    for data in source:
                        offsets[attempt.key] = offsets.get(attempt.key, 0) + len(data)
                        yield LogChunk(attempt.trial, attempt.number, node, data)
                except NodeError as error:
                    finished.add(attempt.key)
                    yield LogChunk(attempt.trial, attempt.number, node, error=str(error))
                if attempt.end or attempt.abandoned:
                    finished.add(attempt.key)
            if not again:
                return
            time.sleep(FOLLOW_S)


def _place_of(attempt: Attempt, rank: int) -> int | None:
    """Which of its nodes runs that rank."""
    counts = (attempt.pulse and attempt.pulse.ranks) or (1,)
    return next((n for n, end in enumerate(itertools.accumulate(counts)) if rank < end), None)


def _file(path: Path, offset: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")
