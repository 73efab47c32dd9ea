"""`fab` and the `clustertool` program."""

import subprocess
import sys
from pathlib import Path

PROGRAM = Path(sys.executable).with_name("clustertool")


def test_the_program_refuses_fabrics_remainder(project):
    done = subprocess.run([PROGRAM, "run-command", "--", "ls"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("--command")) == (2, 1)


def test_listing_the_tasks_imports_nothing_heavy():
    code = "import clustertool.tasks, sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"rich", "matplotlib", "asyncssh", "tabulate", "clustertool.api.cluster"}
