"""Hand an exec request to the nodes' sessions, and pass their output back, without the loop."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import queue
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

from clustertool.nodes.exec import STOP, ExecEvent, ExecRequest, encoded
from clustertool.nodes.protocol import (
    ExecAcknowledge,
    ExecCommand,
    ExecDone,
    ExecExited,
    ExecFailed,
    ExecOutput,
    ExecReport,
    ExecStart,
    ExecStop,
)
from clustertool.ssh.commands import STOP_WAIT_S
from clustertool.supervisor.node_session import NodeSession

ACKNOWLEDGED_BYTES = 1 << 18
POLL_S = 0.1
_BATCH_BYTES = 1 << 16
_STREAMS = ("stdout", "stderr")

_FromNode = tuple[str, ExecReport | None, bytes]

_ids = itertools.count()


@dataclass
class _Job:
    session: NodeSession
    answer_by: float
    stop_at: float
    give_up_at: float = math.inf
    has_timed_out: bool = False


def dispatch(
    request: ExecRequest, sessions: Mapping[str, NodeSession], client: socket.socket
) -> None:
    with contextlib.suppress(OSError):
        client.sendall(b"ready\n")
        if client.recv(3, socket.MSG_WAITALL) == b"go\n":
            _Dispatch(request, sessions, client).run()


class _Dispatch:
    def __init__(
        self, request: ExecRequest, sessions: Mapping[str, NodeSession], client: socket.socket
    ) -> None:
        self._request, self._sessions, self._client = request, sessions, client
        self._id = next(_ids)
        start = {"request": request.request, "exec_id": self._id, "call": request.arguments}
        self._message: ExecStart = msgspec.convert(start, ExecStart)
        self._inbox: queue.SimpleQueue[_FromNode | Literal["stop", "gone"]] = queue.SimpleQueue()
        self._unstarted = collections.deque(request.targets)
        self._jobs: dict[str, _Job] = {}
        self._outbox: queue.SimpleQueue[ExecEvent | None] = queue.SimpleQueue()

    def run(self) -> None:
        threading.Thread(target=self._read_client, daemon=True).start()
        writer = threading.Thread(target=self._write_client, daemon=True)
        writer.start()
        check_at = 0.0
        try:
            while self._unstarted or self._jobs:
                while self._unstarted and len(self._jobs) < self._request.parallel:
                    self._start(self._unstarted.popleft())
                with contextlib.suppress(queue.Empty):
                    self._take(self._inbox.get(timeout=POLL_S if self._jobs else 0))
                if time.monotonic() >= check_at:
                    check_at = time.monotonic() + POLL_S
                    self._check_deadlines()
            self._outbox.put(None)
            writer.join()
        finally:
            self._outbox.put(None)
            for job in self._jobs.values():
                job.session.end_exec(self._id)
            self._client.shutdown(socket.SHUT_RDWR)

    def _read_client(self) -> None:
        with contextlib.suppress(OSError):
            if self._client.recv(len(STOP), socket.MSG_WAITALL) == STOP:
                self._inbox.put("stop")
                return
        self._inbox.put("gone")

    def _write_client(self) -> None:
        """Apart, so that a slow reader holds up no deadline. The agents wait for it instead."""
        unsent, passed_on = bytearray(), collections.Counter[str]()
        try:
            while event := self._outbox.get():
                unsent += encoded(event)
                if self._outbox.empty() or len(unsent) >= _BATCH_BYTES:
                    self._client.sendall(unsent)
                    unsent.clear()
                passed_on[event.node] += len(event.value) if event.kind in _STREAMS else 0
                job = self._jobs.get(event.node)
                if job and passed_on[event.node] >= ACKNOWLEDGED_BYTES:
                    size = passed_on.pop(event.node)
                    job.session.send(ExecAcknowledge(self._id, size))
            self._client.sendall(unsent)
        except OSError:
            self._inbox.put("gone")

    def _start(self, node: str) -> None:
        request, session = self._request, self._sessions.get(node)
        message = self._message
        if isinstance(message, ExecCommand) and node in request.env:
            env = message.call.env | request.env[node]
            message = ExecCommand(self._id, replace(message.call, env=env))
        is_same = session and session.node.target.is_same_host(request.targets[node])
        if session and is_same and session.begin_exec(message, lambda *got: self._inbox.put(got)):
            now = time.monotonic()
            self._jobs[node] = _Job(
                session, now + request.answer_s, now + (request.timeout_s or math.inf)
            )
        else:
            self._outbox.put(ExecEvent(node, "unserved"))

    def _take(self, message: _FromNode | Literal["stop", "gone"]) -> None:
        if message == "gone":
            raise ConnectionError
        if message == "stop":
            self._unstarted.clear()
            for job in self._jobs.values():
                self._stop(job)
        elif message[0] in self._jobs:
            self._take_report(*message)

    def _take_report(self, node: str, report: ExecReport | None, output: bytes) -> None:
        job = self._jobs[node]
        job.answer_by = math.inf
        match report:
            case ExecOutput():
                self._outbox.put(ExecEvent(node, report.stream, output))
            case ExecExited():  # in time
                job.stop_at = math.inf
            case ExecDone() | ExecFailed() | None if job.has_timed_out:
                self._end(ExecEvent(node, "timeout"))
            case ExecDone():
                self._end(ExecEvent(node, "done", report.result))
            case ExecFailed():
                self._end(ExecEvent(node, "failed", report.error))
            case None:
                self._end(ExecEvent(node, "lost", "the connection was lost"))

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        for node, job in list(self._jobs.items()):
            if now >= job.stop_at:
                job.has_timed_out = True
                self._stop(job)
            elif now >= min(job.give_up_at, job.answer_by) and self._inbox.empty():
                silent = "it stopped answering; is its disk or network storage hung?"
                job.session.send(ExecStop(self._id))
                self._end(ExecEvent(node, "timeout" if job.has_timed_out else "lost", silent))

    def _stop(self, job: _Job) -> None:
        job.session.send(ExecStop(self._id))
        job.stop_at, job.give_up_at = math.inf, time.monotonic() + STOP_WAIT_S

    def _end(self, event: ExecEvent) -> None:
        self._jobs.pop(event.node).session.end_exec(self._id)
        self._outbox.put(event)
