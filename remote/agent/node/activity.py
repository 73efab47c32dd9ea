"""What makes a node busy. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..gpus.model import GpuProcess
from ..gpus.usage import given_gpus
from ..processes.ownership import (
    Observer,
    callers,
    is_daemon,
    is_tool,
    is_visible,
    origin_of,
    program_of,
)
from ..processes.table import Process, Table, lineage

# These match the program alone, so `train.py --logger tensorboard` is still training.
_LAUNCHER = re.compile(r"(^|/)(torchrun|deepspeed|accelerate|debugpy)(/|$)")
_BACKGROUND = re.compile(
    r"/\.(vscode|cursor|windsurf|vscodium|zed)[-_]server|/JetBrains/|/\.pycharm_helpers/"
    r"|(^|/)(code-server|pylsp|jedi-language-server|pyright[\w-]*|ruff-lsp|tensorboard(\.main)?"
    r"|nvitop|gpustat|glances|bpytop|nvidia-smi|nvidia-persistenced|nvidia-cuda-mps-\w+"
    r"|nv-hostengine|dcgm-exporter|node_exporter|systemd[\w-]*|dockerd|containerd[\w-]*|snapd"
    r"|Xorg|gnome-shell|sshd[\w-]*(:.*)?)$"
)
# Parts of a desktop that also compute, and so are among a GPU's compute processes.
_DESKTOP = re.compile(
    r"(^|/)(Xorg|Xwayland|gnome-shell|gnome-remote-desktop-daemon|kwin_\w+|plasmashell|nautilus"
    r"|snapd-desktop-integration)( |$)| --type=gpu-process\b"
)
_INTERACTIVE = re.compile(r"(^|/)(ipykernel\w*|ipython3?|IPython|jupyter[\w.-]*|notebook|marimo)$")


class Rules(NamedTuple):
    ignore: list[str]
    busy: list[str]
    cpu_percent: float


class Occupant(NamedTuple):
    pid: int
    kind: str  # trial, other-trial, gpu, gpu-memory, python, pattern or cpu
    uid: int  # -1 for a GPU process that this node cannot see, such as one in a container
    command: str
    cpu_percent: float = 0.0
    gpus: tuple[int, ...] = ()
    attempt: str = ""


def cpu_use(before: Table, after: Table, seconds: float) -> dict[int, float]:
    """Percent of a core. Waiting for a core counts, or a crowded node would look idle."""
    pairs = ((before[pid], now) for pid, now in after.items() if pid in before)
    return {
        now.pid: 100 * max(now.cpu_s - then.cpu_s, now.runnable_s - then.runnable_s) / seconds
        for then, now in pairs
        if then.birth == now.birth
    }


def machine_use(before: list[int], after: list[int], cpu: dict[int, float], cores: int) -> float:
    """Percent of all cores. The kernel's ticks also count processes that came and went."""
    ticks = [now - before[kind] for kind, now in enumerate(after[: len(before)])]
    if sum(ticks) > 0:
        percent = 100 * (1 - sum(ticks[3:5]) / sum(ticks))  # idle, and waiting for a disk
    else:
        percent = sum(cpu.values()) / cores
    return round(min(100.0, max(0.0, percent)), 1)


def find_occupants(
    table: Table,
    cpu: dict[int, float],
    on_gpus: list[GpuProcess],
    observer: Observer,
    rules: Rules,
    live_attempts: set[str],
) -> list[Occupant]:
    """One occupant a job: a process is left out when an ancestor already stands for it."""
    gpus_of: dict[int, set[int]] = {}
    for user in on_gpus:
        gpus_of.setdefault(user.pid, set()).add(user.gpu)
    ourselves = callers(table, observer)
    found: dict[int, Occupant] = {}
    for process in table.values():
        gpus = gpus_of.get(process.pid, set())
        if not gpus and (process.pid in ourselves or not is_visible(process, table, observer)):
            continue
        origin = origin_of(process, table)
        ours = origin.owner == observer.owner
        percent = cpu.get(process.pid, 0.0)
        if is_tool(process) or (process.is_exiting and not gpus):  # maybe the agent's own fork
            continue
        if origin.in_trial and ours and (not origin.attempt or origin.attempt in live_attempts):
            kind, gpus = "trial", gpus | given_gpus(process)
        elif _matches(rules.ignore, process.command):
            continue
        elif origin.in_trial:
            # It may not have reached its GPU yet, but it has been given it.
            kind, gpus = "other-trial", gpus | given_gpus(process)
        elif gpus and _DESKTOP.search(process.command):
            continue
        elif gpus and "nvidia-cuda-mps" not in process.argv[0]:
            kind = "gpu"
        else:
            kind = _kind(process, percent, rules, resting=ours or _is_interactive(process))
        if kind:
            found[process.pid] = Occupant(
                process.pid,
                kind,
                process.uid,
                process.command,
                percent,
                tuple(sorted(gpus)),
                origin.attempt if kind == "trial" else "",
            )
    hidden = [
        Occupant(user.pid, "gpu", -1, user.name, gpus=(user.gpu,))
        for user in on_gpus
        if user.pid not in table and not _matches([*rules.ignore, _DESKTOP.pattern], user.name)
    ]
    return _fold_families(found, table) + hidden


def unlisted_occupants(uses: dict[int, str], rules: Rules) -> list[Occupant]:
    return [
        Occupant(0, "gpu-memory", -1, use, gpus=(gpu,))
        for gpu, use in uses.items()
        if use and not _matches(rules.ignore, use)
    ]


def _kind(process: Process, percent: float, rules: Rules, resting: bool) -> str:
    program = program_of(process)
    if _matches(rules.busy, process.command):
        return "pattern"
    if _LAUNCHER.search(program):
        return "python"
    if _BACKGROUND.search(program) or is_daemon(process):
        return ""
    if process.is_python and not resting:
        return "python"
    return "cpu" if percent >= rules.cpu_percent else ""


def _is_interactive(process: Process) -> bool:
    """A notebook or a prompt: it counts only while it computes."""
    program = program_of(process)
    at_prompt = not program and process.has_terminal
    # These helpers outlive the work that started them, in a notebook for instance.
    helper = "multiprocessing.resource_tracker" in process.command
    return at_prompt or helper or bool(_INTERACTIVE.search(program))


def _matches(patterns: list[str], text: str) -> bool:
    return any(re.search(pattern, text) for pattern in patterns)


def _fold_families(found: dict[int, Occupant], table: Table) -> list[Occupant]:
    heads: dict[int, Occupant] = {}
    for pid, occupant in sorted(found.items()):
        kin = [found[p.pid] for p in lineage(table[pid], table) if p.pid in found]
        head = [o for o in kin if (o.kind == "trial") == (occupant.kind == "trial")][-1]
        total = heads.get(head.pid, head._replace(cpu_percent=0.0))
        heads[head.pid] = total._replace(
            cpu_percent=total.cpu_percent + occupant.cpu_percent,
            gpus=tuple(sorted({*total.gpus, *occupant.gpus})),
        )
    return list(heads.values())
