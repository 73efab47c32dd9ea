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
from typing import Any, Callable

from .attempt.lifecycle import clean_up_after_runner, run_attempt
from .attempt.records import AttemptRecord
from .exec import Errands
from .files import node_path, send_message
from .inspection import inspect
from .processes.children import Children
from .processes.table import is_alive
from .scope import Scope
from .spot_notice import notice_of, watch_for_notice

POLL_S = 0.5
PROBE_S = 5.0
SLOW_S = 1.0


class AgentServer:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._selector = selectors.DefaultSelector()
        self._children = Children(self._selector, lambda spec: run_attempt(scope, spec))
        self._errands = Errands(self._selector, self._children.private)
        self._looking: dict[int, float] = {}  # errands in a child, and since when
        self._offsets: dict[str, int] = {}  # watched attempts, and how far their points are sent
        self._pulses: dict[str, Any] = {}
        self._unheard: dict[str, list[dict[str, Any]]] = {}
        self._strays: set[str] = set()  # watched only until they are gone
        self._with_child: set[str] = set()
        self._unfinished = b""
        self._lookouts: dict[str, Callable[[], str]] = {}
        self._told: dict[str, str] = {}

    def run(self) -> None:
        self._selector.register(0, selectors.EVENT_READ, self._read_requests)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        poll_at = 0.0
        try:
            while True:
                is_watching = self._children.dismiss_spares() or self._offsets or self._lookouts
                waits = [self._errands.tend(), POLL_S if is_watching or self._looking else None]
                wait_s = min((wait for wait in waits if wait is not None), default=None)
                for ready, _ in self._selector.select(wait_s):
                    ready.data()
                if time.monotonic() >= poll_at:
                    poll_at = time.monotonic() + POLL_S
                    self._poll()
        finally:
            self._errands.release_all()

    def _poll(self) -> None:
        self._report_node("notice", "storage")
        self._report_attempts()
        for errand in [
            e for e, began in self._looking.items() if time.monotonic() - began > SLOW_S
        ]:
            del self._looking[errand]
            send_message({"errand": errand, "event": "working"})

    def _report_attempts(self) -> None:
        for key in list(self._offsets):
            self._report(key)

    def watch_notices(self, endpoint: str) -> None:
        self._lookouts["notice"] = lambda: notice_of(self._scope)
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

        def hear() -> None:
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

        self._selector.register(read_end, selectors.EVENT_READ, hear)
        self._lookouts["storage"] = problem
        self._fork(probe, lambda _: None)
        os.close(write_end)

    def _report_node(self, *events: str) -> None:
        for event in self._lookouts.keys() & events:
            text = self._lookouts[event]()
            if text != self._told.get(event, ""):
                self._told[event] = text
                send_message({"event": event, "text": text})

    def _read_requests(self) -> None:
        chunk = os.read(0, 1 << 16)
        if not chunk:
            raise EOFError
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        for line in lines:
            request = json.loads(line)
            getattr(self, "_on_" + request.pop("request"))(**request)

    def _on_start(self, spec: dict[str, Any], offset: int) -> None:
        """Start the attempt, or adopt it if it was started before."""
        key = spec["key"]
        self._offsets.setdefault(key, offset)
        self._unheard[key] = spec["unheard"]
        if key not in self._with_child and not AttemptRecord(self._scope, key).is_claimed():
            self._give(spec, self._hearing(key))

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

    def _on_inspect(self, rules: dict[str, Any], callers: list[Any]) -> None:
        self._fork(
            lambda: inspect(self._scope, rules, callers),
            lambda reply: send_message({"event": "inspected", **reply}),
        )

    def _on_look(self, errand: int, **arguments: Any) -> None:
        self._answer(errand, lambda: inspect(self._scope, **arguments))

    def _on_patch(self, errand: int, **arguments: Any) -> None:
        self._answer(errand, lambda: _receiver().take_patch(**arguments))

    def _on_copy(self, errand: int, **arguments: Any) -> None:
        self._answer(errand, lambda: _receiver().take_snapshot(self._scope, **arguments))

    def _answer(self, errand: int, work: Callable[[], Any]) -> None:
        def done(reply: dict[str, Any]) -> None:
            self._looking.pop(errand, None)
            send_message({"errand": errand, "event": "done", **(reply or {"error": "killed"})})

        self._looking[errand] = time.monotonic()
        self._fork(work, done)

    def _on_run(self, errand: int, **arguments: Any) -> None:
        self._errands.start(errand, **arguments)

    def _on_acknowledge(self, errand: int, size: int) -> None:
        self._errands.acknowledge(errand, size)

    def _on_halt(self, errand: int) -> None:
        self._errands.stop(errand)

    def _on_release(self, errand: int) -> None:
        self._errands.release(errand)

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
            self._send_news(record, bool(end))
        if end:
            del self._offsets[key]
            self._pulses.pop(key, None)
            self._unheard.pop(key, None)
            self._report_node("notice")  # first, or the node would be given another trial
            if key in self._strays:
                self._strays.remove(key)
                record.forget()
                send_message({"event": "discarded", "key": key})
            else:
                send_message({"event": "ended", "key": key, "end": end})
        elif not running:
            self._fork(lambda: clean_up_after_runner(self._scope, key), self._hearing(key))

    def _state_of(self, key: str, failure: str) -> tuple[bool, Any]:
        """Whether it runs, and its end."""
        record = AttemptRecord(self._scope, key)
        # In this order: a runner writes its points, then its end, then exits.
        running = key in self._with_child or record.runner_is_alive()
        return running, record.end() or (
            {"fault": f"cannot start trials: {failure}"} if failure and not running else None
        )

    def _send_news(self, record: AttemptRecord, has_ended: bool) -> None:
        key, pulse = record.key, record.pulse()
        if pulse and pulse != self._pulses.get(key):
            self._pulses[key] = pulse
            send_message({"event": "pulse", "key": key, "pulse": pulse})
        for lost in self._unheard.pop(key, ()) if pulse or has_ended else ():
            _send_points(record, lost["key"], lost["offset"])
        self._offsets[key] = _send_points(record, key, self._offsets[key])

    def _hearing(self, key: str) -> Callable[[dict[str, Any]], None]:
        def done(reply: dict[str, Any]) -> None:
            self._with_child.discard(key)
            self._report(key, reply.get("error", ""))

        self._with_child.add(key)
        return done

    def _fork(self, work: Callable[[], Any], done: Callable[[dict[str, Any]], None]) -> None:
        self._children.fork(work, done)

    def _give(self, spec: dict[str, Any], done: Callable[[dict[str, Any]], None]) -> None:
        self._children.give(spec, done)


def _receiver() -> Any:
    from .transfer import receive  # in a child, so that the agent stays small

    return receive


def _send_points(record: AttemptRecord, key: str, offset: int) -> int:
    """Returns how far they are now sent."""
    while True:
        rows, after = record.read_points(key, offset)
        if after == offset:
            return offset
        offset = after
        send_message({"event": "points", "key": key, "offset": offset, "rows": rows})
