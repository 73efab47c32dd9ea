"""The supervisor's process: listen on the socket, and run the loop.

It can be killed at any instant, so it needs no orderly exit.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socketserver
import sys
import threading
from pathlib import Path

import msgspec

from clustertool.state import StateFolder
from clustertool.supervisor.client import supervisor_daemon
from clustertool.supervisor.loop import Supervisor
from clustertool.supervisor.requests import PROTOCOL, Envelope, Reply


class _Versioned(msgspec.Struct):
    protocol: int


def main(state: StateFolder) -> None:
    daemon = supervisor_daemon(state)
    daemon.become()
    os.umask(0o077)
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.WARNING)
    logging.getLogger("paramiko").propagate = False
    supervisor = Supervisor(state)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            line = self.rfile.readline()
            if not line.endswith(b"\n"):
                return
            if msgspec.json.decode(line, type=_Versioned).protocol != PROTOCOL:
                pid = os.getpid()
                reply = Reply(error=f"The supervisor is of another version. End it: kill {pid}")
            else:
                reply = supervisor.handle(msgspec.json.decode(line, type=Envelope))
            with contextlib.suppress(ConnectionError):
                self.wfile.write(msgspec.json.encode(reply) + b"\n")

    class Server(socketserver.ThreadingUnixStreamServer):
        daemon_threads = True
        request_queue_size = 128

    state.socket.unlink(missing_ok=True)
    server = Server(str(state.socket), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    daemon.announce_ready()
    supervisor.run(should_end=daemon.is_orphaned)


if __name__ == "__main__":
    main(StateFolder(Path(sys.argv[1])))
