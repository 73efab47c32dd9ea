"""On a master that is about to be taken back: retire, and start a successor. No I/O, no clock."""

from __future__ import annotations

from clustertool.providers.cloud.fleet import health, lifecycle, start
from clustertool.providers.cloud.launch.stages import stage_of
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master.failover import election
from clustertool.providers.cloud.master.state import MasterState
from clustertool.providers.cloud.tags import MasterStart

ANNOUNCE_S = 10.0  # of the notice's two minutes
RETIRE_AGAIN_S = 0.25


def has_notice(master: MasterState) -> bool:
    """The inventory has it on disk, so a process that restarts goes on with the handover."""
    record = master.fleet.inventory.records.get(master.me.id)
    return bool(record and record.doomed_at)


def is_retiring(master: MasterState) -> bool:
    return has_notice(master) and not (master.is_retired or master.calls.error(a.RetireSupervisor))


def status(master: MasterState) -> str:
    if not has_notice(master):
        return ""
    node = master.fleet.master()
    if node.machine and node.machine.id != master.me.id:
        return f"its successor is {node.machine.id}"
    return f"it has no successor: {stage_of(node)}"


def decide(master: MasterState) -> None:
    fleet, calls = master.fleet, master.calls
    if master.me.id in master.workload.doomed:
        lifecycle.take_notices(fleet, [master.me.id], master.now)
    if not has_notice(master):
        return
    fleet.roles.add("master")
    fleet.wants_master = not fleet.is_ending
    is_due = calls.is_due(a.RetireSupervisor, RETIRE_AGAIN_S, RETIRE_AGAIN_S)
    if master.has_supervisor and not master.is_retired and is_due:
        calls.make(a.RetireSupervisor(master.secrets))
    if not (start.lacks_master(fleet) and fleet.is_open and (fleet.search or fleet.may_search)):
        master.announcement = None
    elif not master.announcement:
        master.announcement = calls.ask_for(a.WriteLedger, ANNOUNCE_S)
    _make_room(master)


def start_of(master: MasterState) -> MasterStart | None:
    """The ledger says beforehand that a master may appear, unless it cannot be written."""
    if not (master.announcement and master.calls.is_over(master.announcement)):
        return None
    machines = master.fleet.inventory.machines()
    generation = election.next_generation(master.budget.ledger.generation, machines)
    return MasterStart(generation, master.me.id, master.deployment)


def _make_room(master: MasterState) -> None:
    fleet = master.fleet
    problem = fleet.problems.get(0)
    if problem and problem.quotas and start.lacks_master(fleet):
        records, busy = fleet.inventory.records.values(), master.workload.busy
        if worker := health.to_make_room(
            records, fleet.spec, problem.quotas, busy, fleet.cloud.quota_of
        ):
            worker.leaving_since, worker.made_room = master.now, True
