"""Nobody else gets in: through a folder made first, a port, or the files that come home."""

import base64
import errno
import io
import json
import os
import re
import shutil
import stat
import tarfile
import types
import urllib.parse

import pytest

from agent.workspace import own_folders
from agent.workspace.own_folders import ForeignFolderError, Made, claim_folder, why_unsafe
from clustertool.ssh.archive import extract
from clustertool.util.masking import masked
from clustertool.util.redaction import redacted, secrets_among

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
