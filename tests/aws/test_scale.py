"""250 workers, kept by the master's own roster. They have no hosts, so none gets past booting."""

import collections
import contextlib
import math
import time

import pytest
from msgspec.structs import replace

from clustertool.config.cluster_file import find_cluster
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.fleet.instances import InstanceTracker
from clustertool.providers.cloud.fleet.reconciler import Roster
from clustertool.providers.cloud.keys import Keys, Route, new_key
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.ssh.logins import Keyring
from clustertool.ssh.pool import Pool
from tests.support.aws_launch import nodes

COUNT = 250


@pytest.fixture
def fleet(cloud, project, tmp_path):
    cloud.boots_hosts = False
    project.on_aws({"count": COUNT, "instance_types": ["c5.large", "m5.large", "m6i.large"]})
    aws, identity = Aws("us-west-2"), ClusterIdentity("test", "0123abcd", "user/alice")
    group = cloud.client("ec2").create_security_group(GroupName="g", Description="g")["GroupId"]
    spec = replace(aws.resolve(find_cluster(None), identity, COUNT, None), groups=(group,))
    keys, tracker = (
        Keys(tmp_path / "keys", new_key()),
        InstanceTracker(aws, identity, tmp_path / "census"),
    )
    with (
        contextlib.closing(Pool(Keyring(), 10, 30)) as pool,
        contextlib.closing(Roster(aws, tracker, "worker", keys, pool, Route(True))) as roster,
    ):
        roster.want(list(range(1, COUNT + 1)))
        yield roster, spec


def grow(roster, spec):
    roster.grow(spec, Ledger(at=time.time(), started=time.time()))


def counts_in(cloud, work):
    since = len(cloud.calls)
    work()
    return collections.Counter(call.name for call in cloud.calls[since:])


def test_calls_grow_with_pages_and_not_with_instances(cloud, fleet):
    roster, spec = fleet
    pages = math.ceil(COUNT / cloud.page_size)
    started = counts_in(cloud, lambda: grow(roster, spec))
    assert started == {"DescribeSpotPriceHistory": 1, "RunInstances": 1}

    rounds = []
    while not all(seat.checked for seat in roster.seats()):
        rounds.append(counts_in(cloud, roster.observe))
        assert counts_in(cloud, lambda: grow(roster, spec)) == {}, "a lagging listing doubles none"
        assert len(rounds) < 10
    assert max(one["DescribeInstances"] for one in rounds) <= 2 * pages
    assert max(one["DescribeInstanceStatus"] for one in rounds) == pages
    assert counts_in(cloud, roster.observe)["DescribeInstances"] == pages
    assert nodes(cloud).keys() == {f"worker-{n}" for n in range(1, COUNT + 1)}

    roster.want([])
    removal = counts_in(cloud, lambda: (roster.review(spec), roster.terminate_dismissed()))
    assert removal == {"TerminateInstances": 1}
    assert (cloud.instances(), cloud.throttled) == ([], 0)


def test_capacity_that_comes_in_dribs_is_taken_within_the_request_rate(cloud, fleet):
    roster, spec = fleet
    for kind in spec.workers.types:
        for zone in kind.zones:
            cloud.set_capacity(28, kind.name, zone)
    started = counts_in(cloud, lambda: grow(roster, spec))
    assert len(nodes(cloud)) == COUNT
    assert started["RunInstances"] <= 2 * 9
    assert cloud.throttled == 0


@pytest.mark.parametrize("trims", [True, False])
def test_all_that_a_small_quota_allows_is_started(cloud, fleet, trims):
    roster, spec = fleet
    cloud.trims_to_quota = trims
    cloud.set_quota(2 * 37)
    cloud.fail(
        "RunInstances", "InvalidParameterValue", message="Profile has no associated IAM Roles"
    )
    grow(roster, spec)
    assert nodes(cloud).keys() == {f"worker-{n}" for n in range(1, 38)}
    assert "L-34B43A08" in roster.seats()[-1].trouble.text
    assert cloud.throttled == 0


def test_shutdown_removes_them_in_a_few_calls(cloud, project, fleet):
    grow(*fleet)
    cloud.settle()
    calls = counts_in(cloud, lambda: project.fab("shutdown", "--yes"))
    assert cloud.leftovers().keys() == {"groups"}
    assert calls["TerminateInstances"] == 1
    assert sum(calls.values()) < COUNT / 3
    assert cloud.throttled == 0
