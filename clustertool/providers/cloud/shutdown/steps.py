"""`shutdown` on a cloud. Saving the results comes first, but nothing may keep the bill running.

Stopping needs only the cloud's instance service. Whatever touches the state folder, the master or
the results folder is an attempt with a deadline.
"""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

from msgspec.structs import replace

from clustertool.errors import InputError
from clustertool.model.outcomes import ShutdownReport
from clustertool.model.text import counted, dollars
from clustertool.providers.cloud.account import ClusterCache
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.launch.plan import describe_other
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.repair_state import repair_state
from clustertool.providers.cloud.shutdown.locate import (
    LocalState,
    ShutdownTarget,
    left_billing,
    locate,
    read_local_state,
)
from clustertool.providers.cloud.shutdown.remove import remove_cluster
from clustertool.providers.cloud.shutdown.save import ResultSaver
from clustertool.providers.cloud.shutdown.storage import delete_our_folder, kept_storage_text
from clustertool.providers.save_results import tidy_state
from clustertool.store.cluster_state import StateFolder
from clustertool.util.deadline import attempt

NOT_SAVED = (
    "not deleted, because it may hold results that are not saved here. To save them: "
    "fab results --collect. To delete them all the same, add: --forget master"
)


def shut_down(
    context: CloudContext,
    delete_storage: bool,
    forget: list[str],
    output: Path,
    region: str | None = None,
) -> ShutdownReport:
    """With the master in `forget`, it is not asked for its results.

    `region` is given by a caller that searches several.
    """
    for name in set(forget) - {"master"}:
        raise InputError(
            f"--forget {name}: on `{context.config.provider}`, only the master can be forgotten."
        )
    config, limit_s = context.config, context.config.timeouts.silence_s
    with contextlib.ExitStack() as stack:
        warnings, is_usable = _take_state(context, stack, limit_s)
        known = read_local_state(context.state, config.provider, limit_s)
        target = locate(context.account.cloud_type, config, known, region)
        billing = left_billing(target.others, known, target.owner)
        notes = [describe_other(other) for other in target.others]
        left = {
            f"`{config.name}` with id {one.identity.id}": (
                f"it runs {counted(len(one.live), 'instance')}, and bills. It was launched from "
                "another machine or folder, or by someone else. To stop it: "
                f"fab attach --id {one.identity.id}, then fab shutdown"
            )
            for one in billing
        }
        if not target.identity:
            left |= {target.cloud.terms.cloud: target.problems[0]} if target.problems else {}
            if delete_storage and not forget and known.cache:
                left |= delete_our_folder(context, None)
            if not (known.cache or region):  # so `launch` may have had another region or account
                notes.append(
                    f"Only {target.cloud.region} of the account {target.account} was searched. "
                    "For every region: fab list-clusters --all-regions"
                )
            return ShutdownReport(warnings=warnings, leftovers=left, notes=notes)
        work = context if is_usable else _with_scratch_state(context, known, stack)
        shutdown = _CloudShutdown(context, ResultSaver(work, target), target, known)
        report = shutdown.run(delete_storage, bool(forget), output, is_behind=bool(warnings))
    return replace(
        report,
        warnings=warnings + report.warnings,
        leftovers=report.leftovers | left,
        notes=notes + report.notes,
    )


class _CloudShutdown:
    def __init__(
        self, context: CloudContext, saver: ResultSaver, target: ShutdownTarget, known: LocalState
    ) -> None:
        assert target.identity
        self._context, self._saver, self._target = context, saver, target
        self._config, self._cloud, self._identity = context.config, target.cloud, target.identity
        is_same = known.cache and known.cache.identity.id == target.identity.id
        self._cache: ClusterCache | None = known.cache if is_same else None
        self._limit_s = self._config.timeouts.silence_s + self._config.timeouts.connect_s
        self._tracker = InstanceTracker(self._cloud, self._identity, None)

    def run(
        self, delete_storage: bool, forgets: bool, output: Path, is_behind: bool
    ) -> ShutdownReport:
        saver, found, config = self._saver, self._target.found, self._config
        was_running = not found or found.state != "storage only"  # its master may be unlisted yet
        saver.prepare(is_behind)
        ledger = self._stop_all_but_the_master(asks_master=not forgets)
        is_removed = False
        try:
            if saver.context is not self._context:  # a `launch` with the lock is to give up
                attempt(self._limit_s, lambda: _mark(self._context, launched=False))
            saver.save(output)
            last_bill = self._cache.bill if self._cache else None
            latest = ledger or last_bill
            # This machine may never have seen them.
            has_sweeps = saver.has_sweeps or (latest.has_sweeps if latest else self._has_storage)
            is_needed = delete_storage and not forgets
            is_needed &= saver.has_failed or (saver.is_stale and has_sweeps)
            deleting = delete_storage and not is_needed
            kept = {"storage": NOT_SAVED} if is_needed else {}
            if deleting:
                kept = delete_our_folder(saver.context, saver.master)
            attempt(self._limit_s, lambda: _hang_up(saver.context))
            spec = self._cache.spec if self._cache else None
            left, bill = remove_cluster(
                self._cloud, self._identity, config, spec, self._tracker, deleting
            )
            is_removed = not left
        finally:
            if not is_removed:  # so that commands still find what is left, in its own region
                attempt(self._limit_s, self._stay_launched)
        deleted = deleting and not kept and not (config.file_system == "create" and left)
        self._record(is_removed, deleted, bill)
        notes = [_bill_text(bill)] if is_removed and bill and bill != last_bill else []
        if deleted:
            notes.append("Deleted the trials' files and the data on the shared storage.")
        elif not delete_storage:
            is_stale = saver.has_failed or (saver.is_stale and not saver.is_ranking_final)
            notes += kept_storage_text(self._cloud, config, self._identity, is_stale, self._limit_s)
        return ShutdownReport(
            was_running, saver.cancelled, saver.saved, None, saver.warnings, kept | left, notes
        )

    @property
    def _has_storage(self) -> bool:
        found = self._target.found
        is_unknown = self._config.file_system != "create" or self._target.problems
        return bool(is_unknown or (found and found.file_systems))

    def _stop_all_but_the_master(self, asks_master: bool) -> Ledger | None:
        """So that the others do not bill while the logs come over, and no successor takes over.

        A master that does not answer goes with them.
        """
        saver, tracker, found = self._saver, self._tracker, self._target.found
        tracker.remember([*(found.machines if found else ()), *saver.machines])
        tracker.expect([self._cache.master] if self._cache and self._cache.master else [])
        ledger, cause = attempt(self._limit_s, self._cloud.secret_store(self._identity).ledger)
        if asks_master:
            live = [m for m in election.masters_in(found.machines if found else ()) if m.is_live]
            saver.stop_the_trials(live[-1] if cause and live else None)
        tracker.remember(saver.machines)
        for ended in (machine for machine in saver.machines if machine.is_ending):
            tracker.records[ended.id].machine = ended  # we may have last seen it running
        spared = saver.master and saver.master.instance and saver.master.instance.id
        machines = sorted(tracker.machines(), key=lambda machine: machine.rank)
        with contextlib.suppress(CloudError):  # the removal will say so
            tracker.terminate([m.id for m in machines if m.id != spared and not m.is_ending])
        return ledger

    def _stay_launched(self) -> None:
        _mark(self._context, launched=True)
        self._context.account.tracker().keep(self._tracker.machines())

    def _record(self, is_removed: bool, deleted: bool, bill: Ledger | None) -> None:
        saver = self._saver

        def record(context: CloudContext) -> None:
            account, is_saved_here = context.account, context is saver.context
            _mark(context, launched=not is_removed)
            if account.cache:
                is_whole = is_saved_here and not (saver.is_stale or saver.has_failed)
                account.update_cache(
                    is_current=deleted or is_whole, bill=bill or account.cache.bill
                )
            if is_removed:
                account.forget_instances()
                account.disconnect()
            if is_removed and account.cache:
                account.update_cache(master=None, spec=None if deleted else account.cache.spec)
            if is_removed or deleted:
                tidy_state(context, context.deployment(), deleted)

        if cause := attempt(self._limit_s, lambda: record(self._context))[1]:
            saver.warnings.append(f"The shutdown is not wholly on record here: {cause}.")


def _take_state(
    context: CloudContext, stack: contextlib.ExitStack, limit_s: float
) -> tuple[list[str], bool]:
    """Repair the state folder and lock it. Returns what is wrong, and whether it can be used."""
    state = context.state
    damaged, cause = attempt(2 * limit_s, lambda: repair_state(state, context.account.cloud_type))
    warnings = (
        [f"Damaged or missing in {state.path}, and set aside: {', '.join(damaged)}."]
        if damaged
        else []
    )
    if not cause:
        _, cause = attempt(2 * limit_s, lambda: stack.enter_context(state.locked(wait_s=limit_s)))
    if cause:
        warnings.append(f"Going on without {state.path}: {cause.partition('. ')[0]}.")
    return warnings, not cause


def _with_scratch_state(
    context: CloudContext, known: LocalState, stack: contextlib.ExitStack
) -> CloudContext:
    """The master can give all that saving needs. With no folder to be had, saving will say so."""
    try:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        state = StateFolder(Path(folder, context.config.name))
        scratch = CloudContext(
            context.account.cloud_type,
            context.config,
            state,
            context.pool.keyring,
            context.open_bucket,
        )
        scratch.state.path.mkdir()
        stack.callback(scratch.pool.close)
        if known.deployment:
            scratch.state.write(known.deployment)
        if known.cache:
            scratch.account.keep(known.cache)
    except OSError:
        return context
    return scratch


def _mark(context: CloudContext, launched: bool) -> None:
    context.state.write(replace(context.deployment(), launched=launched))


def _hang_up(context: CloudContext) -> None:
    context.use_master(None)
    context.hosting.client.patience_s = type(context.hosting.client).patience_s
    context.pool.close()


def _bill_text(bill: spend.Ledger) -> str:
    if bill.incomplete:
        return "What it cost is unknown, because an instance had no known price."
    return f"Its instances, storage and traffic cost about {dollars(bill.usd)}."
