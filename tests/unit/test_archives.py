"""What a node sends cannot reach beyond the folder that it was asked to fill."""

import io
import os
import stat
import tarfile
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

from clustertool import ClusterToolError
from clustertool.ssh.archive import extract


def archive(*members, **fields):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, kind, *target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "".join(target)
            for field, value in fields.items():
                setattr(member, field, value)
            tar.addfile(member)
    stream.seek(0)
    return stream


@pytest.mark.parametrize(
    "member",
    [
        ("../x", REGTYPE),
        ("../x", DIRTYPE),
        ("TMP/x", REGTYPE),
        ("out/x", REGTYPE),
        ("out/x", DIRTYPE),
        ("x", LNKTYPE, "../mine"),
        ("x", LNKTYPE, "out/mine"),
        ("x", LNKTYPE, "TMP/mine"),
    ],
)
def test_a_node_cannot_write_or_read_outside_the_target_folder(tmp_path, member):
    (tmp_path / "mine").touch()
    (tmp_path / "target").mkdir()
    (tmp_path / "target/out").symlink_to("..")
    name, kind, *target = member
    member = name.replace("TMP", str(tmp_path)), kind, "".join(target).replace("TMP", str(tmp_path))
    with pytest.raises(ClusterToolError, match="outside the target folder"):
        extract(archive(member), tmp_path / "target")
    assert sorted(os.listdir(tmp_path)) == ["mine", "target"]
    assert os.listdir(tmp_path / "target") == ["out"]


@pytest.mark.parametrize("member", [(".", SYMTYPE, "sibling"), (".", REGTYPE)])
def test_the_target_itself_cannot_become_a_link_for_the_next_copy_to_follow(tmp_path, member):
    with pytest.raises(ClusterToolError, match="outside the target folder"):
        extract(archive(member), tmp_path / "target")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "member",
    [("fabfile.py", REGTYPE), ("a", SYMTYPE, "src"), ("b/x", REGTYPE), ("a/x", LNKTYPE, "src/x")],
)
def test_a_fetch_fills_only_the_folders_of_its_trials(tmp_path, member):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/x").write_text("mine")
    (tmp_path / "b").symlink_to("src")
    with pytest.raises(ClusterToolError, match="outside the target folder"):
        extract(archive(member), tmp_path, only={"a", "b"})
    assert (sorted(os.listdir(tmp_path)), (tmp_path / "src/x").read_text()) == (
        ["b", "src"],
        "mine",
    )


def test_only_links_that_stay_inside_are_made(tmp_path):
    links = [(name, SYMTYPE, to) for name, to in (("a", ".."), ("b", "/etc"), ("c", "d"))]
    made = extract(archive(*links, ("a/x", REGTYPE), ("y", LNKTYPE, "a/x")), tmp_path)
    assert made == [tmp_path / "c", tmp_path / "a/x", tmp_path / "y"]


def test_a_link_in_a_files_place_is_replaced_and_neither_followed_nor_copied(tmp_path):
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "target").mkdir()
    (tmp_path / "target/x").symlink_to("../mine")
    made = extract(archive(("y", LNKTYPE, "x"), ("x", REGTYPE)), tmp_path / "target")
    assert (made, (tmp_path / "mine").read_text()) == ([tmp_path / "target/x"], "mine")


def test_no_device_and_no_special_bit_is_made(tmp_path):
    members = ("disk", CHRTYPE), ("pipe", FIFOTYPE), ("d", DIRTYPE), ("x", REGTYPE)
    extract(archive(*members, mode=0o7777), tmp_path)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert (sorted(modes), modes["x"] & 0o7722, modes["d"] & 0o5000) == (["d", "x"], 0o700, 0)


@pytest.mark.parametrize("fields", [{"mtime": 1e30}, {"name": "é\0"}])
def test_an_impossible_file_is_the_nodes_failure(tmp_path, fields):
    with pytest.raises(ClusterToolError, match="impossible file"):
        extract(archive(("x", REGTYPE), **fields), tmp_path)
    assert not os.listdir(tmp_path)
