"""What `launch` and `shutdown` do when this machine's state or the project's folder fails."""

import shutil

from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import supervisor_daemon
from tests.support.helpers import said, states, wait_until, wait_until_started


def test_no_second_cluster_starts_and_no_log_is_deleted_unsaved(lab, project):
    host, _ = lab.start(2)
    cluster, state = project.on(lab, timeouts={"connect": 2}), StateFolder.of("test")
    file = project.write("grid-search.yaml", project.waiting_sweep(1, "/srv/go"))
    wait_until_started(cluster.submit(file, hosts="node1"), 1)
    first = state.read().id
    wait_until(lambda: all(one.runs(" serve test-") for one in lab.hosts))
    supervisor_daemon(state).stop()
    shutil.rmtree(state.path)

    words = said(project.fab("launch", expect=1))
    assert f"fab attach --id {first}" in words
    again = cluster.submit(file)
    wait_until(lambda: "is still up" in str(again.status().waiting_for))
    assert states(again) == ["queued"]
    assert "Run it again: grid-search" in str(cluster.attach(first).notes)
    cluster.launch()
    (lab.shared / "go").touch()
    assert [(one.state, one.attempts) for one in cluster.sweep().wait()] == [("succeeded", 1)]

    assert cluster.shutdown().ok
    shutil.rmtree(project.results)
    host.disconnect()
    assert "storage" in cluster.shutdown(delete_storage=True).leftovers
    host.reconnect()
    wait_until(lambda: cluster.shutdown(delete_storage=True).ok)
    assert list(project.results.glob("*/*/attempt-1.log"))


def test_a_shutdown_with_no_state_makes_way_for_a_new_cluster(lab, project):
    lab.start()
    cluster, state = project.on(lab), StateFolder.of("test")
    cluster.launch()
    supervisor_daemon(state).stop()
    shutil.rmtree(state.path)
    assert cluster.shutdown().ok
    assert all(node.ready for node in cluster.launch())
