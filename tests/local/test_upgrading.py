"""Other releases: what they stored, and their supervisors and runners, met while trials run."""

import json
import shutil

import pytest

from clustertool import ClusterToolError
from clustertool.nodes import agent
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor import client
from tests.support.helpers import log_of, states
from tests.support.releases import (
    RECORDED,
    Release,
    load_sql,
    outcomes,
    start_sweep,
)


def restore(project, folder):
    """Returns the cluster, and the folder of the trial that failed."""
    state = StateFolder.of("test")
    state.path.mkdir(parents=True)
    shutil.copy(folder / "local/cluster.json", state.path)
    load_sql(folder / "local/store.sql", state.store)
    for node in (folder / "local/nodes").iterdir():
        home = state.local / "nodes" / node.name
        shutil.copytree(node, home / f".clustertool/{state.read().label}/sweeps/grid")
    cluster = project.local(1)
    failed = cluster.sweep("grid").results().records()[-1]["trial"]
    return cluster, next(state.local.glob(f"nodes/*/.clustertool/*/sweeps/grid/{failed}"))


@pytest.mark.parametrize("folder", RECORDED, ids=lambda path: path.name)
def test_the_sweeps_of_a_release_rank_and_its_trial_resumes(project, folder):
    cluster, _ = restore(project, folder)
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
    cluster, trial = restore(project, RECORDED[0])
    result = trial / "result-1.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"format": 99}))
    before = sorted(trial.rglob("*"))
    grid = cluster.sweep("grid")
    grid.resume(new_code=True)
    (refused,) = grid.wait().only(trial.name)  # it goes on to start over on the other node
    assert "newer clustertool. Upgrade this one" in refused.history[1].outcome
    assert sorted(trial.rglob("*")) == before

    with monkeypatch.context() as patch:
        patch.setattr(agent, "PROTOCOL", agent.PROTOCOL - 1)
        assert ["speaks another protocol" in one.error for one in grid.fetch()] == [True] * 2


def test_resume_replaces_the_released_supervisor_and_loses_nothing(project, tmp_path, monkeypatch):
    released = Release(tmp_path / "released")
    monkeypatch.setenv("TOKEN", "hunter2")
    cluster = project.local(1, secrets=["TOKEN"])
    start_sweep(released, project, project.waiting_sweep(4))
    sweep, first = cluster.sweep(), project.daemon_pid("supervisor")

    # Whoever only looks or cancels may lack the secret, and leaves the old release able to work.
    monkeypatch.delenv("TOKEN")
    assert sweep.status().unfinished == 4
    project.fab("cancel", "--trial", sweep.results().records()[-1]["trial"])
    assert "2 running" in released.fab("status")
    assert project.daemon_pid("supervisor") == first

    monkeypatch.setenv("TOKEN", "hunter2")
    assert sweep.resume() == 1
    second = project.daemon_pid("supervisor")
    assert second != first
    with monkeypatch.context() as patch:  # as if the supervisor were of a newer release
        patch.setattr(client, "PROTOCOL", client.PROTOCOL - 1)
        with pytest.raises(ClusterToolError, match="newer clustertool"):
            cluster.launch()
    cluster.launch()
    project.gate.touch()
    assert outcomes(sweep.wait()) == [("succeeded", 1, 1)] * 4
    assert project.daemon_pid("supervisor") == second, "the same code replaces nothing"
