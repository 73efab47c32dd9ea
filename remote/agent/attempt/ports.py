"""A port for a trial's processes to meet on, which no other trial on the machine is given."""

from __future__ import annotations

import contextlib
import os
import socket

from .. import AgentError

PORTS = range(20_000, 29_000)  # below PyTorch's defaults, and those of outgoing connections


def reserve_port() -> socket.socket:
    """A UDP socket, which holds the number until it is closed, and leaves the TCP port free."""
    for _ in range(100):
        port = PORTS[int.from_bytes(os.urandom(4), "big") % len(PORTS)]
        holder = socket.socket(type=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError), socket.socket() as probe:
            holder.bind(("127.0.0.1", port))
            probe.bind(("", port))
            return holder
        holder.close()
    raise AgentError(f"no port from {PORTS[0]} to {PORTS[-1]} is free")
