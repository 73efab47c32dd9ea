"""Whose a process is, and so which ones we may signal. No I/O."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..scope import ATTEMPT_KEY, COMMAND, ENGINE, NODE_TOKEN, OWNER, PART
from .table import Process, Table, lineage, with_descendants

_AGENT = re.compile(r"/\.clustertool/agent-[0-9a-f]+$")
_TOOL_PROGRAM = re.compile(r"(^|/)(fab|clustertool)$|^(fabric|clustertool\.[\w.]+)$")
_DAEMON = re.compile(
    r"^(/usr)?/(s?bin|lib\w*|share)/|^/(snap|opt/(aws|amazon|google|nvidia))/"
    r"|(^|/)(supervisord|salt-minion|waagent|WALinuxAgent[^/]*|cloud-init|fail2ban-server"
    r"|networkd-dispatcher|unattended-upgrade[\w-]*|firewalld|tuned|denyhosts)$"
)
_FIRST_HUMAN_UID = 1000
_NOBODY = 65534


class Observer(NamedTuple):
    """The node that is looking."""

    owner: str
    uid: int
    token: str = ""
    callers: tuple[tuple[int, str], ...] = ()  # controllers' pids and births; maybe on this node


class ProcessOrigin(NamedTuple):
    owner: str = ""  # the cluster and node that started it, if clustertool did
    in_trial: bool = False
    attempt: str = ""  # unknown if it cleared its environment and was orphaned


def program_of(process: Process) -> str:
    """The script or module that a Python runs, else the executable. Empty at a prompt."""
    if not process.is_python:
        return process.argv[0]
    words = iter(process.argv[1:])
    for word in words:
        if word in ("-W", "-X"):
            next(words, None)
        elif word == "-" or not word.startswith("-"):
            return word
        elif not word.startswith("--"):
            module = re.fullmatch(r"-[bBdEiIOPqsSuv]*m(.*)", word)
            if module:
                return module.group(1) or next(words, "")
            if re.match(r"-[bBdEiIOPqsSuv]*c", word):
                return "-c"
    # A program that rewrote its title has no arguments either, but is not at a prompt.
    return "" if process._replace(exe="").is_python else process.argv[0]


def is_agent(process: Process) -> bool:
    return process.is_python and len(process.argv) > 4 and bool(_AGENT.search(process.argv[-4]))


def is_tool(process: Process) -> bool:
    """`fab`, a supervisor, a local server or an agent or its starter, of any cluster."""
    if not process.is_python:
        return False
    is_starter = " ".join(process.argv[1:4]).startswith("-IS -c # clustertool\n")
    return is_starter or is_agent(process) or bool(_TOOL_PROGRAM.search(program_of(process)))


def is_daemon(process: Process) -> bool:
    system_account = process.uid < _FIRST_HUMAN_UID or process.uid == _NOBODY
    return system_account and process.is_python and bool(_DAEMON.search(program_of(process)))


def origin_of(process: Process, table: Table) -> ProcessOrigin:
    for member in lineage(process, table):
        if OWNER in member.marks:
            attempt = member.marks.get(ATTEMPT_KEY, "")
            return ProcessOrigin(member.marks[OWNER], bool(attempt), attempt)
        if COMMAND in member.marks and not is_agent(member):
            break
        if is_agent(member):
            mode, cluster, node = member.argv[-3:]
            probing = os.path.basename(process.argv[0]) == "nvidia-smi"
            in_trial = mode == "serve" and not probing and not is_agent(process)
            return ProcessOrigin(f"{cluster}/{node}", in_trial)
    return ProcessOrigin()


def is_visible(process: Process, table: Table, observer: Observer) -> bool:
    """A `local` node shares the user's machine, and sees only what carries its token."""
    if not observer.token:
        return True
    tokens = (p.marks[NODE_TOKEN] for p in lineage(process, table) if NODE_TOKEN in p.marks)
    return next(tokens, "") == observer.token


def callers(table: Table, observer: Observer) -> set[int]:
    """The programs that drive us and their ancestors, such as a notebook and its server."""
    here = [table[p] for p, birth in observer.callers if p in table and table[p].birth == birth]
    return {process.pid for caller in here for process in lineage(caller, table)}


def may_signal(table: Table, observer: Observer) -> list[Process]:
    """The login user's processes, less clustertool itself and other clusters' and nodes' work."""
    spared = callers(table, observer)
    return [
        process
        for process in table.values()
        if process.uid == observer.uid
        and process.pid not in spared
        and is_visible(process, table, observer)
        and not is_tool(process)
        and not _is_helper_of_tool(process, table)
        and origin_of(process, table).owner in ("", observer.owner)
    ]


def python_victims(table: Table, observer: Observer, trials_only: bool) -> list[Process]:
    allowed = may_signal(table, observer)
    roots = [
        process.pid
        for process in allowed
        if origin_of(process, table).in_trial
        or (not trials_only and process.is_python and not is_daemon(process))
    ]
    family = {process.pid for process in with_descendants(roots, table)}
    return [process for process in allowed if process.pid in family]


def cluster_victims(table: Table, observer: Observer) -> list[Process]:
    """What clustertool started for this node. On a `local` node, that is everything."""
    return [
        process
        for process in may_signal(table, observer)
        if observer.token or origin_of(process, table).owner == observer.owner
    ]


def worker_processes(processes: list[Process]) -> set[int]:
    """Those of them that work for another: a Python's worker processes, and `tee`."""
    by_pid = {process.pid: process for process in processes}
    has_python = any(process.is_python for process in processes)

    def serves(process: Process) -> bool:
        parent = by_pid.get(process.parent)
        if parent and parent.is_python and process.is_python:
            return process.argv == parent.argv or "from multiprocessing" in process.command
        return has_python and os.path.basename(process.argv[0]) == "tee"

    return {process.pid for process in processes if serves(process)}


def is_engine(process: Process, table: Table) -> bool:
    """It belongs to torchrun or Ray, not to the user's program."""
    parts = (member.marks[PART] for member in lineage(process, table) if PART in member.marks)
    return next(parts, "") == ENGINE


def _is_helper_of_tool(process: Process, table: Table) -> bool:
    """A `fab`'s or a supervisor's own `ssh` or ProxyCommand."""
    for member in lineage(process, table):
        if member.marks.keys() & {OWNER, NODE_TOKEN} or is_agent(member):
            return False
        if is_tool(member):
            return True
    return False
