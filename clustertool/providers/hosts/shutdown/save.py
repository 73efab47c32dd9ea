"""After the work has stopped: close its records, save them here, and clean the nodes."""

from __future__ import annotations

import contextlib
from pathlib import Path

from msgspec import Struct

from clustertool.model.node import Node
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.clean import clean_nodes
from clustertool.providers.hosts.rebuild_store import import_history, read_history
from clustertool.providers.hosts.shutdown.best_effort import ShutdownSteps
from clustertool.providers.hosts.shutdown.scope import ShutdownScope
from clustertool.providers.save_results import save_results, tidy_state
from clustertool.store.backup import back_up
from clustertool.supervisor.offline import cancel_the_rest
from clustertool.util.progress import progress


class Saved(Struct, frozen=True):
    folders: list[Path] = []
    is_storage_deleted: bool = False
    problems: dict[str, str] = {}  # of the deletion, by node


def close_records(
    hosts: HostSet, steps: ShutdownSteps, scope: ShutdownScope, nodes: list[Node]
) -> None:
    """The nodes are asked first, so that a trial that has finished unheard keeps its result."""
    context, known = hosts.context, scope.known

    def catch_up() -> None:
        assert known
        with context.store() as store:
            history = read_history(store, known, hosts.access(nodes, scope.is_certain))
            unknown = import_history(store, history).unknown
        for node, problem in history.problems.items():
            steps.warnings.append(f"{node}: its trials' records were not read: {problem}")
        if unknown and scope.delete_storage:
            steps.warnings.append(
                f"The storage has files of {', '.join(unknown)}, which the store does not "
                f"know. Run that sweep again, or delete its folder in {known.storage}/sweeps."
            )

    def close() -> None:
        with context.store() as store:
            store.verify()
            cancel_the_rest(store)
            for name in scope.forget:
                store.mark_cleaned(name)
        context.state.socket.unlink(missing_ok=True)

    progress.begin("recording how the trials ended")
    if (scope.delete_storage or scope.unfinished) and nodes and not steps.is_state_hung:
        steps.on_nodes("Could not read the nodes' records", catch_up)
    steps.on_state("Could not record the shutdown", close)


def save_and_clean(
    hosts: HostSet,
    steps: ShutdownSteps,
    scope: ShutdownScope,
    nodes: list[Node],
    output: Path,
    may_delete: bool,
) -> Saved:
    context, known, serving = hosts.context, scope.known, contextlib.ExitStack()
    assert known
    if steps.is_state_hung:
        return Saved()

    def reach() -> list[Node]:
        return serving.enter_context(hosts.serving(nodes))

    def save() -> list[Path]:
        return save_results(context, reached, output, steps.warnings)

    reached = steps.on_nodes("Could not reach the nodes' files", reach) or []
    saved = steps.on_nodes(f"Not all was saved in {output}", save) if scope.nodes else []
    deleting, problems = may_delete and not steps.warnings, {}
    progress.begin("deleting files" if deleting else "tidying up")
    if deleting:
        with context.store() as store:
            folders = {known.home, known.storage, *(one.storage for one in store.sweeps())}
        problems = clean_nodes(context, reached, sorted(folders))
    else:
        untidy = steps.on_nodes("Could not tidy up", lambda: clean_nodes(context, reached)) or {}
        steps.notes += [f"{n}: its set-up could not be forgotten: {w}" for n, w in untidy.items()]
    context.pool.close()
    steps.on_state("Could not tidy up", serving.close)
    if deleting:
        hosts.delete_nodes()
    # After a warning, the store may not know all that is in use.
    if deleting or not steps.warnings:
        steps.on_state("Could not tidy up", lambda: tidy_state(context, known, deleting))
    steps.on_state("Could not copy the store", lambda: back_up(context.state))
    return Saved(saved or [], deleting, problems)
