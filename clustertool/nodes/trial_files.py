"""Bring trials' logs and outputs from the nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from clustertool.errors import NodeError
from clustertool.model.node import Node
from clustertool.model.sweeps import Attempt, SweepRecord
from clustertool.nodes.agent import Agent
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.protocol import Pack, PackHeader
from clustertool.ssh.commands import remote_path
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import Session
from clustertool.ssh.transfer import PATIENCE_S, unpack


class Fetched(msgspec.Struct, frozen=True):
    trial: str
    folder: Path
    files: list[Path] = []
    error: str | None = None
    is_gone: bool = False  # the error is that its folder has been deleted


class LogChunk(msgspec.Struct, frozen=True):
    trial: str
    attempt: int
    node: str
    data: bytes = b""
    error: str | None = None


def parts_apart(attempt: Attempt) -> dict[int, Attempt]:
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


def download_attempts(
    group: NodeGroup,
    sweep: SweepRecord,
    attempts: list[Attempt],
    nodes: list[Node],
    folder: Path,
    outputs: bool,
) -> list[Fetched]:
    """A result for each attempt. What one node fails to give is asked of the next that has it."""
    parts = {attempt.key: list(parts_apart(attempt).values()) for attempt in attempts}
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
    with agent.open(Pack(folders, outputs)) as channel:
        header = channel.read_message(PackHeader)
        for path in unpack(channel, folder, only={trial.partition("/")[0] for trial in files}):
            names = path.relative_to(folder).parts
            files.get("/".join(names[:2]), files.get(names[0], [])).append(path)
        channel.finish("read the trials' files")
    problems = dict.fromkeys(header.gone, "its folder is no longer there") | header.problems
    errors = {trial: f"{agent.node.name}: {problem}" for trial, problem in problems.items()}
    gone = set(header.gone) - header.problems.keys()
    return {
        a.key: Fetched(
            a.trial, folder / a.trial, files[a.trial], errors.get(a.trial), a.trial in gone
        )
        for a in attempts
    }


def log_name(attempt: Attempt, rank: int = 0) -> str:
    return f"attempt-{attempt.number}{f'.rank-{rank}' * bool(rank)}.log"


def stream_log(
    pool: Pool,
    sweep: SweepRecord,
    attempt: Attempt,
    name: str,
    nodes: list[Node],
    offset: int,
) -> Iterator[bytes]:
    path = remote_path(f"{attempt.folder}/{name}")
    end = attempt.end  # without a tail, it may never have got as far as a log
    has_log = end and end.tail and name == log_name(attempt, end.rank)
    script = f"{'' if has_log else f'[ -e {path} ] || exit 0; '}exec tail -c +{offset + 1} {path}"
    problem = NodeError("its node is unknown")
    for node in _sources(sweep, attempt, nodes):
        try:
            session = Session(pool.link(node.target), script)
        except NodeError as error:
            problem = error
            continue
        with session:
            session.patience_s = PATIENCE_S
            yield from iter(session.receive, b"")
            session.finish("read the log")
        return
    raise problem
