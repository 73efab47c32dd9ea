"""Searches with a real supervisor, agents and programs."""

import pytest

METRIC = {"name": "loss", "goal": "minimize"}
LR = {"lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 0.1}}


@pytest.mark.timeout(900)
def test_a_master_installs_optuna_when_a_sweep_first_needs_it(cloud, project):
    cluster = project.on_aws(workers=0)
    cluster.launch()
    installed = "ls ~/.clustertool/supervisor-venv/lib/*/site-packages"
    assert "optuna" not in cluster.run(installed)[0].stdout
    keys = {"command": "echo loss={{lr}}", "parameters": LR, "metric": METRIC}
    sweep = cluster.submit(keys | {"method": "bayes", "run_cap": 12})
    assert [str(result.state) for result in sweep.wait()] == ["succeeded"] * 12, sweep.status()
