"""The supervisor's session with one node: connect, set it up, pass messages, and reconnect."""

from __future__ import annotations

import logging
import queue
import socket
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, LoginError, NodeError, UnreachableError
from clustertool.model.node import Node
from clustertool.model.readiness import SetUpStep
from clustertool.model.slots import Slot, gpus_of, is_spare, slots_of
from clustertool.model.sweeps import SweepRecord
from clustertool.model.visible_gpus import Gpu
from clustertool.nodes import tensorboard_events
from clustertool.nodes.agent import PATIENCE_S, AgentChannel
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.protocol import (
    Discarded,
    Ended,
    ExecDone,
    ExecFailed,
    ExecOutput,
    ExecRelease,
    ExecReport,
    ExecStart,
    Inspected,
    InspectSlots,
    JobChanged,
    NodeEvent,
    Noticed,
    Points,
    Pulsed,
    Serve,
    ServerRequest,
    Serving,
    StorageChanged,
)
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


Observation = e.Event | Points
# Given the node, its report, and any output. No report means that the connection is lost.
ExecListener = Callable[[str, ExecReport | None, bytes], None]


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
        serve: Serve,
        retry_s: float,
    ) -> None:
        """Without a provisioner the node is only watched, as one that is leaving is."""
        self.node = node
        self.step: SetUpStep | None = None  # the last that its set-up began
        self.devices: tuple[Gpu, ...] = ()  # as last seen
        self.stopped = threading.Event()
        self._group = group
        self._provisioner = provisioner
        self._post = post
        self._serve = serve
        self._retry_s = retry_s
        self._is_set_up_failed = False
        self._wake = threading.Event()
        self._outbox: queue.SimpleQueue[ServerRequest | None] = queue.SimpleQueue()
        self._hung_up = threading.Event()
        self._execs: dict[int, ExecListener] | None = None  # None while disconnected
        self._preparing = threading.Semaphore(3)  # sshd allows ten sessions on a connection
        threading.Thread(target=self._run, name=node.name, daemon=True).start()

    def send(self, request: ServerRequest) -> None:
        """Never blocks. What a broken connection loses is sent again when it is back."""
        self._outbox.put(request)

    def begin_exec(self, request: ExecStart, listener: ExecListener) -> bool:
        """False if there is no connection, and so nothing was sent."""
        execs, outbox = self._execs, self._outbox
        if execs is None or self.stopped.is_set():
            return False
        execs[request.exec_id] = listener
        if self._execs is not execs:
            return False
        outbox.put(request)
        return True

    def end_exec(self, exec_id: int) -> None:
        if self._execs and self._execs.pop(exec_id, None):
            self.send(ExecRelease(exec_id))

    def set_up(self, provisioner: Provisioner | None) -> None:
        def work(provisioner: Provisioner) -> None:
            node, agent = self.node, self._group.agent(self.node)
            with provisioner.outcomes.watching(node, lambda: self._group.inspect_one(node)):
                provisioner.set_up(agent, lambda step: setattr(self, "step", step))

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
                    self._exchange(channel)
            except Exception as error:
                if not isinstance(error, NodeError):
                    log.exception("%s", self.node.name)
                refused = isinstance(error, LoginError)
                problem = f"unreachable: {error}" if isinstance(error, UnreachableError) else error
                is_late = isinstance(error, NodeError) and error.code == "taken_over"
                self._post(self, e.NodeDisconnected(self.node.name, str(problem), refused, is_late))
                self._wake.wait(LOGIN_RETRY_S if refused else pause_s)
                pause_s = min(2 * pause_s, self._retry_s)

    def _connect(self) -> AgentChannel:
        seen = self._group.inspect_one(self.node)
        self.devices = seen.devices or self.devices
        channel = self._group.agent(self.node).open(self._serve)
        serving = channel.read_message(Serving)
        channel.patience_s = float("inf")  # the connection's keepalive watches over it from here
        channel.wake_every(IDLE_TICK_S)
        self._outbox = queue.SimpleQueue()
        connected = e.NodeConnected(
            self.node.name,
            has_gpus=bool(gpus_of(self.node, seen) or self.node.expected_gpus),
            is_spare=is_spare(self.node, seen),
            is_master=self.node.role == "master",
            is_own_machine=serving.machine == (socket.gethostname(), boot_id()),
            notice=serving.notice,
            tickets=serving.tickets,
        )
        self._post(self, connected)
        return channel

    def _exchange(self, channel: AgentChannel) -> None:
        outbox, hung_up = self._outbox, self._hung_up

        def write() -> None:
            try:
                while True:
                    waiting = [outbox.get(), *(outbox.get() for _ in range(outbox.qsize()))]
                    messages = [message for message in waiting if message]
                    if any(isinstance(message, InspectSlots) for message in messages):
                        channel.deadline = time.monotonic() + PATIENCE_S
                    channel.send(*messages)
                    if len(messages) < len(waiting):
                        return
            except NodeError:
                hung_up.set()

        threading.Thread(target=write, daemon=True).start()
        self.set_up(self._provisioner)
        execs: dict[int, ExecListener] = {}
        self._execs = execs
        try:
            while True:
                event = channel.read_event()
                if isinstance(event, ExecReport):
                    self._pass_on(event, channel, execs)
                    continue
                if isinstance(event, Inspected):
                    channel.deadline = float("inf")
                if isinstance(event, Ended) and not self._group.knows_secrets:
                    event.end = replace(event.end, tail="")  # we could not hide them there
                self._post(self, self._observation(event))
                is_back = isinstance(event, StorageChanged) and not event.text
                if is_back and self._is_set_up_failed:  # it may have been the hang that failed it
                    self.set_up(self._provisioner)
        finally:
            hung_up.set()
            outbox.put(None)
            self._execs = None
            for listener in list(execs.values()):
                listener(self.node.name, None, b"")

    def _pass_on(
        self, report: ExecReport, channel: AgentChannel, execs: dict[int, ExecListener]
    ) -> None:
        output = channel.read_exactly(report.size) if isinstance(report, ExecOutput) else b""
        is_last = isinstance(report, ExecDone | ExecFailed)
        if listener := execs.pop(report.exec_id, None) if is_last else execs.get(report.exec_id):
            listener(self.node.name, report, output)

    def _observation(self, event: NodeEvent) -> Observation:
        name = self.node.name
        match event:
            case Points():
                return Points(event.key, _read(event.rows), event.offset)
            case Pulsed():
                return e.AttemptPulsed(event.key, event.pulse, name)
            case Ended():
                return e.AttemptEnded(event.key, event.end, name)
            case JobChanged():
                return e.JobObserved(event.key, event.job)
            case Discarded():
                return e.StrayDiscarded(name, event.key)
            case Noticed():
                return e.NodeNoticed(name, event.text)
            case StorageChanged():
                return e.StorageObserved(name, event.text)
            case Inspected() if event.result:
                self.devices = event.result.devices or self.devices
                return e.NodeInspected(name, slots_of(self.node, event.result))
            case Inspected():
                why = f"its processes cannot be inspected: {event.error}"
                return e.NodeInspected(name, [Slot(None, why)])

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
