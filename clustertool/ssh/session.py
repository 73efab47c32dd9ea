"""A bash script on a host, on a raw channel, with the login's noise cut away.

Fabric's `Connection.run` is not used: it is quadratic in the output and polls in three threads.
"""

from __future__ import annotations

import contextlib
import io
import math
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from clustertool.errors import LoginError, NodeError, UnreachableError
from clustertool.ssh.link import Link
from clustertool.util.fanout import check_interrupt
from clustertool.util.progress import progress
from clustertool.util.trace import trace

# The same in sh, csh and fish. The script itself travels on standard input.
SHELL = "exec bash --noprofile --norc -s"
START_S = 60.0  # for the login shell's start-up files
_START_UP_HINT = "Check that no start-up file there reads input or execs another shell"
TICK_S = 0.5
CHUNK_BYTES = 1 << 18
KEPT_ERROR_BYTES = 2000


class DeadlineError(NodeError):
    pass


class MarkerFinder:
    """Finds a marker in a stream that arrives in pieces."""

    def __init__(self, marker: bytes) -> None:
        self.found = False
        self.after = b""
        self._marker = marker
        self._held = b""

    def before(self, data: bytes) -> bytes:
        """The part of `data` that is certainly before the marker."""
        if self.found:
            self.after += data
            return b""
        data, self._held = self._held + data, b""
        head, marker, self.after = data.partition(self._marker)
        self.found = bool(marker)
        start = head.rfind(self._marker[:1], -len(self._marker))
        if not marker and start >= 0 and self._marker.startswith(head[start:]):
            head, self._held = head[:start], head[start:]
        return head


def new_marker() -> tuple[bytes, str]:
    """The marker, and a `printf` format that prints it without being it."""
    token = secrets.token_hex(8)
    return b"\x1e" + token.encode(), rf"\036{token}"


class Session(io.RawIOBase):
    """Reads the script's standard output and writes to its standard input, like a file."""

    def __init__(
        self,
        link: Link,
        script: str,
        on_stderr: Callable[[bytes], None] | None = None,
        start_s: float = START_S,
        shown: str | None = None,
        shell: str = SHELL,
    ) -> None:
        """`shown` stands for the script in a trace, if that is long or may hold a secret."""
        self.heading = f"ssh {link.name}:"
        trace(self.heading, script if shown is None else shown)
        self.deadline = time.monotonic() + start_s
        self.patience_s = math.inf  # the longest wait for any one read or write
        self._errors = b""
        self._on_stderr = on_stderr
        self._channel = link.execute(shell)
        self._channel.settimeout(TICK_S)
        marker, printed = new_marker()
        self._draining = threading.Thread(target=self._drain_stderr, args=(marker,), daemon=True)
        self._draining.start()
        self._buffer = b""
        try:
            # In braces, so that bash has read all of it before the script reads its input.
            self.write(f"{{ printf '{printed}'; printf '{printed}' >&2\n{script}\nexit; }}\n")
            start = MarkerFinder(marker)
            while not start.found:
                chunk = self.receive()
                if not chunk:
                    raise self.failure(f"could not start bash. {_START_UP_HINT}. It said")
                start.before(chunk)
        except DeadlineError:
            self.close()
            raise UnreachableError(
                f"bash did not start in {start_s:g}s. {_START_UP_HINT}"
            ) from None
        except BaseException:
            self.close()
            raise
        self._buffer, self.deadline = start.after, math.inf

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def receive(self) -> bytes:
        """What has arrived; empty at the end."""
        data, self._buffer = self._buffer, b""
        if not data:
            data = self._patiently(lambda: self._channel.recv(CHUNK_BYTES)) or b""
            progress.moved(len(data))
        return data

    def readinto(self, target: Any) -> int:
        data = self.receive()
        size = min(len(target), len(data))
        target[:size], self._buffer = data[:size], data[size:]
        return size

    def readline(self, size: int | None = -1) -> bytes:
        parts = [self.receive()]
        while parts[-1] and b"\n" not in parts[-1]:
            parts.append(self.receive())
        line, newline, self._buffer = b"".join(parts).partition(b"\n")
        return line + newline

    def read_exactly(self, size: int) -> bytes:
        parts, missing = [], size
        while missing > 0:
            parts.append(self.receive())
            if not parts[-1]:
                raise self.failure("the output ended early")
            missing -= len(parts[-1])
        if missing:
            parts[-1], self._buffer = parts[-1][:missing], parts[-1][missing:]
        return b"".join(parts)

    def linger(self, seconds: float) -> Iterator[bytes]:
        """What else arrives on standard output, until both streams end or the time is up."""
        self.deadline = time.monotonic() + seconds
        with contextlib.suppress(DeadlineError):
            yield from iter(self.receive, b"")
            self._draining.join(seconds)

    def wake_every(self, seconds: float) -> None:
        """How soon a wait notices its deadline, or an interruption."""
        self._channel.settimeout(seconds)

    def write(self, data: Any) -> int:
        rest = memoryview(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
        size = len(rest)
        while rest:
            piece = bytes(rest[: 1 << 15])
            sent = self._patiently(lambda: self._channel.send(piece))  # noqa: B023
            if not sent:
                raise self.failure("the command stopped reading")
            rest = rest[sent:]
            progress.moved(sent)
        return size

    def interrupt(self, line: bytes) -> bool:
        """Write even though the deadline has passed or the user has pressed Ctrl-C."""
        with contextlib.suppress(OSError, EOFError):
            return self._channel.send(line) > 0
        return False

    def finish(self, doing: str) -> bytes:
        """End the input, and return the rest of the output if the script succeeds."""
        with contextlib.suppress(OSError, EOFError):
            self._channel.shutdown(socket.SHUT_WR)
        output = b"".join(iter(self.receive, b""))
        if self._exit_status() != 0:
            raise self.failure(f"could not {doing}")
        return output

    def failure(self, what: str) -> NodeError:
        """Why the output ended early."""
        status = self._exit_status()
        self._draining.join(TICK_S)
        said = self._errors.decode(errors="replace").strip()
        if status in (-1, 255):  # paramiko's and OpenSSH's words for a lost connection
            if status == 255 and "Permission denied" in said and "Session open refused" in said:
                return LoginError(
                    "its sshd allows no more sessions on your ControlMaster's connection "
                    "(MaxSessions), and refused a login of our own. Close your other sessions "
                    "there, or ask its administrator to raise MaxSessions"
                )
            if status == 255 and "Permission denied" in said:
                return LoginError(f"needs login: {said}")
            return UnreachableError("the connection was lost" + (f": {said}" if said else ""))
        return NodeError(f"{what}: {said or f'exit {status}'}")

    def close(self) -> None:
        if not self.closed and hasattr(self, "_channel"):
            with contextlib.suppress(OSError, EOFError):
                self._channel.close()
        super().close()

    def _exit_status(self) -> int:
        give_up = time.monotonic() + 5
        while not self._channel.exit_status_ready():
            if time.monotonic() > give_up:
                return -1
            time.sleep(0.002)
        return self._channel.recv_exit_status()

    def _patiently(self, operation: Callable[[], Any]) -> Any:
        give_up = time.monotonic() + self.patience_s
        while True:
            check_interrupt()
            if time.monotonic() > min(give_up, self.deadline):  # another thread may set it
                raise DeadlineError("it stopped answering; is its disk or network storage hung?")
            try:
                return operation()
            except TimeoutError:
                continue
            except (OSError, EOFError):
                return None

    def _drain_stderr(self, marker: bytes) -> None:
        """Both streams share one window: unread errors would stop the output too."""
        start = MarkerFinder(marker)
        while not self.closed:
            try:
                chunk = self._channel.recv_stderr(CHUNK_BYTES)
            except TimeoutError:
                continue
            except (OSError, EOFError):
                return
            if not chunk:
                return
            if not start.found:
                start.before(chunk)
                if start.found:
                    chunk, self._errors = start.after, b""
            self._errors = (self._errors + chunk)[-KEPT_ERROR_BYTES:]
            if start.found and self._on_stderr:
                self._on_stderr(chunk)


def as_socket(session: Session) -> socket.socket:
    """Carries both ways until either end closes, and then closes the session."""
    ours, theirs = socket.socketpair()
    session.patience_s = math.inf

    def carry(read: Callable[[], bytes], write: Callable[[bytes], object]) -> None:
        with contextlib.suppress(OSError, NodeError):
            while chunk := read():
                write(chunk)

    def inwards() -> None:
        carry(session.receive, ours.sendall)
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_WR)

    def outwards() -> None:
        with ours, session:
            carry(lambda: ours.recv(CHUNK_BYTES), session.write)

    for direction in (inwards, outwards):
        threading.Thread(target=direction, daemon=True).start()
    return theirs
