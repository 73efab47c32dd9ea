"""Tests on the EC2 stand-in, which is in tests/cloud."""

from tests.support.fixtures import (
    cloud,  # noqa: F401
    cloud_server,  # noqa: F401
    lab,  # noqa: F401
    wheelhouse,  # noqa: F401
)
from tests.support.wheel import (
    installed,  # noqa: F401
    wheel,  # noqa: F401
)
