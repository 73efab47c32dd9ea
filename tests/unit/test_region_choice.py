"""With a list of regions: what the file may say, where the cluster is, and which is best."""

import contextlib
from types import SimpleNamespace as Has

import pytest

from clustertool import ClusterToolError, InputError
from clustertool.api.init import files as init_files
from clustertool.config.cluster_file import read_cluster
from clustertool.model.offer import LaunchOffer
from clustertool.providers.cloud.base import Caller
from clustertool.providers.cloud.clusters import FoundCluster
from clustertool.providers.cloud.fleet.capacity import NodeProblem
from clustertool.providers.cloud.fleet.state import FleetNode
from clustertool.providers.cloud.launch.choose_region import Candidate, best_first
from clustertool.providers.cloud.launch.first_launch import LeaveRegionError, WayOut
from clustertool.providers.cloud.regions import LastSeen, RegionSearch, debris_in, find_home
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.report.offers import MOST_ROWS, offers_table
from tests.support.cloud_values import machine, spec_with

BOTH = ["us-west-2", "us-east-1"]
HOLDS = {
    "running": {"machines": [machine(0)], "file_systems": {"fs": 1}},
    "storage": {"file_systems": {"fs": 1}},
    "abandoned": {"file_systems": {"fs": 1}, "abandoned": {"fs"}},
    "keys": {"has_more": True},
}


def read(project, aws, **keys):
    file = project.write("cluster.yaml", {"name": "a", "provider": "aws", "aws": aws, **keys})
    return read_cluster(project.folder / file).cloud


def test_one_region_is_stored_as_ever_and_several_share_the_zones(project):
    for written in ("us-west-2", ["us-west-2", "US-WEST-2"]):
        options = read(project, {"region": written})
        assert (options.region, options.regions) == ("us-west-2", ())
    options = read(
        project, {"region": BOTH, "zones": ["us-east-1a", "us-west-2b"], "key_pair": "k"}
    )
    assert options.zones_in("us-west-2") == ("us-west-2b",)


@pytest.mark.parametrize(
    ("aws", "shared", "words"),
    [
        ({"subnets": ["subnet-0a"]}, {}, "`aws.subnets` names something in one region"),
        ({"security_groups": "sg-0a"}, {}, "`aws.security_groups` names"),
        ({"image": "ami-0a"}, {}, "`aws.image` names"),
        ({"bastion": "jump"}, {}, "`aws.bastion` names"),
        ({}, {"efs": "fs-0a"}, "`shared.efs` names"),
        ({}, {"nfs": "10.0.0.5:/x"}, "`shared.nfs` names"),
        ({"zones": ["us-west-2a"]}, {}, "no zone in us-east-1"),
        ({"zones": ["us-west-2a", "us-east-11a"]}, {}, "`us-east-11a` is in none of the regions"),
    ],
)
def test_what_belongs_to_one_region_is_refused(project, aws, shared, words):
    with pytest.raises(InputError, match=words):
        read(project, {"region": BOTH, **aws}, shared=shared)


def test_init_takes_a_list(project):
    file = project.folder / "cluster.yaml"
    file.write_text(init_files._cluster_text(file, "aws", None, "us-west-2, us-east-1"))
    assert read_cluster(file).cloud.regions == tuple(BOTH)


def searched(region, state):
    """`state` is one of HOLDS, `empty`, `closed` or `silent`; `bob's` goes before a colleague's."""
    who = ("other", "bob") if state.startswith("bob's") else ("id", "alice")
    holds = HOLDS.get(state.removeprefix("bob's "))
    found = [FoundCluster(ClusterIdentity("a", *who), region, **holds)] if holds else []
    problem = state if state in ("closed", "silent") else ""
    return RegionSearch(region, Caller("", "1", "alice"), found, problem, state == "closed")


def home(one, two, last=None):
    found = find_home("a", [searched("one", one), searched("two", two)], last, "alice")
    return found and found.region


KEPT_IN_TWO, DELETED_IN_TWO = LastSeen("id", "two", True), LastSeen("id", "two", False)


@pytest.mark.parametrize(
    ("one", "two", "last", "region"),
    [
        ("empty", "storage", None, "two"),
        ("storage", "running", None, "two"),
        ("storage", "storage", KEPT_IN_TWO, "two"),
        ("running", "storage", KEPT_IN_TWO, "one"),
        ("abandoned", "storage", None, "two"),
        ("abandoned", "keys", None, None),
        ("empty", "bob's running", None, None),
        ("storage", "bob's storage", LastSeen("other", "two", True), "two"),  # after `attach`
        ("empty", "closed", None, None),
        ("storage", "silent", None, "one"),
        ("empty", "silent", DELETED_IN_TWO, None),
        ("silent", "storage", KEPT_IN_TWO, "two"),
    ],
)
def test_a_cluster_is_where_it_runs_or_has_its_storage(one, two, last, region):
    assert home(one, two, last) == region


@pytest.mark.parametrize(
    ("one", "two", "last", "words"),
    [
        ("empty", "silent", None, "may be in two"),
        ("empty", "closed", KEPT_IN_TWO, "may be in two"),
        ("storage", "silent", KEPT_IN_TWO, "may be in two"),
        ("storage", "storage", None, "is in one and in two"),
    ],
)
def test_in_doubt_no_second_cluster_is_made(one, two, last, words):
    with pytest.raises(ClusterToolError, match=words):
        home(one, two, last)


def test_only_our_own_debris_is_removed_and_only_after_a_whole_search():
    states = [*HOLDS, "bob's abandoned", "bob's keys"]
    assert [one for one in states if debris_in(searched("r", one), None)] == ["abandoned", "keys"]
    broken_off = searched("r", "keys")
    broken_off.problem = "the storage could not be listed"
    assert not debris_in(broken_off, "id")


def test_the_quota_comes_before_the_price_and_the_price_before_the_order():
    def candidate(name, workers, usd, obstacle=""):
        return Candidate(name, spec_with(), [], workers, usd, obstacle)

    ranked = best_first(
        [
            Candidate("closed", obstacle="denied"),
            candidate("no quota", 0, 0.1, "quota"),
            candidate("short", 1, 0.1),
            candidate("unpriced", 2, None),
            candidate("dear", 2, 0.5),
            candidate("cheap", 2, 0.3),
            candidate("as cheap", 2, 0.3),
        ]
    )
    order = ["cheap", "as cheap", "dear", "unpriced", "short", "no quota", "closed"]
    assert [one.region for one in ranked] == order


FULL = FleetNode(1, problem=NodeProblem("no capacity", needs_user=False))
OVER_QUOTA = FleetNode(2, problem=NodeProblem("quota", needs_user=True, is_refusal=True))
UNFIT = FleetNode(2, problem=NodeProblem("its setup failed", needs_user=True))


@pytest.mark.parametrize(
    ("surveys", "meanwhile", "leaves"),
    [
        ([[FULL, OVER_QUOTA]], "", True),
        ([[FULL, FleetNode(2)]], "", False),
        ([[FULL, FleetNode(2, machine(2))]], "", False),
        ([[FULL, UNFIT]], "", False),
        ([[]], "", False),
        ([[FleetNode(1, machine(), secured=True)], [FULL]], "", False),
        ([[FULL]], "storage was there", False),
        ([[FULL]], "a sweep came", False),
        ([[FULL]], "the master is silent", False),
    ],
)
def test_a_region_is_left_only_with_no_worker_and_nothing_to_lose(surveys, meanwhile, leaves):
    sweeps = []
    context = Has(
        account=Has(cloud=Has(file_system=lambda _: meanwhile == "storage was there")),
        hosting=Has(refresh=lambda: meanwhile == "the master is silent"),
        store=lambda: contextlib.nullcontext(Has(sweeps=lambda: sweeps, counts=len)),
    )
    way_out = WayOut(context, Has(choices=BOTH, spec=spec_with()))
    sweeps += [Has(name="new")] * (meanwhile == "a sweep came")
    with pytest.raises(LeaveRegionError) if leaves else contextlib.nullcontext():
        for workers in surveys:
            way_out.check_workers(workers)


def test_a_long_table_is_cut_but_shows_every_region():
    same = {"zone": "z", "type": "t", "gpu": "L4", "gpus": 1, "market": "spot"}
    same |= {"quota_vcpus": None, "quota_nodes": None}
    regions = ["near"] * (MOST_ROWS + 3) + ["far"] * 2
    text = offers_table(
        [LaunchOffer(region=r, usd_per_hour=n, **same) for n, r in enumerate(regions)]
    )
    assert (text.count("near"), text.count("far")) == (MOST_ROWS, 1)
    assert "4 dearer offers" in text
