"""The library refreshes before it reads, so a replica shows what another command has done."""

import contextlib

from clustertool.store import replica
from clustertool.store.records import opened


def reading_a_replica(cluster, copy, monkeypatch):
    """As with a supervisor on a node: this `Cluster` sees only what it has asked for."""
    context = cluster._context

    def refresh():
        replica.catch_up(
            copy, "", lambda position: replica.page_after(context.state.store, position)
        )

    monkeypatch.setattr(context.hosting, "refresh", refresh)
    monkeypatch.setattr(context, "store", lambda: opened(copy))
    return cluster


def test_a_resume_that_waited_for_the_lock_reruns_what_is_old_by_then(
    project, tmp_path, monkeypatch
):
    cluster = project.local(0)
    behind = reading_a_replica(project.load(), tmp_path / "replica.db", monkeypatch)
    project.write("train.sh", "[ $1 = 1 ] && echo score=10")
    metric = {"name": "score", "goal": "maximize"}
    keys = {"command": "bash train.sh {{x}}", "parameters": {"x": [1, 2]}, "metric": metric}
    sweep = cluster.submit(keys)
    seen = behind.sweep()
    sweep.wait()
    assert seen.results().best.params == {"x": 1}

    project.write("train.sh", "echo score=$1")
    state = behind._context.state
    locked = state.locked

    @contextlib.contextmanager
    def after_another_resume(*arguments):
        if not arguments:  # the cluster's lock, and no daemon's
            sweep.resume(new_code=True)
            sweep.wait()
        with locked(*arguments):
            yield

    monkeypatch.setattr(state, "locked", after_another_resume)
    seen.resume(rerun_old_code=True)
    results = seen.wait()
    assert [(one.params["x"], one.metrics["score"]) for one in results] == [(2, 2), (1, 1)]
