"""What kill-python spares. No signal is sent."""

import shlex

import pytest

from agent.processes.kill_exemptions import spared
from agent.processes.ownership import Observer, python_victims
from agent.processes.table import Process
from agent.scope import ATTEMPT_KEY, OWNER

KERNEL = "python -m ipykernel_launcher -f /home/me/jupyter/runtime/kernel-02db7a4f.json"
BATCH = "python -m ipykernel_launcher -f /tmp/tmpq5hk.json"
LAB = "python /env/bin/jupyter-lab --no-browser"
CODE = "/home/me/.vscode-server/bin/1a2b/node server-main.js"
DEBUGPY = "python /home/me/.vscode-server/extensions/ms-python.debugpy/libs/debugpy"
SPAWNED = "python -c 'from multiprocessing.spawn import spawn_main'"


def fates(*chain, marks=None):
    """Each command is the parent of the next. `tty:` has a terminal, and `keys:` reads it too."""
    table, at_terminal = {}, set()
    for pid, line in enumerate(chain, 1):
        tag, _, command = line.partition(": ") if ": " in line else ("", "", line)
        argv = tuple(shlex.split(command))
        exe = "python" if tag == "renamed" else argv[0]
        has_terminal = tag in ("tty", "keys")
        table[pid] = Process(pid, pid - 1, 1000, "", exe, argv, marks or {}, 0, 0, has_terminal)
        at_terminal |= {pid} if tag == "keys" else set()
    found = python_victims(table, Observer("ours/node", 1000), trials_only=False)
    roles = spared(found, table, at_terminal)
    return [roles.get(process.pid, "stopped") for process in found if process.is_python]


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        (KERNEL, "notebook kernel"),
        ("python -m other_kernel --f=/run/jupyter/runtime/kernel-v31f.json", "notebook kernel"),
        ("python /env/bin/ipython kernel", "notebook kernel"),
        (LAB, "notebook server"),
        ("python -m jupyter notebook", "notebook server"),
        ("python /env/bin/jupyterhub-singleuser", "notebook server"),
        ("python /env/bin/marimo -q edit a.py", "notebook server"),
        ("python -m pylsp", "editor's server"),
        ("python /env/bin/jedi-language-server", "editor's server"),
        ("python /home/me/.cursor-server/extensions/black/lsp_server.py", "editor's server"),
        ("python /home/me/.pycharm_helpers/pydev/pydevconsole.py", "editor's server"),
        ("keys: python", "prompt"),
        ("keys: python -i train.py", "prompt"),
        ("keys: python /env/bin/ipython --pylab", "prompt"),
        ("keys: python -m IPython -i train.py", "prompt"),
        ("python /env/bin/tensorboard --logdir runs", "monitor"),
        ("python /env/bin/mlflow ui", "monitor"),
        ("tty: python", "stopped"),
        ("tty: python -", "stopped"),
        ("python -i train.py", "stopped"),
        ("keys: python train.py -i data", "stopped"),
        ("keys: python /env/bin/ipython train.py", "stopped"),
        ("python train.py --logger tensorboard --config kernel-rbf.json", "stopped"),
        ("python /home/me/notebook/train.py", "stopped"),
        ("python /home/me/.cursor/worktrees/net/a1b/train.py", "stopped"),
        ("python /home/me/.cursor/worktrees/net/a1b/.venv/bin/torchrun train.py", "stopped"),
        ("python /home/me/net/.vscode/train.py", "stopped"),
        ("python /home/me/.vscode/extensions/black/lsp_server.py", "editor's server"),
        ("python /env/bin/marimo export html a.py", "stopped"),
        ("python /env/bin/mlflow run .", "stopped"),
        ("renamed: my-experiment", "stopped"),
    ],
)
def test_a_program_by_itself(command, kind):
    assert fates(command) == [kind]


@pytest.mark.parametrize(
    "helper",
    [
        KERNEL,
        SPAWNED,
        "python -m joblib.externals.loky.backend.popen_loky_posix",
        "python /env/lib/site-packages/torch/_inductor/compile_worker/__main__.py",
        "renamed: ray::IDLE",
    ],
)
def test_a_kernel_keeps_its_helpers(helper):
    assert fates(LAB, KERNEL, helper) == ["notebook server", "notebook kernel", "helper"]


@pytest.mark.parametrize(
    "chain",
    [
        (LAB, "tty: /bin/bash -l", "keys: python train.py"),
        (LAB, "tty: /bin/bash -l", "tty: python -c 'import train'"),
        (CODE, "tty: -zsh", "tty: python -m pkg.server_train"),
        (CODE, "python train.py"),
        (KERNEL, "tty: python -c 'import train'"),
        (KERNEL, "python -m pkg.train"),
        (KERNEL, "uv run train.py", "python train.py"),
        (KERNEL, "python /env/bin/torchrun train.py"),
        (CODE, "tty: bash", f"tty: {DEBUGPY}/adapter/../../debugpy/launcher 5 -- train.py"),
        (CODE, f"{DEBUGPY} --connect 5 train.py"),
        ("python /home/me/.pycharm_helpers/pydev/pydevd.py --file train.py",),
    ],
)
def test_training_is_training_wherever_it_was_started(chain):
    *above, training, worker = fates(*chain, SPAWNED)
    assert (training, worker) == ("stopped", "stopped")
    assert "stopped" not in above


@pytest.mark.parametrize(
    "chain",
    [
        ("python /env/bin/papermill a.ipynb b.ipynb", BATCH),
        ("python run_all.py", f"{BATCH} --HistoryManager.hist_file=:memory:"),
        ("python train.py", "python -m tensorboard.main"),
    ],
)
def test_what_training_has_started_goes_with_it(chain):
    assert fates(*chain) == ["stopped", "stopped"]


def test_what_a_notebook_would_die_with_is_spared():
    assert fates("python /conda/bin/conda run", "bash /tmp/script", LAB)[0] == "starter"
    assert fates("python /env/bin/some-ide", KERNEL)[0] == "starter"


def test_a_trial_is_always_a_trial():
    marks = {OWNER: "ours/node", ATTEMPT_KEY: "s.t.1"}
    assert fates(LAB, KERNEL, KERNEL, marks=marks) == ["stopped"] * 3
