"""Commands and inspections by way of the supervisor, whose connections are open already."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
from msgspec import Struct

from clustertool.errors import ClusterToolError
from clustertool.model.ssh_target import Target
from clustertool.nodes.protocol import (
    AgentRequest,
    ApplyPatch,
    CopySnapshot,
    InspectNode,
    RunCommand,
)
from clustertool.util.trace import follow_supervisor

STOP = b"stop\n"
STOP_WAIT_S = 3.0
_SIZE = struct.Struct("!I")

_Tag = Literal["run", "look", "patch", "copy"]
_TAGS: dict[type, _Tag] = {
    RunCommand: "run",
    InspectNode: "look",
    ApplyPatch: "patch",
    CopySnapshot: "copy",
}


class ExecRequest(Struct, tag="Errand"):
    """Supervisors of other releases take it too, and pass `arguments` on to their own agents."""

    request: _Tag  # the tag of an ExecStart
    arguments: dict[str, Any]  # its `call`
    targets: dict[str, Target]  # by node. One that the supervisor knows by another is unserved.
    env: dict[str, dict[str, str]] = {}  # by node, over that of a command
    parallel: int = 1
    answer_s: float = 0  # for an agent's first sign of life
    timeout_s: float | None = None


class ExecEvent(Struct, array_like=True):
    """A node's output, with bytes; and last how it ended, with the result or a message."""

    node: str
    kind: Literal["stdout", "stderr", "done", "failed", "lost", "timeout", "unserved"]
    value: Any = None


def exec_request(call: RunCommand | AgentRequest, targets: dict[str, Target]) -> ExecRequest:
    return ExecRequest(_TAGS[type(call)], msgspec.to_builtins(call), targets)


def encoded(event: ExecEvent) -> bytes:
    body = msgspec.msgpack.encode(event)
    return _SIZE.pack(len(body)) + body


def line_to(path: Path) -> socket.socket:
    """To a supervisor on this machine."""
    line = socket.socket(socket.AF_UNIX)
    try:
        line.settimeout(STOP_WAIT_S)
        line.connect(str(path))
    except OSError:
        line.close()
        raise
    return line


class ExecClient:
    """One request. With no supervisor, every node is unserved: none is started for it."""

    def __init__(
        self, connect: Callable[[], socket.socket], protocol: int, request: ExecRequest
    ) -> None:
        self._waiting = set(request.targets)
        self._connection: socket.socket | None = None
        self._replies: BinaryIO | None = None
        self._is_taken = False
        follow_supervisor(connect, protocol)
        with contextlib.suppress(OSError, ClusterToolError):
            self._connection = connect()
            self._connection.settimeout(STOP_WAIT_S)
            line = msgspec.json.encode({"protocol": protocol, "errand": request})
            self._connection.sendall(line + b"\n")
            self._replies = self._connection.makefile("rb")
            # It starts nothing before our word, so one that is stuck can safely be passed by.
            if self._replies.readline() == b"ready\n":
                self._connection.sendall(b"go\n")
                self._connection.settimeout(None)
                self._is_taken = True

    def events(self) -> Iterator[ExecEvent]:
        decoder = msgspec.msgpack.Decoder(ExecEvent)
        with contextlib.suppress(ConnectionError, TimeoutError, struct.error, msgspec.DecodeError):
            while self._waiting and self._is_taken and self._replies:
                (size,) = _SIZE.unpack(self._replies.read(_SIZE.size))
                event = decoder.decode(self._replies.read(size))
                if event.kind not in ("stdout", "stderr"):
                    self._waiting.discard(event.node)
                yield event
        while self._waiting:
            kind: Literal["lost", "unserved"] = "lost" if self._is_taken else "unserved"
            yield ExecEvent(
                self._waiting.pop(), kind, "the supervisor stopped, and the output with it"
            )

    def stop(self) -> None:
        """Stop the commands, and give them a moment to end. Closing alone lets them go on."""
        if not self._connection:
            return
        with contextlib.suppress(OSError):
            self._connection.sendall(STOP)
            self._connection.settimeout(STOP_WAIT_S)
            while self._is_taken and self._connection.recv(1 << 20):
                pass

    def close(self) -> None:
        if self._replies:
            self._replies.close()
        if self._connection:
            self._connection.close()
