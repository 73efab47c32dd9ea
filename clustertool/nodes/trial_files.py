"""Bring trials' logs and outputs from the nodes."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from clustertool.errors import ClusterToolError, NodeError
from clustertool.model.node import Node
from clustertool.model.sweeps import Attempt, SweepRecord
from clustertool.nodes.agent import Agent
from clustertool.nodes.group import NodeGroup
from clustertool.providers.context import Control
from clustertool.results.lineage import by_trial
from clustertool.results.ranking import Results
from clustertool.ssh.commands import remote_path
from clustertool.ssh.session import Session
from clustertool.ssh.transfer import PATIENCE_S, unpack
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.store.result_folders import sweep_folder, trial_folder, writing_in
from clustertool.store.result_tables import write_tables

FOLLOW_S = 0.3
CHUNK_BYTES = 1 << 20
_GONE = "its folder is no longer there"


class Fetched(msgspec.Struct, frozen=True):
    trial: str
    folder: Path
    files: list[Path] = []
    error: str | None = None


class LogChunk(msgspec.Struct, frozen=True):
    trial: str
    attempt: int
    node: str
    data: bytes = b""
    error: str | None = None


def fetch(
    control: Control, sweep: SweepRecord, trial: str | None, output: Path | None
) -> list[Fetched]:
    """The folder of each trial's last attempt, less the code and data that it was only shown."""
    if sweep.files_deleted:
        raise ClusterToolError(f"The files of {sweep.name} went with shutdown --delete-storage.")
    with control.store() as store:
        trials = by_trial(store.attempts(sweep.name, trial))
    with control.visit() as nodes:
        if not trials:
            return []
        folder = output or folder_here(control, sweep, claims=False)
        last = [
            replace(attempts[-1], trial=trial_folder(folder, sweep, attempts).name)
            for attempts in trials.values()
        ]
        fetched = _collect(control.node_group(), sweep, last, nodes, folder, outputs=True)
    return [replace(one, trial=name) for name, one in zip(trials, fetched, strict=True)]


def folder_here(
    control: Control, sweep: SweepRecord, root: Path = Path(RESULTS_FOLDER), claims: bool = True
) -> Path:
    with control.store() as store:
        return sweep_folder(root, sweep, store.attempts(sweep.name), claims)


def rewrite_tables(control: Control, sweep: SweepRecord, results: Results) -> None:
    """Those that `shutdown` saved beside the logs, which may now name the wrong winner."""
    with control.store() as store:
        logs = filter(None, (store.saved_log(one.key) for one in store.attempts(sweep.name)))
        roots = {Path(RESULTS_FOLDER).absolute(), *(log.parents[2] for log in logs)}
    for folder in (folder_here(control, sweep, root, claims=False) for root in roots):
        if (folder / "results.json").exists():
            with writing_in(folder):
                write_tables(results, folder)


def save_records(
    control: Control, sweep: SweepRecord, nodes: list[Node], folder: Path
) -> dict[str, str]:
    """Copy the logs and metrics that are not here yet. Returns the problems, by node."""
    with control.store() as store:
        attempts = [a for a in store.attempts(sweep.name) if not store.saved_log(a.key)]
    names = {node.name for node in nodes}
    attempts = [attempt for attempt in attempts if sweep.shared or attempt.node in names]
    fetched = _collect(control.node_group(), sweep, attempts, nodes, folder, outputs=False)
    problems = {}
    with control.store() as store:
        for attempt, result in zip(attempts, fetched, strict=True):
            log = result.folder / _log_name(attempt)
            if result.error and not result.error.endswith(_GONE):
                problems[attempt.node] = result.error.removeprefix(f"{attempt.node}: ")
            elif log in result.files:
                store.mark_saved(attempt.key, log.absolute())
    return problems


def logs_here(
    control: Control, sweep: SweepRecord, attempts: list[Attempt], folder: Path
) -> tuple[dict[str, Path], list[str]]:
    """By attempt: its saved log, or else a copy in `folder`. And why any is missing."""
    with control.store() as store:
        logs = {a.key: log for a in attempts if (log := store.saved_log(a.key))}
    wanted, problems = [attempt for attempt in attempts if attempt.key not in logs], []
    if wanted and sweep.files_deleted:
        return logs, ["the logs went with shutdown --delete-storage"]
    try:
        with control.visit() if wanted else contextlib.nullcontext([]) as nodes:
            fetched = _collect(control.node_group(), sweep, wanted, nodes, folder, outputs=False)
    except ClusterToolError as error:
        return logs, [str(error)]
    for attempt, result in zip(wanted, fetched, strict=True):
        log = result.folder / _log_name(attempt)
        if log in result.files:
            logs[attempt.key] = log
        elif result.error and attempt.pulse:
            problems.append(result.error)
        else:  # it never got as far as a log
            logs[attempt.key] = Path(os.devnull)
    return logs, problems


def log_ends(control: Control, attempts: list[Attempt], size: int) -> dict[str, bytes]:
    """By trial: the last bytes of each log that is saved here, or runs on a node that answers."""
    ends: dict[str, bytes] = {}
    running: dict[str, list[Attempt]] = {}
    with control.store() as store:
        for attempt in attempts:
            if log := store.saved_log(attempt.key):
                with contextlib.suppress(OSError), log.open("rb") as file:
                    file.seek(max(0, log.stat().st_size - size))
                    ends[attempt.trial] = file.read()
            elif not (attempt.end or attempt.abandoned):
                running.setdefault(attempt.node, []).append(attempt)

    def read(node: Node) -> None:
        for attempt in running[node.name]:
            path = remote_path(f"{attempt.folder}/{_log_name(attempt)}")
            with Session(control.pool.link(node.target), f"tail -c {size} {path}; true") as session:
                session.patience_s = PATIENCE_S
                ends[attempt.trial] = session.finish("read the log")

    with contextlib.suppress(ClusterToolError):
        if nodes := running and [node for node in control.nodes() if node.name in running]:
            control.node_group().each(nodes, read)
    return ends


def read_logs(
    control: Control, sweep: SweepRecord, trial: str | None, rank: int, goes_on: Callable[[], bool]
) -> Iterator[LogChunk]:
    """Every attempt's log, in order. It looks for more for as long as `goes_on`."""
    offsets: dict[str, int] = {}
    finished: set[str] = set()
    with contextlib.ExitStack() as stack:
        nodes: list[Node] = []
        while True:
            again = goes_on()  # asked first, so that the last round reads the last lines
            with control.store() as store:
                attempts = [a for a in store.attempts(sweep.name, trial) if a.key not in finished]
                saved = {attempt.key: store.saved_log(attempt.key) for attempt in attempts}
            for attempt in attempts:
                if (place := _place_of(attempt, rank)) is None:
                    continue
                node, part = attempt.hosts[place], _parts_apart(attempt).get(place, attempt)
                name, offset = _log_name(attempt, rank), offsets.get(attempt.key, 0)
                copy = saved[attempt.key]
                copy = copy and copy.parent / part.trial.partition("/")[2] / name
                copy = copy if copy and copy.exists() else None
                if not copy and not nodes:
                    nodes = stack.enter_context(control.visit())
                source = (
                    _file(copy, offset) if copy else _log(control, sweep, part, name, nodes, offset)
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


def _parts_apart(attempt: Attempt) -> dict[int, Attempt]:
    """By place: each node that has a folder of its own, as if it were an attempt there."""
    return {
        place: replace(
            attempt,
            trial=f"{attempt.trial}/node-{place}",
            folder=f"{attempt.folder}.node-{place}",
            places=attempt.places[place : place + 1] or attempt.places,  # a job has only one
        )
        for place in (attempt.pulse.apart if attempt.pulse else ())
    }


def _sources(sweep: SweepRecord, attempt: Attempt, nodes: list[Node]) -> list[Node]:
    """The node that wrote the files sees them soonest; on shared storage any other will do."""
    own = [node for node in nodes if node.name == attempt.node]
    return own + [node for node in nodes if sweep.shared and node not in own]


def _collect(
    group: NodeGroup,
    sweep: SweepRecord,
    attempts: list[Attempt],
    nodes: list[Node],
    folder: Path,
    outputs: bool,
) -> list[Fetched]:
    """A result for each attempt. What one node fails to give is asked of the next that has it."""
    parts = {attempt.key: list(_parts_apart(attempt).values()) for attempt in attempts}
    attempts = [*attempts, *itertools.chain(*parts.values())]
    results = {
        attempt.key: Fetched(attempt.trial, folder / attempt.trial, error="its node is unknown")
        for attempt in attempts
    }
    shares: dict[Node, list[Attempt]] = {}

    def download(node: Node) -> dict[str, Fetched]:
        return _download(group.agent(node), shares[node], folder, outputs)

    while attempts:
        shares.clear()
        for attempt in attempts:
            for node in _sources(sweep, attempt, nodes)[:1]:
                shares.setdefault(node, []).append(attempt)
        attempts = []
        for node, outcome in zip(shares, group.each(list(shares), download), strict=True):
            results |= outcome.value or {}
            if outcome.error:
                nodes = [other for other in nodes if other != node]
                attempts += shares[node]
                error = f"{node.name}: {outcome.error}"
                results |= {
                    a.key: Fetched(a.trial, folder / a.trial, [], error) for a in shares[node]
                }
    return [_with_parts(results[key], [results[p.key] for p in parts[key]]) for key in parts]


def _with_parts(whole: Fetched, parts: list[Fetched]) -> Fetched:
    """A node that is gone takes its own log with it, but the trial's results are the lead's."""
    return replace(whole, files=[path for one in (whole, *parts) for path in one.files])


def _download(
    agent: Agent, attempts: list[Attempt], folder: Path, outputs: bool
) -> dict[str, Fetched]:
    folders = sorted({(attempt.trial, attempt.folder) for attempt in attempts})
    files: dict[str, list[Path]] = {attempt.trial: [] for attempt in attempts}
    with agent.open("pack", PATIENCE_S, folders=folders, outputs=outputs) as channel:
        header = channel.read_message()
        for path in unpack(channel, folder, only={trial.partition("/")[0] for trial in files}):
            names = path.relative_to(folder).parts
            files.get("/".join(names[:2]), files.get(names[0], [])).append(path)
        channel.finish("read the trials' files")
    problems = dict.fromkeys(header["gone"], _GONE) | header["problems"]
    errors = {trial: f"{agent.node.name}: {problem}" for trial, problem in problems.items()}
    return {
        a.key: Fetched(a.trial, folder / a.trial, files[a.trial], errors.get(a.trial))
        for a in attempts
    }


def _log_name(attempt: Attempt, rank: int = 0) -> str:
    return f"attempt-{attempt.number}{f'.rank-{rank}' * bool(rank)}.log"


def _file(path: Path, offset: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def _log(
    control: Control,
    sweep: SweepRecord,
    attempt: Attempt,
    name: str,
    nodes: list[Node],
    offset: int,
) -> Iterator[bytes]:
    path = remote_path(f"{attempt.folder}/{name}")
    end = attempt.end  # without a tail, it may never have got as far as a log
    has_log = end and end.tail and name == _log_name(attempt, end.rank)
    script = f"{'' if has_log else f'[ -e {path} ] || exit 0; '}exec tail -c +{offset + 1} {path}"
    problem = NodeError("its node is unknown")
    for node in _sources(sweep, attempt, nodes):
        try:
            session = Session(control.pool.link(node.target), script)
        except NodeError as error:
            problem = error
            continue
        with session:
            session.patience_s = PATIENCE_S
            yield from iter(session.receive, b"")
            session.finish("read the log")
        return
    raise problem
