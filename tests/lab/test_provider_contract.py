"""The providers' contract, on `ssh` and `slurm`."""

from tests.support.helpers import wait_until
from tests.support.lab.slurm import Slurm
from tests.support.own_master import left_on
from tests.support.provider_contract import KEYS, contract


def test_ssh_keeps_the_contract(lab, project):
    hosts = lab.start(2)
    cluster = project.on(lab, shared={"path": "/srv"}, **KEYS)
    with contract(project, cluster, ["node1", "node2"]):
        assert [node.address for node in cluster.nodes()] == [host.address for host in hosts]
    assert not [host for host in hosts if host.runs("python")]
    assert not list(lab.shared.glob("test-*"))


def test_slurm_keeps_the_contract(lab, project):
    slurm = Slurm(lab)
    cluster = slurm.cluster(project, shared={"path": "/srv"}, **KEYS)
    with contract(project, cluster, ["login"]):
        project.fab("metrics", "--name", "scores")
    wait_until(lambda: not slurm.jobs())
    assert not list(lab.shared.glob("test-*"))


def test_ssh_keeps_the_contract_with_the_supervisor_on_its_master(lab, project):
    hosts = lab.start(2)
    hosts[0].offer_packages()
    cluster = project.on(lab, shared={"path": "/srv"}, supervisor="master", **KEYS)
    with contract(project, cluster, ["node1", "node2"]):
        assert not (project.state / "clusters/test/supervisor.pid").exists()
    assert [left_on(host) for host in hosts] == [[], []]
    assert not list(lab.shared.glob("test-*"))


def test_slurm_keeps_the_contract_with_the_supervisor_on_its_login_node(lab, project):
    slurm = Slurm(lab)
    slurm.login.offer_packages()
    cluster = slurm.cluster(project, shared={"path": "/srv"}, supervisor="master", **KEYS)
    with contract(project, cluster, ["login"]):
        project.fab("metrics", "--name", "scores")
    wait_until(lambda: not slurm.jobs())
    assert left_on(slurm.login) == []
