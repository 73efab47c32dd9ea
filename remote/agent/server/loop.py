"""The resident agent: start and stop attempts for the supervisor, and report on them.

It has one thread, so it can fork safely. All that may be slow or may hang, shared storage
above all, happens in forked children.
"""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import sys
import time
from typing import TYPE_CHECKING, Any, Callable, Literal

from ..attempt.records import AttemptRecord
from ..files import node_path, send_message
from ..lifecycle import clean_up_after_runner, run_attempt
from ..node.inspection import inspect
from ..processes.children import Children, Outcome
from ..processes.table import is_alive
from ..scope import Scope
from ..spot_notice import notice_of, watch_for_notice
from .exec import Commands

if TYPE_CHECKING:
    from ..protocol import (
        AttemptEnd,
        AttemptSpec,
        ExecCopy,
        ExecInspect,
        ExecPatch,
        Inspection,
        InspectNode,
        LostAttempt,
        Pulse,
        ServerRequest,
        Shipped,
    )

POLL_S = 0.5
PROBE_S = 5.0
SLOW_S = 1.0

_NodeEvent = Literal["notice", "storage"]


class AgentServer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._selector = selectors.DefaultSelector()
        self._children = Children(self._selector, lambda spec: run_attempt(scope, spec))
        self._commands = Commands(self._selector, self._children.private)
        self._forked_at: dict[int, float] = {}  # exec requests that a child works on
        self._offsets: dict[str, int] = {}  # watched attempts, and how far their points are sent
        self._pulses: dict[str, Pulse] = {}
        self._lost_attempts: dict[str, list[LostAttempt]] = {}
        self._strays: set[str] = set()  # watched only until they are gone
        self._with_child: set[str] = set()
        self._unfinished = b""
        self._probes: dict[_NodeEvent, Callable[[], str]] = {}
        self._reported: dict[str, str] = {}

    def run(self) -> None:
        self._selector.register(0, selectors.EVENT_READ, self._read_requests)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        poll_at = 0.0
        try:
            while True:
                is_watching = self._children.dismiss_spares() or self._offsets or self._probes
                waits = [self._commands.poll(), POLL_S if is_watching or self._forked_at else None]
                wait_s = min((wait for wait in waits if wait is not None), default=None)
                for ready, _ in self._selector.select(wait_s):
                    ready.data()
                if time.monotonic() >= poll_at:
                    poll_at = time.monotonic() + POLL_S
                    self._poll()
        finally:
            self._commands.release_all()

    def _poll(self) -> None:
        self._report_node("notice", "storage")
        self._report_attempts()
        for exec_id, forked_at in list(self._forked_at.items()):
            if time.monotonic() - forked_at > SLOW_S:
                del self._forked_at[exec_id]
                send_message({"event": "working", "exec_id": exec_id})

    def _report_attempts(self) -> None:
        for key in list(self._offsets):
            self._report(key)

    def watch_notices(self, endpoint: str) -> None:
        self._probes["notice"] = lambda: notice_of(self._scope)
        self._fork(lambda: watch_for_notice(self._scope, endpoint), lambda _: None)

    def watch_storage(self, path: str, hung_s: float) -> None:
        """A child asks the file server again and again. Its silence is the sign."""
        read_end, write_end = os.pipe()
        silent_polls = 0  # not seconds, since the whole node may have been suspended

        def probe() -> None:
            while True:
                with contextlib.suppress(OSError):
                    os.statvfs(node_path(path))  # which NFS never answers from its cache
                os.write(write_end, b".")  # fails, and so ends the probe, when the agent is gone
                time.sleep(min(PROBE_S, hung_s / 4))

        def on_answer() -> None:
            nonlocal silent_polls
            silent_polls = 0
            if not os.read(read_end, 1 << 16):  # it was killed
                self._selector.unregister(read_end)
                os.close(read_end)
                self.watch_storage(path, hung_s)

        def problem() -> str:
            nonlocal silent_polls
            silent_polls += 1
            is_hung = silent_polls * POLL_S > hung_s
            return f"its shared storage ({path}) does not answer" if is_hung else ""

        self._selector.register(read_end, selectors.EVENT_READ, on_answer)
        self._probes["storage"] = problem
        self._fork(probe, lambda _: None)
        os.close(write_end)

    def _report_node(self, *events: _NodeEvent) -> None:
        for event in self._probes.keys() & events:
            text = self._probes[event]()
            if text != self._reported.get(event, ""):
                self._reported[event] = text
                if event == "notice":
                    send_message({"event": "notice", "text": text})
                else:
                    send_message({"event": "storage", "text": text})

    def _read_requests(self) -> None:
        chunk = os.read(0, 1 << 16)
        if not chunk:
            raise EOFError
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        for line in lines:
            self.handle(json.loads(line))

    def handle(self, message: ServerRequest) -> None:
        if message["request"] == "start":
            self._on_start(message["spec"], message["offset"])
        elif message["request"] == "stop":
            self._on_stop(message["key"], message["reason"], message["offset"])
        elif message["request"] == "forget":
            self._on_forget(message["key"])
        elif message["request"] == "discard":
            self._on_discard(message["key"])
        elif message["request"] == "inspect":
            self._on_inspect(message["call"])
        elif message["request"] == "run":
            self._commands.start(message["exec_id"], message["call"])
        elif message["request"] == "acknowledge":
            self._commands.acknowledge(message["exec_id"], message["size"])
        elif message["request"] == "halt":
            self._commands.stop(message["exec_id"])
        elif message["request"] == "release":
            self._commands.release(message["exec_id"])
        else:
            self._on_call(message)

    def _on_start(self, spec: AttemptSpec, offset: int) -> None:
        """Start the attempt, or adopt it if it was started before."""
        key = spec["key"]
        self._offsets.setdefault(key, offset)
        self._lost_attempts[key] = spec["unheard"]
        if key not in self._with_child and not AttemptRecord(self._scope, key).is_claimed():
            self._give(spec, self._on_child_end(key))

    def _on_stop(self, key: str, reason: str, offset: int) -> None:
        self._offsets.setdefault(key, offset)
        record = AttemptRecord(self._scope, key)
        try:
            record.ask_to_stop(reason)
            if record.claim():  # it never started, and now it never will
                record.write_end({"stopped": True, "cause": reason})
        except OSError:
            self._signal_runner(record)  # a full disk must not keep an attempt running
        self._report(key)

    def _on_discard(self, key: str) -> None:
        """The supervisor has no use for it."""
        self._strays.add(key)
        self._on_stop(key, "moved", 0)

    def _on_forget(self, key: str) -> None:
        self._offsets.pop(key, None)
        AttemptRecord(self._scope, key).forget()

    def _on_inspect(self, request: InspectNode) -> None:
        def done(outcome: Outcome) -> None:
            seen = outcome.get("result")
            error = "" if seen else outcome.get("error", "the probe was killed")
            send_message({"event": "inspected", "result": seen, "error": error})

        self._fork(lambda: inspect(self._scope, request), done)

    def _on_call(self, message: ExecInspect | ExecPatch | ExecCopy) -> None:
        exec_id = message["exec_id"]

        def done(outcome: Outcome) -> None:
            self._forked_at.pop(exec_id, None)
            if "result" in outcome:
                send_message({"event": "done", "exec_id": exec_id, "result": outcome["result"]})
            else:
                error = outcome.get("error", "killed")
                send_message({"event": "failed", "exec_id": exec_id, "error": error})

        self._forked_at[exec_id] = time.monotonic()
        self._fork(lambda: _call(self._scope, message), done)

    def _signal_runner(self, record: AttemptRecord) -> None:
        runner = record.runner()
        if runner and runner["pid"] != os.getpid() and is_alive(**runner) and not record.end():
            os.kill(runner["pid"], signal.SIGTERM)

    def _report(self, key: str, failure: str = "") -> None:
        if key not in self._offsets:
            return
        record = AttemptRecord(self._scope, key)
        running, end = self._state_of(key, failure)
        if key not in self._strays:
            self._send_progress(record, bool(end))
        if end:
            del self._offsets[key]
            self._pulses.pop(key, None)
            self._lost_attempts.pop(key, None)
            self._report_node("notice")  # first, or the node would be given another trial
            if key in self._strays:
                self._strays.remove(key)
                record.forget()
                send_message({"event": "discarded", "key": key})
            else:
                send_message({"event": "ended", "key": key, "end": end})
        elif not running:
            self._fork(lambda: clean_up_after_runner(self._scope, key), self._on_child_end(key))

    def _state_of(self, key: str, failure: str) -> tuple[bool, AttemptEnd | None]:
        """Whether it runs, and its end."""
        record = AttemptRecord(self._scope, key)
        # In this order: a runner writes its points, then its end, then exits.
        running = key in self._with_child or record.runner_is_alive()
        return running, record.end() or (
            {"fault": f"cannot start trials: {failure}"} if failure and not running else None
        )

    def _send_progress(self, record: AttemptRecord, has_ended: bool) -> None:
        key, pulse = record.key, record.pulse()
        if pulse and pulse != self._pulses.get(key):
            self._pulses[key] = pulse
            send_message({"event": "pulse", "key": key, "pulse": pulse})
        for lost in self._lost_attempts.pop(key, ()) if pulse or has_ended else ():
            _send_points(record, lost["key"], lost["offset"])
        self._offsets[key] = _send_points(record, key, self._offsets[key])

    def _on_child_end(self, key: str) -> Callable[[Outcome], None]:
        def done(outcome: Outcome) -> None:
            self._with_child.discard(key)
            self._report(key, outcome.get("error", ""))

        self._with_child.add(key)
        return done

    def _fork(self, work: Callable[[], Any], done: Callable[[Outcome], None]) -> None:
        self._children.fork(work, done)

    def _give(self, spec: AttemptSpec, done: Callable[[Outcome], None]) -> None:
        self._children.give(spec, done)


def _call(scope: Scope, message: ExecInspect | ExecPatch | ExecCopy) -> Inspection | Shipped | None:
    if message["request"] == "look":
        return inspect(scope, message["call"])
    from ..transfer import receive  # in a child, so that the agent stays small

    if message["request"] == "patch":
        return receive.take_patch(scope, message["call"])
    return receive.take_snapshot(scope, message["call"])


def _send_points(record: AttemptRecord, key: str, offset: int) -> int:
    """Returns how far they are now sent."""
    while True:
        rows, after = record.read_points(key, offset)
        if after == offset:
            return offset
        offset = after
        send_message({"event": "points", "key": key, "offset": offset, "rows": rows})
