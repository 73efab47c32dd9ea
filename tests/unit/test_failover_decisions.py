"""The decisions about spot notices and about which master acts. They need no AWS."""

import itertools

import pytest
from msgspec.structs import replace

from clustertool.providers.aws.fleet.quotas import quota_of
from clustertool.providers.cloud.fleet import health, offers
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.fleet.membership import members_of
from clustertool.providers.cloud.fleet.state import FleetNode
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.failover import election
from tests.support.cloud_values import HOUR, machine, spec_with, why

OLD = machine(0, id="i-b", generation=1)
NEXT = machine(0, id="i-c", generation=2, succeeds="i-b", launched=1000)
STATES = ("pending", "running", "shutting-down", "stopped", "terminated")


def test_a_successor_leaves_the_old_master_its_notice_and_then_ends_it():
    assert election.elect(NEXT, [OLD, NEXT], 1100).to_end == ()
    assert election.elect(NEXT, [OLD, NEXT], 1200).to_end == ("i-b",)
    old, new = InstanceRecord(OLD, secured=True), InstanceRecord(NEXT)
    assert health.holders([old, new]) == {0: new}
    assert [why(old, new, [0], now=now) for now in (1100, 1200)] == [None, "is a double"]


def test_a_master_acts_only_when_ec2_calls_every_other_terminated():
    for state in STATES:
        outcome = election.elect(NEXT, [replace(OLD, state=state), NEXT, machine(1)], 9000)
        assert bool(outcome.obstacle) == (state != "terminated")


def test_of_any_masters_one_ends_the_others_and_none_ends_that_one():
    for generations in itertools.product((1, 2, 3), repeat=3):
        masters = [machine(0, id=f"i-{n}", generation=g) for n, g in enumerate(generations)]
        winner = masters[generations.index(max(generations))]
        ends = {m.id: set(election.elect(m, masters, 10).to_end) for m in masters}
        assert ends.pop(winner.id) == ends.keys()
        assert not any(ends.values())
        for order in itertools.permutations(masters):
            records = [InstanceRecord(m, secured=m is not winner) for m in order]
            assert health.holders(records)[0].machine is winner


def test_a_generation_is_never_used_again_although_ec2_forgets():
    assert election.next_generation(1, [replace(NEXT, state="terminated")]) == 3
    assert election.next_generation(7, []) == 8


def test_a_doomed_worker_is_missing_at_once_and_is_left_to_ec2():
    doomed, spare = (
        InstanceRecord(machine(), secured=True, doomed_at=5),
        InstanceRecord(machine(id="i-new")),
    )
    assert health.holders([doomed]) == {}
    assert health.holders([doomed, spare]) == {1: spare}
    assert why(doomed, spare, now=125) is None
    assert why(doomed, spare, now=HOUR) == "outlived its notice"


def members(records, worker, at_work, ranks=(1,)):
    return members_of(NEXT, [worker], records, ranks, at_work)


def workers(nodes):
    return [node.id for node in nodes if node.rank]


@pytest.mark.parametrize(
    "going",
    [
        InstanceRecord(machine(), secured=True, doomed_at=5),
        InstanceRecord(machine(state="shutting-down")),
    ],
)
def test_a_replacement_gets_the_name_only_once_the_trials_there_have_stopped(going):
    spare = InstanceRecord(machine(id="i-new"), secured=True)
    records, ready = [going, spare], FleetNode(1, spare.machine, secured=True)
    assert workers(members(records, ready, {"i-1"}).nodes) == ["i-1"]
    assert workers(members(records, ready, ()).nodes) == ["i-new"]
    assert workers(members(records, ready, {"i-new"}).nodes) == ["i-new"]
    assert members(records, FleetNode(1, spare.machine), ()).awaited == {
        "worker-1": ("booting", False)
    }
    assert workers(members(records, FleetNode(1), {"i-1"}, ranks=()).leaving) == ["i-1"]


def test_the_membership_tells_who_is_dead_and_who_was_reclaimed():
    records = [
        InstanceRecord(machine(1, state="terminated", reason="Server.SpotInstanceTermination")),
        InstanceRecord(machine(2, state="terminated", reason="Client.InstanceInitiatedShutdown")),
        InstanceRecord(machine(3, state="shutting-down"), doomed_at=5),
    ]
    told = members(records, FleetNode(1), {"i-3", "i-forgotten"})
    assert (told.dead, told.reclaimed) == ({"i-1", "i-2", "i-forgotten"}, {"i-1", "i-3"})


def test_a_name_that_a_sweep_may_be_held_to_outlives_its_instance():
    assert offers.wanted_ranks(2, [1], [], before=[1, 3]) == [1, 3]
    assert offers.wanted_ranks(1, [4], [], before=[3, 4]) == [4]
    assert offers.wanted_ranks(3, [], [], before=[3]) == [1, 2, 3]


def test_one_worker_makes_room_in_the_quota_and_only_if_it_shares_it():
    records = [InstanceRecord(machine(rank), secured=True) for rank in (0, 1, 2)]

    def given_up(kind):
        quotas = [quota_of(kind, "spot").name]
        return health.to_make_room(records, spec_with(), quotas, {"worker-2"}, quota_of)

    assert given_up("m7") is None
    assert given_up("g5") is records[1]
    records[1].made_room = True
    assert given_up("g5") is None


def test_a_retiring_master_leaves_the_nodes_nearly_all_of_orphan_after():
    told, now = HOUR, 60
    assert not spend.is_renewal_due(told, now + HOUR, HOUR, now)
    assert spend.is_renewal_due(told, now + HOUR, HOUR, now, is_retiring=True)


def test_a_command_delays_the_end_of_a_cluster_that_is_done_but_cannot_prevent_it():
    assert not spend.reason_when_done(done_s=1, unasked_s=HOUR)
    assert not spend.reason_when_done(done_s=20, unasked_s=0)
    assert "shutdown_when_done" in spend.reason_when_done(done_s=20, unasked_s=20)
    assert "shutdown_when_done" in spend.reason_when_done(done_s=90, unasked_s=0)
