"""A cloud other than AWS is one file and one line, and all the shared code then serves it."""

import importlib
import sys

import pytest

from clustertool import ClusterToolError, InputError, providers
from clustertool.api.init import files as init_files
from clustertool.config.cloud import CloudSyntax
from clustertool.config.providers import CLOUDS
from clustertool.providers.cloud.errors import Failure
from tests.support.helpers import ROOT

FILE = {
    "name": "test",
    "provider": "toy",
    "toy": {"region": "north", "tags": {"lab": "vision"}},
    "master": {"instance_types": ["pup", "hound"], "on_demand_fallback": True},
    "workers": {"count": 2, "instance_types": ["hound"]},
    "shared": {"nfs": "files:/toy"},
}
SPOT_POOLS = [(kind, zone, "spot") for zone in "ab" for kind in ("pup", "hound")]


@pytest.fixture
def region(monkeypatch):
    """The toy cloud's own side. AWS is gone meanwhile: importing any of it fails."""
    monkeypatch.setitem(CLOUDS, "toy", CloudSyntax())  # the line that registers it
    monkeypatch.setattr(
        providers, "__path__", [*providers.__path__, str(ROOT / "tests/support/clouds")]
    )
    monkeypatch.delitem(CLOUDS, "aws")
    aws = ("clustertool.providers.aws", "boto3", "botocore")
    for name in [*aws, *(name for name in sys.modules if name.startswith(aws))]:
        monkeypatch.setitem(sys.modules, name, None)
    toy = importlib.import_module("clustertool.providers.toy.provider")
    monkeypatch.setattr(toy.Toy, "held", toy.Region())
    return toy.Toy.held


def load(project, **keys):
    return project.load(project.write("cluster.yaml", FILE | keys))


def launch_until_the_master_is_requested(cluster):
    """Nothing answers SSH on a toy instance, so the user gives up there."""

    def on_change(node):
        if node.instance:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cluster.launch(on_change=on_change)


def test_init_takes_its_own_regions(region, project):
    text = init_files._cluster_text(project.folder / "cluster.yaml", "toy", None, "north")
    assert "north" in text


def test_it_is_planned_started_listed_costed_and_removed(region, project):
    cluster = load(project)
    found = {check.name: check.detail for check in cluster.doctor()}
    assert (found["credentials"], found["prices"]) == ("alice@toy", "$0.70 an hour")
    plan = cluster.plan_launch()
    assert (plan.nodes, plan.usd_per_hour) == (
        ["master", "worker-1", "worker-2"],
        pytest.approx(0.7),
    )
    assert "master: pup spot in a, $0.10 an hour" in plan.notes
    assert not any([region.asked, region.firewalls, *region.secrets.values()])

    region.refusals = dict.fromkeys(SPOT_POOLS, Failure.NO_CAPACITY)
    launch_until_the_master_is_requested(cluster)
    assert region.asked == [*SPOT_POOLS, ("pup", "a", "on-demand")]
    ((master, tags),) = region.instances.values()
    assert (master.name, master.generation, tags["lab"]) == ("master", 1, "vision")

    (listed,) = cluster.list_clusters().clusters
    assert (listed.provider, listed.region, listed.state) == ("toy", "north", "running")
    cost = cluster.cost()
    assert (cost.usd_per_hour, [one.id for one in cost.instances]) == (1, [master.id])

    report = cluster.shutdown(forget="master")
    assert (report.was_running, report.leftovers) == (True, {})
    assert [machine.state for machine, _ in region.instances.values()] == ["terminated"]
    assert not any([region.firewalls, *region.secrets.values()])
    assert not cluster.list_clusters().clusters
    assert not {"AWS", "EC2", "EFS", "SSM"} & set(" ".join(plan.notes + report.notes).split())


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (Failure.NO_CAPACITY, "Toy has no spot capacity for pup in a, b now"),
        (Failure.OVER_QUOTA, 'quota "spot vCPUs" in north is too low. Have it raised to 6'),
        (Failure.DENIED, "Toy refused"),
    ],
)
def test_a_refusal_is_told_in_its_own_words(region, project, failure, words):
    region.refusals = dict.fromkeys(SPOT_POOLS, failure)
    with pytest.raises(ClusterToolError, match=words):
        load(project, master={"instance_types": ["pup"]}).launch()
    assert not region.instances


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"toy": {}}, r"no region is set. Add: toy: \{region: north\}"),
        ({"toy": {"regoin": "north"}}, "Did you mean `region`"),
        ({"aws": {"region": "us-west-2"}}, "`aws` has no meaning on `toy`"),
        ({"shared": {"efs": "create"}}, "`shared.efs` has no meaning on `toy`"),
    ],
)
def test_its_file_takes_the_keys_of_any_cloud_and_not_those_of_another(
    region, project, keys, words
):
    with pytest.raises(InputError, match=words):
        load(project, **keys).plan_launch()
