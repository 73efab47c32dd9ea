"""`doctor`, on a `local` cluster."""

import sys

from tests.support.doctor import SWEEP, assert_troubles


def test_a_local_cluster_is_examined_before_and_after_its_launch(project):
    project.write("grid-search.yaml", {**SWEEP, "command": "python train.py {{args}}"})
    cluster = project.local(0)
    assert_troubles(cluster, ("failed sweep: the workdir has no train.py", ".gitignore"))
    project.write("train.py", "import pytest, absent")
    lacking = ("failed packages:", f"{sys.version.split()[0]} lacks absent,", "pip install absent")
    assert_troubles(cluster, lacking)
    assert not project.state.exists()
    cluster.launch()
    assert_troubles(cluster, lacking)
