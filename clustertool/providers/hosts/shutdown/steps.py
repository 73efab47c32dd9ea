"""`shutdown`: stop the work, then try to keep its records here, and tidy up.

Stopping comes first, and is in `halting`. Every step that reads or writes our state, the results
or the storage is only tried: it has a deadline, and its failure is a warning.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from clustertool.errors import ClusterToolError, DamagedStateError, InputError, suggest
from clustertool.model.host_ranges import fold
from clustertool.model.node import Node
from clustertool.model.outcomes import ShutdownReport
from clustertool.model.plan import DEFAULT_GRACE_S
from clustertool.model.sweeps import StopReason, SweepRecord
from clustertool.nodes.access import Access, OverSsh
from clustertool.providers.context import Control
from clustertool.providers.hosts.discovery import NO_ID, Namesake, find_namesakes
from clustertool.providers.hosts.rebuild_store import read_history, take_in
from clustertool.providers.hosts.shutdown.stop import Halted, halt, stop_daemon
from clustertool.providers.local.direct import all_nodes, busy_nodes
from clustertool.providers.local.provider import LocalFolder
from clustertool.providers.save_results import save_results, tidy_state
from clustertool.store.backup import back_up
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of
from clustertool.store.ownership import other_owner
from clustertool.supervisor import protocol as r
from clustertool.supervisor.offline import cancel_the_rest
from clustertool.util import deadline
from clustertool.util.progress import progress

T = TypeVar("T")

LOCK_S = 20.0
SUPERVISOR_S = 30.0
UNSAVED = "No results or logs were saved here. The nodes keep them."
WAY_BACK = "To rebuild the records and save them: fab attach, then fab shutdown"


class _Facts(msgspec.Struct, frozen=True):
    """What the store said before anything was stopped."""

    sweeps: list[SweepRecord]
    reached: set[str]
    used: set[str]  # the nodes that may have a trial's files
    unfinished: int


def shut_down(
    control: Control,
    delete_storage: bool,
    forget: list[str],
    output: Path,
    only_if_done: bool = False,
) -> ShutdownReport:
    with contextlib.ExitStack() as held:
        if only_if_done:  # a sweep may have come in since the supervisor looked
            held.enter_context(control.state.locked())
            with control.store() as store:
                if not (control.is_launched and store.scheduler_state(0).is_done()):
                    return ShutdownReport()
        first = _Shutdown(control, delete_storage, forget, held, only_if_done)
        report = first.run(output)
    if first.to_rebuild:
        return _rebuild_and_save(control, first.to_rebuild, report, output)
    return report


def _rebuild_and_save(
    control: Control, cluster_id: str, report: ShutdownReport, output: Path
) -> ShutdownReport:
    """All has stopped, but the state was damaged. What is rebuilt is not trusted to delete by."""
    from clustertool.providers.hosts.attach import attach

    progress.begin("rebuilding the records")
    try:
        attached = deadline.within(
            control.config.timeouts.launch_s,
            "it",
            functools.partial(attach, control, cluster_id),
            _stall_s(control),
        )
    except Exception as error:  # whatever it is, the work has stopped
        failure = _words("Could not rebuild the records", error)
        return replace(report, warnings=list(dict.fromkeys([*report.warnings, failure])))
    with contextlib.ExitStack() as held:
        again = _Shutdown(control, False, [], held, has_lock=False).run(output)
    kept = {"storage": "not deleted, because the records were rebuilt. Check them: fab results"}
    return replace(
        report,
        saved=again.saved,
        storage=again.storage,
        warnings=[one for one in report.warnings if one != UNSAVED] + again.warnings,
        leftovers=again.leftovers | (kept if report.leftovers else {}),
        notes=[*attached.notes, *again.notes],
    )


def _stall_s(control: Control) -> float:
    timeouts = control.config.timeouts
    return timeouts.connect_s + timeouts.silence_s + deadline.FILE_S


class _Shutdown:
    def __init__(
        self,
        control: Control,
        delete_storage: bool,
        forget: list[str],
        held: contextlib.ExitStack,
        has_lock: bool,
    ) -> None:
        self._control, self._config, self._state = control, control.config, control.state
        self._delete_storage, self._forget, self._held = delete_storage, set(forget), held
        self._is_local = control.config.provider == "local"
        self._warnings: list[str] = []  # any of them keeps the storage
        self._notes: list[str] = []
        self._is_hung = False  # the state folder, which is then not waited for again
        self._is_damaged = False
        self.to_rebuild: str | None = None  # the cluster's id, after `run`
        self._known = self._on_state("Could not read the state", self._read)
        if self._known and not has_lock:
            self._lock()
        self._facts = self._known and self._on_state("Could not read the store", self._read_facts)
        # Whether we know which nodes have anything of ours.
        self._is_sure = bool(self._known and self._facts and self._known.nodes + self._known.former)
        self._was_running = bool(self._known and self._known.launched)
        self._nodes = self._nodes_to_visit()

    def run(self, output: Path) -> ShutdownReport:
        known, facts = self._known, self._facts
        unfinished = facts.unfinished if facts else 0
        if self._was_running and unfinished:
            self._cancel_trials()
        if known:
            self._mark_stopped(known)
        halted = self._halt()
        leftovers = self._account_for(halted)
        is_ours = known and known.id not in {one.id for one in halted.others}
        saved: list[Path] = []
        is_deleted = False
        if known and facts and is_ours:
            problems = halted.unreached | halted.failed
            nodes = [node for node in self._nodes if node.name not in problems]
            self._close_records(known, nodes, self._delete_storage or unfinished > 0)
            may_delete = self._delete_storage and not self._may_still_write(halted)
            # Or its files would go on record as deleted, and later be deleted unsaved.
            may_delete &= facts.used.isdisjoint(halted.unreached)
            saved, is_deleted = self._save_and_clean(known, nodes, output, may_delete, leftovers)
        elif self._warnings:
            self._warnings.append(UNSAVED)
        if self._is_local and not (halted.is_anothers and not known):
            leftovers |= stop_daemon(LocalFolder(self._state).daemon)
        self._control.pool.close()
        if self._is_damaged and not (leftovers or self._is_hung or self._forget):
            self.to_rebuild = self._own_id(halted)
        if self._delete_storage and not is_deleted and (known or halted.ours or self._warnings):
            why = "not every log is saved yet" if is_ours else "it is not known what it holds"
            why = "trials may still write there" if leftovers else why
            why = "a node was not reached" if halted.unreached.keys() & leftovers else why
            leftovers["storage"] = f"not deleted, because {why}"
        storage = None
        if known and facts and facts.sweeps and is_ours and not is_deleted:
            storage = self._control.provider.location(known.storage)
        was_running = self._was_running and bool(is_ours)
        return ShutdownReport(
            was_running or any(one.running_on for one in halted.ours),
            unfinished * was_running or sum(one.trials for one in halted.ours),
            saved,
            storage,
            list(dict.fromkeys(self._warnings)),
            leftovers,
            self._notes + [WAY_BACK] * self._is_damaged,
        )

    def _own_id(self, halted: Halted) -> str | None:
        """Only where there is no doubt, since rebuilding also takes the cluster over."""
        if known := self._known:
            is_anothers = known.id in {one.id for one in halted.others}
            is_ours = known.origin and not (is_anothers or other_owner(known, self._config))
            return known.id if is_ours else None
        found = halted.ours
        if self._is_local and not halted.others:  # it has seen only the nodes that were busy
            found = self._on_nodes("Could not read the nodes' records", self._on_disk) or []
        return found[0].id if len(found) == 1 else None

    def _on_disk(self) -> list[Namesake]:
        found, _ = find_namesakes(self._config, all_nodes(self._state))
        return [one for one in found if one.is_ours(origin_of(self._config), None)]

    def _try(
        self, failure: str, work: Callable[[], T], seconds: float, stall_s: float = math.inf
    ) -> T | None:
        try:
            return deadline.within(seconds, "it", work, stall_s)
        except Exception as error:  # whatever it is, the rest must go on
            self._warn(failure, error)
        return None

    def _on_state(self, failure: str, work: Callable[[], T]) -> T | None:
        limit_s, path = self._config.timeouts.launch_s, self._state.path
        try:
            return None if self._is_hung else deadline.within(limit_s, path, work, deadline.FILE_S)
        except Exception as error:
            self._is_hung = isinstance(error, deadline.HungError)
            self._warn(failure, error)
        return None

    def _warn(self, failure: str, error: Exception) -> None:
        self._is_damaged |= isinstance(error, DamagedStateError)
        self._warnings.append(_words(failure, error))

    def _read(self) -> Deployment | None:
        self._state.check_not_lost()
        return self._state.read()

    def _read_facts(self) -> _Facts:
        with self._control.store() as store:
            unfinished = sum(store.unfinished().values())
            sweeps = store.sweeps()
            kept = (sweep.name for sweep in sweeps if not sweep.files_deleted)
            used = {attempt.node for name in kept for attempt in store.attempts(name)}
            return _Facts(sweeps, store.reached(), used, unfinished)

    def _lock(self) -> None:
        def take() -> None:
            self._held.enter_context(self._state.locked(wait_s=LOCK_S))

        progress.begin("waiting for other commands on this cluster")
        self._try("It went on without the lock", take, LOCK_S + deadline.FILE_S)
        self._known = self._on_state("Could not read the state", self._read)

    def _nodes_to_visit(self) -> list[Node]:
        known, listed = self._known, []
        stored = known.former + known.nodes if known else []
        if not self._is_local:
            try:
                listed = self._control.provider.running(known)
            except ClusterToolError:
                if not stored:
                    raise
        nodes = {node.name: node for node in stored}
        for node in listed:
            if node.name in nodes and _has_moved(nodes[node.name]):
                nodes[node.name] = replace(nodes[node.name], target=node.target)
            elif self._delete_storage or not self._is_sure:
                nodes.setdefault(node.name, node)
        for name in sorted(self._forget - nodes.keys()) if self._is_sure else ():
            raise InputError(f"--forget: there is no node `{name}`. {suggest(name, nodes)}")
        wanted = set(nodes)
        if known and self._facts and self._is_sure and not self._delete_storage:
            # A node may have been reached an instant before that could be recorded.
            wanted = self._facts.reached | {node.name for node in known.nodes if known.launched}
        return [node for name, node in nodes.items() if name in wanted - self._forget]

    def _cancel_trials(self) -> None:
        """Through the supervisor, which records how each one ends."""
        control = self._control

        def cancel() -> None:
            control.nodes()  # brings back a `local` server that has died
            control.hosting.client.tell(r.Cancel(None, reason=StopReason.SHUTDOWN))

        progress.begin("stopping the trials, which get their grace period")
        limit_s = 2 * self._grace_s + self._config.timeouts.silence_s + 2 * SUPERVISOR_S
        try:
            deadline.within(SUPERVISOR_S, "The supervisor", cancel)
            wait = functools.partial(control.wait_until_stopped, lambda attempt: True)
            deadline.within(limit_s, "The store", wait)
        except Exception as error:  # the nodes then stop them by themselves
            self._notes.append(_words("The trials were stopped without the supervisor", error))

    @property
    def _grace_s(self) -> float:
        sweeps = self._facts.sweeps if self._facts else []
        return max((sweep.plan.stop_grace_s for sweep in sweeps), default=DEFAULT_GRACE_S)

    def _mark_stopped(self, known: Deployment) -> None:
        """From here on, no other command starts the supervisor again."""
        known.nodes = [node for node in known.nodes if node.name not in self._forget]
        known.former = [node for node in known.former if node.name not in self._forget]
        failure = "Could not record the shutdown here. Run it again before any other command"
        self._try(failure, lambda: self._state.mark_stopped(known), deadline.FILE_S)

    def _halt(self) -> Halted:
        over_ssh = functools.cache(lambda: self._over_ssh(self._nodes))
        find = functools.partial(busy_nodes, self._state) if self._is_local else over_ssh
        return halt(self._config, self._state, self._known, find, self._grace_s)

    def _over_ssh(self, nodes: list[Node]) -> Sequence[Access]:
        deployment, pool = Deployment(id=NO_ID, config=self._config), self._control.pool
        return [OverSsh(pool, deployment, node, has_agent=self._is_sure) for node in nodes]

    def _may_still_write(self, halted: Halted) -> bool:
        reached = self._facts.reached if self._facts else set()
        return bool(halted.failed or reached & halted.unreached.keys())

    def _account_for(self, halted: Halted) -> dict[str, str]:
        """Note what was found. Returns why each node may still run something of ours."""
        name, reached = self._config.name, self._facts.reached if self._facts else set()
        leftovers = halted.failed | {
            node: problem
            for node, problem in halted.unreached.items()
            # If we never got in, nothing of ours is there.
            if node in reached or self._delete_storage or not self._is_sure
        }
        visited = {node.name for node in self._nodes} | self._forget
        for one in halted.ours:
            if one.running_on and not (self._known and self._known.id == one.id):
                self._notes.append(
                    f"The nodes knew `{name}` (id {one.id}) as launched from here, so it was "
                    f"stopped. Its files are kept. For its results: fab attach --id {one.id}"
                )
                names = one.record.nodes if one.record and not self._is_local else ()
                unlisted = "it was in the cluster, but the cluster file no longer lists it"
                leftovers |= {node: unlisted for node in names if node not in visited}
        for one in (one for one in halted.others if one.running_on):
            text = f"{one.describe(name)}, and was left alone. "
            text += f"To take it over: fab attach --id {one.id}"
            if one.record or self._is_sure:
                self._notes.append(text)
            else:  # an earlier release launched it, perhaps from here
                leftovers[fold(one.running_on)] = text
        return leftovers

    def _close_records(self, known: Deployment, nodes: list[Node], asks_nodes: bool) -> None:
        """With `asks_nodes`, a trial that has finished unheard keeps its result."""

        def catch_up() -> None:
            access = all_nodes(self._state) if self._is_local else self._over_ssh(nodes)
            with self._control.store() as store:
                history = read_history(store, known, access)
                unknown = take_in(store, history).unknown
            for node, problem in history.problems.items():
                self._warnings.append(f"{node}: its trials' records were not read: {problem}")
            if unknown and self._delete_storage:
                self._warnings.append(
                    f"The storage has files of {', '.join(unknown)}, which the store does not "
                    f"know. Run that sweep again, or delete its folder in {known.storage}/sweeps."
                )

        def close() -> None:
            with self._control.store() as store:
                store.verify()
                cancel_the_rest(store)
                for name in self._forget:
                    store.mark_cleaned(name)
            self._state.socket.unlink(missing_ok=True)

        progress.begin("recording how the trials ended")
        if asks_nodes and nodes and not self._is_hung:
            self._on_nodes("Could not read the nodes' records", catch_up)
        self._on_state("Could not record the shutdown", close)

    def _on_nodes(self, failure: str, work: Callable[[], T]) -> T | None:
        return self._try(failure, work, self._config.timeouts.launch_s, _stall_s(self._control))

    def _save_and_clean(
        self,
        known: Deployment,
        nodes: list[Node],
        output: Path,
        may_delete: bool,
        leftovers: dict[str, str],
    ) -> tuple[list[Path], bool]:
        """Returns the folders of results, and whether the storage was deleted."""
        control, visit, saved = self._control, contextlib.ExitStack(), []
        if self._is_hung:
            return [], False
        enter = functools.partial(visit.enter_context, control.provider.visit(nodes))
        nodes = self._on_nodes("Could not reach the nodes' files", enter) or []
        if self._nodes:
            save = functools.partial(save_results, control, nodes, output, self._warnings)
            saved = self._on_nodes(f"Not all was saved in {output}", save) or []
        deleting = may_delete and not self._warnings
        progress.begin("deleting files" if deleting else "tidying up")
        if deleting:
            with control.store() as store:
                folders = {known.home, known.storage, *(one.storage for one in store.sweeps())}
            leftovers |= control.clean(nodes, sorted(folders))
        else:
            failure = "its set-up could not be forgotten"
            problems = self._on_nodes("Could not tidy up", lambda: control.clean(nodes, [])) or {}
            self._notes += [f"{node}: {failure}: {why}" for node, why in problems.items()]
        control.pool.close()
        self._on_state("Could not tidy up", visit.close)
        if deleting:
            control.provider.release(delete_storage=True)
        # After a warning, the store may not know all that is in use.
        if deleting or not self._warnings:
            self._on_state("Could not tidy up", lambda: tidy_state(control, known, deleting))
        self._on_state("Could not copy the store", lambda: back_up(self._state))
        return saved, deleting


def _has_moved(node: Node) -> bool:
    """Its key or its SSH configuration has, with the project."""
    return not all(map(os.path.exists, filter(None, (node.target.key, node.target.config))))


def _words(failure: str, error: Exception) -> str:
    if isinstance(error, DamagedStateError):
        return error.summary
    return f"{failure}: {error if isinstance(error, ClusterToolError | OSError) else repr(error)}"
