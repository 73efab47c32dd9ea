"""Keep one node: connect, set it up, pass messages both ways, and reconnect when it drops."""

from __future__ import annotations

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from clustertool.errors import ClusterToolError, LoginError, NodeError, UnreachableError
from clustertool.model.node import Gpu, Inspection, Node, Slot, gpus_of, is_spare, slots_of
from clustertool.model.sweeps import Attempt, AttemptEnd, Pulse, SlurmJob, SweepRecord
from clustertool.nodes import tensorboard_events
from clustertool.nodes.agent import PATIENCE_S, AgentChannel
from clustertool.nodes.exec import ExecEvent
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.provision import Provisioner
from clustertool.results.summary import Row
from clustertool.scheduler import events as e
from clustertool.supervisor.daemon import boot_id
from clustertool.util.fanout import interrupt_on

FIRST_RETRY_S = 0.5
LONGEST_RETRY_S = 10.0
LOGIN_RETRY_S = 600.0  # refused logins in quick succession can get the user banned
JOB_RETRY_S = 5.0
IDLE_TICK_S = 5.0  # hundreds of threads wait like this, and each waking costs

log = logging.getLogger(__name__)


class Points(msgspec.Struct):
    key: str
    rows: list[tuple[int, dict[str, Any]]]  # each with the offset after it
    offset: int


Observation = e.Event | Points


def longest_retry_s(node_lost_s: float) -> float:
    return max(FIRST_RETRY_S, min(LONGEST_RETRY_S, node_lost_s / 4))


def _read(sent: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """Here, since the loop must not wait for TensorBoard's library."""
    return [(offset, row) for offset, one in sent for row in tensorboard_events.rows_of(one)]


class NodeSession:
    def __init__(
        self,
        node: Node,
        group: NodeGroup,
        provisioner: Provisioner | None,
        post: Callable[[NodeSession, Observation], None],
        watch: dict[str, Any],
        retry_s: float,
    ) -> None:
        """Without a provisioner the node is only watched, as one that is leaving is."""
        self.node = node
        self.stage = ""
        self.devices: tuple[Gpu, ...] = ()  # as last seen
        self.stopped = threading.Event()
        self._group = group
        self._provisioner = provisioner
        self._post = post
        self._watch = watch
        self._retry_s = retry_s
        self._is_set_up_failed = False
        self._wake = threading.Event()
        self._outbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._hung_up = threading.Event()
        self._errands: dict[int, queue.SimpleQueue[ExecEvent]] | None = (
            None  # None while disconnected
        )
        self._preparing = threading.Semaphore(3)  # sshd allows ten sessions on a connection
        threading.Thread(target=self._run, name=node.name, daemon=True).start()

    def send(self, request: str, **arguments: Any) -> None:
        """Never blocks. What a broken connection loses is sent again when it is back."""
        self._outbox.put({"request": request, **arguments})

    def begin_errand(
        self,
        number: int,
        inbox: queue.SimpleQueue[ExecEvent],
        request: str,
        arguments: dict[str, Any],
    ) -> bool:
        """False if there is no connection, and so nothing was sent."""
        errands, outbox = self._errands, self._outbox
        if errands is None or self.stopped.is_set():
            return False
        errands[number] = inbox
        if self._errands is not errands:
            return False
        outbox.put({"request": request, "errand": number, **arguments})
        return True

    def end_errand(self, number: int) -> None:
        if self._errands and self._errands.pop(number, None):
            self.send("release", errand=number)

    def set_up(self, provisioner: Provisioner | None) -> None:
        def work(provisioner: Provisioner) -> None:
            node, agent = self.node, self._group.agent(self.node)
            with provisioner.outcomes.watching(node, lambda: self._group.inspect_one(node)):
                provisioner.set_up(agent, lambda stage: setattr(self, "stage", stage))

        def done(problem: str) -> e.Event:
            self._is_set_up_failed = bool(problem)
            return e.NodeSetUp(self.node.name, problem)

        self._provisioner, self._is_set_up_failed = provisioner, False
        self._job(work, done)

    def prepare(self, sweep: SweepRecord) -> None:
        def work(provisioner: Provisioner) -> None:
            with self._preparing:
                provisioner.prepare(self._group.agent(self.node), sweep)

        code = sweep.code
        self._job(work, lambda problem: e.SweepPrepared(self.node.name, sweep.name, code, problem))

    def finish(self, sweep: SweepRecord, round: int, tables: dict[str, str], best_dir: str) -> None:
        failures: dict[str, str] = {}

        def work(provisioner: Provisioner) -> None:
            agent = self._group.agent(self.node)
            failures.update(provisioner.finish(agent, sweep, round, tables, best_dir))

        def done(problem: str) -> e.Event:
            hooks = [hook.text for hook in sweep.hooks_due]
            unrun = dict.fromkeys(hooks, f"`on_finish` could not run: {problem}")
            return e.HooksRan(sweep.name, round, unrun if problem else failures)

        self._job(work, done)

    def retry_now(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self.stopped.set()
        self._hung_up.set()
        self._wake.set()

    def _run(self) -> None:
        pause_s = FIRST_RETRY_S
        while not self.stopped.is_set():
            self._wake.clear()
            self._hung_up = threading.Event()
            if self.stopped.is_set():
                return
            interrupt_on(self._hung_up)
            try:
                with self._connect() as channel:
                    pause_s = FIRST_RETRY_S
                    self._converse(channel)
            except Exception as error:
                if not isinstance(error, NodeError):
                    log.exception("%s", self.node.name)
                refused = isinstance(error, LoginError)
                problem = f"unreachable: {error}" if isinstance(error, UnreachableError) else error
                self._post(self, e.NodeDisconnected(self.node.name, str(problem), refused))
                self._wake.wait(LOGIN_RETRY_S if refused else pause_s)
                pause_s = min(2 * pause_s, self._retry_s)

    def _connect(self) -> AgentChannel:
        seen = self._group.inspect_one(self.node)
        self.devices = seen.devices or self.devices
        channel = self._group.agent(self.node).open("serve", **self._watch)
        greeting = channel.read_message()
        channel.patience_s = float("inf")  # the connection's keepalive watches over it from here
        channel.wake_every(IDLE_TICK_S)
        self._outbox = queue.SimpleQueue()
        connected = e.NodeConnected(
            self.node.name,
            has_gpus=bool(gpus_of(self.node, seen) or self.node.expected_gpus),
            is_spare=is_spare(self.node, seen),
            is_master=self.node.role == "master",
            is_own_machine=greeting["machine"] == [socket.gethostname(), boot_id()],
            notice=greeting["notice"],
            tickets=msgspec.convert(greeting["tickets"], dict[str, Attempt | None]),
        )
        self._post(self, connected)
        return channel

    def _converse(self, channel: AgentChannel) -> None:
        outbox, hung_up = self._outbox, self._hung_up

        def write() -> None:
            try:
                while True:
                    waiting = [outbox.get(), *(outbox.get() for _ in range(outbox.qsize()))]
                    messages = [message for message in waiting if message]
                    if any(message["request"] == "inspect" for message in messages):
                        channel.deadline = time.monotonic() + PATIENCE_S
                    channel.send(*messages)
                    if len(messages) < len(waiting):
                        return
            except NodeError:
                hung_up.set()

        threading.Thread(target=write, daemon=True).start()
        self.set_up(self._provisioner)
        errands: dict[int, queue.SimpleQueue[ExecEvent]] = {}
        self._errands = errands
        try:
            while True:
                message = channel.read_message()
                if "errand" in message:
                    self._pass_on(message, channel, errands)
                    continue
                if message["event"] == "inspected":
                    channel.deadline = float("inf")
                if message["event"] == "ended" and not self._group.knows_secrets:
                    message["end"]["tail"] = ""  # we could not hide them there
                self._post(self, self._observation(message))
                is_back = message["event"] == "storage" and not message["text"]
                if is_back and self._is_set_up_failed:  # it may have been the hang that failed it
                    self.set_up(self._provisioner)
        finally:
            hung_up.set()
            outbox.put(None)
            self._errands = None
            for inbox in list(errands.values()):
                inbox.put(ExecEvent(self.node.name, "lost", "the connection was lost"))

    def _pass_on(
        self,
        message: dict[str, Any],
        channel: AgentChannel,
        errands: dict[int, queue.SimpleQueue[ExecEvent]],
    ) -> None:
        kind, number = message["event"], message["errand"]
        value = (
            channel.read_exactly(message["size"]) if "size" in message else message.get("result")
        )
        inbox = errands.pop(number, None) if kind == "done" else errands.get(number)
        if "error" in message:
            kind, value = "failed", message["error"]
        if inbox:
            inbox.put(ExecEvent(self.node.name, kind, value))

    def _observation(self, message: dict[str, Any]) -> Observation:
        name = self.node.name
        match message["event"]:
            case "points":
                return Points(message["key"], _read(message["rows"]), message["offset"])
            case "pulse":
                return e.AttemptPulsed(
                    message["key"], msgspec.convert(message["pulse"], Pulse), name
                )
            case "ended":
                return e.AttemptEnded(
                    message["key"], msgspec.convert(message["end"], AttemptEnd), name
                )
            case "job":
                return e.JobObserved(message["key"], msgspec.convert(message["job"], SlurmJob))
            case "discarded":
                return e.StrayDiscarded(name, message["key"])
            case "notice":
                return e.NodeNoticed(name, message["text"])
            case "storage":
                return e.StorageObserved(name, message["text"])
        if "result" not in message:
            why = (
                f"its processes cannot be inspected: {message.get('error', 'the probe was killed')}"
            )
            return e.NodeInspected(self.node.name, [Slot(None, why)])
        seen = msgspec.convert(message["result"], Inspection)
        self.devices = seen.devices or self.devices
        return e.NodeInspected(self.node.name, slots_of(self.node, seen))

    def _job(self, work: Callable[[Provisioner], None], done: Callable[[str], e.Event]) -> None:
        """Run slow work aside. If the connection breaks, the next one starts it again."""
        hung_up, provisioner = self._hung_up, self._provisioner

        def run(provisioner: Provisioner) -> None:
            interrupt_on(hung_up)
            try:
                work(provisioner)
                problem = ""
            except UnreachableError:
                hung_up.wait(JOB_RETRY_S)
                hung_up.set()
                return
            except Exception as error:
                if not isinstance(error, ClusterToolError):
                    log.exception("%s", self.node.name)
                problem = str(error) or repr(error)
            if not hung_up.is_set():
                self._post(self, done(problem))

        if provisioner:
            threading.Thread(target=run, args=(provisioner,), daemon=True).start()
