"""The manual's commands that train a model run."""

import re
import shutil

from tests.support.helpers import ROOT
from tests.support.manual import blocks, run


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
