"""The wheel, built from the sdist, and a clean environment that has it."""

import subprocess
import sys

import pytest

from tests.support import helpers
from tests.support.helpers import ROOT

SWEEP = {
    "command": "python3 train.py {{n}}",
    "parameters": {"n": [1, 2]},
    "metric": {"name": "score", "goal": "maximize"},
}
TRAIN = "import sys, trialkit; trialkit.report(score=int(sys.argv[1]))"


def run(*words):
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (path,) = folder.glob("*-py3-none-any.whl")
    return path


@pytest.fixture
def installed(wheel, wheelhouse, project, tmp_path, monkeypatch):
    """`project.fab` is now that of an environment with the wheel and no extra."""
    folder = tmp_path / "environment"
    run("/usr/bin/python3", "-m", "venv", "--without-pip", folder)
    only_ours = ["--no-config", "--no-cache", "--no-index", "--find-links", wheelhouse]
    run(sys.executable, "-m", "uv", "pip", "install", "--python", folder, *only_ours, wheel)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(helpers, "FAB", str(folder / "bin/fab"))
    project.write("train.py", TRAIN)
    project.write("grid-search.yaml", SWEEP)
    return folder
