"""Hand an errand to the sessions, and pass the nodes' news back. The loop takes no part."""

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

from clustertool.nodes.exec import STOP, ExecEvent, ExecRequest, encoded
from clustertool.ssh.commands import STOP_WAIT_S
from clustertool.supervisor.node_session import NodeSession

ACKNOWLEDGED_BYTES = 1 << 18
POLL_S = 0.1
_BATCH_BYTES = 1 << 16
_STREAMS = ("stdout", "stderr")

_numbers = itertools.count()


@dataclass
class _Job:
    session: NodeSession
    answer_by: float
    stop_at: float
    give_up_at: float = math.inf
    has_timed_out: bool = False


def dispatch(
    errand: ExecRequest, sessions: Mapping[str, NodeSession], client: socket.socket
) -> None:
    with contextlib.suppress(OSError):
        client.sendall(b"ready\n")
        if client.recv(3, socket.MSG_WAITALL) == b"go\n":
            _Dispatch(errand, sessions, client).run()


class _Dispatch:
    def __init__(
        self, errand: ExecRequest, sessions: Mapping[str, NodeSession], client: socket.socket
    ) -> None:
        self._errand, self._sessions, self._client = errand, sessions, client
        self._number = next(_numbers)
        self._inbox: queue.SimpleQueue[ExecEvent] = queue.SimpleQueue()
        self._unstarted = collections.deque(errand.targets)
        self._jobs: dict[str, _Job] = {}
        self._outbox: queue.SimpleQueue[ExecEvent | None] = queue.SimpleQueue()

    def run(self) -> None:
        threading.Thread(target=self._hear_client, daemon=True).start()
        telling = threading.Thread(target=self._tell_client, daemon=True)
        telling.start()
        check_at = 0.0
        try:
            while self._unstarted or self._jobs:
                while self._unstarted and len(self._jobs) < self._errand.parallel:
                    self._start(self._unstarted.popleft())
                with contextlib.suppress(queue.Empty):
                    self._take(self._inbox.get(timeout=POLL_S if self._jobs else 0))
                if time.monotonic() >= check_at:
                    check_at = time.monotonic() + POLL_S
                    self._check_deadlines()
            self._outbox.put(None)
            telling.join()
        finally:
            self._outbox.put(None)
            for job in self._jobs.values():
                job.session.end_errand(self._number)
            self._client.shutdown(socket.SHUT_RDWR)

    def _hear_client(self) -> None:
        with contextlib.suppress(OSError):
            if self._client.recv(len(STOP), socket.MSG_WAITALL) == STOP:
                self._inbox.put(ExecEvent("", "stop"))
                return
        self._inbox.put(ExecEvent("", "gone"))

    def _tell_client(self) -> None:
        """Apart, so that a slow reader holds up no deadline. The agents wait for it instead."""
        unsent, passed_on = bytearray(), collections.Counter[str]()
        try:
            while news := self._outbox.get():
                unsent += encoded(news)
                if self._outbox.empty() or len(unsent) >= _BATCH_BYTES:
                    self._client.sendall(unsent)
                    unsent.clear()
                passed_on[news.node] += len(news.value) if news.kind in _STREAMS else 0
                job = self._jobs.get(news.node)
                if job and passed_on[news.node] >= ACKNOWLEDGED_BYTES:
                    size = passed_on.pop(news.node)
                    job.session.send("acknowledge", errand=self._number, size=size)
            self._client.sendall(unsent)
        except OSError:
            self._inbox.put(ExecEvent("", "gone"))

    def _start(self, node: str) -> None:
        errand, session = self._errand, self._sessions.get(node)
        arguments = dict(errand.arguments)
        if node in errand.env:
            arguments["env"] = arguments["env"] | errand.env[node]
        is_same = session and session.node.target.is_same_host(errand.targets[node])
        if (
            session
            and is_same
            and session.begin_errand(self._number, self._inbox, errand.request, arguments)
        ):
            now = time.monotonic()
            self._jobs[node] = _Job(
                session, now + errand.answer_s, now + (errand.timeout_s or math.inf)
            )
        else:
            self._outbox.put(ExecEvent(node, "unserved"))

    def _take(self, news: ExecEvent) -> None:
        if news.kind == "gone":
            raise ConnectionError
        if news.kind == "stop":
            self._unstarted.clear()
            for job in self._jobs.values():
                self._stop(job)
        if not (known := self._jobs.get(news.node)):
            return
        known.answer_by = math.inf
        if news.kind in _STREAMS:
            self._outbox.put(news)
        elif news.kind == "exited":  # in time, though more of its output may come
            known.stop_at = math.inf
        elif news.kind != "working":
            self._end(ExecEvent(news.node, "timeout") if known.has_timed_out else news)

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        for node, job in list(self._jobs.items()):
            if now >= job.stop_at:
                job.has_timed_out = True
                self._stop(job)
            elif now >= min(job.give_up_at, job.answer_by) and self._inbox.empty():
                silent = "it stopped answering; is its disk or network storage hung?"
                job.session.send("halt", errand=self._number)
                self._end(ExecEvent(node, "timeout" if job.has_timed_out else "lost", silent))

    def _stop(self, job: _Job) -> None:
        job.session.send("halt", errand=self._number)
        job.stop_at, job.give_up_at = math.inf, time.monotonic() + STOP_WAIT_S

    def _end(self, news: ExecEvent) -> None:
        self._jobs.pop(news.node).session.end_errand(self._number)
        self._outbox.put(news)
