"""A background process that no terminal owns: the supervisor, or the `local` SSH server.

It holds a lock for as long as it lives, so a stale process id is never trusted.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from clustertool.errors import ClusterToolError
from clustertool.state import StateFolder, take_lock

START_S = 60
STOP_S = 10


class Daemon:
    def __init__(self, state: StateFolder, name: str, module: str) -> None:
        self._state = state
        self._name = name
        self._module = module
        self._pid_file = state.path / f"{name}.pid"
        self.log = state.path / f"{name}.log"

    def is_running(self, wait_s: float = 0) -> bool:
        """With `wait_s`, it is given that long to end."""
        try:
            with self._pid_file.open() as file:
                return not take_lock(file.fileno(), wait_s, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def start(self, env: dict[str, str], check: Callable[[], None] = lambda: None) -> None:
        """Returns once it is ready; at once if it runs already. `check` may forbid it."""
        with self._state.locked(self._name):
            check()
            if self.is_running():
                self._pid()
                return
            with self.log.open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", self._module, str(self._state.path), os.getcwd()],
                    cwd=Path(__file__).parent.parent,  # so that it imports this very package
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
            with process:
                assert process.stdout
                answered = select.select([process.stdout], [], [], START_S)[0]
                if not answered or process.stdout.readline() != b"ready\n":
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
                    raise ClusterToolError(f"The {self._name} did not start. See {self.log}")

    def stop(self) -> None:
        """One that another command is starting just now is stopped too."""
        if self._state.path.exists():
            with self._state.locked(self._name):
                self._stop()

    def _stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self.is_running():
                return
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid(), number)
            if not self.is_running(STOP_S):
                return
        raise ClusterToolError(f"The {self._name} (process {self._pid()}) will not stop.")

    def become(self) -> None:
        """For the daemon itself to call first."""
        if os.fork():
            os._exit(0)  # a long-lived caller, such as a notebook, is left no child to reap
        os.chdir(sys.argv[2])  # where relative paths in the user's SSH configuration start
        descriptor = os.open(self._pid_file, os.O_RDWR | os.O_CREAT, 0o600)
        if not take_lock(descriptor, wait_s=2):
            sys.exit(f"another {self._name} is running")
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{os.getpid()} {socket.gethostname()} {boot_id()}\n".encode())
        self._inode = os.fstat(descriptor).st_ino

    def announce_ready(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(1, b"ready\n")
        os.dup2(2, 1)

    def is_orphaned(self) -> bool:
        """For the daemon itself: its state was deleted, so nothing could ever stop it."""
        try:
            return self._pid_file.stat().st_ino != self._inode
        except FileNotFoundError:
            return True

    def _pid(self) -> int:
        pid, machine, *boot = self._pid_file.read_text().split()
        if "".join(boot) != boot_id():  # a home folder can be shared between machines
            raise ClusterToolError(f"This cluster's {self._name} runs on {machine}. Run fab there.")
        return int(pid)


def boot_id() -> str:
    """Unlike a laptop's host name, this does not change with the network."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
