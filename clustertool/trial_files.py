"""Bring trials' logs and outputs from the nodes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from clustertool.control import Control
from clustertool.errors import ClusterToolError, NodeError
from clustertool.nodes.fleet import Fleet
from clustertool.nodes.node import Node
from clustertool.ssh.commands import remote_path
from clustertool.ssh.session import Session
from clustertool.ssh.transfer import PATIENCE_S, unpack
from clustertool.sweep.model import Attempt, SweepRecord, TrialState

FOLLOW_S = 0.3
CHUNK_BYTES = 1 << 20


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
    control: Control, sweep: SweepRecord, attempts: list[Attempt], folder: Path
) -> list[Fetched]:
    """The folder of each attempt, less the code and data that it was only shown."""
    if sweep.files_deleted:
        raise ClusterToolError(f"The files of {sweep.name} went with shutdown --delete-storage.")
    with _visiting(control) as nodes:
        return _collect(control.fleet(), sweep, attempts, nodes, folder, outputs=True)


def save_records(
    control: Control, sweep: SweepRecord, nodes: list[Node], folder: Path
) -> dict[str, str]:
    """Copy the logs and metrics that are not here yet. Returns the problems, by node."""
    with control.store() as store:
        attempts = [a for a in store.attempts(sweep.name) if not store.saved_log(a.key)]
    names = {node.name for node in nodes}
    attempts = [attempt for attempt in attempts if sweep.shared or attempt.node in names]
    fetched = _collect(control.fleet(), sweep, attempts, nodes, folder, outputs=False)
    problems = {}
    with control.store() as store:
        for attempt, result in zip(attempts, fetched, strict=True):
            log = result.folder / _log_name(attempt)
            if log in result.files:
                store.mark_saved(attempt.key, log.absolute())
            elif result.error and not result.error.endswith(_GONE):
                problems[attempt.node] = result.error.removeprefix(f"{attempt.node}: ")
    return problems


def read_logs(
    control: Control, sweep: SweepRecord, trial: str | None, follow: bool
) -> Iterator[LogChunk]:
    """Every attempt's log, in order. With `follow`, until the trials have ended."""
    offsets: dict[str, int] = {}
    finished: set[str] = set()
    with contextlib.ExitStack() as stack:
        nodes: list[Node] = []
        while True:
            with control.store() as store:
                # In this order, so that an attempt that starts in between is not missed.
                waiting = store.results(sweep.name, trial, TrialState.QUEUED) if follow else []
                attempts = [a for a in store.attempts(sweep.name, trial) if a.key not in finished]
                saved = {attempt.key: store.saved_log(attempt.key) for attempt in attempts}
                paused = any(s.paused for s in store.sweeps() if s.name == sweep.name)
            for attempt in attempts:
                copy, offset = saved[attempt.key], offsets.get(attempt.key, 0)
                if not copy and not nodes:
                    nodes = stack.enter_context(_visiting(control))
                source = (
                    _file(copy, offset) if copy else _log(control, sweep, attempt, nodes, offset)
                )
                try:
                    for data in source:
                        offsets[attempt.key] = offsets.get(attempt.key, 0) + len(data)
                        yield LogChunk(attempt.trial, attempt.number, attempt.node, data)
                except NodeError as error:
                    finished.add(attempt.key)
                    yield LogChunk(attempt.trial, attempt.number, attempt.node, error=str(error))
                if attempt.end or attempt.abandoned:
                    finished.add(attempt.key)
            is_open = any(attempt.key not in finished for attempt in attempts)
            if not follow or not (is_open or attempts or (waiting and not paused)):
                return
            time.sleep(FOLLOW_S)


_GONE = "its folder is no longer there"


def _visiting(control: Control) -> contextlib.AbstractContextManager[list[Node]]:
    deployment = control.deployment()
    known = {node.name: node for node in deployment.nodes + deployment.former}
    return control.provider.visit(list((known | {n.name: n for n in control.nodes()}).values()))


def _sources(sweep: SweepRecord, attempt: Attempt, nodes: list[Node]) -> list[Node]:
    """The node that wrote the files sees them soonest; on shared storage any other will do."""
    own = [node for node in nodes if node.name == attempt.node]
    return own + [node for node in nodes if sweep.shared and node not in own]


def _collect(
    fleet: Fleet,
    sweep: SweepRecord,
    attempts: list[Attempt],
    nodes: list[Node],
    folder: Path,
    outputs: bool,
) -> list[Fetched]:
    results = {
        attempt.key: Fetched(attempt.trial, folder / attempt.trial, error="its node is unknown")
        for attempt in attempts
    }
    failed: set[str] = set()
    while attempts:
        usable = [node for node in nodes if node.name not in failed]
        shares: dict[Node, list[Attempt]] = {}
        for attempt in attempts:
            for node in _sources(sweep, attempt, usable)[:1]:
                shares.setdefault(node, []).append(attempt)

        def download(node: Node, shares: dict[Node, list[Attempt]] = shares) -> None:
            folders = sorted({(attempt.trial, attempt.folder) for attempt in shares[node]})
            with fleet.agent(node).open(
                "pack", PATIENCE_S, folders=folders, outputs=outputs
            ) as talk:
                gone = talk.hear()["gone"]
                files: dict[str, list[Path]] = {}
                for path in unpack(talk, folder):
                    files.setdefault(path.relative_to(folder).parts[0], []).append(path)
                if b'"error"' in (rest := talk.finish("read the trials' files")):
                    raise NodeError(rest.strip(b"\0\n").decode(errors="replace"))
            for attempt in shares[node]:
                trial = attempt.trial
                error = f"{node.name}: {_GONE}" if trial in gone else None
                results[attempt.key] = Fetched(trial, folder / trial, files.get(trial, []), error)

        attempts = []
        for (node, share), outcome in zip(
            shares.items(), fleet.each(list(shares), download), strict=True
        ):
            for attempt in share if outcome.error else ():
                error = f"{node.name}: {outcome.error}"
                results[attempt.key] = Fetched(attempt.trial, folder / attempt.trial, error=error)
                failed.add(node.name)
                attempts.append(attempt)
    return list(results.values())


def _log_name(attempt: Attempt) -> str:
    return f"attempt-{attempt.number}.log"


def _file(path: Path, offset: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def _log(
    control: Control, sweep: SweepRecord, attempt: Attempt, nodes: list[Node], offset: int
) -> Iterator[bytes]:
    path = remote_path(f"{attempt.folder}/{_log_name(attempt)}")
    has_log = attempt.end and attempt.end.tail  # else it may never have got as far as a log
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
