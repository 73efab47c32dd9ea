"""Where a stalled program's Python threads stand."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time

from ..processes.table import Process

MAX_PROCESSES = 16
ANSWER_S = 1.0
SPY_S = 10


def dump_stacks(processes: list[Process], answers: str) -> str:
    """`answers` is the file that startup/sitecustomize.py has each Python write to."""
    dumps = []
    for process in [process for process in processes if process.is_python][:MAX_PROCESSES]:
        if text := _ask(process, answers) or _spy(process):
            dumps.append(f"pid {process.pid}: {process.command}\n{text}")
    return "\n".join(dumps)


def _ask(process: Process, answers: str) -> str:
    """SIGURG is ignored by default, so a Python that lacks our handler comes to no harm."""
    with contextlib.suppress(OSError), open(answers, "rb") as file:
        file.seek(0, os.SEEK_END)
        os.kill(process.pid, signal.SIGURG)
        text, deadline = b"", time.monotonic() + ANSWER_S
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = file.read()
            if text and not more:
                break
            text += more
        return text.decode(errors="replace")
    return ""


def _spy(process: Process) -> str:
    if shutil.which("py-spy"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["py-spy", "dump", "--nonblocking", "--pid", str(process.pid)]
            return subprocess.check_output(command, timeout=SPY_S, text=True, errors="replace")
    return ""
