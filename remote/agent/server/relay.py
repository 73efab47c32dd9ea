"""Carry messages between `fab` and a supervisor on this node, whose socket is owner-only."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from typing import TYPE_CHECKING

from ..files import node_path
from ..scope import Scope

if TYPE_CHECKING:
    from ..protocol import Bridge, Relay


def relay(scope: Scope, request: Relay) -> None:
    """An empty line goes back if the supervisor does not answer."""
    for line in sys.stdin.buffer:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(node_path(request["path"])))
                connection.sendall(line)
                reply = connection.makefile("rb").readline()
        except OSError:
            reply = b""
        sys.stdout.buffer.write(reply if reply.endswith(b"\n") else b"\n")
        sys.stdout.buffer.flush()


def bridge(scope: Scope, request: Bridge) -> None:
    """Bytes both ways, until either side hangs up."""
    connection = socket.socket(socket.AF_UNIX)

    def inwards() -> None:
        with contextlib.suppress(OSError):
            while chunk := sys.stdin.buffer.read1():  # type: ignore[union-attr]
                connection.sendall(chunk)
        os._exit(0)

    with contextlib.suppress(OSError):
        connection.connect(str(node_path(request["path"])))
        threading.Thread(target=inwards, daemon=True).start()
        while chunk := connection.recv(1 << 18):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    os._exit(0)  # with no result, which would be taken for the supervisor's words
