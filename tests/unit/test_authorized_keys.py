"""remote/authorized_keys.py on real files: whatever the user had comes back byte for byte."""

import os
import threading

import pytest

import authorized_keys

MINE = b"ssh-ed25519 AAAA me@laptop\n"


def edit(path, action, label="a-1", now=0, **request):
    real = os.path.realpath(path)
    with authorized_keys.locked(real):
        return authorized_keys.apply(
            real, {"action": action, "label": label, "now": now, **request}
        )


def add(path, label="a-1"):
    file_id = edit(path, "add_probe", label, probe="0_a", line="probe KEY", new_id="f1")
    edit(path, "replace", label, lines={file_id: "restrict KEY"})


def remove(path, label="a-1"):
    edit(path, "replace", label, lines={})


def tree(folder):
    def seen(path):
        status = path.lstat()
        return status.st_mode, status.st_nlink, path.is_file() and path.read_bytes()

    return {path: seen(path) for path in folder.rglob("*")}


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setattr(authorized_keys, "LATE_WRITE_S", 0)
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/authorized_keys").write_bytes(MINE)
    return tmp_path / ".ssh/authorized_keys"


SHAPES = {
    "no final newline": lambda keys: keys.write_bytes(MINE.strip()),
    "CRLF and no UTF-8": lambda keys: keys.write_bytes(b"# \xff\x0c\r\n\r\n" + MINE + b"\r"),
    "empty": lambda keys: keys.write_bytes(b""),
    "read-only": lambda keys: keys.chmod(0o444),
    "no file": lambda keys: keys.unlink(),
    "no folder": lambda keys: (keys.unlink(), keys.parent.rmdir()),
    "a symbolic link": lambda keys: keys.symlink_to(keys.rename(keys.parents[1] / "dotfile")),
    "a link to nothing": lambda keys: (keys.unlink(), keys.symlink_to("../absent")),
    "a hard link": lambda keys: os.link(keys, keys.parents[1] / "dotfile"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_two_clusters_come_and_go_and_leave_the_home_as_it_was(keys, tmp_path, shape):
    SHAPES[shape](keys)
    before, content = tree(tmp_path), keys.read_bytes() if keys.exists() else b""
    add(keys, "a-1")
    add(keys, "a-12")
    assert keys.read_bytes().split(b"\n", 2)[2] == content
    remove(keys, "a-1")
    first, rest = keys.read_bytes().split(b"\n", 1)
    assert (first.split()[:3], rest) == ([b"restrict", b"KEY", b"clustertool:a-12"], content)
    remove(keys, "a-12")
    assert tree(tmp_path) == before


def test_what_the_user_changed_in_between_stays(keys):
    keys.unlink()
    add(keys)
    keys.write_bytes(b"# above\r\n" + keys.read_bytes().replace(b"\n", b"\r\n") + MINE)
    remove(keys)
    assert keys.read_bytes() == b"# above\r\n" + MINE


def test_a_probe_leaves_the_line_of_a_running_cluster_alone(keys):
    add(keys)
    before = keys.read_bytes()
    assert edit(keys, "add_probe", probe="0_b", line="probe KEY", new_id="f2") == "f1"
    assert keys.read_bytes().endswith(before)
    edit(keys, "remove_probe", probe="0_b")
    assert keys.read_bytes() == before


def test_the_probe_of_a_doctor_that_was_killed_goes_with_any_later_edit(keys):
    edit(keys, "add_probe", "b-doctor", probe="0_a", line="probe KEY", new_id="f1")
    edit(keys, "replace", now=60, lines={})
    assert keys.read_bytes().startswith(b"probe KEY")
    edit(keys, "replace", now=4000, lines={})
    assert keys.read_bytes() == MINE


@pytest.mark.parametrize(("mode", "expected"), [("ab", MINE + b"new\n"), ("r+b", b"new\n")])
def test_a_write_to_the_file_that_was_just_replaced_is_not_lost(keys, monkeypatch, mode, expected):
    rename = os.rename

    def rename_during_a_write(draft, path):
        monkeypatch.setattr(os, "rename", rename)
        with keys.open(mode) as file:
            rename(draft, path)
            file.write(b"new\n")
            file.truncate()

    monkeypatch.setattr(os, "rename", rename_during_a_write)
    add(keys)
    assert keys.read_bytes() == b"restrict KEY clustertool:a-1 file=f1\n" + expected


def test_many_clusters_at_once_lose_no_line(keys):
    def at_once(work):
        threads = [threading.Thread(target=work, args=(keys, f"c-{n}")) for n in range(12)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    at_once(add)
    assert keys.read_bytes().count(b"restrict KEY") == 12
    at_once(remove)
    assert keys.read_bytes() == MINE


def test_the_lock_of_a_node_that_died_is_taken_over(keys, tmp_path, monkeypatch):
    monkeypatch.setattr(authorized_keys, "STALE_LOCK_S", 0)
    (tmp_path / ".clustertool-keys.lock").symlink_to("dead")
    add(keys)
    assert [path.name for path in tmp_path.iterdir()] == [".ssh"]
