"""`--help` and completion, through `fab`."""

import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent


def test_help_names_the_program_that_was_run(project):
    assert "  fab kill-python --hosts worker-1" in project.fab("kill-python", "--help").stdout
    own = subprocess.check_output([BIN / "clustertool", "init", "--help"], text=True)
    assert "  clustertool init --hosts" in own
    assert "clustertool init " in subprocess.check_output([BIN / "clustertool"], text=True)


@pytest.mark.parametrize("start", [[], ["-H", "master"]])
def test_fabrics_remainder_is_refused_before_anything_runs(project, start):
    assert "--command" in project.fab(*start, "launch", "--", "ls", expect=2).stderr
    assert not project.state.exists()
