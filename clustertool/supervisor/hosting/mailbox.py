"""Requests from another login node, which shares the home folder and perhaps nothing else.

The agent's relay makes an empty `ID.reply`, and then `ID.request`. The reply file gets a `+` each
second, to show that somebody is at work, and then the supervisor's line.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import socket
import threading
import time
from pathlib import Path

from clustertool.supervisor.hosting.lease import this_boot
from clustertool.util.sockets import socket_address

IDLE_POLL_S, BUSY_POLL_S = 0.5, 0.02
BUSY_S = 10.0  # a command makes several requests
ABANDONED_S = 30.0  # a relay deletes its files within seconds of their last change


class Mailbox:
    def __init__(self, state: Path) -> None:
        """Earlier requests are dropped: whoever still wants one sends it again."""
        self._folder, self._socket = state / "mail", state / "socket"
        self._last_request = -math.inf
        self._unchanged_since: dict[tuple[Path, int], float] = {}
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (self._folder / "boot").write_text(this_boot())

    @property
    def poll_s(self) -> float:
        return BUSY_POLL_S if time.monotonic() - self._last_request < BUSY_S else IDLE_POLL_S

    def deliver(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # a login node may refuse a thread
            paths = [self._folder / name for name in os.listdir(self._folder)]
            for path in paths:
                if path.suffix == ".request":
                    line, self._last_request = path.read_bytes(), time.monotonic()
                    path.unlink()
                    reply = path.with_suffix(".reply")
                    threading.Thread(target=self._answer, args=(line, reply), daemon=True).start()
            self._delete_abandoned([path for path in paths if path.suffix in (".draft", ".reply")])

    def _delete_abandoned(self, paths: list[Path]) -> None:
        """What a relay that was killed has left may hold secrets."""
        now, states = time.monotonic(), [(path, path.stat().st_size) for path in paths]
        self._unchanged_since = {one: self._unchanged_since.get(one, now) for one in states}
        for (path, _), since in self._unchanged_since.items():
            if now - since >= ABANDONED_S:
                path.unlink()

    def _answer(self, line: bytes, reply: Path) -> None:
        parts = [b""]
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            with socket_address(self._socket) as address:
                connection.connect(address)
            connection.sendall(line)
            connection.settimeout(1)
            while not parts[-1].endswith(b"\n"):
                try:
                    parts.append(connection.recv(1 << 20))
                except TimeoutError:
                    _append(reply, b"+")
                    continue
                if not parts[-1]:
                    break
        with contextlib.suppress(OSError):
            _append(reply, b"".join(parts) if parts[-1].endswith(b"\n") else b"\n")


def _append(path: Path, data: bytes) -> None:
    """Closing is what makes NFS send it. The file is gone if nobody waits any more."""
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        file.write(data)
