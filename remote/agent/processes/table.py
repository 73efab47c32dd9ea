"""The process table, from /proc or, on a Mac's `local` nodes, from psutil."""

from __future__ import annotations

import contextlib
import functools
import os
import pwd
import re
from typing import Dict, Iterable, Iterator, NamedTuple, TypedDict

from ..files import read_bytes
from ..scope import MARKS

_PYTHON = re.compile(r"(python|pypy)[\d.]*[mtdw]?( \(deleted\))?", re.IGNORECASE)
_NAME_ALONE = re.compile(r"\[.{1,15}\]")
_KERNEL_THREAD = 0x00200000


class Process(NamedTuple):
    pid: int
    parent: int
    uid: int
    birth: str  # with the pid, it tells a process from a later one that reuses the number
    exe: str
    argv: tuple[str, ...]
    marks: dict[str, str]  # our variables in its environment; unreadable for other users
    cpu_s: float = 0.0
    runnable_s: float = 0.0  # its main thread's time on a core or waiting for one
    has_terminal: bool = False

    @property
    def is_python(self) -> bool:
        # The executable survives setproctitle, but only its owner may read it.
        return bool(_PYTHON.fullmatch(os.path.basename(self.exe or self.argv[0])))

    @property
    def is_exiting(self) -> bool:
        return not self.exe and len(self.argv) == 1 and bool(_NAME_ALONE.fullmatch(self.argv[0]))

    @property
    def command(self) -> str:
        return " ".join(self.argv).strip()


Table = Dict[int, Process]


def read_table() -> Table:
    """Every live user-space process; zombies and kernel threads are left out."""
    if has_proc():
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    else:
        import psutil

        pids = psutil.pids()
    return {process.pid: process for process in map(read_process, pids) if process}


def read_process(pid: int) -> Process | None:
    return from_proc(pid) if has_proc() else from_psutil(pid)


class Identity(TypedDict):
    pid: int
    birth: str


def identity(pid: int) -> Identity:
    process = read_process(pid)
    return {"pid": pid, "birth": process.birth if process else ""}


def is_alive(pid: int, birth: str) -> bool:
    process = read_process(pid)
    return process is not None and process.birth == birth


def send_signal(process: Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(process.pid, number)


def lineage(process: Process, table: Table) -> Iterator[Process]:
    """The process, then its ancestors."""
    seen = set()  # the table is not read in one instant, so it can hold a cycle
    current: Process | None = process
    while current and current.pid not in seen:
        seen.add(current.pid)
        yield current
        current = table.get(current.parent)


def with_descendants(pids: Iterable[int], table: Table) -> list[Process]:
    roots = set(pids)
    return [p for p in table.values() if any(a.pid in roots for a in lineage(p, table))]


@functools.lru_cache(maxsize=None)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@functools.lru_cache(maxsize=None)
def has_proc() -> bool:
    return os.path.exists("/proc/self/stat")


@functools.lru_cache(maxsize=None)
def boot_id() -> str:
    return _read("/proc/sys/kernel/random/boot_id").strip()


def _read(path: str) -> str:
    try:
        return read_bytes(path).decode(errors="replace")
    except OSError:
        return ""


def from_proc(pid: int) -> Process | None:
    folder = f"/proc/{pid}"
    head, _, rest = _read(f"{folder}/stat").rpartition(") ")
    fields = rest.split()
    if not fields or int(fields[6]) & _KERNEL_THREAD:
        return None
    # A leader that has exited shows as a zombie while its other threads still run.
    if fields[0] in "ZX" and int(fields[17]) <= 1:
        return None
    uid = re.search(r"^Uid:\s+(\d+)", _read(f"{folder}/status"), re.MULTILINE)
    if not uid:
        return None
    exe = ""
    with contextlib.suppress(OSError):
        exe = os.readlink(f"{folder}/exe")
    variables = (entry.partition("=") for entry in _read(f"{folder}/environ").split("\0"))
    command_line = _read(f"{folder}/cmdline").rstrip("\0")
    if not command_line:  # it is exiting, and nothing tells any more whose Python it was
        exe, command_line = "", f"[{head.partition('(')[2]}]"
    return Process(
        pid=pid,
        parent=int(fields[1]),
        uid=int(uid.group(1)),
        birth=f"{boot_id()}/{fields[19]}",
        exe=exe,
        argv=tuple(command_line.split("\0")),
        marks={name: value for name, _, value in variables if name in MARKS},
        cpu_s=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        runnable_s=sum(map(int, _read(f"{folder}/schedstat").split()[:2])) / 1e9,
        has_terminal=fields[4] != "0",
    )


def from_psutil(pid: int) -> Process | None:
    import psutil

    wanted = ["ppid", "uids", "create_time", "exe", "cmdline", "name", "environ", "status"]
    try:
        facts = psutil.Process(pid).as_dict([*wanted, "cpu_times", "terminal"])
    except psutil.Error:
        return None
    if facts["status"] == psutil.STATUS_ZOMBIE or not facts["uids"]:
        return None
    return Process(
        pid=pid,
        parent=facts["ppid"] or 0,
        uid=facts["uids"].real,
        birth=str(facts["create_time"]),
        exe=facts["exe"] or "",
        argv=tuple(facts["cmdline"] or [facts["name"] or ""]),
        marks={name: value for name, value in (facts["environ"] or {}).items() if name in MARKS},
        cpu_s=sum((facts["cpu_times"] or ())[:2]),
        has_terminal=bool(facts["terminal"]),
    )


def reads_a_terminal(process: Process) -> bool:
    """Unlike `python < train.py`. A Mac tells only whether it has one."""
    try:
        source = os.readlink(f"/proc/{process.pid}/fd/0")
    except OSError:
        return process.has_terminal
    return source.startswith(("/dev/pts/", "/dev/tty", "/dev/console"))


def open_for_writing(pid: int) -> list[str]:
    """From the kernel's tables, which answer even when the storage does not."""
    if not has_proc():
        import psutil

        with contextlib.suppress(psutil.Error):  # a Mac does not tell reading from writing
            return [file.path for file in psutil.Process(pid).open_files()]
        return []
    paths = []
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):
                if os.lstat(link).st_mode & 0o200:  # the link's mode is the descriptor's
                    paths.append(os.readlink(link))
    return paths
