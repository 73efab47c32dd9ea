"""After `shutdown` exits 0 nothing bills but the storage, and nothing of another's has gone."""

import shutil
import subprocess
import threading

import pytest

from tests.support.helpers import (
    FAB,
    Terminal,
    host_of,
    instance_of,
    said,
    states,
    storage_of,
    wait_until,
    wait_until_started,
)

pytestmark = pytest.mark.timeout(900)

QUICK = {"name": "quick", "command": "echo score={{n}} | tee out", "parameters": {"n": [1]}}


def start_instance(cloud, tags):
    """One that clustertool did not start."""
    cloud.boots_hosts, before = False, cloud.boots_hosts
    marks = [{"Key": key, "Value": value} for key, value in tags.items()]
    (instance,) = cloud.client("ec2").run_instances(
        ImageId=cloud.images["ubuntu", "x86_64"],
        InstanceType="t3.micro",
        MinCount=1,
        MaxCount=1,
        TagSpecifications=[{"ResourceType": "instance", "Tags": marks}],
    )["Instances"]
    cloud.boots_hosts = before
    return instance["InstanceId"]


def test_a_refused_or_interrupted_shutdown_is_finished_by_the_next(cloud, project):
    cluster = project.on_aws(1)
    project.fab("launch")
    wait_until_started(cluster.submit(project.aws_sweep(3, name="waits")), 2)
    ours = cloud.instance(instance_of(cloud, "master")).tags
    strangers = [
        start_instance(cloud, {"Name": "test master"}),
        start_instance(cloud, ours | {"clustertool:cluster": "test-2"}),
    ]
    cloud.client("ec2").create_security_group(GroupName="test", Description="Not ours")

    refusal = cloud.fail("TerminateInstances", "UnauthorizedOperation", times=None)
    words = said(project.fab("shutdown", expect=1))
    for node in ("master", "worker-1"):
        assert f"{instance_of(cloud, node)} ({node}): it still runs" in words
    assert "Stopped 3 unfinished trials" in words
    assert "`test` is shut down" not in words
    assert "cost about" not in words
    refusal.cancel()

    reached, released = threading.Event(), threading.Event()
    cloud.before("DeleteSecurityGroup", lambda _: (reached.set(), released.wait(90)), times=1)
    interrupted = Terminal("shutdown")
    wait_until(reached.is_set)
    interrupted.type("\x03")
    assert interrupted.exit_status() == 130
    assert "fab shutdown" in interrupted.text
    released.set()

    cloud.efs_bytes = 10 << 30
    words = said(project.fab("shutdown"))
    left = cloud.leftovers()
    assert (left["instances"], left["groups"]) == (strangers, ["test"])
    assert set(left) == {"instances", "volumes", "groups", "file_systems"}
    assert all(part in words for part in ("$3.00 a month", "fetch --collect", "--delete-storage"))
    assert "may lack" not in words
    assert project.fab("logs").stdout.count("started") == 2
    assert states(project.load().sweep()) == ["cancelled"] * 3

    project.fab("shutdown", "--delete-storage", expect=2)
    refusal = cloud.fail("DeleteFileSystem", "AccessDeniedException", times=None)
    assert left["file_systems"][0] in said(
        project.fab("shutdown", "--delete-storage", "--yes", expect=1)
    )
    assert "went with" not in said(project.fab("fetch", expect=1))
    refusal.cancel()
    assert "Deleted" in said(project.fab("shutdown", "--delete-storage", "--yes"))
    assert set(cloud.leftovers()) == {"instances", "volumes", "groups"}


def test_an_unreachable_master_does_not_keep_the_cluster_running(cloud, project):
    cluster = project.on_aws(0, timeouts={"connect": 5})
    project.fab("launch")
    wait_until_started(cluster.submit(project.aws_sweep(1)), 1)
    host_of(cloud, "master").run("kill $(cat /run/sshd.pid)", user="root")

    words = said(project.fab("shutdown", "--delete-storage", "--yes", expect=1))
    assert all(part in words for part in ("cannot be reached", "--collect", "--forget master"))
    assert "and logs" not in words
    assert list(cloud.leftovers()) == ["file_systems"]
    assert "stale" in said(project.fab("results"))
    project.fab("shutdown", "--delete-storage", "--yes", "--forget", "master")
    assert not cloud.leftovers()
    assert "stale" not in said(project.fab("results"))


def test_a_listing_that_is_denied_does_not_keep_the_cluster_running(cloud, project):
    project.on_aws(0)
    project.fab("launch")
    denial = cloud.fail("DescribeFileSystems", "AccessDeniedException", times=None)
    assert "DescribeFileSystems" in said(project.fab("shutdown", expect=1))
    assert not cloud.instances()
    denial.cancel()
    project.fab("shutdown")
    assert list(cloud.leftovers()) == ["file_systems"]


def test_results_that_this_machine_never_saw_are_not_deleted_unsaved(cloud, project):
    cluster = project.on_aws(0)
    project.fab("launch")
    wait_until_started(cluster.submit(project.aws_sweep(1)), 1)
    project.on_aws(0, limits={"idle_shutdown": 2})
    project.fab("launch")
    (storage_of(cloud) / "gate").touch()
    wait_until(lambda: not cloud.instances())
    shutil.rmtree(project.state)

    for _ in range(2):  # the first also removes the ledger, which told of those results
        assert "--collect" in said(project.fab("shutdown", "--delete-storage", "--yes", expect=1))
        assert list(cloud.leftovers()) == ["file_systems"]
    assert [row["state"] for row in project.json("results", "--collect")] == ["succeeded"]
    project.fab("shutdown", "--delete-storage", "--yes")
    assert not cloud.leftovers()


def test_shutdown_finds_what_a_killed_launch_started_although_ec2_does_not_list_it(cloud, project):
    cloud.boots_hosts, cloud.lag = False, 8
    project.on_aws(0)

    def kill_once_started(call):
        if not call.error:
            launch.kill()
            launch.wait()

    hook = cloud.after("RunInstances", kill_once_started)
    launch = subprocess.Popen([FAB, "launch"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    launch.wait()
    hook.cancel()
    (master,) = cloud.instances()
    requests = cloud.region().spot_requests
    requests["sir-open"] = requests[master["SpotInstanceRequestId"]] | {
        "SpotInstanceRequestId": "sir-open",
        "InstanceId": None,
        "State": "active",
    }

    assert "`test` is shut down" in said(project.fab("shutdown", "--delete-storage", "--yes"))
    assert requests["sir-open"]["State"] == "cancelled"
    assert len(cloud.instances(live=False)) == 1
    assert not cloud.leftovers()


def test_on_the_users_own_efs_only_our_folder_is_deleted(cloud, project):
    file_system = cloud.client("efs").create_file_system(CreationToken="mine")["FileSystemId"]
    (cloud.efs_folder(file_system) / "thesis.tex").write_text("years of work")
    cluster = project.on_aws(0, shared={"efs": file_system})
    project.fab("launch")
    assert cluster.submit(QUICK).wait().ok
    folder = storage_of(cloud)

    assert f"kept in {folder.name} on {file_system}" in said(project.fab("shutdown"))
    assert cloud.leftovers() == {"file_systems": [file_system]}
    assert "fab launch" in said(project.fab("shutdown", "--delete-storage", "--yes", expect=1))
    assert list(folder.glob("sweeps/**/out"))

    project.fab("launch", "--workers", "0")
    project.fab("shutdown", "--delete-storage", "--yes")
    assert cloud.leftovers() == {"file_systems": [file_system]}
    assert [path.name for path in cloud.efs_folder(file_system).iterdir()] == ["thesis.tex"]
    project.fab("shutdown", "--delete-storage", "--yes")
