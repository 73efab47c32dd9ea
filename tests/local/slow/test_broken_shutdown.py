"""`shutdown` stops the work whatever else is broken, and says what it could not save."""

import pytest

from tests.support.broken_shutdown import FAULTS, check_shutdown
from tests.support.helpers import said

ON_LOCAL = {
    **{name: FAULTS[name] for name in ("cluster.json corrupt", "store and log corrupt")},
    "server suspended, its keys and tokens corrupt": (
        lambda s: (
            s.suspend("supervisor", "local-server"),
            s.spoil("local/*_key", "local/known_hosts", "local/*.token", "local/port"),
        ),
        "without the supervisor",
        True,
    ),
}


@pytest.mark.parametrize("case", ON_LOCAL)
def test_on_local_the_work_stops_and_the_only_copy_stays(scene, case):
    scene.start()
    check_shutdown(scene, *ON_LOCAL[case])


def test_a_local_cluster_is_stopped_after_its_state_folder_is_deleted(project, scene):
    scene.start()
    scene.cluster.run(f"python3 -c 'import time; time.sleep(900)' {project.gate} >&- 2>&- &")
    scene.lose_state()
    assert "Stopped 1 unfinished trial" in said(project.fab("shutdown"))
    assert not scene.runs()
    assert not scene.state.exists()


def test_the_cluster_file_may_be_renamed_inside_or_gone(project):
    cluster = project.local(0)
    cluster.launch()
    project.local(0, name="other")
    assert "`test` was launched from this file too" in said(project.fab("shutdown", expect=1))
    (project.folder / "cluster.yaml").unlink()
    assert "`test` is shut down" in said(project.fab("shutdown"))
    assert not cluster.is_launched
