import os
import sys

import pytest
from hypothesis import settings

from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import supervisor_daemon
from tests.cloud import environment
from tests.support import lab as lab_module
from tests.support.helpers import Project

pytest_plugins = ["tests.support.lanes"]

# Many containers set this. Each of thousands of processes would then compile all that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest.register_assert_rewrite("tests.support.provider_contract")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if not os.environ.get(lab_module.INSIDE) and not lab_module.why_not_isolated():
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        lab_module.run_isolated([sys.executable, "-m", "pytest", *config.invocation_params.args])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    cloud = getattr(item, "funcargs", {}).get("cloud")
    if report.failed and cloud and not cloud.closed:
        report.sections.append(("the EC2 stand-in", cloud.report()))
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.fixture
def project(tmp_path, monkeypatch, request):
    """An empty project, with state of its own. Its path has a space and an accent."""
    folder, state = tmp_path / "my projéct", tmp_path / "state"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CLUSTERTOOL_HOME", str(state))
    if "cloud" not in request.fixturenames:
        environment.point_at(monkeypatch, environment.NOWHERE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or a developer's GPUs would set the slots
    for name in ("CLUSTERTOOL_CLUSTER", "SSH_AUTH_SOCK"):
        monkeypatch.delenv(name, raising=False)
    project = Project(folder, state)
    yield project
    project.gate.touch()
    project.close()
    for path in state.glob("clusters/*"):
        _remove_cluster(StateFolder(path), tmp_path / "saved")


def _remove_cluster(state, output):
    from clustertool.api.cluster import Cluster

    deployment = state.read()
    if deployment and deployment.config.provider == "local":
        assert Cluster(deployment.config).shutdown(output=output).ok
    supervisor_daemon(state).stop()  # hosts and instances are powered off, with all on them
    log = state.path / "supervisor.log"
    assert not log.exists() or "Traceback" not in log.read_text(), log.read_text()
