"""Tests that start no cluster. They need no root, no system package and no torch."""

import pytest

from tests.support.advice import advised  # noqa: F401
from tests.support.checkpoint_links import saved  # noqa: F401
from tests.support.gpus import nvidia  # noqa: F401
from tests.support.init import init  # noqa: F401
from tests.support.search_rig import searcher  # noqa: F401
from tests.support.wheel import wheel  # noqa: F401


@pytest.fixture
def project(project):
    yield project
    started = list(project.state.glob("clusters/*/supervisor.log"))
    assert not started, "a test that starts a cluster belongs in tests/local"
