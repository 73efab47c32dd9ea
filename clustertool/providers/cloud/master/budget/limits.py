"""Count the spend, keep the ledger, renew the nodes' deadlines, and watch for idleness.

No I/O, no clock.
"""

from __future__ import annotations

import math

from msgspec.structs import replace

from clustertool.config.cloud import Limits
from clustertool.model.cluster_events import ClusterEvent, EventKind
from clustertool.model.text import dollars
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.failover import election, successor
from clustertool.providers.cloud.master.state import MasterState, Stage

SOONEST_S = 1.0
WRITE_EVERY_S = 60.0
RETIRING_WRITE_EVERY_S = 10.0
WRITE_EVERY_USD = 0.05  # of traffic
PRICES_EVERY_S = 60.0
LOOK_EVERY_S = 60.0
WARN_AT = 0.8  # of the budget
READINGS_S = 5.0  # that a look waits for those under way


def take_over_ledger(master: MasterState) -> None:
    count_spend(master)
    take_limits(master, master.settings.spec.limits)
    master.budget.ledger = replace(
        master.budget.ledger,
        supervised=True,
        is_visit=False,
        unmetered={},
        stopped=master.closing,
        generation=master.me.generation,
    )
    _note_masters(master)


def take_limits(master: MasterState, limits: Limits) -> None:
    if limits != master.budget.ledger.limits:
        master.budget.ledger = replace(master.budget.ledger, limits=limits, spared_until=0)


def count_spend(master: MasterState) -> None:
    budget = master.budget
    counted = spend.advance(
        budget.ledger, master.fleet.inventory.machines(), budget.spot, master.now
    )
    budget.ledger = replace(counted, heard_at=counted.at)


def reason_to_stop(master: MasterState) -> str:
    budget, workload = master.budget, master.workload
    idle_s = budget.idle_at - max(budget.used_at, workload.active_at)
    return spend.reason_to_stop(budget.ledger, idle_s, workload.grace_s, master.now)


def is_out_of_budget(master: MasterState) -> bool:
    ledger = master.budget.ledger
    alone = replace(ledger.limits, max_lifetime_s=None, idle_shutdown_s=None)
    grace_s = master.workload.grace_s
    return bool(spend.reason_to_stop(replace(ledger, limits=alone), 0, grace_s, master.now))


def observe(master: MasterState, result: Result) -> None:
    budget, action = master.budget, result.action
    if isinstance(action, a.LookForUse):
        began_at, budget.look_began_at = budget.look_began_at, None
        if result.value:
            budget.used_at = master.calls.now
        elif not result.error and began_at is not None:
            budget.idle_at = began_at
    elif result.error:
        if isinstance(action, a.WriteLedger):  # it may have had its effect or not
            budget.written = None
    elif isinstance(action, a.FollowPrices):
        count_spend(master)  # up to now, at the old prices
        budget.spot = budget.spot | result.value
    elif isinstance(action, a.Announce):
        budget.warned_of = action.events[0].key
    elif isinstance(action, a.SetDeadline):
        budget.deadlines[action.instance] = action.deadline
    elif isinstance(action, a.WriteLedger):
        budget.written, master.meters.written = action.ledger, master.meters.being_written
        budget.may_hold_commands = bool(action.ledger.pending)


def decide(master: MasterState) -> None:
    _note_masters(master)
    _renew_deadlines(master)
    _look_for_use(master)
    _warn_of_budget(master)
    if master.calls.is_due(a.FollowPrices, PRICES_EVERY_S, PRICES_EVERY_S):
        live = (machine for machine in master.fleet.inventory.machines() if machine.is_live)
        master.calls.make(a.FollowPrices(frozenset(machine.type for machine in live)))
    _write_ledger(master)


def _warn_of_budget(master: MasterState) -> None:
    """In time to raise it. A successor gives the same key, so the warning is not repeated."""
    ledger = master.budget.ledger
    usd = ledger.limits.budget_usd
    if usd is None or ledger.usd < WARN_AT * usd or master.closing or not master.published.members:
        return
    key = f"budget {usd} since {ledger.started}"
    if key != master.budget.warned_of and master.calls.is_due(a.Announce):
        cause = f"{dollars(ledger.usd)} of its budget of {dollars(usd)} is spent"
        event = ClusterEvent(key=key, kind=EventKind.BUDGET, at=master.now, cause=cause)
        master.calls.make(a.Announce(master.secrets, [event]))


def _note_masters(master: MasterState) -> None:
    masters = election.masters_in(master.fleet.inventory.machines())
    succession = successor.status(master)
    master.budget.ledger = replace(master.budget.ledger, masters=masters, succession=succession)


def _renew_deadlines(master: MasterState) -> None:
    budget, calls, now = master.budget, master.calls, master.now
    if calls.now < budget.renews_from or not master.published.nodes:
        return
    deadline = min(spend.node_deadline(budget.ledger, now), budget.cut_off)
    orphan_after_s, is_retiring = budget.ledger.limits.orphan_after_s, successor.has_notice(master)
    budget.ledger = replace(budget.ledger, deadline=deadline)
    for node in master.published.nodes:
        key = node.instance.id if node.instance else ""
        told = budget.deadlines.get(key, math.inf)
        is_due = spend.is_renewal_due(told, deadline, orphan_after_s, now, is_retiring)
        if is_due and calls.is_due((a.SetDeadline, key), SOONEST_S, SOONEST_S):
            calls.make(a.SetDeadline(key, node, deadline))


def _look_for_use(master: MasterState) -> None:
    """A node that cannot be reached is no reason to go on paying."""
    budget, calls = master.budget, master.calls
    # Booting is set-up too. Waiting for capacity, with no trial queued, is not.
    if master.fleet.boots:
        budget.used_at = calls.now
    limit_s = budget.ledger.limits.idle_shutdown_s
    quiet_s = calls.now - max(budget.used_at, master.workload.active_at, budget.idle_at)
    if not (master.published.members and calls.is_due(a.LookForUse)):
        return
    if limit_s is None or quiet_s < min(LOOK_EVERY_S, limit_s / 4):
        budget.look_began_at = None
        return
    if budget.look_began_at is None:
        budget.look_began_at = calls.now
    # A meter's reading is a command over SSH, and would pass for someone's use of the cluster.
    is_reading = any(isinstance(action, a.ReadMeter) for action in calls.all_under_way())
    if not is_reading or calls.now - budget.look_began_at >= READINGS_S:
        calls.make(a.LookForUse(master.deployment, master.published.nodes))


def _write_ledger(master: MasterState) -> None:
    budget, calls, shutdown = master.budget, master.calls, master.shutdown
    if shutdown and shutdown.waiting.stage in (Stage.LEDGER, Stage.OWN_END):
        budget.ledger = replace(budget.ledger, deadline=min(budget.cut_off, master.now))
    if not calls.is_due(a.WriteLedger, SOONEST_S):
        return
    if not budget.written or _is_worth_writing(budget.ledger, budget.written):
        meters = master.meters
        meters.being_written = {key: meter.total for key, meter in meters.counter.meters.items()}
        budget.may_hold_commands |= bool(budget.ledger.pending)
        calls.make(a.WriteLedger(budget.ledger))
    elif calls.is_asked_for(a.WriteLedger):
        calls.skip(a.WriteLedger)
        master.decide_at = 0


def _is_worth_writing(ledger: Ledger, written: Ledger) -> bool:
    every_s = RETIRING_WRITE_EVERY_S if ledger.succession else WRITE_EVERY_S
    return (
        ledger.at - written.at >= every_s
        or _terms(ledger) != _terms(written)
        or _metered(ledger) - _metered(written) >= WRITE_EVERY_USD
    )


def _metered(ledger: Ledger) -> float:
    return ledger.traffic.efs_usd + ledger.traffic.transfer_usd


def _terms(ledger: Ledger) -> tuple[object, ...]:
    return (
        *(ledger.instances, ledger.usd_per_hour, ledger.limits, ledger.stopped, ledger.has_sweeps),
        *(ledger.masters, ledger.succession, ledger.traffic.meters),
        *(ledger.is_backup_signed, ledger.pending, list(spend.unmetered(ledger))),
    )
