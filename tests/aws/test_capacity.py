"""Where instances are asked for, what happens when AWS has none, and growing and shrinking."""

from tests.support.aws_launch import WORKER, ids, nodes, pool_of, said
from tests.support.helpers import log_of, states, wait_until, wait_until_started

TYPES = ["c5.xlarge", "c5.large"]


def asked(cloud, caller):
    """The pools that were asked for, in order and once each."""
    zones = {subnet: zone[-1] for zone, subnet in cloud.subnets().items()}
    pools = [
        (
            call.params["InstanceType"],
            zones[call.params["NetworkInterfaces"][0]["SubnetId"]],
            call.params.get("InstanceMarketOptions", {}).get("MarketType", "on-demand"),
        )
        for call in cloud.called("RunInstances")
        if call.caller == caller
    ]
    return list(dict.fromkeys(pools))


def test_offers_are_tried_cheapest_first_and_under_max_price(cloud, project):
    cloud.set_capacity(0)
    master = {"instance_types": TYPES, "max_price": 0.07, "on_demand_fallback": True}
    project.on_aws(0, master=master)
    text = project.fab("launch", expect=1).stderr
    assert asked(cloud, "alice") == [
        *(("c5.large", zone, "spot") for zone in "bac"),
        *(("c5.xlarge", zone, "spot") for zone in "ba"),
        *((kind, zone, "on-demand") for kind in reversed(TYPES) for zone in "abc"),
    ]
    options = cloud.called("RunInstances")[0].params["InstanceMarketOptions"]["SpotOptions"]
    assert options["MaxPrice"] == "0.07"
    assert "no spot or on-demand capacity for c5.large, c5.xlarge" in text
    assert "fab launch" in text
    assert (cloud.instances(), cloud.throttled) == ([], 0)


def test_each_refusal_of_the_master_has_its_own_advice(cloud, project):
    project.on_aws(0)
    cloud.fail("GetServiceQuota", "AccessDeniedException", times=None)
    cloud.set_quota(0, "standard")
    assert "--quota-code L-34B43A08 --desired-value 2" in project.fab("launch", expect=1).stderr
    for code, advice in [
        ("UnauthorizedOperation", "AWS does not allow ec2:RunInstances"),
        ("AuthFailure.ServiceLinkedRoleCreationNotPermitted", "aws iam create-service-linked-role"),
        ("PendingVerification", "PendingVerification"),
    ]:
        since = len(cloud.called("RunInstances"))
        cloud.fail("RunInstances", code)
        assert advice in project.fab("launch", expect=1).stderr
        assert len(cloud.called("RunInstances")) == since + 1, "another pool would not help"


def test_a_partial_cluster_says_so_works_and_fills_up(cloud, project):
    cloud.set_capacity(0, market="spot")
    cloud.set_capacity(1, "c5.xlarge", "us-west-2c", "spot")
    cloud.fail("RunInstances", "RequestLimitExceeded", times=2, caller="i-*")
    workers = {"count": 2, "instance_types": TYPES}
    cluster = project.on_aws(workers, master={"market": "on-demand", "slots": 0})
    done = project.fab("launch")
    assert "2 of 3 nodes ready. The master goes on asking for worker-2" in done.stdout
    assert "worker-2: AWS has no spot capacity for c5.large, c5.xlarge" in done.stderr
    pools = {name: pool_of(instance) for name, instance in nodes(cloud).items()}
    assert (pools["master"][2], pools["worker-1"]) == ("on-demand", ("c5.xlarge", "c", "spot"))
    throttled = cloud.called("RunInstances")
    throttled = [c.params["ClientToken"] for c in throttled if c.caller != "alice"][:3]
    assert len(set(throttled)) == 1

    sweep = cluster.submit(
        project.write("s.yaml", {"command": "echo {{n}}", "parameters": {"n": [1]}})
    )
    assert [result.node for result in sweep.wait(60)] == ["worker-1"]
    assert "worker-2: AWS has no spot capacity" in said(project.fab("status"))

    # It joins the first worker, although another zone is cheaper.
    cloud.set_capacity(None, "c5.large", None, "spot")
    wait_until(lambda: len(cloud.instances(tags=WORKER)) == 2)
    assert pool_of(nodes(cloud)["worker-2"]) == ("c5.large", "c", "spot")

    cloud.set_quota(6, "standard", "spot")
    done = project.fab("launch", "--workers", "3", expect=1)
    assert "worker-3: the quota" in done.stderr
    assert "--quota-code L-34B43A08 --desired-value 12" in done.stderr

    project.on_aws(
        workers | {"count": 3, "on_demand_fallback": True},
        master={"market": "on-demand", "slots": 0},
    )
    before = ids(cloud)
    assert "4 of 4 nodes ready" in project.fab("launch").stdout
    assert pool_of(nodes(cloud)["worker-3"]) == ("c5.large", "c", "on-demand")
    assert before.items() < ids(cloud).items()


def test_workers_grow_shrink_and_follow_the_file(cloud, project):
    def on(kind):
        return project.on_aws({"count": 2, "instance_types": [kind]}, master={"slots": 0})

    cluster = on("c5.large")
    project.fab("launch")
    first = ids(cloud)
    assert {pool_of(instance)[1] for instance in nodes(cloud).values()} == {"b"}
    file = project.write("s.yaml", project.waiting_sweep(1, gate="/tmp/gate"))
    idle, busy = "worker-1", "worker-2"  # by rank alone, the other one would stay
    blocker = cluster.submit(file, name="blocker", hosts=idle)
    wait_until_started(blocker, 1)
    sweep = cluster.submit(file)
    wait_until_started(sweep, 1)
    blocker.cancel()
    blocker.wait(60)

    on("c5.xlarge")
    cloud.fail("RunInstances", "UnauthorizedOperation", times=2)  # a changed policy takes a while
    text = project.fab("launch").stdout
    assert "to be replaced once idle" in text
    assert "3 of 3 nodes ready" in text
    assert ids(cloud)[busy] == first[busy]
    assert nodes(cloud)[idle]["InstanceType"] == "c5.xlarge"

    assert f"Would remove {idle}." in project.fab("launch", "--workers", "1", "--dry-run").stdout
    assert "2 of 2 nodes ready" in project.fab("launch", "--workers", "1").stdout
    assert ids(cloud) == {name: first[name] for name in ("master", busy)}
    assert log_of(sweep).count("started") == 1

    assert "1 of 1 node ready" in project.fab("launch", "--workers", "0", "--yes").stdout
    assert ids(cloud) == {"master": first["master"]}
    wait_until(lambda: states(sweep) == ["queued"])

    assert "2 of 2 nodes ready" in project.fab("launch", "--workers", "1").stdout
    wait_until(lambda: states(sweep) == ["running"])
    cloud.host(ids(cloud)["worker-1"]).run("touch /tmp/gate")
    assert [(str(r.state), r.attempts) for r in sweep.wait(60)] == [("succeeded", 2)]
    assert len(cloud.instances(live=False)) == 5
