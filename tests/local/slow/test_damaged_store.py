"""A damaged store gets a message, and `attach` rebuilds it without running anything twice."""

from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import opened
from clustertool.supervisor.client import supervisor_daemon
from tests.support.damaged_store import DAMAGES, check_ran_once, counting_sweep, spoil_a_page
from tests.support.helpers import said, states, wait_until, wait_until_started


def test_the_backup_and_the_nodes_records_bring_a_running_sweep_back(project, tmp_path):
    cluster, state = project.local(0), StateFolder.of("test")
    sweep = cluster.submit(counting_sweep(project, starts := tmp_path / "starts", project.gate))
    wait_until_started(sweep, 1)
    for damage in DAMAGES.values():
        supervisor_daemon(state).stop()
        with opened(state.store):  # which moves the log into the file
            pass
        damage(state.store)
        if damage is spoil_a_page:
            for command in ("status", "results", "cancel", "launch", "run-grid-search"):
                assert "is damaged" in said(project.fab(command, expect=1))
        assert "restored from its backup" in str(cluster.attach().notes)
        assert states(sweep) == ["queued", "running", "succeeded", "succeeded"]
    assert len(list(state.path.glob("store.sqlite.damaged-?"))) == len(DAMAGES) - 1
    project.gate.touch()
    check_ran_once(cluster, starts)

    assert cluster.shutdown(delete_storage=True).ok
    state.store.unlink()
    project.fab("attach")
    check_ran_once(cluster, starts)


def test_a_trial_that_finished_unheard_keeps_its_result_through_a_shutdown(project):
    cluster, state = project.local(0), StateFolder.of("test")
    sweep = cluster.submit(project.waiting_sweep(1))
    wait_until_started(sweep, 1)
    supervisor_daemon(state).stop()
    project.gate.touch()
    wait_until(lambda: list(state.local.glob("nodes/*/.clustertool/*/sweeps/*/*/result-1.json")))
    (state.path / "supervisor.log").unlink()
    (state.path / "supervisor.log").mkdir()  # so that none can start
    assert cluster.shutdown().ok
    (state.path / "supervisor.log").rmdir()
    assert [(r.state, r.metrics) for r in sweep.results()] == [("succeeded", {"score": 1})]
