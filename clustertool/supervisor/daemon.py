"""A background process that no terminal owns: the supervisor, or the `local` SSH server.

It holds a lock for as long as it lives, so a stale process id is never trusted. It is stopped
by its command line, which needs no file.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from clustertool.errors import ClusterToolError
from clustertool.store.cluster_state import StateFolder
from clustertool.util.files import lock_file

if TYPE_CHECKING:
    import psutil

START_S = 60
STOP_S = 10
UNLOCK_S = 2


class StillRunningError(ClusterToolError):
    pass


class Daemon:
    def __init__(self, state: StateFolder, name: str, module: str) -> None:
        self._state = state
        self.name = name
        self._module = module
        self._pid_file = state.path / f"{name}.pid"
        self.log = state.path / f"{name}.log"

    def is_running(self, wait_s: float = 0) -> bool:
        """With `wait_s`, it is given that long to end."""
        try:
            with self._pid_file.open() as file:
                return not lock_file(file.fileno(), wait_s, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    def start(self, env: dict[str, str], check: Callable[[], None] = lambda: None) -> None:
        """Returns once it is ready; at once if it runs already. `check` may forbid it."""
        with self._state.locked(self.name):
            check()
            if self.is_running():
                self._check_is_here()
                return
            with self.log.open("ab") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", self._module, str(self._state.path), os.getcwd()],
                    cwd=Path(__file__).parents[2],  # so that it imports this very package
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
                    raise ClusterToolError(f"The {self.name} did not start. See {self.log}")

    def stop(self) -> None:
        """One that another command is starting just now is stopped too."""
        if self._state.path.exists():
            with self._state.locked(self.name):
                path = self._state.path.resolve()
                self._kill(lambda theirs: theirs.name == path.name and theirs.resolve() == path)
                if self.is_running(UNLOCK_S):
                    self._check_is_here()
                    raise StillRunningError(f"A {self.name} that is out of sight from here runs.")

    def kill(self) -> None:
        """Without a look at the state folder, which may be gone or hung."""
        self._kill(lambda theirs: theirs == self._state.path)

    def _is_named(self, module: str) -> bool:
        """By the module's last words, since each release may keep it in another package."""
        name = re.sub(r"[._]", "-", module)
        return name.startswith("clustertool-") and name.endswith(f"-{self.name}")

    def _kill(self, is_our_state: Callable[[Path], bool]) -> None:
        import psutil

        def is_it(process: psutil.Process) -> bool:
            with contextlib.suppress(psutil.Error):
                words = process.cmdline()[1:4]
                is_one = len(words) == 3 and words[0] == "-m" and self._is_named(words[1])
                return is_one and is_our_state(Path(words[2]))
            return False

        for number in (signal.SIGTERM, signal.SIGKILL):
            give_up = time.monotonic() + STOP_S
            while found := [process for process in own_processes() if is_it(process)]:
                if time.monotonic() > give_up:
                    break
                for process in found:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(number)
                        process.resume()  # a suspended process handles no signal
                time.sleep(0.02)
            else:
                return
        raise StillRunningError(f"The {self.name} (process {found[0].pid}) will not stop.")

    def become(self) -> None:
        """For the daemon itself to call first."""
        if os.fork():
            os._exit(0)  # a long-lived caller, such as a notebook, is left no child to reap
        os.chdir(sys.argv[2])  # where relative paths in the user's SSH configuration start
        descriptor = os.open(self._pid_file, os.O_RDWR | os.O_CREAT, 0o600)
        if not lock_file(descriptor, wait_s=2):
            sys.exit(f"another {self.name} is running")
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

    def _check_is_here(self) -> None:
        """A home folder can be shared between machines."""
        words = self._pid_file.read_text(errors="replace").split()
        if len(words) in (2, 3) and words[0].isdigit() and "".join(words[2:]) != boot_id():
            raise StillRunningError(
                f"This cluster's {self.name} runs on {words[1]}. Run fab there."
            )


def own_processes() -> Iterator[psutil.Process]:
    """This user's, less those in containers, where our paths mean other folders."""
    import psutil

    ours = _namespace_of(os.getpid())
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().real == os.getuid() and _namespace_of(pid) == ours:
                yield process


def _namespace_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return ""


def boot_id() -> str:
    """Unlike a laptop's host name, this does not change with the network."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
