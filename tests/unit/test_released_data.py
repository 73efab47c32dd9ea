"""All that a release stored is read whole by today's code."""

import contextlib
import json
import sqlite3
from datetime import datetime

import msgspec
import pytest

from clustertool.model.space import Setting
from clustertool.model.sweeps import Attempt, JournalEntry, SweepRecord, Trial
from clustertool.providers.aws.fleet.instances import read_instance
from clustertool.providers.aws.names import is_ours
from clustertool.providers.cloud.account import ClusterCache
from clustertool.providers.cloud.fleet.instances import SavedInstances
from clustertool.providers.cloud.master.backup.archive import open_backup
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.master.settings import MasterSettings, SuccessorSettings
from clustertool.results.summary import MetricSummary
from clustertool.store.cluster_state import Deployment
from clustertool.store.records import opened
from tests.support.releases import RECORDED, load_sql

FILES = {
    "local/cluster.json": Deployment,
    "aws/here/cluster.json": Deployment,
    "aws/here/aws.json": ClusterCache,
    "aws/here/aws/instances.json": SavedInstances,
    "aws/master/cluster.json": Deployment,
    "aws/master/instances.json": SavedInstances,
    "aws/master/orders.json": MasterSettings,
    "aws/master/summons.json": SuccessorSettings,
    "aws/ledger.json": Ledger,
}
COLUMNS = {
    "SELECT record FROM sweeps": SweepRecord,
    "SELECT setting FROM settings": Setting,
    "SELECT record FROM trials": Trial,
    "SELECT record FROM attempts": Attempt,
    "SELECT metrics FROM attempts": list[MetricSummary],
    "SELECT note FROM journal": JournalEntry,
}

pytestmark = pytest.mark.parametrize("release", RECORDED, ids=lambda path: path.name)


def lost(stored, read, path=""):
    """Where the two differ. Today's records may have more fields."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return [p for k, v in stored.items() for p in lost(v, read.get(k, ...), f"{path}.{k}")]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return [p for pair in zip(stored, read, strict=True) for p in lost(*pair, f"{path}[]")]
    return [] if stored == read else [path]


def lost_in(text, read):
    return lost(json.loads(text), json.loads(msgspec.json.encode(read)))


def column(store, query):
    with contextlib.closing(sqlite3.connect(store)) as db:
        return [text for (text,) in db.execute(query)]


@pytest.mark.parametrize("name", FILES)
def test_a_file_keeps_every_field(release, name):
    text = (release / name).read_text()
    assert lost_in(text, msgspec.json.decode(text, type=FILES[name])) == []


def test_a_released_cluster_keeps_its_idle_workers(release):
    stored = msgspec.json.decode((release / "aws/master/cluster.json").read_text(), type=Deployment)
    assert stored.config.scaling.release_after_s is None


@pytest.mark.parametrize("name", ["local/store.sql", "aws/backup.sql"])
def test_a_store_keeps_every_field(release, name, tmp_path):
    store = load_sql(release / name, tmp_path / "store")
    for query, kind in COLUMNS.items():
        texts = column(store, query)
        assert texts
        for text in texts:
            assert lost_in(text, msgspec.json.decode(text, type=kind)) == [], query


def test_the_backup_gives_the_next_master_its_cluster_and_its_results(release, tmp_path):
    backup = load_sql(release / "aws/backup.sql", tmp_path / "store")
    (text,) = column(backup, "SELECT json FROM estate")
    assert lost_in(text, open_backup(backup, "the backup", signers=None)) == []
    with opened(backup) as store:
        assert store.ranking("grid").best.params == {"lr": 0.1}
        assert [sweep.name for sweep in store.sweeps()] == ["grid", "search"]


def test_the_tags_say_whose_each_resource_is_and_which_node(release):
    tagged = json.loads((release / "aws/tags.json").read_text())
    identity = msgspec.json.decode(
        (release / "aws/here/aws.json").read_text(), type=ClusterCache
    ).identity
    for resources in tagged.values():
        assert resources
        assert all(is_ours(identity, {"Tags": tags}) for tags in resources.values())

    known = json.loads((release / "aws/master/instances.json").read_text())["records"]
    from_tags = ("rank", "user", "shape", "instance_usd", "extras_usd", "generation", "succeeds")
    for id, tags in tagged["instances"].items():
        described = {"InstanceId": id, "Tags": tags, "State": {"Name": "running"}}
        read = read_instance(described | {"InstanceType": "", "LaunchTime": datetime.now()})
        assert lost_in(json.dumps({k: known[id]["machine"][k] for k in from_tags}), read) == []
