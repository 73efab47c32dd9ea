"""Weights & Biases sweep files. What is expected here is what W&B's own code gives."""

import sys

import pytest

from clustertool import InputError
from clustertool.config.sweep_file import read_sweep


def test_a_file_with_no_program_takes_a_command(project):
    project.write("s.yaml", "method: grid\nparameters: {a: {values: [true]}}")
    with pytest.raises(InputError, match=r"`program` is missing.*--command"):
        read_sweep("s.yaml")
    (trial,) = project.local().preview("s.yaml", command="python t.py ${args}").trials
    assert trial.command == "python t.py --a=True"


def test_a_program_that_is_not_in_the_workdir_is_pointed_out(project):
    cluster = project.local()
    project.write("sub/train.py", "")
    assert "no train.py in" in cluster.preview({"program": "train.py"}).notices[0]
    assert not cluster.preview({"program": "sub/train.py"}).notices


def test_the_best_of_a_search_fixes_all_that_was_drawn(project):
    cluster = project.local(workers=0)
    sweep = {
        "command": ["echo", "loss=1", "${args}"],
        "method": "random",
        "metric": {"name": "loss"},
        "parameters": {"lr": {"min": 0.1, "max": 1}, "size": {"values": [1, 2]}},
    }
    search = cluster.submit(sweep, trials=1)
    search.wait()
    (trial,) = cluster.preview(sweep, best_of=search.name).trials
    assert trial.params == search.results().best.params


def test_a_preview_says_what_it_cannot_list(project):
    sweep = {"command": "t {{x}}", "metric": {"name": "a", "goal": "minimize"}, "run_cap": 12}
    cluster = project.local()
    for method, overrides, count, notices in [
        ("random", "x=interval(0,1)", 12, []),
        ("random", "x=1,2", 2, ["There are only 2"]),
        ("bayes", "x=interval(0,1)", 10, ["These are the fi"]),
    ]:
        preview = cluster.preview(sweep, method=method, overrides=overrides)
        assert (len(preview.trials), [n[:16] for n in preview.notices]) == (count, notices)


def test_a_search_without_its_extra_is_refused_and_a_grid_is_not(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)  # which Python takes as not installed
    cluster, grid = project.local(), {"command": "ls {{a}}", "parameters": {"a": [1, 2]}}
    halving = {"early_terminate": {"min_iter": 1}, "metric": {"name": "a", "goal": "minimize"}}
    for keys in ({"method": "random"}, halving):
        with pytest.raises(InputError, match=r"pip install 'clustertool\[search\]'"):
            cluster.submit(grid | keys, trials=2)
    assert len(cluster.preview(grid, trials=1).trials) == 1
    assert not project.state.exists()
