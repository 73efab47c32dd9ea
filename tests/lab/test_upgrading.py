"""Today's code meets the released supervisor, agents and runners on SSH hosts, in mid-sweep."""

import pytest

from tests.support.helpers import is_alive, log_of, states
from tests.support.own_master import SUPERVISOR
from tests.support.releases import Release, look_and_cancel_one, outcomes, start_sweep


@pytest.fixture
def cluster(lab, project, tmp_path):
    lab.start(2)
    cluster = project.on(lab)
    start_sweep(Release(tmp_path / "released"), project, project.waiting_sweep(4, "/srv/gate"))
    return cluster


def trials_on(lab):
    return [host.runs("waiter.py") for host in lab.hosts]


def test_launch_adopts_the_trials_of_the_released_supervisor(lab, project, cluster):
    released, trials = project.daemon_pid("supervisor"), trials_on(lab)
    look_and_cancel_one(project)
    assert project.daemon_pid("supervisor") == released

    project.fab("launch", "--yes")
    assert not is_alive(released)
    assert all(trials)
    assert trials_on(lab) == trials
    (lab.shared / "gate").touch()
    sweep = cluster.sweep()
    assert outcomes(sweep.wait()) == [("cancelled", 0, None), *[("succeeded", 1, 1)] * 3]
    assert log_of(sweep).split().count("started") == 3


def test_launch_moves_the_released_supervisors_trials_to_a_master(lab, project, cluster):
    released, trials = project.daemon_pid("supervisor"), trials_on(lab)
    lab.hosts[0].offer_packages()
    cluster = project.on(lab, supervisor="master")
    project.fab("launch", "--yes")
    assert (is_alive(released), trials_on(lab)) == (False, trials)
    assert lab.hosts[0].runs(SUPERVISOR)
    (lab.shared / "gate").touch()
    sweep = cluster.sweep()
    assert outcomes(sweep.wait()) == [("succeeded", 1, 1)] * 4
    assert log_of(sweep).split().count("started") == 4


def test_shutdown_ends_what_the_release_started(lab, project, cluster):
    released = project.daemon_pid("supervisor")
    project.fab("shutdown", "--yes")
    assert not is_alive(released)
    assert [host.runs("python") for host in lab.hosts] == [[], []]
    assert states(cluster.sweep()) == ["cancelled"] * 4
    assert [log.read_text() for log in project.results.rglob("attempt-1.log")] == ["started\n"] * 2
