"""Two login nodes with kernels of their own, and one home on real NFS whose locks stay local."""

import pytest

from tests.lab.test_nfs import nodes, server  # noqa: F401
from tests.support.helpers import wait_until
from tests.support.user_service import GUEST_PACKAGES, Master, guest_pip

pytestmark = pytest.mark.timeout(1200)


def supervisors(host):
    return host.run("pgrep -f '[d]aemons.node_supervisor'; true", "root").split()


def test_a_login_node_that_loses_the_home_gives_way_to_another(nodes, server, project):  # noqa: F811
    one, two = nodes.hosts
    mount = f"mkdir /mnt/nfs && mount -t nfs4 -o vers=4.1,local_lock=all {server.source} /mnt/nfs"
    for host in nodes.hosts:
        host.run(f"{GUEST_PACKAGES}{mount}", "root")
    one.run("cp -a /home/ubuntu /mnt/nfs/", "root")
    for host in nodes.hosts:
        host.run("mount --bind /mnt/nfs/ubuntu /home/ubuntu", "root")
    one.run(guest_pip())
    first = Master(project, nodes, "node1")
    first.install()
    assert first.answers()
    second = Master(project, nodes, "node2")
    assert second.answers()
    assert second.install().host == "node1"
    assert (len(supervisors(one)), supervisors(two)) == (1, [])

    one.lose_server()
    assert second.answers()
    assert (supervisors(one), len(supervisors(two))) == ([], 1)
    one.find_server()
    wait_until(lambda: not one.run("pgrep -f '[c]lustertool.daemons'; true", "root"), 200)
    assert first.answers()
    assert first.remove() == []
    assert supervisors(two) == []
    assert not (server.export / "ubuntu/.clustertool/services").exists()
