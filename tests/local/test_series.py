"""All trials of a sweep are ranked, stopped and drawn by the same series of its metric."""

import shlex

import pytest

from clustertool import ClusterToolError
from clustertool.model.plan import Metric


def test_the_command_that_is_shown_chooses_with_nothing_rerun(project):
    cluster = project.local()
    command = "echo Top-1 acc: 0.{{x}}, Top-5 acc: -0.{{x}}"
    metric = {"name": "acc", "goal": "maximize"}
    keys = {"name": "s", "command": command, "parameters": {"x": [1, 2]}, "metric": metric}
    sweep = cluster.submit(file := project.write("s.yaml", keys))
    results = sweep.wait()
    assert results.best is None
    assert results.no_winner in project.fab("run-grid-search", "--sweep", file, "--json").stderr
    with pytest.raises(ClusterToolError, match="has no winner"):
        sweep.fetch(best=True)
    project.fab(*shlex.split(results.no_winner.rpartition(": fab ")[2]))
    assert sweep.metric == Metric("acc::top-1", "maximize")
    assert [(one.params["x"], one.attempts) for one in sweep.results()] == [(2, 1), (1, 1)]
    assert sweep.set_metric(Metric("acc::top-5", "maximize")).best.params == {"x": 1}
    assert sweep.curves()[0].series("acc::top-5", None)[1] == [-0.1]
