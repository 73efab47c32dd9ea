"""The supervisor changes its place in mid-sweep, loses its master, and serves two machines."""

import contextlib
import shutil

import pytest

from clustertool.errors import ClusterToolError
from clustertool.providers.hosts import placement
from clustertool.supervisor.hosting import store_transfer
from clustertool.supervisor.hosting.on_host import HostedOnHost
from tests.support.helpers import Project, is_alive, said, states, wait_until
from tests.support.lab.slurm import Slurm
from tests.support.own_master import SUPERVISOR, left_on

# Each notes its start in /srv/starts, and then waits for /srv/NAME or /srv/NAME-N.
TRIAL = """
import os, sys, time
name, n = os.environ["NAME"], sys.argv[1]
with open("/srv/starts", "a") as starts:
    print(f"{name}-{n}", file=starts)
while not (os.path.exists(f"/srv/{name}") or os.path.exists(f"/srv/{name}-{n}")):
    time.sleep(0.05)
print("score=" + (open("inputs/score").read() if os.path.exists("inputs") else "1"))
"""
QUICK = {"connect": 2}


def sweep_of(project, name, count):
    project.write("trial.py", f"# {project.folder}{TRIAL}")
    command = f"NAME={name} python3 trial.py {{{{n}}}}"
    return {"name": name, "command": command, "parameters": {"n": list(range(count))}}


def starts(lab):
    path = lab.shared / "starts"
    return sorted(path.read_text().split()) if path.exists() else []


def outcomes(sweep):
    return [(one.state, one.attempts, one.metrics.get("score")) for one in sweep.wait()]


def supervisors(project, lab):
    """Where they run."""
    places = [host.name for host in lab.hosts for _ in host.runs(SUPERVISOR)]
    with contextlib.suppress(FileNotFoundError):
        places += ["here"] * is_alive(project.daemon_pid("supervisor"))
    return places


def launch_until(cluster, monkeypatch, owner, step):
    """As if the user pressed Ctrl-C just before that step."""

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(owner, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            cluster.launch()


@contextlib.contextmanager
def second_machine(project, monkeypatch):
    """It has a copy of the cluster file, but no state and no secrets."""
    home = project.folder.parent / "second"
    other = Project(home / "project", home / "state")
    with monkeypatch.context() as patch, contextlib.closing(other):
        patch.chdir(other.folder)
        patch.setenv("CLUSTERTOOL_HOME", str(other.state))
        patch.delenv("TOKEN", raising=False)
        if not (other.folder / "cluster.yaml").exists():
            shutil.copy(project.folder / "cluster.yaml", other.folder)
        yield other


def test_it_moves_with_the_work_of_two_machines_however_often_it_is_interrupted(
    lab, project, monkeypatch
):
    first, second = lab.start(2)
    first.offer_packages()
    monkeypatch.setenv("TOKEN", "s3cret")
    keys = {"secrets": ["TOKEN"], "data": {"inputs": "../inputs"}}
    project.write("../inputs/score", "2")
    project.on(lab, **keys).submit(sweep_of(project, "a", 4), hosts="node1,node2")
    wait_until(lambda: len(starts(lab)) == 2)

    cluster = project.on(lab, supervisor="master", **keys)
    again = cluster.submit(sweep_of(project, "a", 4), hosts="node1,node2")
    assert "To move it to node1: fab launch" in str(again.notices)
    assert "awake" in cluster.sweep().awake_notice
    for owner, step in ((placement, "_authorize"), (store_transfer, "upload_store")):
        launch_until(cluster, monkeypatch, owner, step)
        assert states(cluster.sweep()) == ["queued"] * 2 + ["running"] * 2
    launch_until(cluster, monkeypatch, HostedOnHost, "deploy")
    assert "Run: fab launch" in said(project.fab("cancel", "--yes", expect=1))
    assert all(node.ready for node in cluster.launch())
    assert (supervisors(project, lab), cluster.sweep().awake_notice) == (["node1"], "")

    with second_machine(project, monkeypatch) as other:
        before = first.runs(SUPERVISOR)
        assert "Its supervisor stays on node1" in said(other.fab("attach"))
        assert states(other.load().sweep()) == ["queued"] * 2 + ["running"] * 2
        other.write("../inputs/score", "3")
        other.load().submit(sweep_of(other, "b", 3))
        assert other.load().sweep("b").cancel(other.json("results")[0]["trial"]) == 1
        assert first.runs(SUPERVISOR) == before
        with pytest.raises(ClusterToolError, match="Only the master knows TOKEN"):
            other.on(lab, file="here.yaml", **keys).launch()

    cluster = project.on(lab, ["node2", "node1"], supervisor="master", **keys)
    second.offer_packages()
    launch_until(cluster, monkeypatch, store_transfer, "download_store")
    launch_until(cluster, monkeypatch, placement, "clean_former_masters")
    assert all(node.ready for node in cluster.launch())
    assert supervisors(project, lab) == ["node2"]
    assert not list(first.home.glob(".clustertool/secrets/*"))

    with second_machine(project, monkeypatch) as other:
        assert "its supervisor on node2" in said(other.fab("launch", expect=1))
        assert supervisors(project, lab) == ["node2"]

    # The nodes must get the second machine's data anew, and a third has never had its code.
    lab.start(1)
    cluster = project.on(lab, **keys)
    assert all(node.ready for node in cluster.launch())
    assert supervisors(project, lab) == ["here"]
    (lab.shared / "b").touch()
    wait_until(lambda: any(name.startswith("b") for name in starts(lab)))
    (lab.shared / "a").touch()
    assert outcomes(cluster.sweep("a")) == [("succeeded", 1, 2)] * 4
    assert outcomes(cluster.sweep("b")) == [("succeeded", 1, 3)] * 2 + [("cancelled", 0, None)]
    assert len(starts(lab)) == len(set(starts(lab))) == 6

    cluster = project.on(lab, supervisor="master", **keys)
    launch_until(cluster, monkeypatch, store_transfer, "upload_store")
    assert cluster.shutdown().ok
    assert not any(map(left_on, lab.hosts))
    assert supervisors(project, lab) == []
    assert states(cluster.sweep("a")) == ["succeeded"] * 4


def test_it_goes_on_from_the_replica_and_the_old_master_stands_down(lab, project, monkeypatch):
    first, second, _ = lab.start(3)
    first.offer_packages()
    second.offer_packages()
    first.start_cron()
    keys = {"supervisor": "master", "timeouts": QUICK}
    cluster = project.on(lab, **keys)
    cluster.submit(sweep_of(project, "a", 8))
    wait_until(lambda: len(starts(lab)) == 3)
    with second_machine(project, monkeypatch) as other:
        other.fab("attach")
    by_node = {one.node: f"a-{one.params['n']}" for one in cluster.sweep().results() if one.node}

    # Unheard by this machine, one trial ends, and another begins and ends.
    (lab.shared / by_node["node2"]).touch()
    (fourth,) = wait_until(lambda: set(starts(lab)) - set(by_node.values()))
    (lab.shared / fourth).touch()
    wait_until(lambda: len(starts(lab)) == 5)
    cluster.close()
    first.power_off()
    for hosts in (["node1", "node2", "node3"], ["node2", "node1", "node3"]):
        with pytest.raises(ClusterToolError, match="may still be running trials"):
            project.on(lab, hosts, **keys).launch()

    cluster = project.on(lab, ["node2", "node3"], **keys)
    printed = said(project.fab("launch", "--yes"))
    assert "It is taken to be gone for good" in printed
    assert "node1 is gone, so the cluster goes on from the copy here. Took in 2 attempts" in printed
    assert states(cluster.sweep()).count("succeeded") == 2

    first.reboot()
    wait_until(lambda: first.runs(SUPERVISOR))
    with second_machine(project, monkeypatch) as other:
        wait_until(
            lambda: "may have been replaced" in str(other.load().sweep().status().waiting_for)
        )
        other.write("grid-search.yaml", sweep_of(other, "b", 1))
        assert "fab attach" in said(other.fab("run-grid-search", "--detach", expect=1))
        other.fab("attach")
        assert states(other.load().sweep()).count("succeeded") == 2
    (lab.shared / "a").touch()
    assert cluster.sweep().wait().ok
    assert starts(lab) == sorted([*(f"a-{n}" for n in range(8)), by_node["node1"]])

    second.power_off()
    shutil.rmtree(second.home / ".clustertool")
    second.reboot()
    assert "node2 has lost the store" in said(project.fab("launch"))
    assert states(cluster.sweep()) == ["succeeded"] * 8
    assert not first.runs(SUPERVISOR)

    with second_machine(project, monkeypatch) as other:
        assert other.load().shutdown().ok
    assert not any(map(left_on, lab.hosts))
    assert not project.json("status")["launched"]
    project.load().launch()
    with second_machine(project, monkeypatch) as other:
        assert other.load().shutdown().was_running
    assert supervisors(project, lab) == []
    cluster = project.on(lab, ["node2", "node3"], timeouts=QUICK)
    assert all(node.ready for node in cluster.launch())
    assert states(cluster.sweep()) == ["succeeded"] * 8


def test_slurm_jobs_are_adopted_on_the_login_node_and_back_here(lab, project):
    slurm = Slurm(lab)
    slurm.login.offer_packages()
    options = {"max_jobs": 2}
    slurm.cluster(project, options).submit(sweep_of(project, "a", 4))
    wait_until(lambda: len(starts(lab)) == 2)
    jobs = slurm.jobs()

    assert slurm.cluster(project, options, supervisor="master").launch()[0].ready
    assert (supervisors(project, lab), slurm.jobs()) == (["node1"], jobs)
    (lab.shared / starts(lab)[0]).touch()
    wait_until(lambda: len(starts(lab)) == 3)

    cluster = slurm.cluster(project, options)
    assert cluster.launch()[0].ready
    assert supervisors(project, lab) == ["here"]
    (lab.shared / "a").touch()
    assert outcomes(cluster.sweep()) == [("succeeded", 1, 1)] * 4
    assert starts(lab) == [f"a-{n}" for n in range(4)]
