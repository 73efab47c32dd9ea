"""The `aws` provider's decisions, which need no AWS."""

import math
import random
from datetime import datetime, timezone

import pytest
from msgspec.structs import replace

from clustertool.config.cloud import Limits
from clustertool.providers.aws.caller import owner_of
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.aws.fleet.instances import checks_of, read_instance
from clustertool.providers.aws.fleet.quotas import quota_of
from clustertool.providers.aws.fleet.run_instances import TokenBucket
from clustertool.providers.aws.resources.images import login_user, parameter_of
from clustertool.providers.cloud.clusters import FoundCluster, choose_ours
from clustertool.providers.cloud.fleet import health, offers
from clustertool.providers.cloud.fleet.inventory import InstanceRecord
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterIdentity
from tests.support.cloud_values import HOUR, machine, spec_with, why

SPOT = {("g5", "a"): 0.5, ("g5", "b"): 0.3, ("g6", "a"): 0.4, ("g6", "b"): 0.6}
SPOT |= {("m7", "a"): 0.01, ("m7", "b"): 0.02}


def pools(*arguments, **options):
    return [" ".join(offer.pool) for offer in offers.offers(*arguments, **options)]


def test_offers_go_from_the_cheapest_and_on_demand_comes_last():
    assert pools(spec_with(on_demand_fallback=True), "worker", SPOT) == [
        *("g5 b spot", "g6 a spot", "g5 a spot", "g6 b spot"),
        *("g6 a on-demand", "g6 b on-demand", "g5 a on-demand", "g5 b on-demand"),
    ]


def test_nodes_stay_in_the_workers_zone_although_another_is_cheaper():
    assert pools(spec_with(), "worker", SPOT, [machine(zone="a")])[:2] == ["g6 a spot", "g5 a spot"]
    assert pools(spec_with(), "master", SPOT)[0] == "m7 b spot"


def test_a_pool_that_took_an_instance_back_is_tried_last():
    records = [
        InstanceRecord(machine(zone="b"), doomed_at=HOUR),
        InstanceRecord(machine(type="g6", zone="b"), lost_at=HOUR - 100),
        InstanceRecord(machine(type="g6"), lost_at=1),
        InstanceRecord(machine(zone="b"), lost_at=HOUR - 200),
    ]
    in_zone_b = [record.machine for record in records]
    assert pools(spec_with(), "worker", SPOT, in_zone_b, health.shunned_pools(records, HOUR)) == [
        *("g6 a spot", "g5 a spot", "g6 b spot", "g5 b spot")
    ]


def test_max_price_leaves_out_dearer_pools_and_is_named_when_none_is_left():
    assert pools(spec_with(max_price=0.4), "worker", SPOT) == ["g5 b spot", "g6 a spot"]
    assert pools(spec_with(max_price=0.2), "worker", SPOT) == []
    assert "$0.3 an hour" in offers.why_no_offer(
        spec_with(max_price=0.2), "worker", SPOT, Aws.terms
    )


def test_a_price_includes_the_disk_and_the_address():
    assert offers.offers(spec_with(), "worker", SPOT)[0].usd_per_hour == pytest.approx(0.315)


def test_an_unknown_price_comes_last_and_under_a_budget_not_at_all():
    known = {("g6", "b"): 5.0}
    listed = offers.offers(spec_with(), "worker", known)
    assert [offer.usd_per_hour is None for offer in listed] == [False, True, True, True]
    assert pools(spec_with(budget=9), "worker", known) == ["g6 b spot"]


@pytest.mark.parametrize(
    ("count", "present", "busy", "wanted"),
    [
        (3, [], [], [1, 2, 3]),
        (4, [2, 5], [], [1, 2, 3, 5]),
        (2, [1, 2, 3, 4], [4], [1, 4]),
        (1, [1, 2, 3], [2, 3], [2]),
        (0, [1, 2], [1], []),
    ],
)
def test_idle_workers_go_first_and_names_stay(count, present, busy, wanted):
    assert offers.wanted_ranks(count, present, busy) == wanted


def test_one_request_never_spans_a_name_that_is_taken():
    assert offers.first_run([2, 3, 5, 6]) == [2, 3]


def test_requests_never_outrun_a_bucket_like_awss():
    chance, pace = random.Random(0), TokenBucket(5, 2)
    now = last = 1000.0
    tokens = 5.0
    for _ in range(500):
        now += chance.choice([0, 0, 0, 0.1, 7])
        now += pace.delay_s(1, now)
        tokens, last = min(5, tokens + 2 * (now - last)) - 1, now
        assert tokens > -1e-6
    assert TokenBucket(5, 2).delay_s(5, now) == 0


@pytest.mark.parametrize(
    ("kind", "market", "code"),
    [
        *[("g5.xlarge", "spot", "L-3819A6DF"), ("gr6.4xlarge", "on-demand", "L-DB2E81BA")],
        *[("p4d.24xlarge", "spot", "L-7212CCBC"), ("m7i.large", "spot", "L-34B43A08")],
        *[("dl1.24xlarge", "spot", "L-85EED4F7"), ("d3.xlarge", "on-demand", "L-1216C47A")],
        *[("inf2.xlarge", "spot", "L-B5D1601B"), ("im4gn.large", "spot", "L-34B43A08")],
    ],
)
def test_each_type_draws_on_its_own_quota(kind, market, code):
    assert quota_of(kind, market).code == code


@pytest.mark.parametrize(
    ("image", "architecture", "ending"),
    [
        ("ubuntu", "x86_64", "server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"),
        ("ubuntu-22.04", "arm64", "server/22.04/stable/current/arm64/hvm/ebs-gp2/ami-id"),
        ("pytorch", "arm64", "arm64/oss-nvidia-driver-gpu-pytorch-2.12-ubuntu-24.04/latest/ami-id"),
        ("pytorch-2.7", "x86_64", "gpu-pytorch-2.7-ubuntu-22.04/latest/ami-id"),
        ("amazon-linux", "arm64", "al2023-ami-kernel-default-arm64"),
    ],
)
def test_an_alias_names_awss_parameter(image, architecture, ending):
    assert parameter_of(image, architecture).endswith(ending)


def test_an_image_that_does_not_say_what_it_is_gets_no_guessed_user():
    names = ["Deep Learning AMI (Ubuntu 24.04)", "Deep Learning AMI (Amazon Linux 2023)", "ours-7"]
    assert list(map(login_user, names)) == ["ubuntu", "ec2-user", None]


def test_an_instances_name_comes_from_its_launch_index_and_its_end_from_the_reason():
    described = {
        "InstanceId": "i-1",
        "InstanceType": "g5.xlarge",
        "State": {"Name": "terminated"},
        "LaunchTime": datetime(2026, 1, 1, tzinfo=timezone.utc),
        "AmiLaunchIndex": 2,
        "StateTransitionReason": "Service initiated (2026-01-01 01:00:00 GMT)",
        "Tags": [{"Key": "clustertool:first-rank", "Value": "5"}],
    }
    read = read_instance(described)
    assert (read.name, read.ended - read.launched, read.instance_usd) == ("worker-7", HOUR, None)


def test_a_check_that_fails_for_a_moment_ends_only_a_node_that_never_passed():
    working = InstanceRecord(machine(), secured=True, checked=True, impaired_since=0)
    assert why(working, now=100) is None
    assert why(working, now=200) == "failed its status checks"
    assert why(replace(working, checked=False), now=1) == "failed its status checks"
    assert why(replace(working, checked=False, impaired_since=HOUR), now=HOUR + 1) is None


def test_a_node_that_no_longer_matches_the_file_keeps_its_trial():
    outdated = InstanceRecord(machine(type="p3"), secured=True)
    assert why(outdated, busy={"worker-1"}) is None
    assert why(outdated) == "no longer matches the cluster file"


def test_of_two_instances_with_one_name_the_one_in_use_stays():
    older, used = (
        InstanceRecord(machine(id="i-a")),
        InstanceRecord(machine(id="i-b", launched=5), secured=True),
    )
    assert health.holders([older, used]) == health.holders([used, older]) == {1: used}
    assert (why(older, used), why(used, used)) == ("is a double", None)


@pytest.mark.parametrize(
    ("states", "outcome"),
    [
        (("ok", "ok", "not-applicable"), "ok"),
        (("ok", "initializing", "ok"), "initializing"),
        (("not-applicable",) * 3, "initializing"),
        (("ok", "ok", "impaired"), "impaired"),
    ],
)
def test_every_status_check_counts(states, outcome):
    parts = ("InstanceStatus", "SystemStatus", "AttachedEbsStatus")
    assert checks_of({p: {"Status": s} for p, s in zip(parts, states, strict=True)}) == outcome


def test_ours_is_the_cluster_that_we_know_and_never_a_colleagues(monkeypatch):
    mine, theirs = (
        FoundCluster(ClusterIdentity("x", who, f"user/{who}"), "r") for who in ("alice", "bob")
    )
    assert choose_ours([theirs, mine], None, "user/alice") is mine
    assert choose_ours([theirs], "other", "user/alice") is None
    assert choose_ours([theirs, mine], "bob", "user/alice") is theirs  # after `attach`

    def owner(session, login):
        monkeypatch.setenv("LOGNAME", login)
        return owner_of(f"arn:aws:sts::1:assumed-role/Lab/{session}")

    assert owner("botocore-session-1700000000", "al") == owner("botocore-session-1800000000", "al")
    assert owner("botocore-session-1700000000", "al") != owner("botocore-session-1700000000", "bo")
    assert (
        owner("al-1700000000", "root")
        == owner("al-1800000000", "x")
        != owner("bo-1700000000", "root")
    )
    assert owner("al@example.org", "x") == "assumed-role/Lab/al@example.org"


START = Ledger(at=0, started=0)


@pytest.mark.parametrize("seed", range(20))
def test_the_spend_is_the_same_however_often_it_is_counted(seed):
    chance = random.Random(seed)
    spans = [(start := chance.uniform(1, 9000), start + chance.uniform(1, 9000)) for _ in range(9)]

    def listing(now):
        """EC2 forgets an instance an hour after its end."""
        return [
            machine(rank, launched=start)
            if now < end
            else machine(rank, launched=start, state="terminated", ended=end)
            for rank, (start, end) in enumerate(spans)
            if start <= now < end + HOUR
        ]

    ledger = START
    while ledger.at < 25_000:
        now = ledger.at + chance.uniform(0, HOUR)
        ledger = spend.advance(ledger, listing(now), {}, now)
    assert ledger.usd == pytest.approx(sum(end - start for start, end in spans) / HOUR)
    assert (ledger.instances, ledger.usd_per_hour) == (0, 0)


def test_a_spot_instance_costs_todays_price_and_its_disk():
    both = [machine(launched=0.001), machine(2, launched=0.001, market="on-demand")]
    assert spend.advance(START, both, SPOT, HOUR).usd == pytest.approx(0.6 + 1.0, abs=1e-4)


def test_an_instance_that_vanished_unseen_counts_until_its_deadline():
    last = replace(spend.advance(START, [machine()], {}, 1), deadline=HOUR)
    ended_nobody_knows_when = [machine(state="terminated")]
    for listing in ([], ended_nobody_knows_when):
        assert spend.advance(last, listing, {}, 9 * HOUR).usd == pytest.approx(1, abs=0.01)


def test_one_unknown_price_marks_the_spend_for_good():
    ledger = spend.advance(START, [machine(instance_usd=None)], {}, 10)
    assert spend.advance(ledger, [], {}, 20).incomplete


def test_the_deadline_is_the_earliest_of_the_three_limits():
    ledger = Ledger(at=0, started=0, usd=1, usd_per_hour=2, limits=Limits(5, None, 3 * HOUR, HOUR))
    assert spend.node_deadline(ledger, 0) == HOUR
    assert 2 * HOUR - 60 < spend.node_deadline(ledger, 1.5 * HOUR) < 2 * HOUR
    assert spend.node_deadline(replace(ledger, usd_per_hour=1), 2.5 * HOUR) == 3 * HOUR
    assert spend.last_moment(replace(ledger, limits=Limits())) == math.inf


@pytest.mark.parametrize(
    "limits", [Limits(max_lifetime_s=2 * HOUR), Limits(max_lifetime_s=8 * HOUR), Limits(50)]
)
def test_no_node_powers_off_before_the_clean_stop_has_had_its_time(limits):
    ledger, told, renewals, now = (
        Ledger(at=0, started=0, usd_per_hour=4.1, limits=limits),
        9e9,
        0,
        0,
    )
    while not spend.reason_to_stop(ledger, 0, 30, now):
        deadline = spend.node_deadline(ledger, now)
        if spend.is_renewal_due(told, deadline, limits.orphan_after_s, now):
            told, renewals = deadline, renewals + 1
        now += 1
    assert now + 80 < told <= spend.last_moment(ledger)
    assert renewals <= 4 * now / HOUR + 2


def test_it_stops_early_enough_for_the_trials_grace_period():
    ledger = Ledger(at=0, started=0, usd_per_hour=1, limits=Limits(10, idle_shutdown_s=None))
    ten_minutes_left = 10 * HOUR - 600
    assert spend.reason_to_stop(ledger, 1e9, 30, ten_minutes_left) == ""
    assert "budget of $10.00" in spend.reason_to_stop(ledger, 0, 600, ten_minutes_left)
