"""What `--verbose` shows: logins, commands, requests and AWS calls, less the secrets.

It has two defences. Callers pass only what is fit to show, and `brief` drops the fields that may
hold a secret. Then every line is searched for the secrets that this process knows, and for text
that looks like one.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from clustertool.errors import ClusterToolError
from clustertool.util.masking import SECRET_NAME, brief, scrubbed

MAX_LINE_CHARACTERS = 1000
MAX_UNSENT_LINES = 10_000
PARTING_S = 2.0


class SecretHolder(Protocol):
    def secret_values(self) -> Iterable[str]: ...


_holders: weakref.WeakSet[SecretHolder] = weakref.WeakSet()
_sinks: list[Callable[[str], None]] = []
_followed: list[tuple[socket.socket, threading.Thread]] = []
_lock = threading.RLock()


def hide_secrets_of(holder: SecretHolder) -> None:
    """For as long as it lives, its secrets are in no line."""
    with _lock:
        _holders.add(holder)


def trace(heading: str, detail: object = "") -> None:
    """It costs nothing unless someone listens."""
    if not _sinks:
        return
    with _lock:
        secrets = [value for holder in _holders for value in holder.secret_values()]
    secrets += [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    if not isinstance(detail, str):
        detail = json.dumps(brief(detail, secrets), ensure_ascii=False)
    line = scrubbed(f"{heading} {detail}".strip(), secrets).replace("\n", "\\n")
    for sink in list(_sinks):
        sink(line[:MAX_LINE_CHARACTERS] + "…" * (len(line) > MAX_LINE_CHARACTERS))


@contextlib.contextmanager
def showing(sink: Callable[[str], None]) -> Iterator[None]:
    _sinks.append(sink)
    try:
        yield
    finally:
        while _followed:
            line, reader = _followed.pop()
            with line:
                with contextlib.suppress(OSError):
                    line.sendall(b"\n")  # the supervisor sends the rest, and hangs up
                reader.join(PARTING_S)
        _sinks.remove(sink)


def follow_supervisor(connect: Callable[[], socket.socket], protocol: int) -> None:
    """From now on, show what the supervisor does too. It is no error if none runs."""
    if not _sinks or any(reader.is_alive() for _, reader in _followed):
        return
    try:
        line = connect()
        line.settimeout(PARTING_S)
        line.sendall(json.dumps({"protocol": protocol, "trace": True}).encode() + b"\n")
        lines = line.makefile("r", encoding="utf-8", errors="replace", newline="\n")
        is_taken = lines.readline() == "ready\n"
        line.settimeout(None)
    except (OSError, ClusterToolError):
        return
    if not is_taken:
        line.close()
        return

    def read() -> None:
        with contextlib.suppress(OSError, ValueError), lines:
            for text in lines:
                trace("supervisor:", text)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    _followed.append((line, reader))


def send_to(follower: socket.socket) -> None:
    """In the supervisor, until the follower speaks or hangs up. A slow one only loses lines."""
    unsent: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def keep(line: str) -> None:
        if unsent.qsize() < MAX_UNSENT_LINES:
            unsent.put(line)

    def await_hang_up() -> None:
        with contextlib.suppress(OSError):
            follower.recv(1)
        unsent.put(None)

    unsent.put("ready")
    threading.Thread(target=await_hang_up, daemon=True).start()
    with showing(keep), contextlib.suppress(OSError):
        for line in iter(unsent.get, None):
            follower.sendall(f"{line}\n".encode(errors="replace"))
