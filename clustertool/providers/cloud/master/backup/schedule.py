"""When the store is backed up, and which commands the backup lacks. No I/O, no clock."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.calls import Result, Wait
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master.backup import pending
from clustertool.providers.cloud.master.failover import successor
from clustertool.providers.cloud.master.state import STEP_S, MasterState

BACKUP_S = 30.0  # the longest that anything waits for one
EVERY_S = 15.0  # for each megabyte of the store, since the storage bills for what is written
RAREST_S = 900.0
SOONEST_S = 1.0


class LostStoreError(ClusterToolError):
    """The master's store is damaged or emptied. That is never backed up."""


def ask_for_backup(master: MasterState, limit_s: float, with_tables: bool = False) -> Wait:
    wait = master.calls.ask_for(a.CopyStore, limit_s)
    if with_tables:
        master.backup.tables = wait
    return wait


def is_own_disk_at_fault(master: MasterState) -> bool:
    is_copying = isinstance(master.calls.under_way(a.CopyStore), a.CopyStore)
    is_hung = is_copying and master.calls.is_hung(a.CopyStore, STEP_S)
    return master.backup.is_own_disk_at_fault or is_hung


def keep_pending(master: MasterState, command: pending.Command, backup: Wait) -> bool:
    """In the ledger, until that backup is made. False if there is no room."""
    wanted = master.backup.pending | {pending.encode(command): backup}
    if has_room := sum(map(len, wanted)) <= pending.MAX_CHARACTERS:
        master.backup.pending = wanted
        master.budget.ledger = replace(master.budget.ledger, pending=tuple(wanted))
    return has_room


def decide(master: MasterState) -> None:
    backup = master.backup
    if backup.messages_sent != master.workload.messages_sent:  # or a successor sends them again
        backup.messages_sent = master.workload.messages_sent
        ask_for_backup(master, BACKUP_S)
    # The master may go at any moment, so every change is due.
    is_urgent = successor.has_notice(master) or backup.tables
    pauses_s = (SOONEST_S, SOONEST_S) if is_urgent else (backup.pause_s, EVERY_S)
    if master.published.members and master.calls.is_due(a.CopyStore, *pauses_s):
        master.calls.make(_copy_store(master) if backup.has_kit else a.UploadKit(master.deployment))


def _copy_store(master: MasterState) -> a.CopyStore:
    backup, fleet = master.backup, master.fleet
    return a.CopyStore(fleet.spec, fleet.inventory.to_save(), backup.last, bool(backup.tables))


def observe(master: MasterState, result: Result) -> None:
    backup, calls, action = master.backup, master.calls, result.action
    if isinstance(action, a.CopyStore):
        backup.is_own_disk_at_fault = bool(result.error)
        if isinstance(result.error, LostStoreError):
            step_down(master)
        elif not result.error:
            calls.go_on(a.UploadBackup(master.deployment, result.value, action.with_tables))
    elif isinstance(action, a.UploadKit) and not result.error:
        backup.has_kit = True
        calls.go_on(_copy_store(master))
    elif isinstance(action, a.UploadBackup) and not result.error:
        backup.last, backup.pause_s = action.copy or backup.last, SOONEST_S
        if action.copy:
            backup.pause_s = min(EVERY_S * max(1, action.copy.megabytes), RAREST_S)
        if backup.tables and calls.has_succeeded(backup.tables):
            backup.tables = None
        backup.pending = {
            text: wait for text, wait in backup.pending.items() if not calls.has_succeeded(wait)
        }
        ledger = master.budget.ledger
        master.budget.ledger = replace(ledger, pending=tuple(backup.pending), is_backup_signed=True)


def step_down(master: MasterState) -> None:
    """Running trials go on, and the next process adopts them."""
    if master.calls.is_due(a.StepDown):
        master.calls.make(a.StepDown(master.settings))
