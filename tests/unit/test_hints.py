"""A command that a message names can be pasted."""

import subprocess
import sys
from pathlib import Path

from clustertool.report.hints import hinting, pasteable

PROGRAM = Path(sys.executable).with_name("clustertool")


def clustertool(*words):
    done = subprocess.run([PROGRAM, *words], stdin=subprocess.DEVNULL, capture_output=True)
    return (done.stdout + done.stderr).decode()


def test_only_our_commands_are_reworded_and_only_on_the_command_line():
    text = "`fab launch`, or: fab attach --name b --id 7. Run fab there. prefab launch"
    with hinting(["launch", "attach"], "my aws.yaml"):
        assert pasteable(text) == text.replace("launch`", "launch --cluster 'my aws.yaml'`")
        assert pasteable("fab attach --id 7") == "fab attach --cluster 'my aws.yaml' --id 7"
    assert pasteable(text) == text


def test_with_no_sweep_file_the_next_step_is_init(project):
    assert clustertool("doctor").endswith("Next: clustertool init\n")
    assert clustertool("run-grid-search").endswith("clustertool init\n")


def test_a_slip_on_the_command_line_says_where_to_look(project):
    assert "Did you mean `launch`?" in clustertool("lanuch")
    assert "Did you mean `--hosts`?" in clustertool("init", "--hots", "a")
    assert "A command comes first" in clustertool("--verbose", "status")
    assert "clustertool logs --help" in clustertool("logs", "7f3a")
    assert "Flag --hosts needed value" in clustertool("init", "--hosts")


def test_a_subfolder_says_that_it_has_another_cluster(project, monkeypatch):
    file = project.write("cluster.yaml", {"name": "test", "provider": "local"})
    assert "own local cluster" not in clustertool("shutdown")
    monkeypatch.chdir(project.write("src/train.py", "").parent)
    assert f"For {file}, run this beside it" in clustertool("shutdown")
