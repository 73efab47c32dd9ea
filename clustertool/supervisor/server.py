"""The supervisor's owner-only socket: a JSON line in, and one back, or an exec request's events."""

from __future__ import annotations

import contextlib
import logging
import os
import socketserver
import threading
from collections.abc import Callable
from pathlib import Path
from socket import socket as Socket
from typing import TypeVar

import msgspec

from clustertool.errors import ClusterToolError
from clustertool.nodes.exec import ExecRequest
from clustertool.supervisor.hosting.lease import end_with_lease
from clustertool.supervisor.protocol import Reply, refusal
from clustertool.supervisor.versions import fingerprint, mismatch
from clustertool.util.sockets import socket_address
from clustertool.util.trace import send_to

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    protocol: int
    fingerprint: str = ""
    exec: ExecRequest | None = msgspec.field(default=None, name="errand")
    trace: bool = False


def set_up_process() -> None:
    end_with_lease()
    os.umask(0o077)
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.WARNING)
    logging.getLogger("paramiko").propagate = False


def listen(
    socket: Path,
    kind: type[T],
    answer: Callable[[T], Reply],
    dispatch: Callable[[ExecRequest, Socket], None],
) -> None:
    """In threads of its own, for as long as the process lives."""
    own = fingerprint()  # now, since an upgrade will change the files

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            line = self.rfile.readline()
            if not line.endswith(b"\n"):
                return
            head = msgspec.json.decode(line, type=_Versioned)
            if error := mismatch(head.protocol, head.fingerprint, own):
                reply = refusal(error)
            elif head.trace:
                send_to(self.connection)
                return
            elif head.exec:
                dispatch(head.exec, self.connection)
                return
            else:
                reply = answer(msgspec.json.decode(line, type=kind))
            if reply.error and not reply.code:  # or `fab` would take us for the first release
                reply = refusal(ClusterToolError(reply.error))
            with contextlib.suppress(ConnectionError):
                self.wfile.write(msgspec.json.encode(reply) + b"\n")

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 128

    socket.unlink(missing_ok=True)
    with socket_address(socket) as address:
        threading.Thread(target=Server(address, Handler).serve_forever, daemon=True).start()
