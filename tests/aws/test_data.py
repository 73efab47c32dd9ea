"""`data` from the user's folders and from S3."""

import os
import shutil

import pytest

from clustertool.ssh.session import Session
from tests.support.helpers import host_of, log_of, said, storage_of

pytestmark = pytest.mark.timeout(900)

SOURCES = {"cifar": "s3://sets/cifar", "labels.txt": "s3://sets/labels.txt"}
FILES = "cifar/train/a.txt labels.txt"


@pytest.fixture
def put(cloud):
    s3 = cloud.client("s3")
    s3.create_bucket(Bucket="sets", CreateBucketConfiguration={"LocationConstraint": "us-west-2"})

    def put(key, text):
        s3.put_object(Bucket="sets", Key=key, Body=text)

    put("cifar/train/a.txt", "prefix ")
    put("cifar-100/b.txt", "a neighbour")
    put("labels.txt", "object ")
    return put


def output_of(cluster, command, **options):
    name = f"read-{len(cluster.sweeps())}"
    sweep = cluster.submit({"name": name, "command": command, "trials": [{"n": 1}]}, **options)
    assert sweep.wait().ok, log_of(sweep)
    return log_of(sweep)


def test_data_is_staged_before_workers_bill_and_cached_where_it_fits(cloud, project, put, tmp_path):
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "c.txt").write_text("folder ")
    (mine / "old.txt").touch()
    staged = []

    def note_what_is_staged(_):
        staged.append({path.name for path in storage_of(cloud).glob("data/**/*.txt")})

    cloud.before("RunInstances", note_what_is_staged, caller="i-*")
    cluster = project.on_aws(1, data=SOURCES | {"mine": "../mine"})
    project.fab("launch")
    assert staged[0] == {"a.txt", "labels.txt", "c.txt", "old.txt"}
    read = f"cat {FILES} mine/c.txt; ls mine; realpath mine labels.txt cifar"
    output = output_of(cluster, read, hosts="worker-1")
    assert output.startswith("prefix object folder c.txt\nold.txt\n")
    assert output.count("/data-cache/") == 3
    assert len(cloud.called("GetObject")) == 2

    put("cifar/train/a.txt", "newer ")
    (mine / "c.txt").write_text("edited ")
    (mine / "old.txt").unlink()
    (mine / "large.bin").write_bytes(os.urandom(4 << 20))
    worker = host_of(cloud, "worker-1")
    cache = os.path.dirname(output.splitlines()[-1])
    worker.run(f"mount -t tmpfs -o size=2m,uid=2000 small {cache}", user="root")
    project.fab("launch")
    output = output_of(cluster, read, hosts="worker-1")
    assert output.startswith("newer object edited c.txt\nlarge.bin\n/home/ubuntu/shared/")
    assert output.count("/data-cache/") == 2
    assert len(cloud.called("GetObject")) == 3

    shutil.rmtree(mine)
    project.on_aws(2, data={"typo": "s3://sets/cifar-10"})
    assert "s3://sets/cifar-10 holds nothing" in said(project.fab("launch", expect=1))
    assert len(cloud.instances()) == 2


def test_data_in_s3_reaches_a_local_cluster(cloud, project, put):
    cluster = project.local(1, data=SOURCES)
    assert output_of(cluster, f"cat {FILES}; ls cifar") == "prefix object train\n"


def test_sync_uploads_a_change_once_however_many_nodes_there_are(cloud, project, monkeypatch):
    cluster = project.on_aws(2)
    project.write("old.py", "old")
    cluster.launch()
    hosts = [host_of(cloud, name) for name in ("master", "worker-1", "worker-2")]
    hosts[1].run("cd .clustertool/test-*/code; echo theirs > waiter.py; echo made > made-here")
    content = os.urandom(3_000_000)
    (project.folder / "weights").write_bytes(content)
    (project.folder / "old.py").unlink()
    sent, write = [], Session.write
    monkeypatch.setattr(
        Session, "write", lambda s, data: (sent.append(len(data)), write(s, data))[1]
    )

    shipped = [(result.value.files, result.value.removed) for result in cluster.sync()]
    assert shipped == [(1, 1), (2, 1), (1, 1)]
    assert len(content) < sum(sent) < 1.1 * len(content)
    for host in hosts:
        (code,) = host.home.glob(".clustertool/test-*/code")
        assert (code / "weights").read_bytes() == content
        assert (code / "waiter.py").read_text() == (project.folder / "waiter.py").read_text()
        assert not (code / "old.py").exists()
        assert (code / "made-here").exists() == (host is hosts[1])
