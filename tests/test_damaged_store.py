"""A damaged store gets a message, and `attach` rebuilds it without running anything twice."""

import contextlib
import shutil
import sqlite3

import pytest

from clustertool.errors import DamagedStoreError
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import opened
from clustertool.supervisor.client import supervisor_daemon
from tests.helpers import said, states, wait_until, wait_until_started
from tests.test_scheduler import Rig

PAGE = 4096


def spoil_a_record(path):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE trials SET record = '{\"swe'")


def spoil_a_page(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'trials'").fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * PAGE)
        file.write(b"\xff" * PAGE)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: 3 * PAGE + 100]),
    "garbage": lambda path: path.write_bytes(b"garbage" * 5000),
    "zero bytes": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
    "a bad page": spoil_a_page,
    "a bad record": spoil_a_record,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_damage_is_named_with_the_way_back(tmp_path, damage):
    rig = Rig(path := tmp_path / "store.sqlite", a=1)
    rig.submit(2)
    rig.store.commit()
    rig.store.close()
    DAMAGES[damage](path)
    with pytest.raises(DamagedStoreError, match="fab attach"), opened(path) as store:
        store.scheduler_state(0)


def counting_sweep(project, starts, gates):
    """Trials 0 and 1 finish at once, and the others wait."""
    wait = f"[ {{{{n}}}} -lt 2 ] || python3 waiter.py {gates}"
    command = f"echo {{{{n}}}} >> {starts}; echo step=1 loss=9; {wait}; echo step=2 loss={{{{n}}}}"
    metric = {"name": "loss", "goal": "minimize"}
    keys = {"command": command, "parameters": {"n": [0, 1, 2, 3]}, "metric": metric}
    return project.write("grid-search.yaml", keys)


def check_ran_once(cluster, starts):
    results = cluster.sweep().wait()
    assert [(r.state, r.metrics["loss"]) for r in results] == [("succeeded", n) for n in range(4)]
    assert [len(curve.points) >= 2 for curve in cluster.sweep().curves()] == [True] * 4
    assert sorted(starts.read_text().split()) == list("0123")


@pytest.mark.slow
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


def test_the_nodes_records_alone_bring_back_what_had_begun(lab, project):
    lab.start(2)
    cluster = project.on(lab)
    sweep = cluster.submit(counting_sweep(project, "/srv/starts", "/srv/go"))
    wait_until_started(sweep, 2)
    supervisor_daemon(state := StateFolder.of("test")).stop()
    shutil.rmtree(state.path)
    assert "Took in 2 attempts" in said(project.fab("attach"))
    assert states(cluster.sweep()) == ["running"] * 2 + ["succeeded"] * 2
    project.fab("run-grid-search", "--detach")
    (lab.shared / "go").touch()
    check_ran_once(cluster, lab.shared / "starts")
    assert len(cluster.sweeps()) == 1


@pytest.mark.slow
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
