"""A GPU's name in place of types, and a list of regions to choose from."""

import json
import shutil

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from clustertool import ClusterToolError, InputError
from tests.support.aws_launch import Background, changes, nodes, said

WEST, EAST, IRELAND, DISABLED = "us-west-2", "us-east-1", "eu-west-1", "ap-east-1"
GPUS = {"count": 1, "gpu": ["l4", "A10G"]}


def on_regions(project, *regions, workers=GPUS, **keys):
    aws = {"region": list(regions), "image": "pytorch"}
    master = {"instance_types": ["m7i.large"]}  # each pool that refuses takes a while
    return project.on_aws(workers, aws=aws, master=master, **keys)


def regions_with_anything(cloud):
    return [region for region in (WEST, EAST, IRELAND) if cloud.leftovers_in(region)]


def test_a_dry_run_ranks_the_regions_and_lists_the_offers(cloud, project):
    cloud.set_price(0.1, "g6.xlarge", f"{WEST}c", "spot")
    cloud.set_quota(0, "g", region=WEST)
    cloud.set_price(0.2, "g5.xlarge", f"{IRELAND}a", "spot")
    cloud.set_quota(4, "g", region=IRELAND)
    cluster = on_regions(project, DISABLED, WEST, IRELAND, EAST, workers=GPUS | {"count": 2})

    plan = project.json("launch", "--dry-run")
    prices = [offer["usd_per_hour"] for offer in plan["offers"]]
    assert (plan["region"], prices) == (EAST, sorted(prices))
    types = {(offer["region"], offer["type"]) for offer in plan["offers"]}
    assert {kind for region, kind in types if region == EAST} == {
        *("g5.xlarge", "g5.2xlarge", "g6.xlarge", "g6.2xlarge")
    }
    assert (IRELAND, "g5.2xlarge") not in types, "one would take the quota of two workers"

    text = project.fab("launch", "--dry-run").stdout
    first = f"{WEST} {WEST}c g6.xlarge 1 L4 spot $0.116 0 vCPUs, 0 nodes"
    assert text.splitlines()[3].split() == first.split()
    assert f"there: {IRELAND} (from $0.216 an hour, quota for only 1 worker)" in text
    assert f"Skipping {WEST}: No worker can start: the quota" in text
    assert f"Skipping {DISABLED}: it is not enabled" in text
    assert "a worker may cost up to $0.561 an hour at today's prices (g5.2xlarge spot)" in text
    found = {check.name: check for check in cluster.doctor()}
    assert (found["regions"].result, found["region"].detail) == ("warning", EAST)
    listed = cluster.list_clusters()
    assert (listed.regions, listed.problems) == ([IRELAND, EAST, WEST], [])
    assert cluster.list_clusters(all_regions=True) == listed
    assert cluster.list_clusters(DISABLED).problems

    with pytest.raises(InputError, match=r"no GPU `A10`. Did you mean `A10G`\? There are: .*L40S"):
        on_regions(project, WEST, EAST, workers={"gpu": ["L4", "a10"]}).plan_launch()
    for kind in (kind for kind in INSTANCE_TYPES if kind.startswith(("g6.", "gr6."))):
        cloud.withdraw(kind, WEST)
    for workers in (GPUS, {"instance_types": ["g5.xlarge", "g6.xlarge"]}):
        offers = on_regions(project, WEST, EAST, workers=workers).plan_launch().offers
        assert {offer.gpu for offer in offers if offer.region == WEST} == {"A10G"}
    assert not changes(cloud)


def test_a_region_with_no_worker_is_cleared_and_the_cluster_stays_in_the_next(cloud, project):
    cloud.set_price(0.1, "g6.xlarge", WEST, "spot")
    for kind in ("g5.xlarge", "g5.2xlarge", "g6.xlarge", "g6.2xlarge"):
        cloud.set_capacity(0, kind, WEST)
    cluster = on_regions(project, EAST, WEST, limits={"budget_usd": 5})
    text = project.fab("launch", "--skip-checks").stdout
    assert f"Leaving {WEST}: no worker: AWS has no spot capacity for g6.xlarge" in text
    assert "2 of 2 nodes ready" in text
    assert regions_with_anything(cloud) == [EAST]
    assert nodes(cloud)["worker-1"]["InstanceType"] == "g6.xlarge"
    ledgers = [c for c in cloud.called("PutParameter") if c.params["Name"].endswith("/ledger")]
    first = next(json.loads(call.params["Value"]) for call in ledgers if call.region == EAST)
    assert first["usd"] > 0, "the master that was given up counts against the budget"
    sweep = cluster.submit({"command": "echo {{n}}", "parameters": {"n": [1]}})
    assert [result.node for result in sweep.wait(60)] == ["worker-1"]

    # The other region is cheaper and has room now, and this machine knows nothing.
    cloud.set_capacity(None)
    cluster.close()
    shutil.rmtree(project.state / "clusters")
    assert "running, 2 nodes" in project.fab("attach", "--region", EAST).stdout
    assert f"It stays in {EAST}" in project.fab("launch", "--dry-run").stdout
    project.fab("shutdown")
    (storage,) = cloud.leftovers()["file_systems"]
    with pytest.raises(InputError, match=f"is in {EAST}, which `aws.region` does not list"):
        on_regions(project, WEST, IRELAND).plan_launch()

    shutil.rmtree(project.state / "clusters")
    cluster = on_regions(project, WEST, EAST)
    outage = cloud.fail("DescribeFileSystems", "AccessDeniedException", times=None, region=EAST)
    with pytest.raises(ClusterToolError, match=f"may be in {EAST}"):
        cluster.launch()
    outage.cancel()
    assert storage in cluster.cost().storage[0]
    cloud.set_capacity(0, zone=EAST)
    with pytest.raises(ClusterToolError, match="master: AWS has no spot capacity"):
        cluster.launch()
    assert (cloud.leftovers()["file_systems"], regions_with_anything(cloud)) == ([storage], [EAST])
    project.fab("shutdown", "--delete-storage", "--forget", "master", "--yes")
    assert cloud.leftovers() == {}


def test_nothing_is_left_when_no_region_has_room_or_the_launch_is_killed(cloud, project):
    cloud.lag = cloud.transition_polls = 0
    cloud.set_capacity(0)
    cloud.set_price(0.1, "g6.xlarge", WEST, "spot")
    cluster = on_regions(project, WEST, EAST)

    def kill_while_leaving():
        launch = Background("launch")
        cloud.before("DeleteMountTarget", lambda _: launch.process.kill(), times=1)
        launch.end(expect=-9)
        assert cloud.leftovers_in(WEST)["file_systems"]

    kill_while_leaving()
    cloud.fail("CreateSecurityGroup", "UnauthorizedOperation", times=None, region=EAST)
    text = said(project.fab("launch", expect=1))
    assert f"Removing what an earlier launch left in {WEST}" in text
    assert f"{WEST}: no master: AWS has no spot capacity" in text
    assert f"{EAST}: AWS does not allow ec2:CreateSecurityGroup" in text
    assert (cloud.leftovers(), cluster.is_launched) == ({}, False)
    assert not (project.state / "clusters/test/aws.json").exists()

    kill_while_leaving()
    shutil.rmtree(project.state / "clusters")
    on_regions(project, EAST, DISABLED, WEST)
    text = project.fab("shutdown").stdout
    assert f"Removed what an interrupted launch left in {WEST}" in text
    assert cloud.leftovers() == {}
    cloud.fail("DescribeFileSystems", "AccessDeniedException", times=None, region=EAST)
    assert f"{EAST}: the cluster may be there" in project.fab("shutdown", expect=1).stdout


def test_storage_is_deleted_only_where_the_cluster_lives_and_only_when_asked(cloud, project):
    cloud.lag = cloud.transition_polls = 0
    cloud.set_capacity(0)
    refusal = cloud.fail("DeleteFileSystem", "AccessDeniedException", times=None)
    with pytest.raises(ClusterToolError, match=f"No other region was tried, because {WEST}"):
        on_regions(project, WEST, EAST, workers=0).launch()
    refusal.cancel()
    storage = cloud.leftovers()["file_systems"]
    with pytest.raises(ClusterToolError, match="no spot capacity"):
        on_regions(project, WEST, workers=0).launch()
    assert on_regions(project, WEST, EAST, workers=0).shutdown().ok
    assert cloud.leftovers() == {"file_systems": storage}, "it was abandoned, but is used again"

    # Another project of the same name, which knows nothing of that storage.
    shutil.rmtree(project.state / "clusters")
    with pytest.raises(ClusterToolError, match="no spot capacity"):
        on_regions(project, EAST, workers=0).launch()
    cluster = on_regions(project, WEST, EAST, workers=0)
    report = cluster.shutdown(delete_storage=True, forget="master")
    assert (report.ok, cloud.leftovers()) == (True, {"file_systems": storage})
    assert any(f"Kept in {WEST}" in note and storage[0] in note for note in report.notes)
    assert cluster.shutdown(delete_storage=True, forget="master").ok
    assert cloud.leftovers() == {}
