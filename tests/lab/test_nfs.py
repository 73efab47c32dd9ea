"""`shared.nfs`: the real mount command against a real NFS 4.1 server, from two real kernels."""

import shlex
import shutil

import pytest

from tests.support import guests
from tests.support.helpers import PATIENCE_S, states, wait_until, wait_until_started

POINT = "/mnt/shared"
GATE = "/tmp/gate"
FSTAB = "# the administrator's\n/dev/sdb1 /scratch ext4 defaults 0 2\n"
OPTIONS = {"vers=4.1", "rsize=1048576", "wsize=1048576", "hard", "timeo=600", "retrans=2"}

TRAIN = """
import pathlib, sys
print("trial", sys.argv[1], "read", pathlib.Path("data/set").read_text())
pathlib.Path("model.pt").write_text(sys.argv[1] * 2_000_000)
print("score:", sys.argv[1])
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    guests.require_guests()
    nodes = guests.Nodes(tmp_path_factory.mktemp("guests"), 2)
    try:
        nodes.wait_for_sshd()
        for host in nodes.hosts:
            reset(host)
        yield nodes
    finally:
        nodes.close()


@pytest.fixture
def server(nodes, tmp_path):
    """Name it before `project`, so that the supervisor has stopped when the nodes are reset."""
    server = guests.NfsServer(tmp_path / "server")
    yield server
    try:
        for host in nodes.hosts:
            reset(host)
    finally:
        server.stop()


def reset(host):
    # A mount that the supervisor had begun outlives it, and would land in the next test.
    wait_until(lambda: not host.run(r"grep -laP 'norc\x00-s\x00' /proc/[0-9]*/cmdline; true"))
    script = f"umount -a -l -t nfs4; rm -rf --one-file-system /mnt/* {GATE}"
    host.run(f"{script}; printf %s {shlex.quote(FSTAB)} >/etc/fstab", "root")


def share(project, nodes, server, hosts=None, path=POINT, export="", **keys):
    return project.on(nodes, hosts, shared={"path": path, "nfs": server.source + export}, **keys)


def tables(host):
    """Its NFS mounts, and the lines added to its fstab, as lists of fields."""
    mounts, kept, fstab = host.run("grep ' nfs4 ' /proc/mounts; cat /etc/fstab").partition(FSTAB)
    assert kept, "the administrator's lines have changed"
    return [[line.split() for line in text.splitlines()] for text in (mounts, fstab)]


def line_about(done, name):
    (line,) = [line for line in (done.stdout + done.stderr).splitlines() if name in line]
    return line


def test_launch_mounts_with_the_options_for_efs_and_repeating_adds_nothing(nodes, server, project):
    share(project, nodes, server)
    assert "2 of 2 nodes ready" in project.fab("launch").stdout
    assert "already mounted" in project.fab("setup-nfs").stdout
    for host in nodes.hosts:
        (mount,), (entry,) = tables(host)
        assert mount[:3] == entry[:3] == [server.source, POINT, "nfs4"]
        assert set(mount[3].split(",")) >= OPTIONS | {"noresvport"}
        assert set(entry[3].split(",")) >= {"_netdev", "nofail", "noresvport"}
    assert not list(server.export.glob("*/.check*"))


def test_a_sweep_on_both_nodes_writes_to_the_server_under_a_path_with_a_space(
    nodes, server, project
):
    (project.folder.parent / "sets").mkdir()
    (project.folder.parent / "sets/set").write_text("digits")
    project.write("train.py", TRAIN)
    cluster = share(project, nodes, server, path="/mnt/our runs", data={"data": "../sets"})
    project.write(
        "grid-search.yaml",
        {
            "command": f"python3 waiter.py {GATE} && python3 train.py {{{{n}}}}",
            "parameters": {"n": [1, 2, 3, 4]},
            "metric": {"name": "score", "goal": "maximize"},
        },
    )
    project.fab("run-grid-search", "--detach")
    wait_until_started(cluster.sweep(), 2)
    for host in nodes.hosts:
        host.run(f"touch {GATE}")
    results = cluster.sweep().wait(2 * PATIENCE_S)
    assert results.ok, results[-1].log_tail
    assert {result.node for result in results} == {"node1", "node2"}
    assert len(list(server.export.glob("test-*/sweeps/**/model.pt"))) == 4

    logs = project.fab("logs").stdout
    assert [n for n in "1234" if f"trial {n} read digits" in logs] == list("1234")
    project.fab("fetch")
    models = {path.read_text() for path in project.results.glob("*/*/work/model.pt")}
    assert models == {n * 2_000_000 for n in "1234"}
    for host in nodes.hosts:
        (mount,), (entry,) = tables(host)
        assert mount[1] == entry[1] == r"/mnt/our\040runs"

    project.fab("shutdown")
    assert len(list(server.export.glob("test-*/sweeps/**/model.pt"))) == 4


def test_no_trial_starts_on_an_unmounted_path_and_setup_nfs_lets_the_sweep_go_on(
    nodes, server, project
):
    host = nodes.hosts[0]
    host.run(f"install -d -o ubuntu {POINT}", "root")  # so permissions will stop nothing
    cluster = share(project, nodes, server, ["node1"])
    command = f"stat -f -c %T . >>~/started-on; python3 waiter.py {GATE} {{{{n}}}}"
    sweep = cluster.submit({"command": command, "parameters": {"n": [1, 2, 3]}})
    wait_until_started(sweep, 1)
    host.run(f"sudo umount -l {POINT}; touch {GATE}")

    wait_until(lambda: "fab setup-nfs" in project.fab("status").stdout)
    assert host.run(f"ls -A {POINT}") == ""
    assert host.run("cat started-on") == "nfs\n"

    assert "already" not in line_about(project.fab("setup-nfs"), "mounted")
    project.fab("resume", "--detach")
    sweep.wait(PATIENCE_S)
    assert states(sweep) == ["succeeded"] * 3
    assert set(host.run("cat started-on").split()) == {"nfs"}
    assert host.run(f"sudo umount -l {POINT}; ls -A {POINT}") == ""


def test_files_under_the_mount_point_stop_launch_and_outlive_setup_nfs(nodes, server, project):
    first, second = nodes.hosts
    second.run(f"install -d -o ubuntu {POINT}; echo precious >{POINT}/thesis", "root")
    share(project, nodes, server)
    done = project.fab("launch", expect=1)
    assert "node2" in done.stderr
    assert "files that a mount would hide" in done.stderr
    assert [len(tables(host)[0]) for host in (first, second)] == [1, 0]

    assert "hid" in project.fab("setup-nfs", "--hosts", "node2").stdout
    assert "2 of 2 nodes ready" in project.fab("launch").stdout
    project.fab("shutdown", "--delete-storage", "--yes")
    assert not list(server.export.glob("*/*"))
    assert second.run(f"sudo umount {POINT} && ls -A {POINT} && cat {POINT}/*") == (
        "thesis\nprecious\n"
    )


def test_a_server_that_trusts_only_low_ports_is_mounted_from_one(nodes, server, project):
    server.restart(low_ports_only=True)
    assert not share(project, nodes, server, ["node1"]).setup_nfs()[0].error
    (mount,), (entry,) = tables(nodes.hosts[0])
    assert set(mount[3].split(",")) >= OPTIONS
    assert "noresvport" not in mount[3] + entry[3]


def test_without_sudo_the_error_gives_a_command_and_once_that_has_run_none_is_needed(
    nodes, server, project
):
    server.export.chmod(0o1777)
    host = nodes.hosts[0]
    cluster = share(project, nodes, server, ["other@node1"], path="/mnt/our runs")
    error = project.fab("setup-nfs", expect=1).stderr
    assert "needs sudo without a password" in error
    assert tables(host) == [[], []]

    host.run(error.partition("ask for:")[2].strip().splitlines()[0], "root")
    assert cluster.launch()[0].ready
    assert "already mounted" in project.fab("setup-nfs").stdout
    assert tables(host)[1] == []


def test_a_path_that_is_a_link_is_mounted_once_and_takes_trials(nodes, server, project):
    host = nodes.hosts[0]
    host.run(f"mkdir /mnt/real; ln -s real {POINT}", "root")
    cluster = share(project, nodes, server, ["node1"])
    assert not cluster.setup_nfs()[0].error
    assert cluster.submit({"command": "true"}).wait(PATIENCE_S).ok
    (mount,), (entry,) = tables(host)
    assert mount[1] == entry[1] == "/mnt/real"


def test_a_wrong_export_is_named_and_leaves_nothing_in_fstab(nodes, server, project):
    share(project, nodes, server, ["node1"], export="absent")
    error = project.fab("setup-nfs", expect=1).stderr
    assert f"could not mount {server.source}absent" in error
    assert "no such export" in error
    assert tables(nodes.hosts[0]) == [[], []]


def test_setup_nfs_replaces_a_mount_that_has_gone_stale(nodes, server, project):
    assert not share(project, nodes, server, ["node1"]).setup_nfs()[0].error
    shutil.rmtree(server.export)
    server.export.mkdir()
    server.restart()
    assert "already" not in line_about(project.fab("setup-nfs"), "mounted")
    assert len(tables(nodes.hosts[0])[0]) == 1
    assert list(server.export.glob("test-*"))


def test_setup_nfs_fails_when_the_nodes_do_not_see_the_same_files(nodes, server, project):
    share(project, nodes, server).setup_nfs()
    nodes.hosts[1].run(f"mount -t tmpfs own {POINT}/test-*", "root")
    assert "could not read what node1 wrote" in line_about(
        project.fab("setup-nfs", expect=1), "could not"
    )
