"""A connection that Fabric sets up and paramiko carries, with host keys checked."""

from __future__ import annotations

import contextlib
import functools
import logging
import socket
import threading
from typing import Any

import fabric
import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from clustertool.errors import LoginError, NodeError, UnreachableError
from clustertool.ssh import penalties
from clustertool.ssh.hostkeys import HostKeyCheck
from clustertool.ssh.link import ByteStream, Channel
from clustertool.ssh.logins import Login, RefusedError
from clustertool.ssh.settings import Settings

READ_BYTES = 120 << 10
HANDSHAKE_WAKE_S = 1.0
WAKES_PER_SILENCE = 6  # paramiko's own ten a second cost 8% of a core at 200 idle connections

# Without a handler, Python prints paramiko's tracebacks of failures that we report ourselves.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
_building = threading.Lock()  # Fabric's Config is not safe to share between threads


class DroppedError(UnreachableError):
    """The server hung up before the handshake, as a busy sshd does past MaxStartups."""


class SessionRefusedError(NodeError):
    """The connection is alive, but has as many sessions as MaxSessions allows."""


class ParamikoLink:
    def __init__(
        self,
        settings: Settings,
        stream: ByteStream,
        host_keys: HostKeyCheck,
        login: Login,
        penalty: penalties.Penalty,
        connect_s: float,
        silence_s: float,
    ) -> None:
        self.name = f"{settings.user}@{settings.target.host}"
        self._connect_s = connect_s
        self._closed = threading.Event()
        self._socket = _WatchedSocket(stream)

        def make_transport(sock: Any, **options: Any) -> paramiko.Transport:
            transport = paramiko.Transport(sock, **options)
            security = transport.get_security_options()
            security.key_types = host_keys.preferring_known(tuple(security.key_types))
            security.ciphers = sorted(
                security.ciphers, key=lambda name: "gcm" not in name
            )  # quicker
            return transport

        options = {"sock": self._socket, "transport_factory": make_transport}
        options |= {"banner_timeout": connect_s, "channel_timeout": silence_s}
        with _building:
            connection = fabric.Connection(
                settings.hostname,
                user=settings.user,
                port=settings.port,
                config=_fabric_config(),
                connect_timeout=connect_s,
            )
        connection.connect_kwargs = {**options, "auth_strategy": login}
        connection.client.set_missing_host_key_policy(host_keys)
        try:
            connection.open()
        except BaseException as error:
            hung_up = self._socket.hung_up
            connection.client.close()
            greeting = self._socket.greeting
            if penalties.penalises(greeting.decode(errors="replace")):
                is_refused = isinstance(error, RefusedError)
                penalty.add(penalties.FAILED_LOGIN_S if is_refused else penalties.NO_LOGIN_S)
            if isinstance(error, IncompatiblePeer):
                raise LoginError(f"no algorithm in common: {error}") from None
            if not isinstance(error, paramiko.SSHException | OSError | EOFError):
                raise
            if greeting.startswith(penalties.REFUSAL):
                raise DroppedError(
                    f"it turns our connections away. {penalties.EXPLANATION}"
                ) from None
            if hung_up:
                raise DroppedError("the connection was closed during the SSH handshake") from None
            raise UnreachableError(f"no SSH handshake in {connect_s:g}s") from None
        self._transport: paramiko.Transport = connection.transport
        self._socket.watch(silence_s)
        threading.Thread(target=self._ping, args=(silence_s / 3,), daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._transport.is_active()

    def execute(self, command: str) -> Channel:
        try:
            channel = self._open_session()
            channel.exec_command(command)
        except (paramiko.SSHException, OSError, EOFError) as error:
            reason = str(error) if self.is_alive else "the connection was lost"
            raise UnreachableError(f"could not start a command: {reason}") from None
        return channel

    def tunnel(self, host: str, port: int) -> ByteStream:
        try:
            return self._transport.open_channel(
                "direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=self._connect_s
            )
        except (paramiko.SSHException, OSError, EOFError) as error:
            reason = getattr(error, "text", error)
            raise UnreachableError(f"cannot reach {host}:{port} from there: {reason}") from None

    def close(self) -> None:
        self._closed.set()
        self._transport.close()

    def _open_session(self) -> paramiko.Channel:
        try:
            return self._transport.open_session()
        except paramiko.SSHException as error:
            # Of two threads that are refused at once, paramiko tells only one why.
            is_refusal = isinstance(error, paramiko.ChannelException) or "Unable to" in str(error)
            if is_refusal and self.is_alive:
                raise SessionRefusedError("its sshd refused a session (MaxSessions)") from None
            raise

    def _ping(self, every_s: float) -> None:
        """paramiko's own keepalive asks for no answer, so it never notices a silent host."""
        with contextlib.suppress(paramiko.SSHException, OSError, EOFError):
            while not self._closed.wait(every_s) and self.is_alive:
                self._transport.global_request("keepalive@openssh.com", wait=True)


@functools.cache
def _fabric_config() -> Any:
    # Empty: `ssh -G` has already read the user's configuration, and more exactly.
    return fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)


class _WatchedSocket:
    """Ends the connection once nothing has arrived for too long."""

    def __init__(self, stream: ByteStream) -> None:
        self._silence_limit_s = float("inf")
        self._wake_s = HANDSHAKE_WAKE_S
        self.hung_up = False
        self.greeting = b""  # the first bytes that came
        self._closed = False  # paramiko reads this
        self._stream = stream
        self._silent_s = 0.0
        self._unread = memoryview(b"")
        stream.settimeout(self._wake_s)

    def watch(self, silence_limit_s: float) -> None:
        self._silence_limit_s = silence_limit_s
        self._wake_s = max(HANDSHAKE_WAKE_S, silence_limit_s / WAKES_PER_SILENCE)
        self._stream.settimeout(self._wake_s)

    def settimeout(self, timeout: float | None) -> None:
        pass

    def recv(self, size: int) -> bytes:
        """paramiko asks for a packet in several small pieces."""
        if not self._unread:
            self._unread = memoryview(self._receive())
        data, self._unread = self._unread[:size], self._unread[size:]
        return bytes(data)

    def _receive(self) -> bytes:
        wake_s = self._wake_s
        try:
            data = self._stream.recv(READ_BYTES)
        except TimeoutError:
            # Counted, not clocked: time in which we were suspended is not the host's silence.
            self._silent_s += wake_s
            if self._silent_s >= self._silence_limit_s:
                return b""
            raise
        except OSError:
            data = b""
        self._silent_s, self.hung_up = 0.0, not data
        self.greeting = self.greeting or data[:1000]
        return data

    def send(self, data: bytes) -> int:
        try:
            return self._stream.send(data)
        except ConnectionError:
            self.hung_up = True
            raise

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError, EOFError):
            self._stream.shutdown(socket.SHUT_RDWR)  # wakes the thread that is reading
        with contextlib.suppress(OSError, EOFError):
            self._stream.close()
