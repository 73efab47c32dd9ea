"""Tests that need what `make labs` installs: lab hosts, guests, torch, Ray or a browser."""

import pytest

from tests.support.advice import advised  # noqa: F401
from tests.support.broken_shutdown import scene  # noqa: F401
from tests.support.checkpoint_links import saved  # noqa: F401
from tests.support.counter import counting  # noqa: F401
from tests.support.fixtures import (
    lab,  # noqa: F401
    wheelhouse,  # noqa: F401
)
from tests.support.gangs import ranks  # noqa: F401
from tests.support.ssh import agent  # noqa: F401
from tests.support.wheel import (
    installed,  # noqa: F401
    wheel,  # noqa: F401
)


@pytest.fixture(autouse=True)
def one_thread_for_torch(monkeypatch):
    """Its threads spin while they wait for each other, which on a busy machine is often."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
