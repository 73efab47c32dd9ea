"""Carry a port on a host to a port on this machine's loopback."""

from __future__ import annotations

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator

from clustertool.errors import ClusterToolError, NodeError
from clustertool.ssh.link import ByteStream
from clustertool.ssh.peers import is_from_this_account


@contextlib.contextmanager
def forward(
    open_tunnel: Callable[[], ByteStream], local_port: int, on_error: Callable[[NodeError], None]
) -> Iterator[int]:
    """Yields the local port, which the system chooses if `local_port` is 0."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            if not is_from_this_account(self.request):
                on_error(NodeError("a connection from another account on this machine was refused"))
                return
            try:
                tunnel = open_tunnel()
            except NodeError as error:
                on_error(error)
                return
            with contextlib.closing(tunnel):
                threading.Thread(target=_pump, args=(self.request, tunnel), daemon=True).start()
                _pump(tunnel, self.request)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        request_queue_size = 64

    try:
        server = Server(("127.0.0.1", local_port), Handler)
    except OSError as error:
        raise ClusterToolError(
            f"Cannot listen on port {local_port}: {error.strerror}. Choose one with --local-port."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _pump(source: ByteStream, sink: ByteStream) -> None:
    with contextlib.suppress(OSError, EOFError):
        while data := source.recv(1 << 15):
            while data:
                sent = sink.send(data)
                if not sent:
                    return
                data = data[sent:]
        sink.shutdown(socket.SHUT_WR)
