"""Taking the next step that a failure names fixes the sweep."""

import re
import shlex

from tests.support.advice import PARSER


def test_pasting_each_step_brings_a_paused_sweep_to_its_end(project):
    def paste(output, expect):
        assert "The sweep is paused" in output
        [step] = re.findall(r"(?m)^Then: fab (.*)", output)
        return project.fab(*shlex.split(step), expect=expect).stdout

    project.write("../corpus/a", "")
    project.write("t.py", PARSER + "open('../corpus/a')\n1 / 0")
    sweep = {"command": "python t.py {{args}}", "parameters": {"dept": list(range(5))}}
    project.write("my sweep.yaml", sweep | {"name": "b"})
    project.local(0)
    output = project.fab("run-grid-search", "--sweep", "my sweep.yaml", expect=1).stdout
    assert "Did you mean `--depth`?" in output
    assert project.json("status")["sweeps"][0]["advice"][0]["cause"] == "unknown_flag"

    project.write("my sweep.yaml", sweep | {"name": "b", "parameters": {"depth": list(range(5))}})
    output = paste(output, 1)
    assert "This is a new sweep, b-2" in output
    assert "`data: {../corpus: ../corpus}`" in output
    assert "`data: {../corpus: ../corpus}`" in project.fab("status").stdout

    cluster = project.local(0, data={"../corpus": "../corpus"})
    output = paste(output, 1)
    assert "Fix the error at t.py:11." in output

    project.write("t.py", PARSER)
    paste(output, 0)
    assert (cluster.sweep("b").results().ok, cluster.sweep("b@1").status().unfinished) == (True, 0)


def test_a_flag_refused_on_resuming_is_fixed_in_resume_args(project):
    project.write(
        "t.py",
        PARSER + "import os\n"
        "if os.environ['CLUSTERTOOL_ATTEMPT'] == '1':\n"
        "    os.chdir(os.environ['CLUSTERTOOL_CHECKPOINT_DIR'])\n"
        "    open('checkpoint-1.json', 'w').write('1')\n"
        "    exit(1)",
    )
    sweep = {"command": "python t.py", "retries": 1, "resume_args": "--dept {{checkpoint}}"}
    project.write("grid-search.yaml", sweep)
    cluster = project.local(0)
    output = project.fab("run-grid-search", expect=1).stdout
    assert "Did you mean `--depth`? Correct `resume_args`." in output
    project.write("grid-search.yaml", sweep | {"resume_args": "--depth {{checkpoint}}"})
    for step in re.findall(r"(?m)^Then: (.*)", output)[0].split(" && "):
        project.fab(*shlex.split(step)[1:])
    assert "checkpoint-1.json" in cluster.sweep().results()[0].log_tail
