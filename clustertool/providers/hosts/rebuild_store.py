"""Bring the store up to date from the records that attempts leave on the nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from clustertool.model.sweeps import (
    FinishState,
    SearchProgress,
    SweepRecord,
    SweepStage,
)
from clustertool.model.text import counted
from clustertool.nodes.access import Access
from clustertool.nodes.agent import PATIENCE_S
from clustertool.nodes.protocol import AttemptFound, ReadHistory, SweepFound
from clustertool.nodes.ship.snapshots import Snapshots
from clustertool.providers.hosts.discovery import on_each
from clustertool.store.cluster_state import Deployment
from clustertool.store.records import Store
from clustertool.supervisor.offline import cancel_waiting
from clustertool.supervisor.restore import PLAIN_NAME, rebuild_from_tickets


class History(Struct):
    sweeps: dict[str, SweepRecord | None] = {}  # all that have files; None if not described
    attempts: dict[str, AttemptFound] = {}
    problems: dict[str, str] = {}  # by node

    @property
    def unheard(self) -> set[str]:
        """The sweeps with an attempt whose end no supervisor has recorded."""
        return {one.sweep for one in self.attempts.values() if one.is_unheard}


class Imported(Struct):
    attempts: int = 0
    sweeps: list[str] = []  # those that only the nodes knew
    unknown: list[str] = []  # those that have files, but are described nowhere


def read_history(store: Store, deployment: Deployment, nodes: Sequence[Access]) -> History:
    """All that the store does not know to be over. The caller keeps the supervisor away."""
    sweeps = store.sweeps()
    storages = sorted({deployment.home, deployment.storage, *(one.storage for one in sweeps)})
    known = [a.key for one in sweeps for a in store.attempts(one.name) if a.is_over]
    history = History()

    def read(node: Access) -> None:
        others = [other.name for other in nodes if other.name != node.name]
        request = ReadHistory(storages, [], known, others)
        with node.open(deployment.id, request, PATIENCE_S) as channel:
            for found in channel.read_stream(request):
                if isinstance(found, AttemptFound):
                    history.attempts[found.key] = found
                elif isinstance(found, SweepFound):
                    _add_description(history, found, storages)

    answers, history.problems = on_each(deployment.config, nodes, read)
    if history.problems and answers and deployment.config.shared:
        nodes = [answers[0][0]]  # which sees what the others wrote
        if not on_each(deployment.config, nodes, read)[1]:
            history.problems = {}
    return history


def _add_description(history: History, found: SweepFound, storages: list[str]) -> None:
    known = history.sweeps.setdefault(found.sweep, None)
    with contextlib.suppress(msgspec.ValidationError):  # as if it were not there
        record = msgspec.convert(found.record, SweepRecord)
        is_sound = record.name == found.sweep and record.storage in storages
        is_sound &= all(map(PLAIN_NAME.fullmatch, (record.name, record.code.snapshot)))
        if is_sound and not (known and known.submitted >= record.submitted):
            history.sweeps[record.name] = record


def import_history(store: Store, history: History) -> Imported:
    imported = _add_sweeps(store, history)
    imported.attempts = rebuild_from_tickets(store, history.attempts.values())
    return imported


def cancel_without_code(store: Store, snapshots: Snapshots) -> list[str]:
    """The waiting trials of sweeps whose code is not here. Returns notes for the user."""
    return [
        f"The code of {sweep.name} is not on this machine, so {counted(count, 'waiting trial')} "
        "cannot start. Run the sweep again to queue them."
        for sweep in store.sweeps()
        if not snapshots.is_whole(sweep.code) and (count := cancel_waiting(store, sweep.name))
    ]


def describe_import(imported: Imported) -> list[str]:
    notes = [f"Took in {counted(imported.attempts, 'attempt')} from the nodes' records."]
    for name in imported.sweeps:
        notes.append(
            f"Only the nodes knew {name}, so its trials that had not begun are missing. "
            "Run the sweep again to queue them."
        )
    for name in imported.unknown:
        notes.append(
            f"The nodes have files of {name}, but no record of the sweep. "
            "Run it again, unchanged: a node takes in the results that it has."
        )
    return notes


def _add_sweeps(store: Store, history: History) -> Imported:
    imported, known = Imported(), {sweep.name for sweep in store.sweeps()}
    for name in sorted(history.sweeps.keys() - known):
        record = history.sweeps[name]
        (imported.sweeps if record else imported.unknown).append(name)
        if record:
            # Trials that had not begun left no record, so it is not known to be at its end.
            record.ending, record.search, record.output = (
                FinishState(SweepStage.OVER),
                SearchProgress(),
                "",
            )
            store.record([record])
    return imported
