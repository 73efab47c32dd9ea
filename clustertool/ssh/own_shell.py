"""A master's way to its own node: the user's shell, started as sshd would start it.

It needs no key, so it also works where sshd asks for a second factor.
"""

from __future__ import annotations

import contextlib
import shlex
import socket
import threading
import weakref

from msgspec import Struct

from clustertool.errors import NodeError, UnreachableError
from clustertool.ssh.link import ByteStream
from clustertool.ssh.openssh import ProcessChannel


class LoginEnvironment(Struct, frozen=True):
    """What a real login got, since systemd and cron give a supervisor something else."""

    variables: dict[str, str] = {}  # before the shell's start-up files, which are read each time
    umask: str = "022"
    limits: dict[str, str] = {}  # the soft ones, by their flag in bash's `ulimit`


class OwnShellLink:
    def __init__(self, login: LoginEnvironment) -> None:
        self.is_alive = True
        self._channels: weakref.WeakSet[ProcessChannel] = weakref.WeakSet()
        self._login = login
        self.name = f"{login.variables.get('USER', '')}@localhost"

    def execute(self, command: str) -> ProcessChannel:
        limits = [["ulimit", "-S", f"-{flag}", soft] for flag, soft in self._login.limits.items()]
        steps = [["cd"], ["umask", self._login.umask], *limits]
        prepare = "; ".join(map(shlex.join, steps))
        # bash reads ~/.bashrc for a remote command only if no other shell is above it.
        script = f'{{ {prepare}; }} 2>/dev/null; exec env -u SHLVL "$@"'
        shell = [self._login.variables.get("SHELL", "/bin/sh"), "-c", command]
        argv = ["bash", "--norc", "-c", script, "bash", *shell]
        try:
            channel = _ShellChannel(argv, self._login.variables)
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
