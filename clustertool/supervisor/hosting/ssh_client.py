"""Ask the supervisor on the master, through SSH. None of the user's own keys or logins travel."""

from __future__ import annotations

import socket
import threading
import time
from typing import TypeVar, cast

from clustertool.errors import ClusterToolError, NodeError, UnreachableError
from clustertool.model.node import Node
from clustertool.nodes.agent import Agent, AgentChannel
from clustertool.nodes.group import this_process
from clustertool.nodes.protocol import Bridge, Relay
from clustertool.nodes.scripts import run_script
from clustertool.scheduler.wait_reasons import WaitStatus
from clustertool.ssh.commands import remote_path
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import as_socket
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.supervisor.client import ANSWER_S, NotLaunchedError
from clustertool.supervisor.hosting.install import STATE
from clustertool.supervisor.hosting.locator import MasterLocator
from clustertool.supervisor.hosting.protocol import (
    Deploy,
    GetBucketVersion,
    GetDeployment,
    HandoverError,
    NoAnswerError,
    NotDeployedError,
)
from clustertool.supervisor.hosting.user_service import ensure_running
from clustertool.supervisor.protocol import (
    PROTOCOL,
    Envelope,
    GetProgress,
    Message,
    Reply,
    Submit,
    read_reply,
)
from clustertool.supervisor.versions import OtherVersionError, fingerprint, negotiate
from clustertool.util.progress import progress
from clustertool.util.trace import follow_supervisor
from clustertool.util.waiting import rounds

T = TypeVar("T")

RESTART_S = 30.0
REMEMBER_FAILURE_S = 15.0  # so that one command does not time out many times
OTHER_VERSION = (
    "The master runs another version of clustertool. To give it this one: fab launch. "
    "Running trials go on meanwhile."
)


def id_of(node: Node) -> str:
    """Which machine it is: the next master has the same name."""
    return node.instance.id if node.instance else node.address


class SshClient:
    patience_s: float = ANSWER_S

    def __init__(self, locator: MasterLocator, state: StateFolder, pool: Pool) -> None:
        self._locator, self._state, self._pool = locator, state, pool
        self._master: Node | None = None
        self._channel: AgentChannel | None = None
        self._failure: tuple[float, NotLaunchedError] | None = None
        self._lock = threading.RLock()

    def master(self) -> Node:
        with self._lock:
            if self._failure and time.monotonic() < self._failure[0]:
                raise self._failure[1]
            self._master = self._master or self._locator.find()
            return self._master

    def reset(self) -> None:
        """Hang up, and forget all that was learned. The master is looked for again."""
        with self._lock:
            self._hang_up()
            self._locator.forget()
            self._master = self._failure = None

    def ask(self, request: Message[T]) -> T:
        """Every request is safe to repeat, so one that was dropped is sent again."""
        try:
            return self._ask(request)
        except HandoverError as error:
            if not isinstance(request, GetProgress):
                raise
            # The sweep is not stuck, so whoever follows it goes on waiting.
            return cast(T, WaitStatus("", [f"a new master: {error.stage}"], stuck=False))

    def connect(self) -> socket.socket:
        """Only to a supervisor that has just answered: without one, `fab` logs in itself."""
        with self._lock:
            if not self._channel:
                raise NoAnswerError("The master's supervisor has not answered.")
            return as_socket(self._agent(self.master()).open(Bridge(f"{self._folder()}/socket")))

    def _deployment(self) -> Deployment:
        deployment = self._state.read()
        assert deployment
        return deployment

    def _agent(self, master: Node) -> Agent:
        return Agent(self._pool, self._deployment(), master)

    def _folder(self) -> str:
        deployment = self._deployment()
        return deployment.supervisor_folder if deployment.supervisor_node else STATE

    def _ask(self, request: Message[T]) -> T:
        reply = self._reply_to(request)
        if reply.code == HandoverError.code:
            raise HandoverError(reply.value)
        if reply.code == NotDeployedError.code:
            raise NotDeployedError
        # The first release sends no codes, but once at work it always gives its deployment.
        if reply.error and not reply.code and self._reply_to(GetDeployment()).error:
            is_successor = self._locator.is_successor()
            raise HandoverError("it is not ready yet") if is_successor else NotDeployedError()
        return read_reply(request, reply)

    def _reply_to(self, request: Message[T]) -> Reply:
        wanted = fingerprint() if isinstance(request, Deploy | GetBucketVersion | Submit) else ""
        with self._lock:
            try:
                envelope = Envelope(PROTOCOL, request, callers=this_process(), fingerprint=wanted)
                return negotiate(envelope, self._send)
            except OtherVersionError:
                raise ClusterToolError(OTHER_VERSION) from None
            except NotLaunchedError as error:
                if not self._failure or self._failure[1] is not error:
                    self.reset()
                    self._failure = (time.monotonic() + REMEMBER_FAILURE_S, error)
                raise
            except BaseException:  # or the next request would get this one's reply
                self._hang_up()
                raise

    def _send(self, line: bytes) -> bytes:
        deployment = self._state.read()  # with none, the locator says what to do
        if deployment and deployment.supervisor_node:  # there may be nothing else to start it
            if reply := self._deliver(line, may_wait=False):
                return reply
            self._start_service()
        return self._deliver(line, may_wait=True)

    def _start_service(self) -> None:
        doing, label = progress.doing, self._deployment().label
        progress.begin("starting the master's supervisor")
        try:
            if not ensure_running(self._pool.link(self.master().target), label):
                raise NotDeployedError
        except NodeError as error:
            raise NoAnswerError(f"master: {error}") from None
        finally:
            progress.begin(doing)

    def _deliver(self, line: bytes, may_wait: bool) -> bytes:
        """Without `may_wait`, it is empty if the master answers and its supervisor does not."""
        may_retry = self._channel is not None  # a connection that has worked gets a second try
        may_open_firewall = True
        for _ in rounds(RESTART_S, 2):
            master = self.master()
            try:
                if (reply := self._exchange(master, line)) or not may_wait:
                    return reply
                log = self._log_of(master)
            except NodeError as error:
                self.reset()
                # The commonest cause is that the laptop has moved to another network.
                if isinstance(error, UnreachableError) and not may_retry and may_open_firewall:
                    may_retry, may_open_firewall = self._locator.open_firewall(), False
                if not may_retry and self.master() == master:
                    doubt = self._locator.explain_silence()
                    raise NoAnswerError(
                        f"The master, {id_of(master)}, cannot be reached: {error}.{doubt}"
                    ) from None
                may_retry, log = False, str(error)
            if log is None:
                raise NotDeployedError
        raise NoAnswerError(
            f"The master's supervisor does not answer. Try: fab launch\n{log}".strip()
        )

    def _exchange(self, master: Node, line: bytes) -> bytes:
        if not self._channel:
            self._channel = self._agent(master).open(Relay(f"{self._folder()}/socket"))
        follow_supervisor(self.connect, PROTOCOL)
        self._channel.patience_s = self.patience_s
        self._channel.write(line)
        reply = self._channel.readline()
        if not reply.endswith(b"\n"):
            raise self._channel.failure("the relay stopped")
        return reply.strip()

    def _log_of(self, master: Node) -> str | None:
        """None if no supervisor was ever installed."""
        mark = "supervisor.log" if self._deployment().supervisor_node else "version"
        folder = remote_path(self._folder())
        text = f"cd {folder} && [ -e {mark} ] && echo && tail -n 8 supervisor.log; true"
        return run_script(self._pool.link(master.target), text, "read its log") or None

    def _hang_up(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
