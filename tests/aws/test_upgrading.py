"""Today's code meets the released master, workers and runners, in mid-sweep."""

import pytest

from clustertool import ClusterToolError
from clustertool.supervisor.hosting import ssh_client
from tests.support.helpers import host_of, log_of, said, states, storage_of, supervisor_pids
from tests.support.releases import Release, look_and_cancel_one, outcomes, start_sweep

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def cluster(cloud, project, tmp_path):
    cluster = project.on_aws(1)
    start_sweep(Release(tmp_path / "released"), project, project.aws_sweep(4))
    return cluster


def trials_on(cloud):
    return [host.runs("waiter.py") for host in cloud.hosts()]


def test_launch_adopts_the_trials_of_the_released_master(cloud, project, cluster, monkeypatch):
    master, trials = host_of(cloud, "master"), trials_on(cloud)
    (released,) = master.runs("-m clustertool.providers.aws.master")
    look_and_cancel_one(project)
    for command in ("run-grid-search", "resume", "sync"):
        assert "To give it this one: fab launch" in said(project.fab(command, expect=1))
    assert released in master.processes()

    assert "idle for 10m00s are given back" in said(project.fab("launch", "--yes"))
    assert released not in master.processes()
    assert all(trials)
    assert trials_on(cloud) == trials
    (storage_of(cloud) / "gate").touch()
    sweep = cluster.sweep()
    assert outcomes(sweep.wait()) == [("cancelled", 0, None), *[("succeeded", 1, 1)] * 3]
    assert log_of(sweep).split().count("started") == 3

    upgraded = supervisor_pids(master)
    with monkeypatch.context() as patch:  # as if the master were of a newer release
        patch.setattr(ssh_client, "PROTOCOL", ssh_client.PROTOCOL - 1)
        with pytest.raises(ClusterToolError, match="newer clustertool"):
            cluster.launch()
    assert supervisor_pids(master) == upgraded != []


def test_shutdown_ends_what_the_release_started(cloud, project, cluster):
    assert "no grace period" not in said(project.fab("shutdown", "--yes"))
    assert set(cloud.leftovers()) == {"file_systems"}
    assert states(cluster.sweep()) == ["cancelled"] * 4
    assert cluster.stale() is None
    assert [log.read_text() for log in project.results.rglob("attempt-1.log")] == ["started\n"] * 2
