"""`run-command` on a connection that is open already: one bash, and no login."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import selectors
import signal
import struct
import subprocess
import termios
import time
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..files import send_message
from ..scope import COMMAND

if TYPE_CHECKING:
    from ..protocol import RunCommand

CHUNK_BYTES = 1 << 18
KILL_AFTER_S = 2.0
SIGN_OF_LIFE_S = 0.5
LINGER_S = 1.0  # a `tee` may still be passing output on when the shell exits
_F_SETPIPE_SZ = 1031


class Commands:
    def __init__(self, selector: selectors.BaseSelector, private: set[int]) -> None:
        self._selector, self._private = selector, private
        self._open: dict[int, _Command] = {}
        self._left: list[subprocess.Popen[bytes]] = []  # still to be reaped
        self._kill_at: dict[int, float] = {}  # by process group

    def start(self, exec_id: int, request: RunCommand) -> None:
        try:
            # Not an argument, or a command such as `pkill -f train.py` would match itself.
            child = subprocess.Popen(
                ["bash", "--noprofile", "--norc", "-c", f'eval "${COMMAND}"'],
                env={**os.environ, **request["env"], COMMAND: request["script"]},
                cwd=Path.home(),
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            send_message(
                {"exec_id": exec_id, "event": "failed", "error": f"cannot start bash: {error}"}
            )
            return
        self._open[exec_id] = command = _Command(exec_id, child, request["window"])
        self._private.update(command.pipes)
        self._listen(command, True)

    def acknowledge(self, exec_id: int, size: int) -> None:
        if command := self._open.get(exec_id):
            command.unread -= size
            self._listen(command, command.unread < command.window)

    def stop(self, exec_id: int) -> None:
        if command := self._open.get(exec_id):
            _signal_group(command.child.pid, signal.SIGTERM)
            self._kill_at[command.child.pid] = time.monotonic() + KILL_AFTER_S

    def release(self, exec_id: int) -> None:
        """Nobody listens any more. What still runs goes on, and must not die of SIGPIPE."""
        if command := self._open.pop(exec_id, None):
            self._listen(command, False)
            self._left.append(command.child)
            for pipe in command.pipes:
                with contextlib.suppress(OSError):
                    self._left.append(_discard(pipe))
            self._private.difference_update(command.pipes)
            command.close()

    def release_all(self) -> None:
        for exec_id in list(self._open):
            self.release(exec_id)

    def poll(self) -> float | None:
        """Returns how soon it must be called again."""
        now = time.monotonic()
        for command in list(self._open.values()):
            if command.child.poll() is not None:
                self._linger(command, now)
            elif now - command.began > SIGN_OF_LIFE_S and not command.has_answered:
                command.has_answered = True
                send_message({"exec_id": command.exec_id, "event": "working"})
        for group in [group for group, kill_at in self._kill_at.items() if now >= kill_at]:
            del self._kill_at[group]
            _signal_group(group, signal.SIGKILL)
        self._left = [child for child in self._left if child.poll() is None]
        # The end of the output wakes us, unless a background job holds the pipes open.
        waits = [
            0.05 if command.pipes else min(0.05, (now - command.closed_at) / 2)
            for command in self._open.values()
        ]
        return min(waits + [0.1] * bool(self._kill_at) + [5.0] * bool(self._left), default=None)

    def _listen(self, command: _Command, is_wanted: bool) -> None:
        for pipe in command.pipes if is_wanted != command.is_read else ():
            if is_wanted:
                self._selector.register(
                    pipe, selectors.EVENT_READ, functools.partial(self._read, command, pipe)
                )
            else:
                self._selector.unregister(pipe)
        command.is_read = is_wanted

    def _read(self, command: _Command, pipe: int) -> None:
        if not (
            command.is_read and pipe in command.pipes
        ):  # it changed since the selector answered
            return
        if data := os.read(pipe, CHUNK_BYTES):
            command.send(pipe, data)
            self._listen(command, command.unread < command.window)
        else:
            self._selector.unregister(pipe)
            self._private.discard(pipe)
            del command.pipes[pipe]
            command.closed_at = time.monotonic()

    def _linger(self, command: _Command, now: float) -> None:
        if not command.pipes or (command.exited_at and now - command.exited_at > LINGER_S):
            self._finish(command)
        elif not command.exited_at:
            command.exited_at = now
            send_message({"exec_id": command.exec_id, "event": "exited"})

    def _finish(self, command: _Command) -> None:
        for pipe in command.pipes:  # only what is there now: a background job may write for ever
            (size,) = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
            if size:
                command.send(pipe, os.read(pipe, size))
        status = command.child.returncode
        send_message(
            {
                "exec_id": command.exec_id,
                "event": "done",
                "result": status if status >= 0 else 128 - status,
            }
        )
        self.release(command.exec_id)


class _Command:
    def __init__(self, exec_id: int, child: subprocess.Popen[bytes], window: int) -> None:
        assert child.stdout
        assert child.stderr
        self.exec_id, self.child, self.window = exec_id, child, window
        self._files = (child.stdout, child.stderr)
        # Those that have not ended.
        self.pipes: dict[int, Literal["stdout", "stderr"]] = {
            child.stdout.fileno(): "stdout",
            child.stderr.fileno(): "stderr",
        }
        self.began = self.closed_at = time.monotonic()
        self.exited_at = 0.0
        self.unread = 0
        self.is_read = self.has_answered = self._is_wide = False

    def send(self, pipe: int, data: bytes) -> None:
        if len(data) >= 1 << 15 and not self._is_wide:
            self._is_wide = True
            with contextlib.suppress(OSError):  # Linux alone has it
                fcntl.fcntl(pipe, _F_SETPIPE_SZ, CHUNK_BYTES)
        self.unread += len(data)
        self.has_answered = True
        send_message(
            {
                "exec_id": self.exec_id,
                "event": "output",
                "stream": self.pipes[pipe],
                "size": len(data),
            },
            data,
        )

    def close(self) -> None:
        self.pipes = {}
        for file in self._files:
            file.close()


def _discard(pipe: int) -> subprocess.Popen[bytes]:
    null = subprocess.DEVNULL
    env = {**os.environ, COMMAND: "cat"}
    return subprocess.Popen(
        ["cat"], stdin=pipe, stdout=null, stderr=null, env=env, start_new_session=True
    )


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)
