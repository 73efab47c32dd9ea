"""The manual's commands that train a model, or need hosts, run."""

import re
import shutil

from tests.support.helpers import ROOT
from tests.support.manual import SCRIPT, blocks, run


def test_the_readmes_session_prints_what_it_shows(project):
    def alike(text):
        """Less what differs between runs and processors."""
        text = re.sub(r"\b(master|worker-\d) +\d+s|0\.\d{4,}|-{3,}", "", text)
        return {" ".join(line.split()) for line in text.splitlines()} - {"…"}

    for name in ("configs", "remote"):
        shutil.copytree(ROOT / name, project.folder / name)
    (session,) = blocks("README.md", "console")
    for step in session.split("$ ")[1:]:
        line, _, shown = step.partition("\n")
        ranks = re.compile(r"(?m)^\d+ +(?=[0-9a-f]{12})")  # close trials may swap places
        assert alike(ranks.sub("", shown)) <= alike(ranks.sub("", run(line)))


def test_the_first_sweep_ends_in_a_ranking_on_own_machines(project, lab):
    for host in lab.start(2):
        host.run("python3 -m venv --without-pip ~/venv")
    for name in ("fabfile.py", "waiter.py"):
        (project.folder / name).unlink()
    project.write("train.py", SCRIPT)
    start, steps = blocks("docs/run-on-your-machines.md", "sh")
    run(start.splitlines()[-1].replace("gpu[01-04]", "node[1-2]"))
    with (project.folder / "cluster.yaml").open("a") as file:
        file.write(f"activate: source ~/venv/bin/activate\nssh: {{config: {lab.config}}}\n")
    printed = "".join(map(run, steps.splitlines()))
    assert "3 succeeded" in printed
    assert list(project.results.glob("*/report.html"))
