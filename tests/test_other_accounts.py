"""Nobody else gets in: through a folder made first, a port, or the files that come home."""

import base64
import errno
import gzip
import io
import json
import os
import re
import shutil
import socket
import stat
import subprocess
import tarfile
import types
import urllib.parse

import pytest

from agent.workspace import own_folders
from agent.workspace.own_folders import ForeignFolderError, Made, claim_folder, why_unsafe
from clustertool.config.cluster_file import read_cluster
from clustertool.report.redaction import redacted, secrets_among
from clustertool.ssh.archive import extract
from clustertool.ssh.forward import forward
from clustertool.store.cluster_state import StateFolder
from clustertool.util.trace import masked
from tests.helpers import log_of, said, states, wait_until
from tests.lab import UIDS

FOLDER = stat.S_IFDIR


@pytest.mark.parametrize(
    ("mode", "uid", "ours", "problem"),
    [
        (FOLDER | 0o700, 2000, Made(2000), ""),
        (FOLDER | 0o2755, 2000, Made(2000), ""),
        (FOLDER | 0o700, 65534, Made(65534), ""),  # all_squash
        (FOLDER | 0o777, 0, Made(0, 0o777), ""),  # CIFS, with one owner and one mode for all
        (FOLDER | 0o777, 2000, Made(2000), "can be written by others"),  # sshfs with uid=
        (FOLDER | 0o770, 2000, Made(2000), "can be written by others"),
        (FOLDER | 0o700, 2001, Made(2000), "belongs to another account"),
        (stat.S_IFLNK | 0o777, 2000, Made(2000, 0o777), "is a link"),
    ],
)
def test_a_folder_is_compared_with_one_of_our_making(mode, uid, ours, problem):
    found = types.SimpleNamespace(st_mode=mode, st_uid=uid)
    assert why_unsafe(found, ours).partition(" (")[0] == problem


def test_where_a_mount_maps_our_uid_our_folder_is_still_ours(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "getuid", lambda: 54321)
    for _ in range(2):
        claim_folder(tmp_path / "ours")
    assert [path.name for path in tmp_path.rglob("*")] == ["ours"]
    monkeypatch.setattr(own_folders, "_make_one", full)
    claim_folder(tmp_path / "ours")
    (tmp_path / "ours").chmod(0o777)
    with pytest.raises(ForeignFolderError):
        claim_folder(tmp_path / "ours")


def test_no_probe_is_left_where_the_sticky_bit_would_keep_it(tmp_path, monkeypatch):
    def unlink(path, remove=os.unlink):
        if os.path.dirname(path) == str(tmp_path):  # as an NFS client does under all_squash
            raise PermissionError
        remove(path)

    tmp_path.chmod(0o1777)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    monkeypatch.setattr(os, "unlink", unlink)
    claim_folder(tmp_path / "ours")
    assert [path.name for path in tmp_path.rglob("*")] == ["ours"]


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


def archive_of(sizes):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, size in sizes.items():
            member = tarfile.TarInfo(name)
            member.size = size
            archive.addfile(member, io.BytesIO(bytes(size)))
    return io.BytesIO(stream.getvalue())


def test_what_comes_from_a_node_is_as_private_here_as_it_was_there(tmp_path):
    (tmp_path / "sweep/opened").mkdir(parents=True)
    (tmp_path / "sweep/opened").chmod(0o755)
    logs = {"trial/attempt-1.log": 1, "opened/attempt-1.log": 1}
    extract(archive_of(logs), tmp_path / "sweep", only={"trial", "opened"})
    extract(archive_of(logs), tmp_path / "node")
    folders = ("sweep/trial", "node", "sweep/opened")
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in folders] == [0o700, 0o700, 0o755]


def test_a_copy_stops_before_it_fills_the_disk(tmp_path, monkeypatch):
    disk = types.SimpleNamespace(total=10**9, free=25 * 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(OSError, match="20 MB would fill this disk"):
        extract(archive_of({"log": 10, "model": 20 * 10**6}), tmp_path)
    assert os.listdir(tmp_path) == ["log"]


def test_a_copy_that_fits_with_room_to_spare_is_made_on_a_nearly_full_disk(tmp_path, monkeypatch):
    disk = types.SimpleNamespace(total=500 * 10**9, free=900 * 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert len(extract(archive_of({"model": 20 * 10**6, "log": 10}), tmp_path)) == 2


@pytest.mark.parametrize("user", ["a", "me", "api"])
def test_a_secret_is_hidden_where_an_error_has_encoded_it(user):
    secret = 'p@ss/wörd "of\\mine" 123'
    header = base64.b64encode(f"{user}:{secret}".encode()).decode()
    quoted = [urllib.parse.quote_plus(secret), json.dumps(secret)[1:-1], repr(secret)[1:-1]]
    assert [masked(text, [secret]) for text in quoted] == ["***"] * 3
    assert len(masked(header, [secret])) <= len("***") + 12


def test_a_report_hides_what_looks_like_a_secret_and_leaves_a_command_whole():
    hidden = secrets_among({"DB_PASSWORD": "it's-sesame", "MAX_TOKENS": "1000000", "A_KEY": "acc"})
    assert hidden == ["it's-sesame"]
    command = "train.py --eos-token end --max 1000000 tokenizer=org/model-with-a-long-name-v2"
    assert redacted(command, hidden) == command
    old = "0123abcd" * 5
    for text in (f"--api-key {old}", f"hf_{old}", f"https://me:{old}@host/", "'it'\"'\"'s-sesame'"):
        assert not re.search(f"{old}|sesame", redacted(text, hidden))


@pytest.mark.slow
def test_a_secret_under_env_is_not_in_the_report(project):
    cluster = project.local(0, env={"DB_PASSWORD": "first-sesame"})
    file = {"command": "echo $DB_PASSWORD $API_KEY; false", "env": {"API_KEY": "second-sesame"}}
    sweep = cluster.submit(file)
    sweep.wait()
    packed = re.search(r'id="data"[^>]*>([^<]*)<', sweep.report().read_text())[1]
    data = gzip.decompress(base64.b64decode(packed)).decode()
    assert ("export API_KEY=***" in data, "sesame" in data) == (True, False)
