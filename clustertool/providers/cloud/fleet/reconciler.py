"""Keep an instance for each wanted node: start, secure, replace and dismiss. No I/O, no clock.

`fab` keeps the master with it, and the master keeps the workers and its own successor.
"""

from __future__ import annotations

import math

from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet import actions as a
from clustertool.providers.cloud.fleet import lifecycle, start
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.fleet.state import Demand, FleetState, LastRequest
from clustertool.providers.cloud.instance import IMPAIRED, OK

CHECKS_EVERY_S = 60  # the cloud runs them once a minute
DRAIN_MARGIN_S = 120.0
SAVE_S = 5.0
TERMINATE_AGAIN_S = 2.0
GIVE_UP_S = 20.0  # on a call that hangs, once every instance is to go


def observe(fleet: FleetState, result: Result, now: float) -> None:
    action, value = result.action, result.value
    match action:
        case a.ListInstances():
            fleet.may_search = not result.error
            if not result.error:
                fleet.inventory.take_listing(value, action.known, action.asked_at)
                fleet.is_review_due = True
                _read_status_checks(fleet, now)
        case a.ReadStatusChecks() if not result.error:
            _take_status_checks(fleet, value, now)
        case a.Terminate():
            for record in fleet.inventory.records.values():
                record.dismissed |= record.machine.id in action.ids
            fleet.inventory.take_terminated(value or {}, now)
        case a.LogIn() | a.ReadConsole():
            lifecycle.observe_boot(fleet, result)
        case _:
            start.observe(fleet, result, now)


def decide(fleet: FleetState, demand: Demand, now: float) -> None:
    if fleet.is_review_due:
        fleet.is_review_due = False
        lifecycle.advance(fleet, demand, now)
    lifecycle.follow_boots(fleet)
    # A process that restarts is to know what was decided, but a disk that fails holds up nothing.
    if _save(fleet) or fleet.is_ending:
        _terminate(fleet, demand, now)
        start.decide(fleet, demand, now)
    if fleet.calls.is_due(a.ListInstances, demand.list_every_s, give_up_s=_give_up_s(fleet)):
        fleet.calls.make(a.ListInstances(fleet.inventory.machines(), now))


def want_workers(fleet: FleetState, ranks: list[int]) -> None:
    """The user has asked, so whatever was given up on is tried again."""
    fleet.inventory.ranks = ranks
    for by_rank in (fleet.faults, fleet.unfit, fleet.problems, fleet.fates):
        by_rank.clear()
    fleet.search, fleet.may_search, fleet.is_review_due = None, False, True
    fleet.calls.ask_for(a.ListInstances)


def dismiss_all(fleet: FleetState, but: str) -> None:
    fleet.is_open, fleet.is_ending = False, True
    fleet.wants_master, fleet.inventory.ranks = False, []
    for key, record in fleet.inventory.records.items():
        record.dismissed |= key != but and not record.machine.is_ending


def has_stopped_starting(fleet: FleetState) -> bool:
    """No request for instances is under way or unanswered, and none will be."""
    is_known = fleet.last_request is not LastRequest.UNKNOWN
    return not fleet.is_open and (is_known or bool(fleet.calls.error(a.RepeatLastRequest)))


def problem(fleet: FleetState) -> str:
    """With the cloud, or with the disk, without which nothing is started."""
    cloud = (a.ListInstances, a.ReadStatusChecks, a.Terminate, a.RepeatLastRequest)
    kinds = (*cloud, a.SaveInstances, a.ForgetLastRequest)
    return next(filter(None, map(fleet.calls.error, kinds)), "")


def _read_status_checks(fleet: FleetState, now: float) -> None:
    """Those still awaited after every listing, and the others once a minute."""
    if fleet.calls.under_way(a.ReadStatusChecks):
        return
    is_round = now >= fleet.all_checks_at
    if is_round:
        fleet.all_checks_at = now + CHECKS_EVERY_S
    ids = [
        record.machine.id
        for record in fleet.records()
        if record.listed and record.serves and record.machine.state == "running"
        if is_round or not record.checked
    ]
    if ids:
        fleet.calls.make(a.ReadStatusChecks(ids))
    else:
        fleet.calls.skip(a.ReadStatusChecks)


def _take_status_checks(fleet: FleetState, checks: dict[str, str], now: float) -> None:
    for key, state in checks.items():
        if record := fleet.inventory.records.get(key):
            record.checked |= state == OK
            since = record.impaired_since or now
            record.impaired_since = since if state == IMPAIRED else None
            fleet.is_review_due |= state == IMPAIRED


def _save(fleet: FleetState) -> bool:
    """True once all is on disk, or the disk has had its chance."""
    calls, inventory, saved = fleet.calls, fleet.inventory, fleet.saved
    if not (saved and inventory.is_saved_as(saved)):
        fleet.saved = saved = inventory.to_save()
        fleet.saving = calls.ask_for(a.SaveInstances, SAVE_S)
    assert fleet.saving
    if not calls.has_succeeded(fleet.saving) and calls.is_due(a.SaveInstances):
        calls.make(a.SaveInstances(saved))
    return calls.is_over(fleet.saving) or calls.is_hung(a.SaveInstances, SAVE_S)


def _terminate(fleet: FleetState, demand: Demand, now: float) -> None:
    def is_drained(record: InstanceRecord) -> bool:
        if record.leaving_since is None:
            return False
        is_late = now - record.leaving_since > 2 * demand.grace_s + DRAIN_MARGIN_S
        return is_late or record.machine.id not in demand.in_use

    records = fleet.inventory.records.values() if fleet.is_ending else fleet.records()
    ids = [r.machine.id for r in records if r.dismissed or is_drained(r) if not r.machine.is_ending]
    pause_s = TERMINATE_AGAIN_S if ids == fleet.terminating else 0
    if not ids:
        fleet.calls.clear_error(a.Terminate)
    elif fleet.calls.is_due(a.Terminate, pause_s, pause_s, _give_up_s(fleet)):
        fleet.terminating = ids
        fleet.calls.make(a.Terminate(ids))


def _give_up_s(fleet: FleetState) -> float:
    return GIVE_UP_S if fleet.is_ending else math.inf
