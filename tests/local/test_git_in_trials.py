"""git answers in a trial as it does by hand, and files that it tracks are shipped."""

import os
import shutil
import subprocess

import pytest

from tests.support.helpers import log_of, said

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="compares with git")


@pytest.fixture(autouse=True)
def _plain_git(monkeypatch, tmp_path):
    settings = tmp_path / "gitconfig"
    settings.write_text(
        "[user]\nname = Ada\nemail = ada@example.org\n[init]\ndefaultBranch = main\n"
        f'[protocol "file"]\nallow = always\n[core]\nexcludesFile = {tmp_path}/ignore\n'
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))


def sh(script, folder="."):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_trial_has_the_repository_and_a_commit_alone_is_no_new_version(project):
    project.write("pkg/data/__init__.py", "print('score=3')")
    project.write("pkg/data/rows.csv", "1")
    project.write("ask.sh", "git describe --dirty; git status --porcelain; git diff; echo end")
    cluster = project.local(0, setup=["git rev-parse HEAD"], data={"sets": "node:/usr"})
    command = "sh ask.sh; python -B -c 'import pkg.data'; git commit -qam mine"
    project.write("grid-search.yaml", {"command": command})
    project.write("README.md", "old\n")
    project.write(".gitignore", "data/\nclustertool-results/\n")
    sh("git init -q; git add -Af; git commit -qm one; git tag -am x v1; echo new > README.md")
    by_hand = sh("sh ask.sh")
    assert "not shipped: pkg/data/rows.csv" in said(project.fab("run-grid-search"))
    sweep = cluster.sweep()
    assert by_hand in log_of(sweep)
    assert sweep.results()[0].metrics["score"] == 3
    (fetched,) = sweep.fetch()
    assert not [path for path in fetched.files if ".git" in path.parts]
    sh("git commit -qam two")
    assert cluster.submit("grid-search.yaml").name == sweep.name
    cluster.sync()
    (code,) = project.state.glob("**/.clustertool/*/code")
    assert sh("git describe --dirty", code) == sh("git describe --dirty")


def test_a_trial_does_not_take_a_repository_above_the_nodes_home_for_its_own(project):
    sh("git init -q; git commit -qm x --allow-empty", project.state.parent)
    project.local(0).launch()
    os.rename(project.state.parent / ".git", project.state / ".git")
    (result,) = project.load().submit({"command": "git rev-parse HEAD"}).wait()
    assert "not a git repository" in result.log_tail
