"""What the billed instance-hours would have cost on demand."""

from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from clustertool.model.cost import Cost
from clustertool.providers.cloud import tags
from clustertool.providers.cloud.fleet.offers import offers
from clustertool.providers.cloud.master.budget.spend import POWER_OFF_S, Ledger, advance
from clustertool.report.account import on_demand_line
from tests.support.cloud_values import G6, HOUR, machine, spec_with

START = Ledger(at=0, started=0)
RELEASED = Path(__file__).parents[1] / "data/releases/0.1.0/aws/ledger.json"


def spot(rank=1, **fields):
    """A dollar an hour with its disk, and three on demand."""
    return machine(rank, **{"on_demand_usd": 2.9} | fields)


def stored(ledger):
    return msgspec.json.decode(msgspec.json.encode(ledger), type=Ledger)


def test_only_the_hours_that_were_billed_are_compared():
    master = machine(0, market="on-demand")
    ledger = stored(advance(START, [master, spot()], {}, HOUR))
    released = spot(state="terminated", ended=2 * HOUR)
    ledger = stored(advance(ledger, [master, released], {}, 3 * HOUR))
    ledger = advance(ledger, [master, spot(2, launched=4 * HOUR)], {("g5", "a"): 0.4}, 5 * HOUR)
    assert ledger.usd == pytest.approx(5 + 2 + 0.5, abs=0.01)
    assert ledger.on_demand_usd == pytest.approx(5 + 3 * 3, abs=0.01)


def test_an_instance_that_the_cloud_has_forgotten_counts_until_its_deadline():
    ledger = replace(advance(START, [spot(), spot(2)], {}, 1), deadline=HOUR - POWER_OFF_S)
    assert advance(ledger, [spot()], {}, 2 * HOUR).on_demand_usd == pytest.approx(9, abs=0.01)


@pytest.mark.parametrize("unknown", ["on_demand_usd", "instance_usd", "extras_usd"])
def test_one_unknown_price_ends_the_comparison_for_good(unknown):
    ledger = advance(START, [spot(), spot(2, **{unknown: None})], {}, 10)
    assert ledger.on_demand_usd is None
    assert advance(stored(ledger), [spot()], {}, HOUR).on_demand_usd is None


def test_a_ledger_of_the_first_release_is_not_compared():
    ledger = msgspec.json.decode(RELEASED.read_bytes(), type=Ledger)
    later = advance(ledger, [spot(launched=ledger.at + 1)], {}, ledger.at + HOUR)
    assert (later.usd > ledger.usd, later.on_demand_usd) == (True, None)


def test_a_spot_instance_carries_its_types_price_on_demand():
    spec = spec_with()
    offer = offers(spec, "worker", {("g6", "a"): 0.3})[0]
    read = tags.with_tags(machine(), tags.instance_tags(spec, offer, 1), 0)
    assert (read.instance_usd, read.on_demand_usd) == (0.3, G6.on_demand_usd)


@pytest.mark.parametrize(
    ("spent", "instead", "line"),
    [
        (3, 12, "On demand it would have cost $12.00, so spot saved 75%."),
        (3, 2.5, "On demand it would have cost $2.50."),
        (3, 3, ""),
        (3, None, ""),
        (None, None, ""),
    ],
)
def test_the_comparison_is_printed_only_where_it_says_something(spent, instead, line):
    assert on_demand_line(Cost(spent, on_demand_usd=instead)) == line
