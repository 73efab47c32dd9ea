"""A cluster belongs to the project folder that launched it."""

import shutil

import pytest

from tests.support.helpers import said


@pytest.mark.timeout(600)
def test_on_aws_too(cloud, project, monkeypatch):
    project.on_aws(0).launch()
    monkeypatch.chdir(shutil.copytree(project.folder, project.folder.with_name("other")))
    for command in ("shutdown", "launch"):
        assert "belongs to the project in" in said(project.fab(command, "--yes", expect=2))
    assert len(cloud.instances()) == 1
    project.fab("attach")
    project.fab("shutdown", "--cluster", project.folder / "cluster.yaml", expect=2)
    project.fab("shutdown")
    assert not cloud.instances()
