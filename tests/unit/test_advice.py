"""The next step follows from the cause."""

import re
import runpy
import sys

import pytest

from clustertool.results.failure_causes import FailureCause, FailureKind, cause_of
from tests.support.advice import PARSER
from tests.support.helpers import ROOT

TRIAL = "/home/me/.clustertool/c-1/sweeps/s/0123456789ab"


def traceback(error, source="step()", file=f"{TRIAL}/work/t.py"):
    return (
        f'Traceback (most recent call last):\n  File "{file}", line 7, in f\n    {source}\n{error}'
    )


def missing(path, source="open(path)"):
    return traceback(f"FileNotFoundError: [Errno 2] No such file or directory: '{path}'", source)


@pytest.mark.parametrize(
    ("tail", "kind", "subject"),
    [
        ("Error: No such option '--a_b'. Did you mean '--a-b'?", "unknown_flag", "--a_b"),
        ("│ No such option: --lr (Possible options: --help) │", "unknown_flag", "--lr"),
        ("FATAL Flags parsing error: Unknown command line flag 'lr'", "unknown_flag", "lr"),
        ("╭─ Unrecognized options ─╮\n│ Unrecognized options: --x │", "unknown_flag", "--x"),
        ("t.py: error: ambiguous option: --lr=1 could match --lr_a", "unknown_flag", "--lr=1"),
        (
            traceback("ValueError: Some arguments are not used by the HfArgumentParser: ['--x']"),
            "unknown_flag",
            "['--x']",
        ),
        ("│ Missing from t.py:  │\n│     --data STR │", "missing_flag", "--data"),
        ("flag --to=None: Flag --to must have a value other than None.", "missing_flag", "--to"),
        ("Error: Invalid value for '--n': 'x' is not a valid integer.", "bad_value", "--n"),
        ("Error: Invalid value for '--d': Path '../d' does not exist.", "missing_file", "../d"),
        ("Could not override 'lr'.\nKey 'lr' is not in struct", "unknown_key", "lr"),
        ("In 'c': Could not find 'model/b'\n\nAvailable options", "bad_value", "model/b"),
        ("Error locating target 'timm.create_model', set env var", "missing_module", "timm"),
        (
            traceback(
                "UnpicklingError: Weights only load failed.\n\tUnsupported global: GLOBAL a.B"
            ),
            "weights_only",
            "",
        ),
        ("/bin/python: No module named pkg", "missing_module", "pkg"),
        (
            traceback("ImportError: libGL.so.1: cannot open shared object file: No such file"),
            "missing_library",
            "libGL.so.1",
        ),
        ("[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to", "gpu_memory", ""),
        (traceback("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory"), "gpu_memory", ""),
        (traceback("RuntimeError: DefaultCPUAllocator: can't allocate memory"), "memory", ""),
        (traceback("AssertionError: Torch not compiled with CUDA enabled"), "no_gpu", ""),
        (traceback("RuntimeError: CUDA error: invalid device ordinal"), "too_few_gpus", ""),
        (traceback("ValueError: environment variable RANK expected, but"), "no_launcher", ""),
        (traceback("URLError: Temporary failure in name resolution"), "no_network", ""),
        (traceback("RuntimeError: Parent directory out does not exist."), "missing_folder", "out"),
        (missing("out/log.txt", "open(name, 'w')"), "missing_folder", "out"),
        (missing("saves/a.pt", "torch.load(args.save)"), "missing_file", "saves/a.pt"),
        (missing("out/a.txt", "with self.open(mode='w') as f:"), "missing_folder", "out"),
        (traceback("AssertionError: ../data does not exist"), "missing_file", "../data"),
        (traceback("ValueError: Could not find images in '/mnt/a'."), "missing_file", "/mnt/a"),
        ("Error: data directory ../data not found\n", "missing_file", "../data"),
        ("./cache not found, building it\nloss is too high", "unknown", ""),
        (traceback("KeyError: metric val/loss not found", file="t.py"), "bug", "t.py:7"),
        # What it outlived, warned of or only has in its source is not the cause.
        ("No module named 'apex'\n" + traceback("KeyError: 'a'", file="t.py"), "bug", "t.py:7"),
        ("UserWarning: No module named 'apex'\nloss is too high", "unknown", ""),
        (traceback("TypeError: no", "f('CUDA out of memory')", "t.py"), "bug", "t.py:7"),
    ],
)
def test_the_causes_in_other_programs_words(tail, kind, subject):
    assert cause_of(tail) == FailureCause(FailureKind(kind), subject)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("nosuch t.py", "Install it under `setup:`"),
        ("python9 t.py", "Set `activate:`"),
        ("run.sh", "Write `./run.sh`. [submit]"),
        ("./run.sh", "chmod +x run.sh [new_code]"),
        ("bash rnu.sh", "Did you mean `run.sh`?"),
        ("stty size", "`tty: true`"),
        ("python -c 'import os; a, b = os.popen(\"stty size\").read().split()'", "`tty: true`"),
        ("python -c 'input()'", "nobody types"),
        ("python -c 'import os; os.environ[\"MY_ROOT\"]'", "Set MY_ROOT under `env:`"),
        ("python -c 'import subprocess as s; s.run(\"nosuch\")'", "`nosuch` is not on the PATH"),
        ("python -c 'import json.nosuch'", "another version of json"),
        ("echo fine; bash -c 'kill -9 $$'; exit $?", "out of memory"),
        ("echo a > /dev/full", "A disk is full"),
    ],
)
def test_real_failures(project, advised, command, words):
    project.write("run.sh", "true")
    assert words in advised(command)


def test_a_terminal_that_the_trial_has_is_not_advised(advised):
    command = "set -o pipefail; python -c 'import os; os.get_terminal_size()' | cat"
    assert "Take the pipe or the redirection out" in advised(command, tty=True)


@pytest.mark.parametrize(
    ("words", "parameters", "seen"),
    [
        ("--sizes {{v}}", {"v": [[64, 32]]}, "'sizes': [64, 32]"),
        ("-s={{v}}", {"v": "64 32"}, "'sizes': [64, 32]"),
        ("{{args}}", {"sizes": [[64, 32]], "depth": 1}, "'sizes': [64, 32]"),
        ("{{args}}", {"amp": True}, "'amp': True"),
        ("--amp {{on}} --depth {{d}}", {"on": True, "d": True}, "'amp': True"),
        ("--cuda={{on}}", {"on": False}, "'cuda': False"),
    ],
)
def test_the_form_suggested_for_a_list_or_a_flag_works(project, advised, words, parameters, seen):
    project.write("t.py", PARSER)
    command = f"python t.py {words}"
    [(old, new, added)] = re.findall(
        r"replace `(.*?)` with `(.*?)`|add `(.*?)`", advised(command, parameters)
    )
    assert seen in advised(f"{command} {added}" if added else command.replace(old, new), parameters)


def test_a_refused_name_is_met_with_the_scripts_own(project, advised):
    project.write("t.py", PARSER)
    said = advised("python t.py {{args}}", {"lr": 1})
    assert "take --lr. Did you mean `--learning-rate`? Rename or remove that parameter" in said
    project.write("t.py", "import hydra\n@hydra.main('conf', 'c')\ndef main(cfg): ...")
    project.write("conf/c.yaml", "optim: {lr: 1}")
    assert "Did you mean `optim.lr`?" in advised(tail="Could not override 'lr'.")


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        (
            missing("../corpus/a"),
            "outside the workdir, so it is not shipped. Add `../corpus: ../corpus` under",
        ),
        (missing(f"{TRIAL}/work/../corpus/a"), "`../corpus: ../corpus`"),
        (missing(f"{TRIAL}/work/in/big/a"), "`in/big: in/big` under `data:` in cluster.yaml."),
        (missing("../data/mnist"), "`../data: PATH`"),
        ("No module named 'common'", "`../common: ../common`"),
        (missing("given/b"), "from which `data` gives given"),
        (missing("in/list.txt"), "from another folder"),
        (missing("/mnt/x"), "The node has no /mnt/x."),
        (missing(".env"), "`secrets:`"),
        ("No module named 'cv2'", "`pip install opencv-python-headless`"),
        ("No module named 'yaml'", "`pip install pyyaml`"),
        ("No module named 'mine'", "`export PYTHONPATH=$PWD/src:$PYTHONPATH;`"),
        ("No module named 'local'", "local.py is not shipped"),
        (traceback("KeyError: 1"), "Fix the error at t.py:7. [new_code]"),
    ],
)
def test_the_users_files_decide_the_step(project, advised, tail, words):
    for name in (
        "../corpus/a",
        "../common/__init__.py",
        "in/big/a",
        "in/list.txt",
        "src/mine/__init__.py",
        "in/yaml.py",
        "local.py",
    ):
        project.write(name, "")
    project.write(".gitignore", "big/\nlocal.py")
    assert words in advised(tail=tail, data={"given": "node:/given"})


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_framework_that_we_stop_is_pointed_to_the_launcher(advised, monkeypatch, framework):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    module = runpy.run_path(str(ROOT / "remote/startup/_clustertool_torch.py"))
    env = {"CLUSTERTOOL_NO_LAUNCHER": "2", "CUDA_VISIBLE_DEVICES": "0,1"}
    problem = module["lack_of_launcher"]({framework}, 2, 4, env)
    assert problem in advised(tail=f"Initializing distributed\nclustertool: {problem}\n")
    assert "`launcher: torchrun`" in problem


def test_the_way_to_install_is_the_projects_own(project, advised):
    project.write("requirements.txt", "timm")
    assert "`pip install -r requirements.txt`" in advised(tail="No module named 'timm'")
    assert "`uv add timm`" in advised("uv run t.py", tail="No module named 'timm'")
