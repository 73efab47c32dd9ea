"""Other releases: what they stored, and their supervisors and runners, met while trials run."""

import contextlib
import json
import shutil
import sqlite3

import msgspec
import pytest

from clustertool.model.sweeps import Attempt, JournalEntry, SweepRecord, Trial
from clustertool.nodes import agent
from clustertool.store import schema
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor.versions import STILL_SPOKEN
from tests.support.helpers import (
    ROOT,
    log_of,
    states,
    wait_until,
    wait_until_started,
)
from tests.support.releases import release

RELEASES = sorted((ROOT / "tests/data/releases").glob("*/store.sql"))
RECORDS = {
    "SELECT record FROM sweeps": SweepRecord,
    "SELECT record FROM trials": Trial,
    "SELECT record FROM attempts": Attempt,
    "SELECT note FROM journal": JournalEntry,
}


def is_kept(stored, read):
    """Today's records may have more fields."""
    if isinstance(stored, dict):
        return all(key in read and is_kept(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(is_kept, stored, read))
    return stored == read


def restore(project, folder):
    """Returns the cluster, and the folder of the trial that failed."""
    state = StateFolder.of("test")
    state.path.mkdir(parents=True)
    text = (folder / "cluster.json").read_text()
    (state.path / "cluster.json").write_text(text)
    with contextlib.closing(sqlite3.connect(state.store)) as db:
        db.executescript((folder / "store.sql").read_text())
    grid = state.local / f"nodes/master/.clustertool/{state.read().label}/sweeps/grid"
    shutil.copytree(folder / "grid", grid)
    cluster = project.local(1)
    return cluster, grid / cluster.sweep("grid").results().records()[-1]["trial"]


@pytest.mark.parametrize("folder", [sql.parent for sql in RELEASES], ids=lambda path: path.name)
def test_what_a_release_stored_opens_whole_and_its_trial_resumes(project, folder):
    cluster, _ = restore(project, folder)
    stored = [((folder / "cluster.json").read_text(), Deployment)]
    with contextlib.closing(sqlite3.connect(StateFolder.of("test").store)) as db:
        stored += [(text, kind) for query, kind in RECORDS.items() for (text,) in db.execute(query)]
    for text, kind in stored:
        read = msgspec.json.encode(msgspec.json.decode(text, type=kind))
        assert is_kept(json.loads(text), json.loads(read)), text

    assert states(cluster.sweep("search")) == ["succeeded"] * 2
    assert cluster.sweep("gang").results().records()[0]["world"] == 2
    grid = cluster.sweep("grid")
    assert [(r.params["lr"], r.metrics["loss"]) for r in grid.results()] == [(0.1, 0.1), (0.01, 9)]
    assert grid.resume(new_code=True) == 1
    (resumed,) = (t for t in grid.wait() if t.params["lr"] == 0.01)
    # It succeeds only if it is given its checkpoint.
    assert (resumed.state, resumed.metrics["loss"], resumed.attempts) == ("succeeded", 0.01, 2)
    assert "broken" in log_of(grid, resumed.trial)


def test_a_trial_folder_or_an_agent_of_a_newer_release_is_refused(project, monkeypatch):
    cluster, trial = restore(project, RELEASES[0].parent)
    result = trial / "result-1.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"format": 99}))
    before = sorted(trial.rglob("*"))
    grid = cluster.sweep("grid")
    grid.resume(new_code=True)
    wait_until(lambda: "newer clustertool. Upgrade this one" in str(grid.status().waiting_for))
    assert sorted(trial.rglob("*")) == before

    with monkeypatch.context() as patch:
        patch.setattr(agent, "PROTOCOL", agent.PROTOCOL - 1)
        assert ["speaks another protocol" in one.error for one in grid.fetch()] == [True] * 2


def test_upgrading_under_a_running_sweep_loses_nothing(project, tmp_path, monkeypatch):
    older = release(tmp_path / "older", STILL_SPOKEN[0], schema.FORMAT - 1)
    patched = release(tmp_path / "patched")
    monkeypatch.setenv("TOKEN", "hunter2")
    cluster = project.local(0, secrets=["TOKEN"])
    project.write("grid-search.yaml", project.waiting_sweep(3))
    older("run-grid-search", "--detach")
    sweep, pids = cluster.sweep(), [project.daemon_pid("supervisor")]
    wait_until_started(sweep, 1)

    # Whoever only looks or cancels may lack the secret, and leaves the old release able to work.
    monkeypatch.delenv("TOKEN")
    assert sweep.status().unfinished == 3
    project.fab("cancel", "--trial", sweep.results().records()[-1]["trial"])
    assert "1 running" in older("status")
    assert project.daemon_pid("supervisor") == pids[0]

    monkeypatch.setenv("TOKEN", "hunter2")
    assert sweep.resume() == 1
    pids.append(project.daemon_pid("supervisor"))
    for command in ("launch", "results"):  # the supervisor refuses one, and the store the other
        assert "newer clustertool" in older(command, expect=1)
    cluster.launch()
    assert project.daemon_pid("supervisor") == pids[1]

    patched("launch")  # no version was raised, but the code differs
    pids.append(project.daemon_pid("supervisor"))
    project.gate.touch()
    assert [(str(r.state), r.attempts, r.metrics) for r in sweep.wait()] == [
        ("succeeded", 1, {"score": 1})
    ] * 3
    assert len(set(pids)) == 3
    assert project.daemon_pid("supervisor") == pids[2], "following a sweep replaces nothing"
