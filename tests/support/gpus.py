"""A machine's fake NVIDIA GPUs, as a fixture."""

import os

import pytest

from tests.support.fake_gpus import Nvidia

FULL = {"used": 39000, "use": 100}
HOST_PID = 3_000_000


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    return Nvidia(tmp_path / "bin")
