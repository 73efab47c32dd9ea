"""What is shipped, and what a node may write here."""

import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clustertool import InputError
from clustertool.config.cluster_file import ClusterConfig, read_cluster
from clustertool.nodes.provision import files_read_by
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.ssh.session import MarkerFinder


def shipped(folder, *kinds):
    entries = list_workdir(ClusterConfig("a", "local", str(folder)))
    return {entry.path: entry for entry in entries if entry.kind in (kinds or ["file"])}


@pytest.mark.skipif(not shutil.which("git"), reason="compares with git")
@pytest.mark.parametrize("start", [".", "src"])
def test_the_files_are_those_that_git_does_not_ignore(project, start):
    subprocess.run(["git", "init", "-q"], check=True)
    project.write(".git/info/exclude", "private\n")
    project.write(
        ".gitignore", "*.pt\n!keep.pt\n/top\nlogs/\n!logs/x\na/**/z\nd/*\n!d/in\n\\#h\n[\n"
    )
    project.write("src/.gitignore", "!model.pt\r\n/local \r\n")
    names = "model.pt keep.pt top logs/x a/b/c/z a/y d/in d/out #h private local sub/local e/logs"
    for name in names.split():
        project.write(name, "")
        project.write(f"src/{name}", "")
    listing = ["git", "-c", "core.excludesFile=/dev/null", "ls-files", "-o", "--exclude-standard"]
    expected = subprocess.check_output(listing, cwd=start, text=True).splitlines()
    assert sorted(shipped(project.folder / start)) == sorted(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_rule_that_is_not_utf_8_keeps_its_file_at_home(project):
    (project.folder / ".gitignore").write_bytes(b"priv\xe9\n")
    project.write(os.fsdecode(b"priv\xe9"), "")
    assert sorted(shipped(project.folder)) == [".gitignore", "fabfile.py", "waiter.py"]


def test_environments_caches_and_our_own_output_are_never_shipped(project):
    for name in ("env/pyvenv.cfg", "env/lib/x.py", "clustertool-results/a", "p/__pycache__/a.pyc"):
        project.write(name, "")
    assert sorted(shipped(project.folder)) == ["fabfile.py", "waiter.py"]


def test_links_stay_links_unless_they_lead_to_more_code(project):
    project.write("../common/util.py", "")
    targets = {"alias.py": "waiter.py", "common": "../common", "data": "/usr", "loop": ".."}
    project.write("sub/x", "")
    for name, target in targets.items():
        (project.folder / ("sub/loop" if name == "loop" else name)).symlink_to(target)
    links = {path: entry.version for path, entry in shipped(project.folder, "link").items()}
    assert links == {"alias.py": "waiter.py", "data": "/usr", "sub/loop": ".."}
    assert "common/util.py" in shipped(project.folder)


@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("pip install -r requirements.txt", ["requirements.txt"]),
        ("pip install -e '.[train]'", ["pyproject.toml", "uv.lock"]),
        ("pip install ./lib/", ["lib/setup.py"]),
        ("uv sync --frozen", ["pyproject.toml", "uv.lock"]),
        ("pip install uv", []),
        (". env/bin/activate; ls lib", []),
    ],
)
def test_set_up_runs_again_when_what_it_installs_changes(line, read):
    files = {"requirements.txt", "pyproject.toml", "uv.lock", "lib/setup.py", "train.py"}
    assert sorted(files & files_read_by([line])) == read


@given(st.text("\x1eab", max_size=12), st.integers(1, 5))
def test_a_marker_is_found_however_the_stream_is_cut(noise, size):
    stream = noise.encode() + b"\x1eabc" + b"rest"
    cutter = MarkerFinder(b"\x1eabc")
    before = b"".join(cutter.before(stream[n : n + size]) for n in range(0, len(stream), size))
    assert (before, cutter.after) == (noise.encode(), b"rest")


@pytest.mark.parametrize(
    ("name", "text", "is_refused"),
    [
        ("mine.pem", "-----BEGIN RSA PRIVATE KEY-----\n", True),
        ("keys/id_ed25519", "-----BEGIN OPENSSH PRIVATE KEY-----\n", True),
        (".env", "AWS_ACCESS_KEY_ID=" + "AKIA" + "Q" * 16, True),
        (".env", "BATCH=3", False),
        ("ca.pem", "-----BEGIN CERTIFICATE-----\n", False),
        ("tests/server.pem", "-----BEGIN PRIVATE KEY-----\n", False),
    ],
)
def test_a_key_beside_the_code_is_not_shipped_to_aws(project, name, text, is_refused):
    project.write(name, text)
    config = read_cluster(project.write("cluster.yaml", {"name": "test", "provider": "aws"}))
    if is_refused:
        with pytest.raises(InputError, match=f"{name} holds"):
            list_workdir(config)
        project.write(".gitignore", name)
    assert (name in [entry.path for entry in list_workdir(config)]) != is_refused
