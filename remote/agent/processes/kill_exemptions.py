"""What `kill-python` spares: work that is not training, and may hold unsaved state. No I/O."""

from __future__ import annotations

import os
import re
from typing import Collection

from .ownership import origin_of, program_of
from .table import Process, Table, lineage

KERNEL = "notebook kernel"
SERVER = "notebook server"
EDITOR = "editor's server"
PROMPT = "prompt"
MONITOR = "monitor"
HELPER = "helper"
STARTER = "starter"

# These match the program alone, so `train.py --logger tensorboard` is still training.
_KERNEL = re.compile(r"(^|/)(ipykernel(_launcher)?|spyder_kernels\.\w+|marimo\._ipc\.\w+)$")
_SERVER = re.compile(
    r"(^|/)(jupyter-(lab\w*|notebook|nbclassic|server|kernel\w*|(qt)?console)"
    r"|jupyter(lab|_server|_console|hub)([.-]\w+)?|notebook|nbclassic)$"
)
_EDITOR = re.compile(
    r"/\.(vscode|cursor|windsurf|vscodium|openvscode|positron|zed)([-_]server[\w-]*|/extensions)/"
    r"|/(JetBrains|\.pycharm_helpers|code-server|nvim/mason)/"
    r"|(^|/)(code-server|pyls|pylsp|(based)?pyright[\w.-]*|dmypy|mypy\.dmypy|blackd|ycmd|spyder"
    r"|idle3?|idlelib|[\w-]+[-_](lsp|language[-_]server|langserver))$"
)
_PROMPT = re.compile(r"(^|/)(pti?python3?|bpython|xonsh)$|^(asyncio|code)$")
_IPYTHON = re.compile(r"(^|/)(ipython3?|IPython)$")
_MONITOR = re.compile(
    r"(^|/)(tensorboard(\.main)?|nvitop|gpustat|glances|bpytop|optuna-dashboard|debugpy/adapter)$"
)
_SUBCOMMANDS = {
    "jupyter": (SERVER, ("lab", "notebook", "nbclassic", "server", "console", "kernel")),
    "marimo": (SERVER, ("edit", "new", "run", "tutorial")),
    "mlflow": (MONITOR, ("ui", "server")),
    "aim": (MONITOR, ("up", "server")),
}
# Whatever its language, a kernel is given a connection file.
_CONNECTION_FILE = re.compile(r"/runtime/kernel-[\w-]+\.json$")
# papermill, `nbconvert --execute` and all else that runs a notebook through nbclient say this.
_UNATTENDED = "--HistoryManager.hist_file=:memory:"
_RUNS_NOTEBOOKS = re.compile(r"(^|/)(papermill|nbconvert|jupyter-(nbconvert|execute|run))$")
# These lie among an editor's files, but what they run is the user's script.
_RUNS_SCRIPTS = re.compile(r"(^|/)(debugpy(/launcher|/__main__\.py)?|pydevd\.py|pydev_run\w+\.py)$")
_SHELL = re.compile(r"-?(ba|da|z|k|t?c|fi)?sh|tmux.*|screen|SCREEN|nu")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python[\d.]+/")
_HELPING_MODULE = re.compile(r"\..*(worker|server|service|daemon|tracker|popen|engine)|^wandb$")


def spared(candidates: list[Process], table: Table, at_terminal: Collection[int]) -> dict[int, str]:
    """What each spared one is, by pid. `at_terminal` are those whose input is a terminal."""
    ours = {p.pid for p in candidates if not origin_of(p, table).in_trial}
    kinds = {pid: kind for pid, p in table.items() if (kind := _kind(p, table, pid in at_terminal))}
    # A kernel ends with its parent, and a server may with `conda run`.
    for pid in [pid for pid in ours if kinds.get(pid, MONITOR) != MONITOR]:
        for above in lineage(table[pid], table):
            if above.pid in ours and above.is_python:
                kinds.setdefault(above.pid, STARTER)
    roles = {pid: _role(table[pid], table, kinds, ours) for pid in ours}
    return {pid: role for pid, role in roles.items() if role}


def _role(process: Process, table: Table, kinds: dict[int, str], ours: set[int]) -> str:
    """Empty for training and all that it has started. Each ancestor is judged, from the top."""
    role = serves = ""
    parent = None
    for member in reversed(list(lineage(process, table))):
        is_fork = parent is not None and member.argv == parent.argv
        if member.pid in kinds and not (serves and is_fork):
            role = serves = kinds[member.pid]
        elif parent and serves and (serves == MONITOR or is_fork or _helps(member, parent)):
            role = HELPER
        elif member.is_python and member.pid in ours:
            return ""
        else:  # a terminal's shell stays, but what is typed into it is judged by itself
            role, serves = role and HELPER, ""
        parent = member
    return role


def _kind(process: Process, table: Table, is_at_terminal: bool) -> str:
    program = program_of(process)
    words = process.argv[process.argv.index(program) + 1 :] if program in process.argv else ()
    if _RUNS_SCRIPTS.search(program):
        return ""
    is_kernel = _KERNEL.search(program) or any(map(_CONNECTION_FILE.search, words))
    if is_kernel or (_IPYTHON.search(program) and words[:1] == ("kernel",)):
        starters = map(program_of, lineage(process, table))
        return "" if _UNATTENDED in words or any(map(_RUNS_NOTEBOOKS.search, starters)) else KERNEL
    kind, subcommands = _SUBCOMMANDS.get(os.path.basename(program), ("", ()))
    if not set(subcommands).isdisjoint(words[:3]):
        return kind
    for kind, pattern in ((SERVER, _SERVER), (MONITOR, _MONITOR), (EDITOR, _EDITOR)):
        if pattern.search(program):
            return kind
    if process.is_python and "pynvim.start_host" in process.command:
        return EDITOR
    return PROMPT if process.is_python and is_at_terminal and _prompts(process, words) else ""


def _prompts(process: Process, words: tuple[str, ...]) -> bool:
    """`words` follow the program. With `-i`, a prompt follows the script, and has its state."""
    program = program_of(process)
    if _IPYTHON.search(program) or _PROMPT.search(program):
        scripts = (word for word in words if word.endswith((".py", ".ipy", ".ipynb", ".xsh")))
        return "-i" in words or not (any(scripts) or {"-c", "-m"} & set(words))
    options = process.argv[1 : len(process.argv) - len(words)]
    return program in ("", "-") or any(re.fullmatch("-[bBdEIOqsSu]*i[a-zA-Z]?", o) for o in options)


def _helps(process: Process, parent: Process) -> bool:
    """A library started it for its parent. The user's own `!python train.py` is no helper."""
    program = program_of(process)
    if process.has_terminal and not parent.has_terminal:
        return False
    if not process.is_python:
        return not _SHELL.fullmatch(os.path.basename(program))
    is_renamed = program == process.argv[0]
    is_a_librarys = _INSTALLED.search(program) and not _RUNS_SCRIPTS.search(program)
    is_module = "/" not in program and not program.endswith(".py")
    return bool(
        program == "-c"
        or is_renamed
        or is_a_librarys
        or (is_module and _HELPING_MODULE.search(program))
    )
