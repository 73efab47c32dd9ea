"""The steps of a shutdown, in order. Stopping comes first, and is the only one that must work."""

from __future__ import annotations

import contextlib
from pathlib import Path

from msgspec.structs import replace

from clustertool.model.outcomes import ShutdownReport
from clustertool.model.sweeps import StopReason
from clustertool.providers.context import Context
from clustertool.providers.hosts.attach import attach
from clustertool.providers.hosts.base import HostSet
from clustertool.providers.hosts.discovery import find_clusters
from clustertool.providers.hosts.shutdown.best_effort import ShutdownSteps, failure_text
from clustertool.providers.hosts.shutdown.leftovers import (
    find_leftovers,
    is_still_ours,
    may_delete,
    why_not_deleted,
)
from clustertool.providers.hosts.shutdown.master import take_final_store
from clustertool.providers.hosts.shutdown.save import Saved, close_records, save_and_clean
from clustertool.providers.hosts.shutdown.scope import SUPERVISOR_S, ShutdownScope, read_scope
from clustertool.providers.hosts.shutdown.stop import Stopped, stop_work
from clustertool.store.origin import origin_of
from clustertool.store.ownership import other_owner
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting.leftovers import forget_leftovers
from clustertool.supervisor.hosting.protocol import SetSecrets
from clustertool.supervisor.notify.shutdown import announce_shutdown
from clustertool.util import deadline
from clustertool.util.progress import progress

UNSAVED = "No results or logs were saved here. The nodes keep them."
HOW_TO_REBUILD = "To rebuild the records and save them: fab attach, then fab shutdown"


def shut_down(
    hosts: HostSet, delete_storage: bool, forget: list[str], output: Path, only_if_done: bool
) -> ShutdownReport:
    context, asked = (
        hosts.context,
        ShutdownScope(delete_storage=delete_storage, forget=frozenset(forget)),
    )
    with contextlib.ExitStack() as lock:
        if only_if_done:  # a sweep may have come in since the supervisor looked
            lock.enter_context(context.state.locked())
            with context.store() as store:
                if not (context.is_launched and store.scheduler_state(0).is_done()):
                    return ShutdownReport()
        report, to_rebuild = _stop_and_save(hosts, asked, None if only_if_done else lock, output)
    return _rebuild_and_save(hosts, to_rebuild, report, output) if to_rebuild else report


def _stop_and_save(
    hosts: HostSet, asked: ShutdownScope, lock: contextlib.ExitStack | None, output: Path
) -> tuple[ShutdownReport, str | None]:
    """Also returns the cluster's id, if its state is damaged and should now be rebuilt."""
    context, steps = hosts.context, ShutdownSteps(hosts.context)
    scope = read_scope(context, steps, asked, lock)
    if scope.was_running and scope.unfinished and not scope.is_replica_stale:
        _cancel_trials(hosts, steps, scope.grace_s)
    if scope.was_running and not (scope.is_replica_stale or steps.is_state_hung):
        announce_shutdown(context.hosting)
    if scope.known and scope.known.hosted_on and not scope.is_replica_stale:
        # It may be on another login node, whose own disk we do not see.
        deadline.attempt(SUPERVISOR_S, lambda: context.on_master.client.ask(SetSecrets({})))
    _mark_stopped(context, steps, scope)
    stopped = stop_work(hosts, scope)
    if is_still_ours(scope, stopped):
        scope = take_final_store(context, steps, scope, stopped.unreached | stopped.failed)
    leftovers, notes = find_leftovers(context.config, scope, stopped)
    steps.notes += stopped.notes + notes
    saved = Saved()
    if scope.has_store and is_still_ours(scope, stopped):
        nodes = [n for n in scope.nodes if n.name not in stopped.unreached | stopped.failed]
        close_records(hosts, steps, scope, nodes)
        saved = save_and_clean(hosts, steps, scope, nodes, output, may_delete(scope, stopped))
        steps.on_state("Could not tidy up", lambda: forget_leftovers(context.state))
    elif steps.warnings:
        steps.warnings.append(UNSAVED)
    leftovers |= saved.problems
    if scope.known or not stopped.is_anothers:
        leftovers |= hosts.stop_serving()
    context.pool.close()
    can_rebuild = steps.is_state_damaged and not (leftovers or steps.is_state_hung or scope.forget)
    to_rebuild = _own_id(hosts, steps, scope, stopped) if can_rebuild else None
    return _report(hosts, steps, scope, stopped, saved, leftovers), to_rebuild


def _cancel_trials(hosts: HostSet, steps: ShutdownSteps, grace_s: float) -> None:
    """Through the supervisor, which records how each one ends."""
    context = hosts.context

    def cancel() -> None:
        hosts.nodes()  # brings back a server of ours that has died
        context.hosting.client.ask(r.Cancel(None, reason=StopReason.SHUTDOWN))

    progress.begin("stopping the trials, which get their grace period")
    limit_s = 2 * grace_s + context.config.timeouts.silence_s + 2 * SUPERVISOR_S
    try:
        deadline.within(SUPERVISOR_S, "The supervisor", cancel)
        deadline.within(limit_s, "The store", lambda: context.wait_until_stopped(lambda _: True))
    except Exception as error:  # the nodes then stop them by themselves
        steps.notes.append(failure_text("The trials were stopped without the supervisor", error))


def _mark_stopped(context: Context, steps: ShutdownSteps, scope: ShutdownScope) -> None:
    """From here on, no other command starts the supervisor again."""
    if known := scope.known:
        kept = replace(
            known,
            nodes=[node for node in known.nodes if node.name not in scope.forget],
            former=[node for node in known.former if node.name not in scope.forget],
            former_masters=[n for n in known.former_masters if n.name not in scope.forget],
        )
        failure = "Could not record the shutdown here. Run it again before any other command"
        steps.within(deadline.FILE_S, failure, lambda: context.state.mark_stopped(kept))


def _report(
    hosts: HostSet,
    steps: ShutdownSteps,
    scope: ShutdownScope,
    stopped: Stopped,
    saved: Saved,
    leftovers: dict[str, str],
) -> ShutdownReport:
    known, is_ours, is_kept = (
        scope.known,
        is_still_ours(scope, stopped),
        not saved.is_storage_deleted,
    )
    if scope.delete_storage and is_kept and (known or stopped.ours or steps.warnings):
        why = why_not_deleted(scope, stopped, leftovers)
        leftovers = leftovers | {"storage": f"not deleted, because {why}"}
    was_running, has_files = scope.was_running and is_ours, scope.sweeps and is_ours and is_kept
    return ShutdownReport(
        was_running=was_running or any(one.running_on for one in stopped.ours),
        cancelled=scope.unfinished * was_running or sum(one.trials for one in stopped.ours),
        saved=saved.folders,
        storage=hosts.location(known.storage) if known and has_files else None,
        warnings=list(dict.fromkeys(steps.warnings)),
        leftovers=leftovers,
        notes=steps.notes + [HOW_TO_REBUILD] * steps.is_state_damaged,
    )


def _own_id(
    hosts: HostSet, steps: ShutdownSteps, scope: ShutdownScope, stopped: Stopped
) -> str | None:
    """Only where there is no doubt, since rebuilding also takes the cluster over."""
    config = hosts.context.config
    if known := scope.known:
        is_ours = known.origin and is_still_ours(scope, stopped) and not other_owner(known, config)
        return known.id if is_ours else None

    def ids_on_disk() -> list[str]:
        found, _ = find_clusters(config, hosts.access(scope.nodes, has_agent=False))
        return [one.id for one in found if one.is_ours(origin_of(config), None)]

    ids = [one.id for one in stopped.ours]
    if not (config.hosts or stopped.others):  # with none listed, only the busy ones were found
        ids = steps.on_nodes("Could not read the nodes' records", ids_on_disk) or []
    return ids[0] if len(ids) == 1 else None


def _rebuild_and_save(
    hosts: HostSet, cluster_id: str, report: ShutdownReport, output: Path
) -> ShutdownReport:
    """All has stopped, but the state was damaged. What is rebuilt is not trusted to delete by."""
    steps = ShutdownSteps(hosts.context)
    progress.begin("rebuilding the records")
    attached = steps.on_nodes("Could not rebuild the records", lambda: attach(hosts, cluster_id))
    if not attached:
        return replace(report, warnings=list(dict.fromkeys(report.warnings + steps.warnings)))
    with contextlib.ExitStack() as lock:
        asked = ShutdownScope(delete_storage=False, forget=frozenset())
        again, _ = _stop_and_save(hosts, asked, lock, output)
    kept = {"storage": "not deleted, because the records were rebuilt. Check them: fab results"}
    return replace(
        report,
        saved=again.saved,
        storage=again.storage,
        warnings=[one for one in report.warnings if one != UNSAVED] + again.warnings,
        leftovers=again.leftovers | (kept if report.leftovers else {}),
        notes=[*attached.notes, *again.notes],
    )
