"""The decisions about traffic: what it costs, who has counted it, and when it stops the cluster."""

import math

import msgspec
import pytest
from msgspec.structs import replace

from clustertool.config.cloud import Limits
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.budget.traffic import (
    GB,
    Reading,
    Tariff,
    Traffic,
    TrafficCounter,
    Volume,
)

US = Tariff(0.03, 0.06, 0.01, 0.09, 0.30, assumed=False)
HOUR = 3600
WORKERS = [
    CloudInstance(
        id=f"i-{n}",
        rank=n,
        state="running",
        type="g5.xlarge",
        market="on-demand",
        zone="a",
        launched=0,
        instance_usd=0.45,
        extras_usd=0,
    )
    for n in range(8)
]


def written(gb):
    return Volume(efs_written=int(gb * GB))


def run(budget, gb_by, grace_s=30):
    """Until the master would stop. Each worker has written `gb_by(t)`, and is read every 5 s."""
    ledger, counter = (
        Ledger(at=0, started=0, limits=Limits(budget, None)),
        TrafficCounter(Traffic()),
    )
    for now in range(0, 24 * HOUR, 5):
        ledger = spend.advance(ledger, WORKERS, {}, now)
        for worker in WORKERS:
            counter.note(worker.id, Reading(written(gb_by(now))), US, now)
        ledger = spend.with_traffic(ledger, counter.traffic([], now))
        if spend.reason_to_stop(ledger, 0, grace_s, now):
            return ledger
    raise AssertionError("it never stopped")


def bill_at(now, gb_by):
    return 8 * (0.45 * now / HOUR + 0.06 * gb_by(now))


def test_saves_count_in_the_budget_and_the_last_ones_fit_in_it():
    def gb_by(now):
        return now // 300

    ledger = run(10, gb_by)
    assert ledger.usd == pytest.approx(bill_at(ledger.at, gb_by))
    assert 9 < bill_at(ledger.at + 60, gb_by) + 8 * 0.06 < 10


def test_a_long_grace_period_does_not_hold_back_a_save_for_each_of_its_minutes():
    def gb_by(now):
        return now // 900 * 2

    stopped_at = run(25, gb_by, grace_s=600).at
    assert bill_at(stopped_at, gb_by) > 18
    assert bill_at(stopped_at + 600, gb_by) + 8 * 2 * 0.06 < 25


@pytest.mark.parametrize("gb_a_second", [0.01, 0.1, 0.5])
def test_a_burst_that_goes_on_through_the_grace_period_stays_in_the_budget(gb_a_second):
    def gb_by(now):
        return max(0, now - 600) * gb_a_second

    assert 25 < bill_at(run(50, gb_by).at + 60, gb_by) < 50


def test_a_burst_past_the_budget_leaves_a_minute_for_the_backup_and_no_more():
    ledger = Ledger(at=100, started=0, usd=1, usd_per_hour=1, limits=Limits(5))
    ledger = spend.with_traffic(ledger, Traffic(efs_usd=9))
    assert spend.reason_to_stop(ledger, 0, 30, 100)
    assert spend.last_moment(ledger) == 160
    later = spend.with_traffic(replace(ledger, at=130), Traffic(efs_usd=12))
    assert spend.last_moment(later) == 160


def test_a_new_master_reads_the_nodes_that_are_left_and_estimates_the_others():
    stored = Traffic(written(20), efs_usd=1.2, unread_usd=1, usd_per_hour=2, meters=2)
    counter = TrafficCounter(stored)
    counter.note("left", Reading(written(15), recorded=written(10)), US, 0)
    counter.note("new", Reading(written(1)), US, 0)
    traffic = counter.traffic([], 0)
    assert traffic.volume == written(26)
    assert traffic.usd == pytest.approx(26 * 0.06 + 0.5)
    assert traffic.peak_usd_per_hour == 0


def test_a_node_that_ends_or_loses_its_totals_takes_nothing_off_the_spend():
    counter = TrafficCounter(Traffic())
    for now, gb in enumerate((10, 9, 11)):
        counter.note("a", Reading(written(gb)), US, now)
    assert counter.traffic(["a"], 2).volume == written(12)
    counter.note("a", Reading(written(11)), US, 3)
    assert counter.traffic([], HOUR).usd == pytest.approx(12 * 0.06)


def test_what_piled_up_in_a_silence_is_no_burst():
    counter = TrafficCounter(Traffic())
    counter.note("a", Reading(written(0)), US, 0)
    counter.note("a", Reading(written(100)), US, HOUR)
    assert counter.traffic([], HOUR).peak_usd_per_hour == pytest.approx(6, rel=0.05)


def test_without_a_master_traffic_counts_until_the_deadline_and_storage_goes_on():
    ledger = spend.advance(Ledger(at=0, started=0, deadline=HOUR), WORKERS[:1], {}, 0)
    ledger = replace(ledger, traffic=Traffic(usd_per_hour=2, meters=1), storage_usd_per_hour=0.1)
    ledger = spend.advance(ledger, [], {}, 10 * HOUR)
    assert ledger.usd == pytest.approx(0.45 + 2 + 1, abs=0.02)
    assert spend.advance(ledger, [], {}, 20 * HOUR).usd == pytest.approx(ledger.usd + 1)


def test_the_nodes_shares_add_up_to_what_is_left():
    traffic = Traffic(usd_per_hour=3)
    ledger = Ledger(at=0, started=0, usd=2, usd_per_hour=2, traffic=traffic, limits=Limits(12))
    assert [spend.share_of_budget(ledger, rate) for rate in (1, 1 + 3)] == [2, 8]
    assert spend.share_of_budget(replace(ledger, limits=Limits()), 1) == math.inf


def test_a_ledger_from_before_the_meters_opens():
    text = '{"format":1,"at":5,"usd":2.5,"instances":1,"usd_per_hour":1,"started":0}'
    ledger = spend.advance(msgspec.json.decode(text, type=Ledger), WORKERS[:1], {}, 5)
    assert (ledger.usd, ledger.traffic) == (2.5, Traffic())
    assert "fab launch" in spend.unmetered(replace(ledger, supervised=True))["all nodes"]
    assert not spend.unmetered(replace(ledger, supervised=True, unmetered={}))
