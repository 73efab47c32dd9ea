"""Start the nodes that are missing, with one request under way at a time. No I/O, no clock."""

from __future__ import annotations

import math

from msgspec.structs import replace

from clustertool.model.node import role_of
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet import actions as a
from clustertool.providers.cloud.fleet import capacity, health, offers
from clustertool.providers.cloud.fleet.capacity import NodeProblem, OfferSearch
from clustertool.providers.cloud.fleet.state import Demand, FleetState, LastRequest
from clustertool.providers.cloud.master.budget import spend

FREEING_RETRY_S = 10.0
TERMINATE_S = 5.0


def observe(fleet: FleetState, result: Result, now: float) -> None:
    action, error, search = result.action, result.error, fleet.search
    if isinstance(action, a.StartInstances | a.RepeatLastRequest) and not error:
        fleet.inventory.remember(result.value)
        for machine in result.value:
            fleet.inventory.records[machine.id].adopted = False  # a listing may have been quicker
            fleet.problems.pop(machine.rank, None)
        fleet.last_request = LastRequest.ANSWERED if result.value else LastRequest.FORGOTTEN
    match action:
        case a.ForgetLastRequest() if not error:
            fleet.last_request = LastRequest.FORGOTTEN
        case a.RepeatLastRequest() if error:
            fleet.search = None
        case a.StartInstances() if isinstance(error, CloudError):
            _take_refusal(fleet, action, error, now)
        case a.ReadPrices() | a.StartInstances() if error:  # or `launch` would wait for ever
            _give_up_search(fleet, capacity.problem_of(error, now), now)
        case a.ReadPrices() if search and search.spot is None:
            _rank_offers(fleet, search, result.value, now)
        case a.StartInstances() if not result.value:  # the next search goes on
            fleet.search = None


def decide(fleet: FleetState, demand: Demand, now: float) -> None:
    calls = fleet.calls
    missing = _missing(fleet, demand, now)
    if fleet.search and not (missing and role_of(missing[0]) == role_of(fleet.search.ranks[0])):
        fleet.search = None
    if fleet.is_open and fleet.may_search and not missing:
        calls.clear_error(a.RepeatLastRequest)
    if calls.under_way(a.StartInstances):
        return
    if missing and fleet.may_search and not fleet.search and _has_made_room(fleet, missing):
        fleet.search, fleet.may_search = OfferSearch(fleet.cloud, missing), False
        types = fleet.spec.master.types + fleet.spec.workers.types
        calls.make(a.ReadPrices(frozenset(kind.name for kind in types)))
    if fleet.last_request is LastRequest.ANSWERED:
        if fleet.saving and calls.has_succeeded(fleet.saving) and calls.is_due(a.ForgetLastRequest):
            calls.make(a.ForgetLastRequest())
    elif fleet.last_request is LastRequest.UNKNOWN:
        if (fleet.search or not fleet.is_open) and calls.is_due(a.RepeatLastRequest):
            calls.make(a.RepeatLastRequest())
    elif fleet.search and fleet.search.spot is not None:
        _request(fleet, fleet.search, missing, demand, now)


def lacks_master(fleet: FleetState) -> bool:
    return fleet.wants_master and 0 not in health.holders(fleet.records())


def _missing(fleet: FleetState, demand: Demand, now: float) -> list[int]:
    """Those that may be asked for now. While there is no master, that comes first."""

    def rests(rank: int) -> bool:
        problem = fleet.problems.get(rank)
        return problem is not None and (problem.retry_at or math.inf) > now

    if not (fleet.is_open and demand.ledger and (fleet.search or fleet.may_search)):
        return []
    if lacks_master(fleet):
        # For a successor there is no later, so whatever has failed is tried again at once.
        return [0] if demand.master and (demand.master.succeeds or not rests(0)) else []
    if not demand.may_start_workers:
        return []
    held = {*health.holders(fleet.records()), *fleet.inventory.released}
    return [rank for rank in fleet.ranks if rank not in held and not rests(rank)]


def _has_made_room(fleet: FleetState, missing: list[int]) -> bool:
    """What is to go goes first. Workers that cannot be terminated are not replaced."""
    calls = fleet.calls
    if missing[0]:
        return not (calls.under_way(a.Terminate) or calls.error(a.Terminate))
    return not calls.under_way(a.Terminate) or calls.is_hung(a.Terminate, TERMINATE_S)


def _rank_offers(
    fleet: FleetState, search: OfferSearch, spot: offers.SpotPrices, now: float
) -> None:
    role, inventory = role_of(search.ranks[0]), fleet.inventory
    live = [machine for machine in inventory.machines() if machine.is_live]
    shunned = health.shunned_pools(inventory.records.values(), now)
    search.spot, search.offers = spot, offers.offers(fleet.spec, role, spot, live, shunned)
    if not search.offers:
        text = offers.why_no_offer(fleet.spec, role, spot, fleet.cloud.terms)
        _give_up_search(fleet, NodeProblem(text, False, now + capacity.CAPACITY_RETRY_S), now)


def _request(
    fleet: FleetState, search: OfferSearch, missing: list[int], demand: Demand, now: float
) -> None:
    assert demand.ledger
    ledger = spend.advance(demand.ledger, fleet.inventory.machines(), search.spot or {}, now)
    search.ranks = sorted({*search.ranks, *missing})
    if request := search.next_request(missing, ledger):
        master = None if missing[0] else demand.master
        new_rights_s = max(0, fleet.new_rights_until - fleet.calls.now)
        fleet.last_request = LastRequest.UNKNOWN
        fleet.calls.make(a.StartInstances(fleet.spec, *request, master, new_rights_s))
    else:
        _give_up_search(fleet, search.problem(fleet.spec, now), now)


def _take_refusal(
    fleet: FleetState, request: a.StartInstances, error: CloudError, now: float
) -> None:
    if error.failure not in (Failure.NO_CAPACITY, Failure.OVER_QUOTA):
        _give_up_search(fleet, capacity.problem_of(error, now), now)
        return
    fleet.last_request = LastRequest.FORGOTTEN
    if fleet.search:
        fleet.search.take_refusal(len(request.ranks), error.failure)


def _give_up_search(fleet: FleetState, problem: NodeProblem, now: float) -> None:
    search, fleet.search = fleet.search, None
    if problem.quotas and health.is_quota_freeing(fleet.inventory.records.values()):
        problem = replace(problem, needs_user=False, retry_at=now + FREEING_RETRY_S)
    held = health.holders(fleet.records())
    fleet.problems |= {
        rank: problem for rank in (search.ranks if search else ()) if rank not in held
    }
