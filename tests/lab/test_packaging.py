"""The wheel, built from the sdist, and installed where the checkout cannot be seen."""

import json

from tests.support.helpers import said
from tests.support.wheel import SWEEP, run


def test_the_core_alone_runs_a_sweep_and_names_the_extras_that_it_lacks(installed, project):
    packages = {path.name for path in installed.glob("lib/*/site-packages/*")}
    assert "clustertool" in packages
    assert not packages & {"torch", "sklearn", "optuna", "tensorboard", "ray", "remote", "agent"}
    assert "run-grid-search" in run(installed / "bin/clustertool", "--list")
    project.fab("launch")
    assert [row["metrics"]["score"] for row in project.json("run-grid-search")] == [2, 1]
    project.fab("report")
    (page,) = project.results.rglob("*.html")
    assert "Plotly" in page.read_text()
    search = SWEEP | {"name": "search", "method": "bayes", "run_cap": 2}
    refusal = project.fab("run-grid-search", "--sweep", project.write("s.yaml", search), expect=2)
    assert "optuna" in said(refusal).lower()
    assert "pip install torch" in said(project.fab("demo", expect=1))
    project.fab("shutdown")
    saved = json.loads((project.results / "grid-search/results.json").read_text())
    assert [row["state"] for row in saved] == ["succeeded"] * 2
