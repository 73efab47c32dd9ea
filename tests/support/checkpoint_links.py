"""A checkpoint that kept/ holds by a link, and a trial that saves over it."""

import os
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT

OLD = b"old" * 400_000


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "kept/0a/work").mkdir(parents=True)
    (tmp_path / "work/ckpt.pt").write_bytes(OLD)
    (tmp_path / "work/ckpt.pt").chmod(0o640)
    return tmp_path / "work/ckpt.pt", tmp_path / "kept/0a/work/ckpt.pt"


def run(file, code):
    kept, startup = file.parent.parent / "kept", ROOT / "remote/startup"
    env = {**os.environ, "CLUSTERTOOL_KEPT": str(kept), "PYTHONPATH": str(startup)}
    subprocess.run([sys.executable, "-c", code], cwd=file.parent, env=env, check=True)
    assert not list(file.parent.glob(".*"))
