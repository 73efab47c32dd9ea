"""The fixtures that need root. A folder's conftest.py imports those that it offers."""

import pytest

from tests import cloud as cloud_module
from tests.support import lab as lab_module


@pytest.fixture
def lab(tmp_path):
    if reason := lab_module.why_unavailable():
        pytest.skip(reason)
    lab = lab_module.Lab(tmp_path / "lab")
    yield lab
    lab.close()


@pytest.fixture(scope="session")
def cloud_server():
    if reason := cloud_module.why_unavailable():
        pytest.skip(reason)
    from tests.cloud.server import Server  # moto takes seconds to import

    server = Server()
    yield server
    server.close()


@pytest.fixture
def cloud(cloud_server, tmp_path, monkeypatch):
    """A fresh AWS account, which this process and its children use as alice."""
    from tests.cloud.account import Cloud

    cloud = Cloud(cloud_server, tmp_path / "cloud", monkeypatch)
    yield cloud
    cloud.close()
    assert not cloud.problems, "\n".join(cloud.problems)


@pytest.fixture
def wheelhouse():
    """Wheels of our dependencies for Debian's Python, since the lab reaches no index."""
    if reason := cloud_module.why_unavailable():
        pytest.skip(reason)
    return cloud_module.UNPACKED / "wheelhouse"
