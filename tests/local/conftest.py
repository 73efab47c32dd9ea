"""Tests of `fab` and of `local` clusters. They need no root, no system package and no torch."""

from tests.support.broken_shutdown import scene  # noqa: F401
from tests.support.counter import counting  # noqa: F401
from tests.support.gangs import ranks  # noqa: F401
from tests.support.gpus import nvidia  # noqa: F401
from tests.support.init import init  # noqa: F401
