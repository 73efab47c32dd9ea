"""The manual's commands run."""

import shlex
import subprocess
import sys

from tests.support.helpers import ROOT
from tests.support.manual import SCRIPT, blocks, run


def test_the_readmes_commands_run_in_a_folder_with_only_a_script(project):
    for name in ("fabfile.py", "waiter.py"):
        (project.folder / name).unlink()
    project.write("train.py", SCRIPT)
    makes, *others = blocks("README.md", "sh")
    for line in makes.splitlines():  # test_example.py runs the demo
        subprocess.run([*shlex.split(line, comments=True), "--dry-run"], cwd=ROOT, check=True)
    printed = "".join(run(line) for block in others for line in block.splitlines())
    assert "is shut down" in printed
    assert list(project.results.glob("*/report.html"))


def test_the_librarys_example_runs(project):
    (program,) = blocks("docs/automate.md", "python")
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-1] == "{'lr': 0.01}"
