"""The resident agent's detached processes, which outlive it and its connection."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import socket
import time
from typing import Any, Callable, TypedDict

SPARE_S = 2.0  # forking costs more than a short trial, so a runner waits this long for another


class Outcome(TypedDict, total=False):
    """What a child returned or raised. Empty if it was killed."""

    result: Any
    error: str


class Children:
    def __init__(self, selector: selectors.BaseSelector, run: Callable[[Any], bool]) -> None:
        """`run` does a runner's job, and says whether its process is fit for another."""
        self._selector, self._run = selector, run
        self._spares: list[tuple[socket.socket, float]] = []
        self.private: set[int] = set()  # descriptors beyond the selector's that no child may keep

    def fork(self, work: Callable[[], Any], done: Callable[[Outcome], None]) -> None:
        line = self._spawn(lambda line: line.sendall(_encoded(_outcome(work))))
        self._await(line, done, may_stay=False)

    def give(self, job: Any, done: Callable[[Outcome], None]) -> None:
        """To a runner that is spare, or else to a new one."""
        while self._spares:
            line, _ = self._spares.pop()
            try:
                line.sendall(_encoded(job))
            except OSError:  # it was killed
                line.close()
            else:
                self._await(line, done, may_stay=True)
                return
        self._await(self._spawn(lambda line: self._serve(line, job)), done, may_stay=True)

    def dismiss_spares(self) -> bool:
        """Those that have waited long enough. True if some are left."""
        while self._spares and time.monotonic() - self._spares[0][1] > SPARE_S:
            self._spares.pop(0)[0].close()
        return bool(self._spares)

    def _serve(self, line: socket.socket, job: Any) -> None:
        with line.makefile("rb") as jobs:
            while True:
                reply = _outcome(lambda: self._run(job))  # noqa: B023
                line.sendall(_encoded(reply))
                text = jobs.readline() if reply.get("result") else b""
                if not text.endswith(b"\n"):
                    return
                job = json.loads(text)

    def _await(self, line: socket.socket, done: Callable[[Outcome], None], may_stay: bool) -> None:
        received = bytearray()

        def read() -> None:
            chunk = b""
            with contextlib.suppress(OSError):
                chunk = line.recv(1 << 16)
            received.extend(chunk)
            if chunk and not chunk.endswith(b"\n"):
                return
            self._selector.unregister(line)
            reply: Outcome = json.loads(received) if chunk else {}
            if may_stay and reply.get("result"):
                self._spares.append((line, time.monotonic()))
            else:
                line.close()
            done(reply)

        self._selector.register(line, selectors.EVENT_READ, read)

    def _spawn(self, body: Callable[[socket.socket], None]) -> socket.socket:
        ours, theirs = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            try:
                self._detach(ours)
                body(theirs)
            finally:
                os._exit(0)
        theirs.close()
        os.waitpid(pid, 0)
        return ours

    def _detach(self, ours: socket.socket) -> None:
        os.setsid()
        if os.fork():
            os._exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        watched = {key.fd for key in self._selector.get_map().values()}
        spares = {line.fileno() for line, _ in self._spares}
        null = os.open(os.devnull, os.O_RDWR)
        # Not closed: their Python objects live on, and must never close a reused number.
        for descriptor in {ours.fileno(), *watched, *spares, *self.private, 0, 1, 2}:
            os.dup2(null, descriptor, inheritable=descriptor <= 2)


def _outcome(work: Callable[[], Any]) -> Outcome:
    try:
        return {"result": work()}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _encoded(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"
