"""250 workers, kept by the fleet reconciler. They have no hosts, so none gets past booting."""

import collections
import math
import time

import pytest
from msgspec.structs import replace

from clustertool.config.cluster_file import find_cluster
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.calls import Calls
from clustertool.providers.cloud.fleet import reconciler
from clustertool.providers.cloud.fleet.actions import FirstLogin, ListInstances, LogIn, ReadConsole
from clustertool.providers.cloud.fleet.inventory import Inventory
from clustertool.providers.cloud.fleet.io import FleetIO, FleetRunner
from clustertool.providers.cloud.fleet.state import Demand, FleetState
from clustertool.providers.cloud.keys import INSIDE, Keys, new_key
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterIdentity
from tests.support.aws_launch import nodes

COUNT = 250


class WithoutHosts(FleetIO):
    def perform(self, action):
        if isinstance(action, LogIn | ReadConsole):
            return FirstLogin() if isinstance(action, LogIn) else ""
        return super().perform(action)


@pytest.fixture
def runner(cloud, project, tmp_path):
    cloud.boots_hosts = False
    project.on_aws({"count": COUNT, "instance_types": ["c5.large", "m5.large", "m6i.large"]})
    aws, identity = Aws("us-west-2"), ClusterIdentity("test", "0123abcd", "user/alice")
    group = cloud.client("ec2").create_security_group(GroupName="g", Description="g")["GroupId"]
    spec = replace(aws.resolve(find_cluster(None), identity, COUNT, None), groups=(group,))
    state = FleetState(aws, spec, Inventory(), Calls(), {"worker"}, has_private_route=True)
    reconciler.want_workers(state, list(range(1, COUNT + 1)))
    keys = Keys(tmp_path / "keys", new_key())
    runner = FleetRunner(state, WithoutHosts(aws, identity, tmp_path, keys, None, INSIDE))
    runner.run(Demand())
    return runner


def grow(runner):
    runner.run(Demand(Ledger(at=time.time(), started=time.time()), may_start_workers=True))


def look(runner):
    runner.fleet.calls.ask_for(ListInstances)
    runner.run(Demand())


def counts_in(cloud, work):
    since = len(cloud.calls)
    work()
    return collections.Counter(call.name for call in cloud.calls[since:])


def test_calls_grow_with_pages_and_not_with_instances(cloud, runner):
    pages = math.ceil(COUNT / cloud.page_size)
    started = counts_in(cloud, lambda: grow(runner))
    assert started == {"DescribeSpotPriceHistory": 1, "RunInstances": 1}

    rounds = []
    while not all(node.checked for node in runner.fleet.nodes()):
        rounds.append(counts_in(cloud, lambda: look(runner)))
        assert counts_in(cloud, lambda: grow(runner)) == {}, "a lagging listing doubles none"
        assert len(rounds) < 10
    assert max(one["DescribeInstances"] for one in rounds) <= 2 * pages
    assert max(one["DescribeInstanceStatus"] for one in rounds) == pages
    assert counts_in(cloud, lambda: look(runner))["DescribeInstances"] == pages
    assert nodes(cloud).keys() == {f"worker-{n}" for n in range(1, COUNT + 1)}

    reconciler.want_workers(runner.fleet, [])
    removal = counts_in(cloud, lambda: grow(runner))
    assert removal == {"TerminateInstances": 1, "DescribeInstances": pages}
    assert (cloud.instances(), cloud.throttled) == ([], 0)


def test_capacity_that_comes_in_dribs_is_taken_within_the_request_rate(cloud, runner):
    for kind in runner.fleet.spec.workers.types:
        for zone in kind.zones:
            cloud.set_capacity(28, kind.name, zone)
    started = counts_in(cloud, lambda: grow(runner))
    assert len(nodes(cloud)) == COUNT
    assert started["RunInstances"] <= 2 * 9
    assert cloud.throttled == 0


@pytest.mark.parametrize("trims", [True, False])
def test_all_that_a_small_quota_allows_is_started(cloud, runner, trims):
    cloud.trims_to_quota = trims
    cloud.set_quota(2 * 37)
    cloud.fail(
        "RunInstances", "InvalidParameterValue", message="Profile has no associated IAM Roles"
    )
    grow(runner)
    assert nodes(cloud).keys() == {f"worker-{n}" for n in range(1, 38)}
    assert "L-34B43A08" in runner.fleet.nodes()[-1].problem.text
    assert cloud.throttled == 0


def test_shutdown_removes_them_in_a_few_calls(cloud, project, runner):
    grow(runner)
    cloud.settle()
    calls = counts_in(cloud, lambda: project.fab("shutdown", "--yes"))
    assert cloud.leftovers().keys() == {"groups"}
    assert calls["TerminateInstances"] == 1
    assert sum(calls.values()) < COUNT / 3
    assert cloud.throttled == 0
