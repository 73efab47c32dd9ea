"""Other releases: what they stored, and their supervisors and runners, met while trials run."""

import json
import shutil

import pytest

from clustertool.store import schema
from clustertool.supervisor.protocol import PROTOCOL
from clustertool.supervisor.versions import STILL_SPOKEN
from tests.support.helpers import (
    host_of,
    said,
    storage_of,
    supervisor_pids,
    wait_until_started,
)
from tests.support.releases import release


@pytest.mark.timeout(900)
def test_a_master_of_another_release_takes_no_work_until_launch(cloud, project, tmp_path):
    newer = release(tmp_path / "newer", PROTOCOL + 1, schema.FORMAT + 1)
    spoken = tmp_path / "newer/clustertool/supervisor/versions.py"
    spoken.write_text(spoken.read_text().replace(str(STILL_SPOKEN), str((PROTOCOL,))))
    cluster = project.on_aws(0)
    project.write("grid-search.yaml", project.aws_sweep(1))
    cluster.launch()
    wait_until_started(cluster.submit("grid-search.yaml"), 1)
    master = host_of(cloud, "master")
    first = supervisor_pids(master)

    with pytest.MonkeyPatch.context() as patch:  # a copy, as the newer release will raise its store
        patch.setenv("CLUSTERTOOL_HOME", str(shutil.copytree(project.state, tmp_path / "theirs")))
        assert "To give it this one: fab launch" in newer("run-grid-search", expect=1)
        newer("launch")
        assert supervisor_pids(master) != first
        (storage_of(cloud) / "gate").touch()
        newer("run-grid-search")
        (result,) = json.loads(newer("results", "--json"))
    assert (result["state"], result["attempts"]) == ("succeeded", 1)

    upgraded = supervisor_pids(master)
    assert "newer clustertool" in said(project.fab("launch", expect=1))
    assert supervisor_pids(master) == upgraded
