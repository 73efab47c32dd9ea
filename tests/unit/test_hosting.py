"""What a supervisor on one of the user's hosts keeps there, and what it imports."""

import hashlib
import subprocess
import sys

import msgspec
import pytest

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError, NeedsLaunchError
from clustertool.model.sweeps import DataEntry
from clustertool.nodes.ship.uploaded_data import open_uploaded
from clustertool.nodes.ship.workdir import Entry
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting import secrets_file
from clustertool.supervisor.hosting.secrets_file import SecretsFile

CLOUD_CODE = ("clustertool.providers", "boto3", "botocore")


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(secrets_file, "_OUTSIDE_THE_HOME", f"{tmp_path}/outside-")
    return tmp_path / "home"


def test_the_supervisor_on_a_host_imports_no_cloud_code():
    code = "import sys, clustertool.daemons.node_supervisor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "clustertool.supervisor.loop" in loaded
    assert [name for name in loaded if name.startswith(CLOUD_CODE)] == []


@pytest.mark.parametrize(
    ("shared", "is_in_home"),
    [(None, True), ("~/runs", True), ("~", False), ("~/.clustertool", False), ("~/../link", False)],
)
def test_secrets_lie_outside_the_shared_folder(home, shared, is_in_home):
    (home / "runs").mkdir()
    (home.parent / "link").symlink_to(home)
    file = SecretsFile("test-1")
    file.write({"A": "old"}, None)
    path = file.write({"A": "new"}, shared)
    assert [str(one) for one in home.parent.glob("[ho]*/**/test-1.json")] == [path]
    assert (path.startswith(str(home)), file.read()) == (is_in_home, {"A": "new"})
    subprocess.run(["bash", "-c", secrets_file.deletion_script("test-1")], check=True)
    assert file.read() == {}


def test_secrets_are_refused_a_place_that_is_shared_or_not_ours(home):
    file = SecretsFile("test-1")
    with pytest.raises(ClusterToolError, match="no place for the secrets"):
        file.write({"A": "a"}, str(home.parent))
    outside = file.write({"A": "a"}, "~").rpartition("/")[0]
    subprocess.run(
        ["bash", "-c", f"mv '{outside}' ~/../moved; ln -s ~/../moved '{outside}'"], check=True
    )
    assert file.read() == {}
    with pytest.raises(ClusterToolError, match="is not a folder of yours"):
        file.write({"A": "a"}, "~")


def test_a_master_passes_on_only_the_data_that_was_uploaded(home):
    deployment = Deployment(id="1", config=ClusterConfig("test", "ssh", "/project"))
    data, copy = DataEntry("inputs", "/laptop/inputs"), home / "copy"
    with pytest.raises(NeedsLaunchError, match="lacks the `data` for inputs"):
        open_uploaded(deployment, "~/copy", data)
    entry = Entry("word", "file", hashlib.sha256(b"good").hexdigest(), 4)
    listing = home / ".clustertool/test-1/supervisor/uploaded/copy.json"
    listing.parent.mkdir(parents=True)
    listing.write_bytes(msgspec.json.encode(([entry], "")))
    copy.mkdir()
    (copy / "word").write_text("evil")
    (copy / "cache").write_text("a trial made this")
    entries, read, _ = open_uploaded(deployment, "~/copy", data)
    assert entries == [entry]
    with pytest.raises(NeedsLaunchError, match="inputs/word has changed on the master"):
        list(read([(entry, 0)]))
    (copy / "repaired").write_text("good")
    (copy / "repaired").replace(copy / "word")
    assert b"".join(read([(entry, 1)])) == b"ood"
