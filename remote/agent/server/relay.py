"""Carry messages between `fab` and a supervisor on this node, whose socket is owner-only."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import node_path
from ..scope import Scope

if TYPE_CHECKING:
    from ..protocol import Bridge, Relay

SILENCE_S = 5.0  # whoever has taken a request shows that every second


def relay(scope: Scope, request: Relay) -> None:
    """An empty line goes back if the supervisor does not answer."""
    path = node_path(request["path"])
    for line in sys.stdin.buffer:
        try:
            reply = _by_mail(path, line) if _is_elsewhere(path) else _by_socket(path, line)
        except OSError:
            reply = b""
        sys.stdout.buffer.write(reply if reply.endswith(b"\n") else b"\n")
        sys.stdout.buffer.flush()


def bridge(scope: Scope, request: Bridge) -> None:
    """Bytes both ways, until either side hangs up. Not to another machine: `fab` then logs in."""
    connection, path = socket.socket(socket.AF_UNIX), node_path(request["path"])
    if _is_elsewhere(path):
        os._exit(0)

    def inwards() -> None:
        with contextlib.suppress(OSError):
            while chunk := sys.stdin.buffer.read1():  # type: ignore[union-attr]
                connection.sendall(chunk)
        os._exit(0)

    with contextlib.suppress(OSError):
        _connect(connection, path)
        threading.Thread(target=inwards, daemon=True).start()
        while chunk := connection.recv(1 << 18):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    os._exit(0)  # with no result, which would be taken for the supervisor's words


def _is_elsewhere(path: Path) -> bool:
    """Whether the supervisor with this socket last ran on another machine that has this home."""
    with contextlib.suppress(OSError):
        if "mail" in os.listdir(path.parent):  # an NFS client may remember that it was missing
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            here = f"{boot}/{os.readlink('/proc/self/ns/pid')}"
            return (path.parent / "mail/boot").read_text() != here
    return False


def _connect(connection: socket.socket, path: Path) -> None:
    """From its folder, since the whole path may be longer than an address can be."""
    os.chdir(path.parent)
    connection.connect(path.name)


def _by_socket(path: Path, line: bytes) -> bytes:
    with socket.socket(socket.AF_UNIX) as connection:
        _connect(connection, path)
        connection.sendall(line)
        return connection.makefile("rb").readline()


def _by_mail(path: Path, line: bytes) -> bytes:
    """The other end is clustertool/supervisor/hosting/mailbox.py."""
    folder, name = path.with_name("mail"), os.urandom(8).hex()
    draft, request, reply = (folder / f"{name}.{kind}" for kind in ("draft", "request", "reply"))
    try:
        reply.touch(0o600)  # by us, as NFS is slow to show a file that was once looked for
        draft.touch(0o600)
        draft.write_bytes(line)
        draft.rename(request)
        return _await_reply(reply)
    finally:
        for file in (draft, request, reply):
            with contextlib.suppress(OSError):
                file.unlink()


def _await_reply(path: Path) -> bytes:
    size, grew_at = 0, time.monotonic()
    while time.monotonic() - grew_at < SILENCE_S:
        time.sleep(0.02 if size == 0 else 0.1)
        data = path.read_bytes()
        if data.endswith(b"\n") and b"\0" not in data:  # NFS may write its pages in any order
            return data.lstrip(b"+")
        if len(data) > size:
            size, grew_at = len(data), time.monotonic()
    return b""
