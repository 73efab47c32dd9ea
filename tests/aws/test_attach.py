"""A cluster belongs to its tags: not to one laptop, and not to everyone who knows its name."""

import shutil

import pytest

from tests.support.helpers import Terminal, instance_of, said, storage_of, wait_until_started

pytestmark = pytest.mark.timeout(900)

QUICK = {"name": "quick", "command": "echo score={{n}}", "parameters": {"n": [1]}}


def running(cloud):
    return [one["InstanceId"] for one in cloud.instances()]


def test_a_cluster_outlives_the_laptops_state_and_its_credentials(cloud, project):
    cluster = project.on_aws(0)
    project.fab("launch")
    assert cluster.submit(QUICK).wait().ok
    wait_until_started(cluster.submit(project.aws_sweep(1, name="waits")), 1)
    cluster.close()
    instances = running(cloud)

    expired = cloud.fail("*", "ExpiredToken", times=None, caller="alice")
    assert "The cost is unknown" in said(project.fab("status"))
    assert "started" in project.fab("logs").stdout
    for command in ("cost", "launch", "shutdown"):
        assert "aws sso login" in said(project.fab(command, expect=1))
    expired.cancel()

    notes = project.state / "clusters/test/aws.json"
    notes.write_text(notes.read_text().replace('"123456789012"', '"999999999999"'))
    for command in ("cost", "launch", "shutdown"):
        assert "runs in the AWS account 999999999999" in said(project.fab(command, expect=2))
    assert running(cloud) == instances

    shutil.rmtree(project.state)
    (listed,) = project.json("list-clusters")
    assert (listed["name"], listed["state"], listed["known_here"]) == ("test", "running", False)
    assert project.json("cost")["spent_usd"] > 0
    for command in ("status", "results"):
        assert "fab attach" in said(project.fab(command, expect=2 * (command == "results")))
    project.fab("attach")
    assert "score=1" in project.fab("logs", "--name", "quick").stdout

    shutil.rmtree(project.state)
    project.on_aws(0, shared={"path": "/mnt/elsewhere"})
    assert "`shared` has changed" in said(project.fab("launch", expect=2))
    project.on_aws(0)
    project.fab("launch")
    assert running(cloud) == instances
    assert [(row["state"], row["attempts"]) for row in project.json("results")] == [("running", 1)]

    shutil.rmtree(project.state)
    file = project.folder / "cluster.yaml"
    text = file.read_text()
    file.unlink()
    project.fab("attach", "--name", "test")
    assert file.read_text() == text
    assert "Cancelled 1 trial" in said(project.fab("cancel"))
    project.write("grid-search.yaml", QUICK | {"parameters": {"n": [1, 2]}})
    project.on_aws(0, limits={"budget_usd": 5})
    assert "`limits` are not in force" in said(project.fab("run-grid-search"))
    assert [row["attempts"] for row in project.json("results")] == [1, 1]

    shutil.rmtree(project.state)
    declined = Terminal("shutdown")
    declined.expect(r"1 instance, which this machine has no record of.*\[y/N\]")
    declined.type("\n")
    assert (declined.exit_status(), running(cloud)) == (1, instances)
    assert "`test` is shut down" in said(project.fab("shutdown"))
    assert list(cloud.leftovers()) == ["file_systems"]
    assert len(project.json("results", "--name", "quick")) == 2
    assert (project.results / "waits/results.json").exists()


def test_a_colleague_is_kept_apart_until_they_attach(cloud, project, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "alices-token")
    (tmp_path / "digits").mkdir()
    (tmp_path / "digits/train.txt").write_text("seven")
    cluster = project.on_aws(0, secrets=["HF_TOKEN"], data={"data": "../digits"})
    project.fab("launch")
    wait_until_started(cluster.submit(project.aws_sweep(1, name="waits")), 1)
    alices, cluster_id = instance_of(cloud, "master"), storage_of(cloud).name.split("-")[1]
    before = cloud.leftovers()

    cloud.act_as("bob")
    cloud.my_address = "203.0.113.99"
    monkeypatch.setenv("CLUSTERTOOL_HOME", str(tmp_path / "bob"))
    monkeypatch.delenv("HF_TOKEN")
    shutil.rmtree(tmp_path / "digits")
    words = said(project.fab("shutdown", "--delete-storage", "--yes", expect=1))
    assert "of user/alice, 1 running) is left alone" in words
    assert cloud.leftovers() == before

    project.on_aws(0, file="bobs.yaml")
    assert "is left alone" in said(project.fab("launch", "--cluster", "bobs.yaml"))
    assert running(cloud) == [alices, instance_of(cloud, "master", "bob")]
    assert "Shut that one down" in said(project.fab("attach", "--id", cluster_id, expect=2))
    project.fab("shutdown", "--cluster", "bobs.yaml", "--delete-storage", "--yes")
    assert cloud.leftovers() == before

    assert "of user/alice" in said(project.fab("attach"))
    assert "Cancelled 1 trial" in said(project.fab("cancel", "--name", "waits"))
    command = "echo $(cat data/train.txt) length=${#HF_TOKEN}"
    project.write("grid-search.yaml", {"command": command, "trials": [{"n": 1}]})
    project.fab("run-grid-search")
    assert "seven length=12" in project.fab("logs").stdout
    assert "length=12" in project.fab("run-command", "--command", "echo length=${#HF_TOKEN}").stdout
    project.fab("launch")
    assert running(cloud) == [alices]
    project.fab("shutdown")
    assert list(cloud.leftovers()) == ["file_systems"]

    cloud.act_as("alice")
    monkeypatch.setenv("CLUSTERTOOL_HOME", str(project.state))
    cloud.settle()
    assert "is stale" in said(project.fab("results"))
