"""Other releases of Ray, and its agents. These are outlines of them, and start no Ray."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from agent.processes.stop import terminate
from agent.scope import ENGINE, PART
from clustertool.config.cluster_file import read_cluster
from tests.support.helpers import ROOT
from tests.support.ray_outlines import NODE, OUTLINE

ADVICE = "Ray 2.9.0 is untested, and clustertool uses Ray's internals. Add `pip install 'ray==2.61"


def first_words(folder, changes, head_release=None, needs_token=False):
    """With `head_release`, of a worker."""
    for name, text in (OUTLINE | changes).items():
        (folder / "ray" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "ray" / name).write_text(text)
    head = {"name": "x", "release": head_release, "versions": "its own", "folder": "/"}
    (folder / "greeting").write_text(json.dumps(head))
    count = 2 if head_release else 1
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if head_release:
            port.listen()
        settings = {
            "rank": count - 1,
            "names": ["first", "second"][:count],
            "addresses": ["127.0.0.1"] * count,
            "port": port.getsockname()[1],
            "gpus": 0,
            "timeout_s": 60,
            "name": "x",
            "scratch_link": str(folder / "link"),
            "needs_token": needs_token,
        }
        env = {"PYTHONPATH": folder, "CLUSTERTOOL_TRIAL_DIR": folder, "CLUSTERTOOL_ATTEMPT": "1"}
        # -S hides the real Ray.
        argv = [sys.executable, "-S", ROOT / "remote/raynode/keep.py", json.dumps(settings)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(argv, cwd=folder, env=env | {"RAY_ADDRESS": "x"}, **pipes) as node:
            line = node.stdout.readline()
            node.terminate()
    assert not os.path.exists(folder / "link")
    return line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"_private/node.py": ""}, "Ray did not start on first (127.0.0.1): ImportError"),
        ({"_private/node.py": NODE.replace(", spawn_reaper", "")}, "TypeError"),
        ({"_private/node.py": NODE.replace("start_api", "other")}, "cannot be kept from"),
        ({"_private/ray_constants.py": ""}, "cannot be kept from contacting outside"),
        ({}, "may contact outside addresses. It has no tokens"),
    ],
)
def test_another_release_is_named_with_the_one_to_install(tmp_path, changes, cause):
    line = first_words(tmp_path, changes)
    assert cause in line
    assert ADVICE in line


def test_nothing_is_said_of_the_tested_release(tmp_path):
    tested = {"__init__.py": "__version__ = '2.61.3'"}
    assert first_words(tmp_path, tested, needs_token=True).strip().isdigit()


@pytest.mark.parametrize("head_release", [None, "2.9.0"])
def test_a_ray_without_tokens_is_refused_before_it_opens_a_port(tmp_path, head_release):
    untouched = {"_private/node.py": "raise SystemExit('it went on')"}
    line = first_words(tmp_path, untouched, head_release, needs_token=True)
    assert re.search("Ray 2.9.0 on .* has no tokens, .*`allow_open_ports: true`", line)
    assert ADVICE in line


@pytest.mark.parametrize(
    ("keys", "is_closed"),
    [
        ({"provider": "local"}, True),
        ({"provider": "aws"}, True),
        ({"provider": "aws", "aws": {"security_groups": ["sg-0123456789abcdef0"]}}, False),
        ({"provider": "ssh", "hosts": ["a"]}, False),
        ({"provider": "slurm", "hosts": ["a"]}, False),
    ],
)
def test_ports_count_as_closed_only_where_we_closed_them(project, keys, is_closed):
    config = read_cluster(project.write("cluster.yaml", {"name": "test", **keys}))
    assert config.has_closed_ports == is_closed


@pytest.mark.parametrize("head_release", ["2.9.0", "2.61.0"])
def test_a_worker_whose_ray_would_not_check_versions_is_refused_too(tmp_path, head_release):
    unchecked = {"_private/node.py": NODE.replace("raise ", "")} if head_release != "2.9.0" else {}
    line = first_words(tmp_path, unchecked, head_release)
    assert "second (127.0.0.1) has Ray 2.9.0 on Python" in line
    assert "but first (127.0.0.1) has its own" in line


@pytest.mark.parametrize(
    ("title", "number"), [("ray::DashboardAgent", signal.SIGKILL), ("torchrun", signal.SIGTERM)]
)
def test_rays_agents_get_no_grace_to_sit_out(title, number):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([title], executable="/bin/cat", env={PART: ENGINE}, **pipes) as child:
        child.stdin.write(b"up\n")
        child.stdout.readline()
        terminate(lambda table: [p for p in table.values() if p.pid == child.pid], 60)
        assert child.wait() == -number
