"""A line between two runners of one attempt: JSON messages, and now and then a file."""

from __future__ import annotations

import contextlib
import json
import math
import select
import socket
from typing import IO, Any, Iterable

CHUNK_BYTES = 1 << 20
LONGEST_MESSAGE_BYTES = 1 << 20
PROBE_S = 5
MOST_PROBES = 100


class Wire:
    def __init__(self, connection: socket.socket, patience_s: float) -> None:
        """It breaks when the other machine has not answered for `patience_s`."""
        self.is_open = True
        self._socket = connection
        self._unread = b""
        connection.settimeout(patience_s)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        every_s = min(3600, max(PROBE_S, math.ceil(patience_s / MOST_PROBES)))
        for name, value in (
            ("TCP_NODELAY", 1),
            ("TCP_KEEPIDLE", every_s),
            ("TCP_KEEPINTVL", every_s),
            ("TCP_KEEPCNT", min(MOST_PROBES, math.ceil(patience_s / every_s))),
            ("TCP_USER_TIMEOUT", min(2**31 - 1, int(1000 * patience_s))),
        ):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    @property
    def own_address(self) -> str:
        return str(self._socket.getsockname()[0])

    def fileno(self) -> int:
        return self._socket.fileno()

    def say(self, **message: Any) -> None:
        """A broken line shows when it is next listened to."""
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def hear(self, wait_s: float = 0) -> dict[str, Any] | None:
        """The next message, if one has come."""
        try:
            while b"\n" not in self._unread:
                if not (self.is_open and await_any([self], wait_s)):
                    return None
                self._unread += self._receive(1 << 16)
                if len(self._unread) > LONGEST_MESSAGE_BYTES:
                    raise ValueError
                wait_s = 0
            line, _, self._unread = self._unread.partition(b"\n")
            return dict(json.loads(line))
        except (OSError, ValueError, TypeError):
            self.close()
            return None

    def send_file(self, file: IO[bytes], size: int) -> None:
        if size and self._socket.sendfile(file, 0, size) != size:
            raise OSError(f"{file.name} shrank while it was sent")

    def receive_file(self, file: IO[bytes], size: int) -> None:
        while size:
            chunk, self._unread = self._unread[:size], self._unread[size:]
            size -= file.write(chunk or self._receive(min(size, CHUNK_BYTES)))

    def close(self) -> None:
        self.is_open, self._unread = False, b""
        self._socket.close()

    def _receive(self, most: int) -> bytes:
        if chunk := self._socket.recv(most):
            return chunk
        raise ConnectionError("the other node hung up")


def await_any(sources: Iterable[Any], wait_s: float) -> bool:
    """With poll, which has no limit on a descriptor's number."""
    poll = select.poll()
    for source in sources:
        if source.fileno() >= 0:
            poll.register(source, select.POLLIN)
    return bool(poll.poll(1000 * wait_s))
