"""A project whose links lead out of the workdir."""

import os
import subprocess
from pathlib import Path
from zipfile import ZipFile

from tests.support.helpers import log_of


def walked(folder):
    return {
        os.path.relpath(f"{inner}/{name}", folder): Path(inner, name).read_text()
        for inner, _, names in os.walk(folder)
        for name in names
    }


TRAIN = """
import os, shutil, sys, zipfile
os.makedirs("log", exist_ok=True)
shutil.copy(__file__, "log")
shutil.copytree("pkg", "log/pkg", dirs_exist_ok=True)
open("pkg/version.py", "w").write("by the script")
print("read", open("runs/base.txt").read())
if not os.path.exists("runs/state.txt"):
    open("runs/state.txt", "w").write(sys.argv[1])
    with zipfile.ZipFile("runs/best.pt", "w") as file:
        file.writestr("n", sys.argv[1])
    sys.exit(1)
print("score:", zipfile.ZipFile("runs/best.pt").read("n").decode())
"""


def write_training(project, runs):
    project.write("train.py", TRAIN)
    project.write("pkg/version.py", "")
    (project.folder / "runs").symlink_to(runs)
    return {"command": "python3 train.py {{n}}", "parameters": {"n": [1, 2]}, "retries": 1}


def check_training(sweep):
    assert [(r.params["n"], r.metrics.get("score")) for r in sweep.wait()] in (
        [(1, 1), (2, 2)],
        [(2, 2), (1, 1)],
    ), log_of(sweep)
    for result in sweep.results():
        (fetched,) = sweep.fetch(trial=result.trial)
        assert int(ZipFile(fetched.folder / "work/runs/best.pt").read("n")) == result.params["n"]
        assert sorted(os.listdir(fetched.folder / "work/runs")) == ["best.pt", "state.txt"]


def commit_all():
    """Returns a command that succeeds where git names that commit."""
    script = "git init -q; git add -A; git -c user.name=a -c user.email=a@b commit -qm x"
    commit = subprocess.check_output(f"{script}; git rev-parse HEAD", shell=True, text=True)
    return f"test $(git rev-parse HEAD) = {commit.strip()} && git diff --quiet -- train.py"
