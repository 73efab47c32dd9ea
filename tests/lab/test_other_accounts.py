"""Nobody else gets in: through a folder made first, a port, or the files that come home."""

import os
import socket
import subprocess

import pytest

from clustertool.config.cluster_file import read_cluster
from clustertool.ssh.forward import forward
from clustertool.store.cluster_state import StateFolder
from tests.support.helpers import log_of, said, states, wait_until
from tests.support.lab import UIDS


def test_a_folder_that_another_account_made_is_neither_used_nor_deleted(lab, project):
    (host,) = lab.start()
    host.run("mkdir /srv/runs /srv/mine")
    (project.folder / "runs").symlink_to("/srv/runs")
    cluster = project.on(lab, shared={"path": "/srv"})
    label = (
        StateFolder.of("test").read_or_create(read_cluster(project.folder / "cluster.yaml")).label
    )
    storage, behind = f"/srv/{label}", f"/srv/.clustertool-{label}"

    host.run(f"ln -s mine {storage}", "other")
    assert f"{storage} is a link" in said(project.fab("launch", expect=1))
    host.run(f"rm {storage}; mkdir -m 777 {storage} {behind}; touch {behind}/theirs", "other")
    assert "belongs to another account (other)" in said(project.fab("launch", expect=1))
    assert host.run(f"find /srv/mine {storage} -mindepth 1") == ""

    host.run(f"rmdir {storage}", "other")
    project.fab("launch")
    sweep = cluster.submit({"command": "echo started; touch runs/model"})
    wait_until(lambda: f"{behind} belongs to another account" in said(project.fab("status")))
    assert host.run(f"ls {behind}") == "theirs\n"
    host.run(f"rm -r {behind}", "other")
    project.fab("resume")
    assert sweep.wait().ok

    swap = f"mv {storage} /srv/moved; mkdir -m 777 {storage}; touch {storage}/theirs"
    host.run(swap, "other")
    later = cluster.submit({"name": "later", "command": "echo started"})
    wait_until(lambda: f"{storage} belongs to another account" in said(project.fab("status")))
    assert ("succeeded" in states(later), log_of(later)) == (False, "")
    done = project.fab("shutdown", "--delete-storage", "--yes", expect=1)
    assert "neither used nor deleted" in said(done)
    assert host.run(f"ls -A {storage}") == "theirs\n"


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_only_this_account_gets_through_a_forwarded_port(lab, address):
    def open_tunnel():
        near, far = socket.socketpair()
        opened.append(far)
        far.sendall(b"private\n")
        return near

    def client(script, user):
        words = ["bash", "-c", f"exec 3<>/dev/tcp/{address}/{port}; {script}"]
        return subprocess.run(words, user=user, capture_output=True, text=True, cwd="/").stdout

    opened, refusals = [], []
    with forward(open_tunnel, 0, refusals.append) as port:
        assert client("head -1 <&3", UIDS["other"]) == ""
        client("echo and gone at once >&3", UIDS["other"])
        wait_until(lambda: len(refusals) == 2)
        assert not opened
        assert client("head -1 <&3", os.getuid()) == "private\n"
    opened[0].close()
