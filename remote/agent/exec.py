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

from .files import send_message
from .scope import COMMAND

CHUNK_BYTES = 1 << 18
KILL_AFTER_S = 2.0
SIGN_OF_LIFE_S = 0.5
LINGER_S = 1.0  # a `tee` may still be passing output on when the shell exits
_F_SETPIPE_SZ = 1031


class Errands:
    def __init__(self, selector: selectors.BaseSelector, private: set[int]) -> None:
        self._selector, self._private = selector, private
        self._open: dict[int, _Errand] = {}
        self._left: list[subprocess.Popen[bytes]] = []  # still to be reaped
        self._doomed: dict[int, float] = {}  # process groups, and when each gets KILL

    def start(self, errand: int, script: str, env: dict[str, str], window: int) -> None:
        """At most `window` bytes of output go ahead of their reader."""
        try:
            # Not an argument, or a command such as `pkill -f train.py` would match itself.
            child = subprocess.Popen(
                ["bash", "--noprofile", "--norc", "-c", f'eval "${COMMAND}"'],
                env={**os.environ, **env, COMMAND: script},
                cwd=Path.home(),
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            send_message(
                {"errand": errand, "event": "done", "error": f"cannot start bash: {error}"}
            )
            return
        self._open[errand] = job = _Errand(errand, child, window)
        self._private.update(job.pipes)
        self._listen(job, True)

    def acknowledge(self, errand: int, size: int) -> None:
        if job := self._open.get(errand):
            job.unread -= size
            self._listen(job, job.unread < job.window)

    def stop(self, errand: int) -> None:
        if job := self._open.get(errand):
            _signal_group(job.child.pid, signal.SIGTERM)
            self._doomed[job.child.pid] = time.monotonic() + KILL_AFTER_S

    def release(self, errand: int) -> None:
        """Nobody listens any more. What still runs goes on, and must not die of SIGPIPE."""
        if job := self._open.pop(errand, None):
            self._listen(job, False)
            self._left.append(job.child)
            for pipe in job.pipes:
                with contextlib.suppress(OSError):
                    self._left.append(_discard(pipe))
            self._private.difference_update(job.pipes)
            job.close()

    def release_all(self) -> None:
        for errand in list(self._open):
            self.release(errand)

    def tend(self) -> float | None:
        """Returns how soon it must be called again."""
        now = time.monotonic()
        for job in list(self._open.values()):
            if job.child.poll() is not None:
                self._linger(job, now)
            elif now - job.began > SIGN_OF_LIFE_S and not job.has_spoken:
                job.has_spoken = True
                send_message({"errand": job.number, "event": "working"})
        for group in [group for group, kill_at in self._doomed.items() if now >= kill_at]:
            del self._doomed[group]
            _signal_group(group, signal.SIGKILL)
        self._left = [child for child in self._left if child.poll() is None]
        # The end of the output wakes us, unless a background job holds the pipes open.
        waits = [
            0.05 if job.pipes else min(0.05, (now - job.closed_at) / 2)
            for job in self._open.values()
        ]
        return min(waits + [0.1] * bool(self._doomed) + [5.0] * bool(self._left), default=None)

    def _listen(self, job: _Errand, is_wanted: bool) -> None:
        for pipe in job.pipes if is_wanted != job.is_heard else ():
            if is_wanted:
                self._selector.register(
                    pipe, selectors.EVENT_READ, functools.partial(self._read, job, pipe)
                )
            else:
                self._selector.unregister(pipe)
        job.is_heard = is_wanted

    def _read(self, job: _Errand, pipe: int) -> None:
        if not (job.is_heard and pipe in job.pipes):  # it changed since the selector answered
            return
        if data := os.read(pipe, CHUNK_BYTES):
            job.send(pipe, data)
            self._listen(job, job.unread < job.window)
        else:
            self._selector.unregister(pipe)
            self._private.discard(pipe)
            del job.pipes[pipe]
            job.closed_at = time.monotonic()

    def _linger(self, job: _Errand, now: float) -> None:
        if not job.pipes or (job.exited_at and now - job.exited_at > LINGER_S):
            self._finish(job)
        elif not job.exited_at:
            job.exited_at = now
            send_message({"errand": job.number, "event": "exited"})

    def _finish(self, job: _Errand) -> None:
        for pipe in job.pipes:  # only what is there now: a background job may write for ever
            (size,) = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
            if size:
                job.send(pipe, os.read(pipe, size))
        status = job.child.returncode
        send_message(
            {
                "errand": job.number,
                "event": "done",
                "result": status if status >= 0 else 128 - status,
            }
        )
        self.release(job.number)


class _Errand:
    def __init__(self, number: int, child: subprocess.Popen[bytes], window: int) -> None:
        assert child.stdout
        assert child.stderr
        self.number, self.child, self.window = number, child, window
        self._files = (child.stdout, child.stderr)
        self.pipes = {child.stdout.fileno(): "stdout", child.stderr.fileno(): "stderr"}  # not ended
        self.began = self.closed_at = time.monotonic()
        self.exited_at = 0.0
        self.unread = 0
        self.is_heard = self.has_spoken = self._is_wide = False

    def send(self, pipe: int, data: bytes) -> None:
        if len(data) >= 1 << 15 and not self._is_wide:
            self._is_wide = True
            with contextlib.suppress(OSError):  # Linux alone has it
                fcntl.fcntl(pipe, _F_SETPIPE_SZ, CHUNK_BYTES)
        self.unread += len(data)
        self.has_spoken = True
        send_message({"errand": self.number, "event": self.pipes[pipe], "size": len(data)}, data)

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
