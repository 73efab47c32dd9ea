"""What has been spent, and when the cluster must stop. No I/O, no clock."""

from __future__ import annotations

import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cloud import SPOT, Limits
from clustertool.model.text import dollars, duration
from clustertool.providers.cloud.fleet.offers import SpotPrices, total
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master.budget.traffic import Traffic

FORMAT = 1
POWER_OFF_S = 15  # from a node's deadline to the end of its bill
SLACK_S = 3
LINGER_S, LONGEST_LINGER_S = 5, 60
LAST_RENEWALS_S = 15
UNLISTED_S = 60
WIND_UP_S = 60  # from the trials' end to the last instance's
STOP_MARGIN_S = 30
LONGEST_BURST_S = 90  # the rest of a long grace period counts at the mean rate


UNSAVED = ". Its last backup failed, so the results lack the last trials until --collect or launch"


class Ledger(Struct, frozen=True, kw_only=True):
    """The spend up to one moment. A cloud may forget an ended instance within an hour."""

    format: int = FORMAT
    at: float
    usd: float = 0  # with the traffic and the storage
    incomplete: bool = False  # something without a price has run, so `usd` is too low
    instances: int = 0
    usd_per_hour: float = 0  # of those instances
    deadline: float = 0  # when those instances power off, unless they hear more
    started: float  # of the latest master's run, from which `max_lifetime` counts
    limits: Limits = Limits()
    heard_at: float = 0  # from a supervisor; `at` also moves while `--collect` runs a master
    stopped: str = ""  # why it shut itself down
    is_visit: bool = False  # the master is up for `--collect` alone
    has_sweeps: bool = False  # so the storage holds results
    supervised: bool = False  # a supervisor has run since the last `fab shutdown`
    generation: int = 0  # of the last master that took over
    masters: tuple[CloudInstance, ...] = ()  # any that may be too new for the listings
    succession: str = ""  # how it stands, once that master has had a spot notice
    traffic: Traffic = Traffic()
    unmetered: dict[str, str] | None = None  # why, by node. None from the first release's master.
    storage_usd: float = 0
    storage_usd_per_hour: float = 0
    spared_until: float = 0  # a burst of traffic leaves this long for a clean stop
    is_backup_signed: bool = False  # the first release did not sign it
    pending: tuple[str, ...] = ()  # commands that the backup lacks
    # What the same instance-hours would have cost more on demand. None once any is unknown.
    saved_usd: float | None = None
    saved_usd_per_hour: float | None = None

    @property
    def on_demand_usd(self) -> float | None:
        return None if self.incomplete else total([self.usd, self.saved_usd])


def unmetered(ledger: Ledger) -> dict[str, str]:
    if ledger.supervised and ledger.unmetered is None and not ledger.is_visit:
        return {"all nodes": "an earlier release launched them. To upgrade them: fab launch"}
    return ledger.unmetered or {}


def successor_may_hide_until(ledger: Ledger) -> float:
    """A master can end between its request for one and its note of the answer, and listings lag."""
    is_noted = any(m.generation > ledger.generation and m.is_live for m in ledger.masters)
    return ledger.heard_at + UNLISTED_S if ledger.succession and not is_noted else 0


def rate_of(machine: CloudInstance, spot: SpotPrices) -> float | None:
    now = spot.get((machine.type, machine.zone)) if machine.market == SPOT else None
    return total([now or machine.instance_usd, machine.extras_usd])


def saving_of(machine: CloudInstance, spot: SpotPrices) -> float | None:
    """An hour, against its type's price on demand."""
    if machine.market != SPOT:
        return 0
    paid = spot.get((machine.type, machine.zone)) or machine.instance_usd
    return None if paid is None or machine.on_demand_usd is None else machine.on_demand_usd - paid


def advance(
    ledger: Ledger, machines: Iterable[CloudInstance], spot: SpotPrices, now: float
) -> Ledger:
    """Where the cloud no longer says when an instance ended, it counts until its deadline."""
    now = max(now, ledger.at)
    usd, incomplete = ledger.usd, ledger.incomplete
    accounted: list[float] = []  # the rates of those in the ledger whose fate is known
    live: list[float] = []
    last_end, goes_on = ledger.at, False  # of the instances in the ledger
    # The first release did not count the savings, so only an empty ledger can begin to.
    saved = [ledger.saved_usd if ledger.usd or ledger.instances else 0]
    unseen_saving, live_saving = ledger.saved_usd_per_hour or 0, []
    for machine in machines:
        is_new = machine.launched > ledger.at
        if machine.is_live:
            end = now
        elif machine.ended is not None:
            end = min(machine.ended, now)
        elif is_new:
            end = min(now, machine.launched + ledger.limits.orphan_after_s)
        else:
            continue
        if end < ledger.at or (end == ledger.at and not machine.is_live):
            continue
        rate = rate_of(machine, spot)
        incomplete |= rate is None
        hours = max(0, end - max(machine.launched, ledger.at)) / 3600
        saving = saving_of(machine, spot)
        usd += (rate or 0) * hours
        saved.append(saving and saving * hours)
        unseen_saving -= 0 if is_new else saving or 0
        live_saving += [saving] if machine.is_live else []
        accounted += [] if is_new else [rate or 0]
        live += [rate or 0] if machine.is_live else []
        if not is_new:
            last_end, goes_on = max(last_end, end), goes_on or machine.is_live
    if len(accounted) < ledger.instances:
        unseen_s = max(0, min(now, ledger.deadline + POWER_OFF_S) - ledger.at)
        usd += max(0, ledger.usd_per_hour - sum(accounted)) * unseen_s / 3600
        saved.append(unseen_saving * unseen_s / 3600)
        last_end = max(last_end, ledger.at + unseen_s)
    stored = ledger.storage_usd_per_hour * (now - ledger.at) / 3600
    # Nodes keep to their shares of the budget, so an estimate does not go beyond it.
    unread = ledger.traffic.usd_per_hour * (last_end - ledger.at) / 3600
    unread = min(unread, max(0, (ledger.limits.budget_usd or math.inf) - usd))
    traffic = replace(ledger.traffic, unread_usd=ledger.traffic.unread_usd + unread)
    return replace(
        ledger,
        at=now,
        usd=usd + stored + unread,
        incomplete=incomplete,
        instances=len(live),
        usd_per_hour=sum(live),
        traffic=traffic if goes_on else traffic.ended(),
        storage_usd=ledger.storage_usd + stored,
        saved_usd=total(saved),
        saved_usd_per_hour=total(live_saving),
    )


def with_traffic(ledger: Ledger, traffic: Traffic) -> Ledger:
    """Traffic is known only afterwards. It must not power the master off before its last backup."""
    after = replace(ledger, usd=ledger.usd + traffic.usd - ledger.traffic.usd, traffic=traffic)
    soonest = min(last_moment(ledger), ledger.at + WIND_UP_S)
    return replace(after, spared_until=soonest) if last_moment(after) < soonest else after


def running_rate(ledger: Ledger) -> float:
    return ledger.usd_per_hour + ledger.storage_usd_per_hour + ledger.traffic.usd_per_hour


def share_of_budget(ledger: Ledger, usd_per_hour: float) -> float:
    """What is left for a node that costs so much, traffic included. All shares last as long."""
    budget, rate = ledger.limits.budget_usd, running_rate(ledger)
    if budget is None or not (rate and usd_per_hour):
        return math.inf
    return max(0, budget - ledger.usd) * min(1, usd_per_hour / rate)


def budget_end(ledger: Ledger, more_per_hour: float = 0) -> float:
    """If there is no more traffic. That comes in bursts, so its rate sets no node's deadline."""
    budget = ledger.limits.budget_usd
    if budget is None or not ledger.usd_per_hour + more_per_hour:
        return math.inf
    rate = ledger.usd_per_hour + ledger.storage_usd_per_hour + more_per_hour
    return ledger.at + (budget - ledger.usd + ledger.traffic.unread_usd) / rate * 3600


def last_moment(ledger: Ledger, more_per_hour: float = 0) -> float:
    """The latest that any node may power off, whether or not a supervisor lives."""
    by_budget = max(budget_end(ledger, more_per_hour) - POWER_OFF_S, ledger.spared_until)
    return min(by_budget, _lifetime_end(ledger))


def node_deadline(ledger: Ledger, now: float) -> float:
    return min(last_moment(ledger), now + ledger.limits.orphan_after_s)


def is_renewal_due(
    told: float, deadline: float, orphan_after_s: float, now: float, is_retiring: bool = False
) -> bool:
    """One that only follows the clock can wait, unless this may be the last chance.

    One that a limit sets must be exact.
    """
    follows_clock = deadline >= now + orphan_after_s - SLACK_S
    lag_s = min(orphan_after_s / 4, LAST_RENEWALS_S if is_retiring else math.inf)
    return not -SLACK_S < deadline - told < (lag_s if follows_clock else SLACK_S)


def reason_to_stop(ledger: Ledger, idle_s: float, grace_s: float, now: float) -> str:
    """A hard limit is met early enough for the trials to have their `grace_s`."""
    limits = ledger.limits

    def is_near(end: float) -> bool:
        return end - now <= min(grace_s + WIND_UP_S, (end - ledger.started) / 2)

    if is_near(budget_end(ledger) - POWER_OFF_S):
        return f"its budget of {dollars(limits.budget_usd)} was nearly spent"
    # A save that is under way gets one grace period before the signal, and one after it.
    traffic, stop_s = ledger.traffic, 2 * grace_s + STOP_MARGIN_S
    peak, burst_s = traffic.peak_usd_per_hour, min(stop_s, LONGEST_BURST_S)
    reserve = (peak * burst_s + traffic.usd_per_hour * (stop_s - burst_s)) / 3600
    reserve += traffic.unread_usd
    if is_near(budget_end(replace(ledger, usd=ledger.usd + reserve)) - POWER_OFF_S):
        return (
            f"its budget of {dollars(limits.budget_usd)} was nearly spent, with traffic of up to "
            f"{dollars(peak / 60)} a minute"
        )
    if is_near(_lifetime_end(ledger)):
        return f"it had reached its max_lifetime of {duration(limits.max_lifetime_s)}"
    if limits.idle_shutdown_s is not None and idle_s >= limits.idle_shutdown_s:
        return f"it had been idle for {duration(limits.idle_shutdown_s)}"
    return ""


def reason_when_done(done_s: float, unasked_s: float) -> str:
    """A command that follows the last sweep gets a moment to bring its results home."""
    is_left_alone = min(done_s, unasked_s) >= LINGER_S or done_s >= LONGEST_LINGER_S
    return "its sweeps were done, and one had shutdown_when_done" if is_left_alone else ""


def _lifetime_end(ledger: Ledger) -> float:
    return ledger.started + (ledger.limits.max_lifetime_s or math.inf)
