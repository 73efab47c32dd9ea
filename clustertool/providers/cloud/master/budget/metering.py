"""Count the traffic and the storage, and give each node its share of the budget.

No I/O, no clock.
"""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.errors import UnreachableError
from clustertool.providers.cloud.calls import Result
from clustertool.providers.cloud.fleet.offers import HOURS_A_MONTH
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master.budget import meters, spend
from clustertool.providers.cloud.master.state import MasterState

STORAGE_EVERY_S = 20.0
LONGEST_PAUSE_S = 10.0  # for a look at whether the nodes are in use
NAMED_FAILURES, CAUSE_CHARACTERS = 3, 200  # the ledger has little room


def observe(master: MasterState, result: Result) -> None:
    state, action, tariff = master.meters, result.action, master.fleet.spec.tariff
    if not isinstance(action, a.ReadMeter):
        if result.value is not None:
            rate = result.value * tariff.efs_month / HOURS_A_MONTH
            master.budget.ledger = replace(master.budget.ledger, storage_usd_per_hour=rate)
    elif not result.error:
        state.counter.note(action.instance, result.value, tariff, master.now)
        state.installed.add(action.instance)
        state.problems.pop(action.instance, None)
    elif not isinstance(result.error, UnreachableError):  # then its totals wait for the next
        state.installed.discard(action.instance)
        state.problems[action.instance] = _brief(str(result.error))


def count_traffic(master: MasterState) -> None:
    state, ledger = master.meters, master.budget.ledger
    live = _live(master)
    traffic = state.counter.traffic(state.counter.meters.keys() - live.keys(), ledger.at)
    failed = sorted((live[key] for key in state.problems if key in live), key=lambda m: m.rank)
    unmetered = {machine.name: state.problems[machine.id] for machine in failed[:NAMED_FAILURES]}
    master.budget.ledger = replace(spend.with_traffic(ledger, traffic), unmetered=unmetered)


def decide(master: MasterState) -> None:
    calls, spec, budget = master.calls, master.fleet.spec, master.budget
    shared = master.deployment.config.shared
    is_billed = spec.file_system and spec.tariff.efs_month
    if shared and is_billed and calls.is_due(a.MeasureStorage, STORAGE_EVERY_S, STORAGE_EVERY_S):
        calls.make(a.MeasureStorage(shared))
    if budget.look_began_at is not None and calls.now - budget.look_began_at < LONGEST_PAUSE_S:
        return
    live = _live(master)
    # The trials' last saves come just before their nodes go.
    every_s = meters.interval_s(len(live)) / (5 if budget.ledger.stopped else 1)
    for node in master.published.nodes:
        key = node.instance.id if node.instance else ""
        if key in live and calls.is_due((a.ReadMeter, key), every_s, every_s):
            share, written = _share(master, live[key]), master.meters.written.get(key)
            settings = meters.settings_for(live[key], live.values(), spec, share, written)
            calls.make(a.ReadMeter(key, node, settings, key not in master.meters.installed))


def _live(master: MasterState) -> dict[str, CloudInstance]:
    return {machine.id: machine for machine in master.fleet.inventory.machines() if machine.is_live}


def _share(master: MasterState, machine: CloudInstance) -> meters.Share | None:
    ledger, meter = master.budget.ledger, master.meters.counter.meters.get(machine.id)
    if not meter:
        return None
    rate = spend.rate_of(machine, master.budget.spot) or 0
    left = spend.share_of_budget(ledger, rate + meter.usd_per_hour)
    # Once a burst has spent all of the budget, the workers' trials get no more grace.
    is_strict = bool(ledger.stopped and machine.rank and not left)
    return meters.Share(meter.total.usd(master.fleet.spec.tariff) + left, rate, is_strict)


def _brief(problem: str) -> str:
    """A secret store may refuse a value that holds {{ }}."""
    return problem.partition("\n")[0].replace("{", "(")[:CAUSE_CHARACTERS]
