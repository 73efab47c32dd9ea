"""A master's way to its own node: the user's shell, started as sshd would start it.

It needs no key, so it also works where sshd asks for a second factor.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import weakref

import msgspec
from msgspec import Struct

from clustertool.errors import NodeError, UnreachableError
from clustertool.ssh.link import ByteStream
from clustertool.ssh.openssh import ProcessChannel

# A signal that is ignored, as under nohup, would stay so in every trial.
_BECOME_LOGIN = """\
# clustertool
import contextlib, json, os, resource, signal, sys
login = json.loads(os.environ["CLUSTERTOOL_LOGIN"])
for number in signal.valid_signals():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
for name, soft in login["limits"].items():
    kind = getattr(resource, "RLIMIT_" + name)
    hard = resource.getrlimit(kind)[1]
    is_too_high = soft is None or soft > hard != resource.RLIM_INFINITY
    with contextlib.suppress(ValueError):
        resource.setrlimit(kind, (hard if is_too_high else soft, hard))
os.umask(login["umask"])
os.chdir(login["variables"]["HOME"])
shell = login["variables"].get("SHELL", "/bin/sh")
os.execve(shell, [os.path.basename(shell), "-c", sys.argv[1]], login["variables"])"""


class LoginEnvironment(Struct, frozen=True):
    """What a real login got, since systemd and cron give a supervisor something else."""

    variables: dict[str, str] = {}  # before the shell's start-up files, which are read each time
    umask: int = 0o022
    limits: dict[str, int | None] = {}  # the soft ones, such as NOFILE; None is unlimited


class OwnShellLink:
    def __init__(self, login: LoginEnvironment) -> None:
        self.is_alive = True
        self._channels: weakref.WeakSet[ProcessChannel] = weakref.WeakSet()
        self._login = login
        self.name = f"{login.variables.get('USER', '')}@localhost"

    def execute(self, command: str) -> ProcessChannel:
        argv = [sys.executable, "-IS", "-c", _BECOME_LOGIN, command]
        login = msgspec.json.encode(self._login).decode()  # not an argument, which all can read
        try:
            channel = _ShellChannel(argv, {**os.environ, "CLUSTERTOOL_LOGIN": login})
        except OSError as error:
            raise UnreachableError(f"could not start a shell: {error}") from None
        self._channels.add(channel)
        return channel

    def tunnel(self, host: str, port: int) -> ByteStream:
        raise NodeError("the master needs no tunnel to itself")

    def close(self) -> None:
        self.is_alive = False
        for channel in list(self._channels):
            channel.close()


class _ShellChannel(ProcessChannel):
    def close(self) -> None:
        """As with sshd, the command finds its streams closed, and gets no signal."""
        with contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        self._close_streams()
        threading.Thread(target=self._process.wait, daemon=True).start()
