"""A command that a message names can be pasted."""

import subprocess
import sys
from pathlib import Path

PROGRAM = Path(sys.executable).with_name("clustertool")


def clustertool(*words):
    done = subprocess.run([PROGRAM, *words], stdin=subprocess.DEVNULL, capture_output=True)
    return (done.stdout + done.stderr).decode()


def test_hints_name_the_program_that_was_run_and_its_cluster_and_data_stays(project):
    project.write("b.yaml", {"name": "test", "provider": "local", "workers": {"count": 0}})
    on_b = ("--cluster", "b.yaml")
    assert "Start one: clustertool run-grid-search --cluster b.yaml" in clustertool("logs", *on_b)
    swept = clustertool("run-grid-search", "--command", "printf 'fab %s' status; false", *on_b)
    assert "Full log: clustertool logs --cluster b.yaml --name" in swept
    assert "again: clustertool resume --cluster b.yaml --name" in swept
    assert "Then: clustertool resume --cluster b.yaml --name" in swept
    assert "fab status" in clustertool("logs", *on_b)
    assert "clustertool shutdown --cluster b.yaml --delete" in clustertool("shutdown", *on_b)
