"""Past a limit there is a short refusal, before the memory is spent."""

from clustertool.config import (
    cluster_file,
)
from clustertool.nodes.ship import workdir
from tests.support.size_limits import refused


def test_workers_and_files(project, monkeypatch):
    with refused("to 256"):
        project.local(workers=257)
    monkeypatch.setattr(workdir, "MAX_FILES", 2)
    with refused("more than 2 files"):
        workdir.list_workdir(cluster_file.built_in_cluster("a", project.folder))
