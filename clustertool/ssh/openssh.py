"""Connections through the system's `ssh`.

For what paramiko cannot do: an open ControlMaster (and so a two-factor login), Kerberos,
host certificates and hardware keys.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import weakref
from collections.abc import Callable, Mapping

from clustertool.errors import LoginError, UnreachableError
from clustertool.ssh.logins import Credentials
from clustertool.ssh.penalties import EXPLANATION
from clustertool.ssh.settings import Settings
from clustertool.util.trace import trace

_REFUSALS = ("Permission denied", "Host key verification failed", "authentication failures")
_DROPPED = re.compile(
    r"exchange_identification|^Connection (closed|reset) by|banner exchange: .*(Broken pipe|reset)"
)


class ProcessChannel:
    """A local program's streams, as sockets, so that they have time-outs."""

    def __init__(
        self,
        argv: list[str],
        env: Mapping[str, str] | None = None,
        on_exit: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._on_exit = on_exit
        self._input, their_input = socket.socketpair()
        self._data, their_data = socket.socketpair()
        self._errors, their_errors = socket.socketpair()
        with their_input, their_data, their_errors:
            # In a session of its own it cannot reach the terminal, to prompt or to break it.
            self._process = subprocess.Popen(
                argv,
                stdin=their_input.fileno(),
                stdout=their_data.fileno(),
                stderr=their_errors.fileno(),
                env=env,
                start_new_session=True,
            )

    def settimeout(self, timeout: float | None) -> None:
        for stream in (self._input, self._data, self._errors):
            stream.settimeout(timeout)

    def recv(self, size: int) -> bytes:
        return self._data.recv(size)

    def recv_stderr(self, size: int) -> bytes:
        return self._errors.recv(size)

    def send(self, data: bytes) -> int:
        return self._input.send(data)

    def shutdown(self, how: int) -> None:
        if how != socket.SHUT_WR:
            self._data.shutdown(how)
        self._input.shutdown(how)

    def exit_status_ready(self) -> bool:
        return self._process.poll() is not None

    def recv_exit_status(self) -> int:
        status = self._process.wait()
        self._on_exit(status)
        return status

    def complaint(self) -> str:
        """What the program has written to standard error so far."""
        with contextlib.suppress(OSError):
            self._errors.setblocking(False)
            return " ".join(self._errors.recv(2000).decode(errors="replace").split())
        return ""

    def close(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._close_streams()

    def _close_streams(self) -> None:
        self._input.close()
        self._data.close()


class OpenSshLink:
    def __init__(
        self, settings: Settings, credentials: Credentials, connect_s: float, silence_s: float
    ) -> None:
        self.name = f"{settings.user}@{settings.target.host}"
        self.is_alive = True
        self._host = settings.target.host
        self._credentials = credentials
        self._connect_s = connect_s
        self._channels: weakref.WeakSet[ProcessChannel] = weakref.WeakSet()
        options = {
            "BatchMode": "yes",
            "ControlMaster": "no",
            "ClearAllForwardings": "yes",
            "RemoteCommand": "none",
            "StrictHostKeyChecking": "yes" if settings.strict else "accept-new",
            "ConnectTimeout": math.ceil(connect_s),
            "ServerAliveInterval": math.ceil(silence_s / 3),
            "ServerAliveCountMax": 3,
        }
        self._ssh = ["ssh", "-T", *settings.target.arguments()]
        self._ssh += [f"-o{name}={value}" for name, value in options.items()]

    def has_open_master(self) -> bool:
        return self._run("-O", "check", "--", self._host).returncode == 0

    def check(self) -> None:
        """Log in once, to tell a refusal from a host that is down."""
        done = self._run("--", self._host, "exit")
        if done.returncode == 255:
            complaint = " ".join(done.stderr.decode(errors="replace").replace("@@", "").split())
            if any(sign in complaint for sign in _REFUSALS):
                raise LoginError(f"needs login: {complaint[-400:]}")
            if _DROPPED.search(complaint):
                raise UnreachableError(f"{complaint[-400:]}. {EXPLANATION}")
            raise UnreachableError(complaint[-400:] or "ssh failed")

    def execute(self, command: str) -> ProcessChannel:
        return self._start("--", self._host, command)

    def tunnel(self, host: str, port: int) -> ProcessChannel:
        return self._start("-W", f"[{host}]:{port}", "--", self._host)

    def close(self) -> None:
        self.is_alive = False
        for channel in list(self._channels):
            channel.close()

    def _start(self, *arguments: str) -> ProcessChannel:
        trace("run", shlex.join([*self._ssh, *arguments]))
        argv, env = [*self._ssh, *arguments], environment(self._credentials)
        channel = ProcessChannel(argv, env, self._note_exit)
        self._channels.add(channel)
        return channel

    def _note_exit(self, status: int) -> None:
        """Each command is a login. After one has failed, the next waits for the pool's check."""
        if status == 255:
            self.is_alive = False

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        trace("run", shlex.join([*self._ssh, *arguments]))
        try:
            return subprocess.run(
                [*self._ssh, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=environment(self._credentials),
                start_new_session=True,
                timeout=3 * self._connect_s,
            )
        except subprocess.TimeoutExpired:
            raise UnreachableError(f"ssh had no answer in {3 * self._connect_s:g}s") from None


def environment(credentials: Credentials) -> dict[str, str]:
    return {**os.environ, "SSH_AUTH_SOCK": credentials.agent_socket}
