"""A trial imports its own sweep's snapshot, however the project was installed."""

import os
import sys
from pathlib import Path

import pytest

from tests.support.helpers import log_of, wait_until_started
from tests.support.installed_projects import Node, install_line, write_project

TRAINS = """
import os, sys, time
print("started", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
import shop.model
print(f"score={shop.model.VERSION}")
"""


@pytest.fixture
def plain_node(tmp_path):
    return Node(tmp_path)


def two_versions_side_by_side(project, cluster, command, backend="setuptools"):
    """The scores of each. The first has a trial that runs, and one that is queued, at the edit."""
    project.write("scripts/train.py", TRAINS)
    sweep = {
        "name": "b",
        "command": f"{command} scripts/train.py '{project.gate}' {{{{n}}}}",
        "metric": {"name": "score", "goal": "maximize"},
    }
    first = cluster.submit(sweep | {"parameters": {"n": [0]}})
    wait_until_started(first, 1)
    write_project(project.folder, 2, backend)
    second = cluster.submit(sweep | {"parameters": {"n": [0, 1, 2]}})
    wait_until_started(second, 1)
    write_project(project.folder, 3, backend)
    cluster.sync()
    project.gate.touch()
    results = [one.wait() for one in (first, second)]
    assert all(one.ok for one in results), log_of(second)
    return [[trial.metrics["score"] for trial in one] for one in results]


def test_trials_of_two_versions_share_an_editable_install(project):
    write_project(project.folder, 1)
    setup = [
        f"{sys.executable} -m venv --without-pip .venv",
        install_line(".venv/bin/python", "-e"),
    ]
    cluster = project.local(0, slots=2, setup=setup, activate="source .venv/bin/activate")
    assert two_versions_side_by_side(project, cluster, "PYTHONPATH= python") == [[1], [2, 2, 2]]


def test_so_do_they_with_the_user_s_own_install_of_the_folder_that_they_edit(project, plain_node):
    write_project(project.folder, 1)
    plain_node.install(project.folder, "-e")
    cluster = project.local(0, slots=2)
    assert two_versions_side_by_side(project, cluster, plain_node.python) == [[1], [2, 2, 2]]


@pytest.mark.parametrize("setup", [["uv sync"], []])
def test_uv_run_makes_no_environment_for_a_trial_and_changes_none_under_one(project, setup):
    write_project(project.folder, 1, "uv_build")
    env = {"UV_OFFLINE": "1", "UV_PYTHON": os.path.realpath(sys.executable), "UV_NO_CONFIG": "1"}
    env["UV_CACHE_DIR"] = str(project.gate.with_name("uv-cache"))
    cluster = project.local(0, slots=2, setup=setup, env=env)
    assert two_versions_side_by_side(project, cluster, "uv run", "uv_build") == [[1], [2, 2, 2]]
    made = [Path(top) for top, _, files in os.walk(project.state) if "pyvenv.cfg" in files]
    assert len(made) == (1 if setup else 2)
    pointers = [path.read_text() for folder in made for path in folder.glob("lib/*/*/shop.pth")]
    assert len(pointers) == len(made)
    assert not any("/sweeps/" in text for text in pointers)
