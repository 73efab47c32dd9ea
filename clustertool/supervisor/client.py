"""Ask the supervisor, starting it if it is not running."""

from __future__ import annotations

import os
import socket
from typing import Protocol, TypeVar

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError
from clustertool.model.sweeps import StopReason
from clustertool.nodes.exec import line_to
from clustertool.nodes.group import this_process
from clustertool.ssh.logins import Keyring
from clustertool.store.backup import back_up
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import opened
from clustertool.supervisor.daemon import Daemon
from clustertool.supervisor.protocol import (
    PROTOCOL,
    Cancel,
    Configure,
    Envelope,
    Message,
    ReadAgain,
    Reply,
    Resume,
    Submit,
    read_reply,
)
from clustertool.supervisor.versions import OtherVersionError, fingerprint, negotiate
from clustertool.util.trace import follow_supervisor

T = TypeVar("T")

ANSWER_S = 300
TRIES = 3
DYING_S = 3.0  # one that was killed closes its socket before it lets go of its lock


class NotLaunchedError(ClusterToolError):
    pass


def supervisor_daemon(state: StateFolder) -> Daemon:
    return Daemon(state, "supervisor", "clustertool.daemons.supervisor")


class Client(Protocol):
    def ask(self, request: Message[T]) -> T: ...
    def connect(self) -> socket.socket:
        """A connection of its own, for an exec request or a trace."""


class LocalClient:
    def __init__(self, state: StateFolder, keyring: Keyring, config: ClusterConfig) -> None:
        self._daemon = supervisor_daemon(state)
        self._state = state
        self._keyring = keyring
        self._config = config

    def ask(self, request: Message[T]) -> T:
        """Every request is safe to repeat, so one that a dying supervisor dropped is sent again."""
        secrets = self._config.secrets_here()
        envelope = Envelope(PROTOCOL, request, self._keyring.credentials, secrets, this_process())
        has_secrets = secrets.keys() >= set(self._config.secret_names)  # a successor needs them
        if isinstance(request, Submit) or (isinstance(request, Configure) and has_secrets):
            envelope.fingerprint = fingerprint()
        try:
            reply = self._negotiate(envelope)
        except NotLaunchedError:
            raise
        except ClusterToolError:
            with opened(self._state.store) as store:  # the likeliest cause has a way back
                store.verify()
            raise
        is_shutdown = isinstance(request, Cancel) and request.reason is StopReason.SHUTDOWN
        is_change = isinstance(request, Submit | Cancel | Resume | ReadAgain) and not is_shutdown
        # An earlier release made none.
        if is_change or (isinstance(request, Configure) and not self._state.backup.exists()):
            back_up(self._state)
        return read_reply(request, reply)

    def connect(self) -> socket.socket:
        return line_to(self._state.socket)

    def _negotiate(self, envelope: Envelope[Message[T]]) -> Reply:
        try:
            return negotiate(envelope, self._send)
        except OtherVersionError:
            self._daemon.stop()  # its trials run on, and the next one adopts them
            return negotiate(envelope, self._send)

    def _send(self, line: bytes) -> bytes:
        for tried in range(TRIES):
            follow_supervisor(self.connect, PROTOCOL)
            if text := self._exchange(line):
                return text
            self._start(wait_s=DYING_S if tried else 0)
        raise ClusterToolError(f"The supervisor does not answer. See {self._daemon.log}")

    def _start(self, wait_s: float) -> None:
        self._daemon.is_running(wait_s)
        secrets = self._config.secret_names
        env = {name: value for name, value in os.environ.items() if name not in secrets}
        self._daemon.start(env, self._check_launched)

    def _check_launched(self) -> None:
        deployment = self._state.read()
        if not deployment or not deployment.launched or deployment.supervisor_node:
            raise NotLaunchedError(f"`{self._state.path.name}` is not launched. Run: fab launch")

    def _exchange(self, line: bytes) -> bytes:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(ANSWER_S)
            try:
                connection.connect(str(self._state.socket))
                connection.sendall(line)
                with connection.makefile("rb") as replies:
                    reply = replies.readline()
            except TimeoutError:
                raise ClusterToolError(
                    f"The supervisor gave no answer in {ANSWER_S}s. See {self._daemon.log}"
                ) from None
            except OSError:
                return b""
        return reply if reply.endswith(b"\n") else b""
