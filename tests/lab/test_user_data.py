"""The user data, as cloud-init reads it. `make test-boot` boots it."""

import math
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from clustertool.config.cluster_file import find_cluster
from clustertool.providers.cloud.fleet.user_data import user_data
from clustertool.providers.cloud.master.failover.bootstrap import bootstrap
from clustertool.providers.cloud.master.settings import SuccessorSettings
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting.install import supervisor_folder
from tests.support import guests
from tests.support.lab import make_key

EC2_LIMIT_BYTES = 16 * 1024


@pytest.fixture
def text(project, tmp_path):
    """The longest kind, a successor's, with names as long as a user is likely to choose."""
    login = make_key(tmp_path / "login").with_suffix(".pub").read_text().strip()
    project.on_aws(name="n" * 40, shared={"path": "/it's" + "/folder" * 25})
    deployment = Deployment(id="0123abcd", config=find_cluster(None))
    who, folder = ClusterIdentity("n" * 40, deployment.id, "o" * 200), supervisor_folder(deployment)
    successor = SuccessorSettings(
        region="ap-southeast-1", identity=who, token="t" * 32, folder=folder
    )
    own = bootstrap(deployment, "172.131.255.255:/", successor, "0" * 64)
    return user_data("ubuntu", login, make_key(tmp_path / "host").read_text(), 1800, math.inf, own)


def check_schema(folder, text):
    guests.require_packages()
    (folder / "user-data").write_text(text)
    # This subcommand reads only the file, and looks for no data source.
    command = ["/usr/bin/cloud-init", "schema", "--config-file", folder / "user-data"]
    return subprocess.run(
        guests.with_packages(*command), env={"PATH": guests.PATH}, capture_output=True, text=True
    )


def values_in(text, *names):
    """What the script's first lines set. The rest changes the system, so it is not run."""
    (file,) = YAML(typ="safe").load(text)["write_files"]
    head, found, _ = file["content"].rpartition("install_host_key() {")
    assert found
    show = "printf '%s\\0' " + " ".join(f'"${name}"' for name in names)
    output = subprocess.run(["bash", "-s"], input=f"{head}\n{show}".encode(), capture_output=True)
    assert not output.stderr
    return output.stdout.decode().split("\0")[:-1]


def test_cloud_init_accepts_the_user_data(tmp_path, text):
    done = check_schema(tmp_path, text)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Valid" in done.stdout


def test_cloud_init_accepts_a_key_from_windows_with_an_accent_in_its_comment(tmp_path):
    done = check_schema(tmp_path, user_data("ubuntu", "ssh-ed25519 A josé\r\n", "key", 1, 2))
    assert (done.returncode, done.stderr) == (0, "")


def test_cloud_init_refuses_a_spoiled_copy(tmp_path, text):
    done = check_schema(tmp_path, text.replace("permissions:", "permission:"))
    assert done.returncode == 1
    assert "'permission' was unexpected" in done.stderr


def test_it_is_within_the_size_that_ec2_takes(text):
    assert len(text.encode()) < EC2_LIMIT_BYTES


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
@example('it\'s "quoted" $HOME $(echo run) `echo run` \\n # not: a comment')
@example("first\n\n   \n\tthird \n---\nEND\n")
@example("from Windows\r\n")
@example("josé@laptop")
def test_values_reach_the_script_unchanged(value):
    text = user_data(f"u{value}", f"a{value}", f"h{value}", 60, math.inf)
    arrived = values_in(text, "login_user", "authorized_key", "host_key")
    assert arrived == [f"u{value}", f"a{value}", f"h{value}"]


@pytest.mark.parametrize(("deadline", "latest"), [(2e9 + 0.9, 2_000_000_000), (math.inf, 2**53)])
def test_times_are_whole_numbers_for_the_shell(deadline, latest):
    text = user_data("ubuntu", "key", "key", 0.5, deadline)
    assert values_in(text, "orphan_after_s", "latest_deadline") == ["1", str(latest)]
