"""When the cluster shuts itself down, and in which steps. No I/O, no clock.

Every step has a limit, so whatever fails or hangs, the next one is taken.
"""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet import reconciler
from clustertool.providers.cloud.fleet.actions import ListInstances
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import workers
from clustertool.providers.cloud.master.backup import schedule
from clustertool.providers.cloud.master.backup.schedule import BACKUP_S
from clustertool.providers.cloud.master.budget import limits, spend
from clustertool.providers.cloud.master.budget.final_results import begin_saving
from clustertool.providers.cloud.master.state import STEP_S, MasterState, Shutdown, Stage, Waiting
from clustertool.supervisor.notify.events import shutdown_events

LAST_STEPS_S = 180.0


def begin_if_due(master: MasterState) -> None:
    budget = master.budget
    if master.shutdown or not (reason := _reason(master)):
        return
    master.calls.log(f"shutting down, because {reason}")
    budget.ledger = replace(budget.ledger, stopped=reason)
    master.stop_taking_work(reason)
    master.shutdown = Shutdown(Waiting(Stage.BEGINNING, until=master.calls.now + STEP_S), reason)


def observe(master: MasterState, result: Result) -> None:
    assert master.shutdown
    master.shutdown.can_stop_trials = not result.error


def advance(master: MasterState) -> None:
    if master.fleet.is_ending:  # any that turns up late goes too
        reconciler.dismiss_all(master.fleet, but=master.me.id)
    while master.shutdown and (waiting := _next_step(master, master.shutdown)):
        master.shutdown.waiting = waiting


def _reason(master: MasterState) -> str:
    budget, now = master.budget, master.calls.now
    if not master.workload.is_done:
        budget.worked_at = now
    reason = budget.ledger.stopped or limits.reason_to_stop(master)
    reason = reason or workers.reason_to_stop(master)
    if master.workload.is_done and not (reason or master.closing):
        return spend.reason_when_done(now - budget.worked_at, now - budget.asked_at)
    return reason


def _next_step(master: MasterState, shutdown: Shutdown) -> Waiting | None:
    calls, fleet, now, waiting = master.calls, master.fleet, master.calls.now, shutdown.waiting
    is_late = now >= waiting.until
    is_over = bool(waiting.wait and calls.is_over(waiting.wait))
    if waiting.stage is Stage.BEGINNING:
        _share_out_time(master, shutdown)
    match waiting.stage:
        case Stage.BEGINNING if master.published.members:
            events = shutdown_events(shutdown.reason, master.now, limits.is_out_of_budget(master))
            stop = a.StopTrials(master.secrets, events)
            return Waiting(Stage.SUPERVISOR, calls.make(stop, STEP_S))
        case Stage.BEGINNING | Stage.SUPERVISOR if is_over or is_late:
            return Waiting(Stage.TRIALS, until=now + shutdown.patience_s)
        case Stage.TRIALS if is_late or not (shutdown.can_stop_trials and _is_winding_up(master)):
            shutdown.backup = schedule.ask_for_backup(master, shutdown.backup_s, with_tables=True)
            return Waiting(Stage.BACKUP, shutdown.backup)
        case Stage.BACKUP if is_over:
            return Waiting(Stage.LAST_START, until=now + STEP_S)
        case Stage.LAST_START if is_late or reconciler.has_stopped_starting(fleet):
            reconciler.dismiss_all(fleet, but=master.me.id)
            listing = calls.ask_for(ListInstances)
            return Waiting(Stage.OTHER_INSTANCES, listing, until=now + LAST_STEPS_S / 2)
        case Stage.OTHER_INSTANCES if is_late or _is_alone(master, waiting):
            return Waiting(Stage.LAST_BACKUP, begin_saving(master))
        case Stage.LAST_BACKUP if is_over or not waiting.wait:
            return _after_last_backup(master, shutdown)
        case Stage.LEDGER if is_over:
            return Waiting(Stage.OWN_END, calls.make(a.TerminateSelf(master.me.id), STEP_S))
        case Stage.OWN_END if is_over:
            master.budget.cut_off = min(master.budget.cut_off, master.now)
            if calls.error(a.TerminateSelf) and calls.is_due(a.TerminateSelf):
                calls.make(a.TerminateSelf(master.me.id))
    return None


def _is_winding_up(master: MasterState) -> bool:
    """Messages go out before the last backup, so that it has them as sent."""
    return bool(master.workload.busy or master.workload.has_last_messages)


def _share_out_time(master: MasterState, shutdown: Shutdown) -> None:
    """Anew until the supervisor has answered: a new process knows no grace period before that."""
    left_s = spend.last_moment(master.budget.ledger) - master.now
    # A save that is under way gets one grace period before the signal.
    shutdown.patience_s = min(2 * master.workload.grace_s + spend.STOP_MARGIN_S, 2 * left_s / 3)
    shutdown.backup_s = min(BACKUP_S, max(1, left_s / 6))
    # From here on, the nodes' own deadlines end the bill whatever fails.
    master.budget.cut_off = master.now + shutdown.patience_s + LAST_STEPS_S


def _is_alone(master: MasterState, waiting: Waiting) -> bool:
    """By a listing from after its last request for instances."""
    assert waiting.wait
    others = (m for m in master.fleet.inventory.machines() if m.id != master.me.id)
    return master.calls.has_succeeded(waiting.wait) and all(m.is_ending for m in others)


def _after_last_backup(master: MasterState, shutdown: Shutdown) -> Waiting | None:
    """Its disk has the only current store, and by now it bills alone.

    If that disk is what has failed, waiting saves nothing: the trials' own records have the rest.
    """
    budget, calls = master.budget, master.calls
    assert shutdown.backup
    is_saved = calls.has_succeeded(shutdown.backup)
    last_try = min(budget.cut_off, spend.last_moment(budget.ledger)) - BACKUP_S
    if is_saved or schedule.is_own_disk_at_fault(master) or master.now >= last_try:
        stopped = shutdown.reason + spend.UNSAVED * (not is_saved)
        budget.ledger, budget.written = replace(budget.ledger, stopped=stopped), None
        return Waiting(Stage.LEDGER, calls.ask_for(a.WriteLedger, STEP_S))
    return None
