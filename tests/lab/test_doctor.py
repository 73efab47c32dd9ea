"""`doctor`, on hosts that really have each trouble."""

from tests.support.doctor import SWEEP, assert_troubles, troubles
from tests.support.helpers import said, wait_until
from tests.support.lab.slurm import Slurm
from tests.support.own_master import left_on


def test_sound_hosts_pass_and_keep_no_trace_of_it(lab, project):
    hosts = lab.start(2)
    project.write("grid-search.yaml", SWEEP)
    project.write("train.py", "import json, mine, trialkit\nopen('/srv/ran', 'w')")
    for host in hosts:
        host.run("mkdir lib; echo \"open('/srv/imported', 'w')\" >lib/mine.py")
    project.on(lab, shared={"path": "/srv"}, activate="export PYTHONPATH=~/lib")
    bystander = hosts[0].spawn("python3 -c 'import time; time.sleep(600)'")
    before = [host.run("find . /srv /tmp -user ubuntu") for host in hosts]
    text = said(project.fab("doctor"))
    assert all(part in text for part in ("2 of 2 answer", "2 imports found", "2 nodes share /srv"))
    assert [host.run("find . /srv /tmp -user ubuntu") for host in hosts] == before
    assert bystander in hosts[0].processes()
    assert not project.state.exists()


def test_hosts_that_are_off_or_refuse_the_key_and_a_key_that_others_can_read(lab, project):
    _, off, careless = lab.start(3)
    off.disconnect()
    careless.run("chmod 777 .ssh")
    lab.key.chmod(0o644)
    assert_troubles(
        project.on(lab),
        ("failed node2:", "under `hosts`"),
        ("failed node3:", "ubuntu was refused", "chmod go-w ~ ~/.ssh"),
        ("failed keys:", "mode 644", f"chmod 600 {lab.key}"),
    )
    assert "→ chmod 600" in project.fab("doctor", expect=1).stdout


def test_the_wrong_python_and_a_missing_package(lab, project):
    first, _ = lab.start(2)
    project.write("grid-search.yaml", SWEEP)
    project.write("train.py", "import util\ndef plot(): import absent_too")
    project.write("util.py", "import absent")
    first.run("mkdir lib; touch lib/absent.py lib/absent_too.py")
    keys = {"activate": "export PYTHONPATH=~/lib"}
    assert_troubles(
        project.on(lab, **keys),
        ("failed packages: node2:", "lacks absent, imported by util.py", "pip install absent]"),
        ("warning packages: node2:", "absent_too, imported in a function of train.py"),
    )
    (not_yet, _) = troubles(project.on(lab, setup=["pip install absent"], **keys))
    assert not_yet.startswith("warning")
    assert "`setup` has not run yet" in not_yet

    project.write("train.py", "import sys\nprint 'for Python 2'")
    assert_troubles(project.on(lab), ("failed python: node[1-2]:", "read train.py, line 2"))
    project.write("grid-search.yaml", {**SWEEP, "command": "python2.1 train.py {{args}}"})
    assert_troubles(
        project.on(lab, python="/opt/none/python"),
        ("failed python:", "`python: /opt/none/python` is no Python", "3.8+"),
        ("failed python:", "there is no `python2.1`", "`activate: source"),
    )
    assert_troubles(
        project.on(lab, activate="conda activate x"),
        ("failed activate:", "conda: command not found"),
    )


def test_folders_that_are_missing_unshared_or_full(lab, project):
    first, second = lab.start(2)
    first.run("mkdir runs")
    keys = {"shared": {"path": "~/runs"}}
    assert_troubles(
        project.on(lab, data={"d": "node:/nowhere"}, **keys),
        ("failed shared: node2: ~/runs does not exist", "`shared.path`"),
        ("failed data: node[1-2]: /nowhere does not exist", "cluster.yaml"),
    )
    second.run("mkdir runs")
    assert_troubles(
        project.on(lab, **keys), ("failed shared: node2:", "not the folder that node1 sees", "nfs")
    )
    assert first.run("ls -A runs") == ""
    first.run("mount -t tmpfs -o size=100m,mode=777 small /home/ubuntu/runs", "root")
    assert_troubles(project.on(lab, ["node1"], **keys), ("warning disk:", "only 104.9 MB free"))
    first.run("mount -o remount,size=64k /home/ubuntu/runs", "root")
    first.run("cat /dev/zero >runs/big; true")
    assert_troubles(
        project.on(lab, ["node1"], **keys),
        ("failed disk: node1: cannot write in ~/runs: No space left", "du -sh"),
    )


def test_a_job_that_slurm_would_refuse_is_found_without_leaving_the_agent(lab, project):
    cluster = Slurm(lab).cluster(project, {"partition": "nowhere"})
    assert_troubles(cluster, ("failed slurm:", "partition", "Fix `slurm`"))
    for host in lab.hosts:
        wait_until(lambda host=host: not host.run("find . /tmp -name '*agent-*' 2>&-; true"))


def test_doctor_launch_and_status_tell_of_a_node_that_the_master_cannot_reach(lab, project):
    hosts = master, worker = lab.start(2)
    master.offer_packages()
    master.run(f"ip route add unreachable {worker.address}", "root")
    project.on(lab, supervisor="master")
    traces = "find . /tmp /var/tmp /dev/shm -user ubuntu; cat .ssh/authorized_keys"
    before = [host.run(traces) for host in hosts]
    text = said(project.fab("doctor", expect=1))
    for part in (
        "the master has Python 3.",
        "comes back after a crash",
        "node2: the master cannot",
    ):
        assert part in text
    assert [host.run(traces) for host in hosts] == before
    assert "Open its SSH port to the master" in said(project.fab("launch", expect=1))

    master.run(f"ip route del unreachable {worker.address}", "root")
    project.fab("launch")
    assert "node1 can log in to 1 other node" in said(project.fab("doctor"))
    master.run("ip address add 10.77.200.1/16 dev eth0", "root")
    master.run(f"ip route add {worker.address} dev eth0 src 10.77.200.1", "root")
    worker.reboot()
    wait_until(lambda: "address may have changed" in said(project.fab("status")))
    assert "2 of 2 nodes ready" in said(project.fab("launch"))
    project.fab("shutdown")
    assert not any(map(left_on, hosts))
