"""One connection a host, opened when first needed, by whatever route `ssh` would take."""

from __future__ import annotations

import contextlib
import os
import random
import resource
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from clustertool.errors import LoginError, NodeError, UnreachableError
from clustertool.model.ssh_target import Target
from clustertool.ssh.connection import DroppedError, ParamikoLink
from clustertool.ssh.hostkeys import HostKeyCheck
from clustertool.ssh.link import ByteStream, Link
from clustertool.ssh.logins import Keyring, Login, RefusedError
from clustertool.ssh.openssh import OpenSshLink, ProcessChannel, environment
from clustertool.ssh.overflow import OverflowLink
from clustertool.ssh.own_shell import OwnShellLink
from clustertool.ssh.penalties import (
    FAILED_LOGIN_S,
    ROUTE_S,
    Countdown,
    Penalty,
    ProxyGate,
    ProxyRefusedError,
)
from clustertool.ssh.resolver import Resolver
from clustertool.ssh.routes import explained, key_folder, read_routes, route_name
from clustertool.ssh.settings import Settings, own_settings
from clustertool.util.trace import trace

HANDSHAKES = 32
HANDSHAKES_BY_PROXY = 8  # each may log in to one bastion, and sshd drops them past 10
BACK_OFF_S = (0.1, 0.2, 0.4, 0.8, 1.5, 2.5)
MAX_HOPS = 8
OPEN_FILES = 10_240


class Pool:
    def __init__(self, keyring: Keyring, connect_s: float, silence_s: float) -> None:
        self.keyring = keyring
        self.connect_s = connect_s
        self.silence_s = silence_s
        self._resolver = Resolver()
        self._links: dict[Target, Link] = {}
        self._failures: dict[Target, tuple[float, NodeError]] = {}
        self._locks: dict[Target, threading.RLock] = {}
        self._penalties: dict[str, Penalty] = {}
        self._gates: dict[str, ProxyGate] = {}
        self._handshakes = threading.BoundedSemaphore(HANDSHAKES)
        self._proxies = threading.BoundedSemaphore(HANDSHAKES_BY_PROXY)
        _allow_more_open_files()

    def settings(self, target: Target) -> Settings:
        return self._resolver.settings(target)

    def reread_settings(self) -> None:
        self._resolver = Resolver()

    def link(self, target: Target, hops: int = 0) -> Link:
        asked_at = time.monotonic()
        with self._locks.setdefault(target, threading.RLock()):
            link = self._links.get(target)
            if link and link.is_alive:
                return link
            # All who waited for a dead bastion share one failure, not a time-out each.
            failed_at, error = self._failures.get(target, (0.0, None))
            if error and failed_at >= asked_at:
                raise error
            try:
                link = self._links[target] = (
                    self._open_from_master(target)
                    if self.keyring.cluster
                    else self._open(self.settings(target), hops)
                )
            except NodeError as failure:
                trace(f"ssh {target.host}: failed:", str(failure))
                self._failures[target] = (time.monotonic(), failure)
                raise
            return link

    def drop(self, target: Target) -> None:
        if link := self._links.pop(target, None):
            link.close()

    def close(self) -> None:
        for target in reversed(list(self._links)):  # a bastion after the hosts behind it
            self.drop(target)

    def _open_from_master(self, target: Target) -> Link:
        folder = Path(key_folder(self.keyring.cluster)).expanduser()
        routes, name = read_routes(folder), route_name(target)
        if name in routes.own:
            return OwnShellLink(routes.login)
        if not (route := routes.others.get(name)):
            raise LoginError(
                routes.problems.get(name, "the master has no route to it. Run: fab launch")
            )
        try:
            return self._open(own_settings(route.target(folder)), hops=0)
        except NodeError as error:
            raise explained(error, route) from None

    def _open(self, settings: Settings, hops: int) -> Link:
        route = settings.proxy_jump or settings.proxy_command
        place = f"{settings.hostname} port {settings.port}" + f" through {route}" * bool(route)
        trace(f"ssh {settings.user}@{settings.target.host}: connect to", place)
        openssh = OpenSshLink(settings, self.keyring.credentials, self.connect_s, self.silence_s)
        if os.path.exists(settings.control_path or "") and openssh.has_open_master():
            return openssh
        if settings.needs_openssh or HostKeyCheck(settings).has_authority:
            return self._checked(openssh, settings)
        # Set once the system's ssh has got in where we were penalised for trying.
        by_openssh = Countdown(f"{settings.user}@{place} {settings.target.config}")
        may_try_openssh = not settings.target.known_hosts
        if may_try_openssh and by_openssh.left_s():
            try:
                return self._checked(openssh, settings)
            except LoginError:
                by_openssh.set(0)
                may_try_openssh = False
        # The nodes share a password; a bastion's is never offered to them.
        account = f"{settings.user}@{settings.hostname}" if hops else settings.user

        def another() -> Link:
            return self._connect(settings, Login(settings, self.keyring, account, False), hops)

        while True:
            login = Login(settings, self.keyring, account, may_try_openssh)
            try:
                return OverflowLink(self._connect(settings, login, hops), another)
            except RefusedError as refusal:
                if refusal.openssh_may_help:
                    may_try_openssh, was_penalised = False, self._penalty(settings).left_s() > 0
                    with contextlib.suppress(NodeError):
                        with self._proxies:
                            self._checked(openssh, settings, was_penalised)
                        if was_penalised:
                            by_openssh.set(ROUTE_S)
                        return openssh
                if not refusal.takes_password:
                    raise
                if not self.keyring.replace_password(account, login.password):
                    raise

    def _penalty(self, settings: Settings) -> Penalty:
        name = f"{settings.hostname} {settings.port} {settings.proxy_jump}"
        return self._penalties.setdefault(name, Penalty(name))

    def _checked(self, openssh: OpenSshLink, settings: Settings, may_penalise: bool = True) -> Link:
        self._penalty(settings).wait()
        try:
            openssh.check()
        except LoginError:
            if may_penalise:
                self._penalty(settings).add(FAILED_LOGIN_S)
            raise
        return openssh

    def _connect(self, settings: Settings, login: Login, hops: int) -> Link:
        for pause_s in BACK_OFF_S:
            with contextlib.suppress(DroppedError):
                return self._shake_hands(settings, login, hops)
            time.sleep(pause_s * random.uniform(0.5, 1.5))
        return self._shake_hands(settings, login, hops)

    def _shake_hands(self, settings: Settings, login: Login, hops: int) -> Link:
        penalty = self._penalty(settings)
        penalty.wait()
        with self._turn_at_proxy(settings):
            stream = self._stream_to(settings, hops)
            with self._handshakes:
                try:
                    host_keys = HostKeyCheck(settings)
                    return ParamikoLink(
                        settings, stream, host_keys, login, penalty, self.connect_s, self.silence_s
                    )
                except UnreachableError as error:
                    said = stream.complaint() if isinstance(stream, ProcessChannel) else ""
                    if "Permission denied" in said or "Host key verification" in said:
                        raise ProxyRefusedError(f"needs login at its proxy: {said}") from None
                    if said:
                        raise type(error)(f"{error} (its proxy said: {said})") from None
                    raise

    @contextlib.contextmanager
    def _turn_at_proxy(self, settings: Settings) -> Iterator[None]:
        if not settings.proxy_command:
            yield
            return
        # Without the host's own names, it is the same for all the hosts behind one bastion.
        name = settings.proxy_command.replace(settings.hostname, "").replace(
            settings.target.host, ""
        )
        with self._gates.setdefault(name, ProxyGate(name)).turn(), self._proxies:
            yield

    def _stream_to(self, settings: Settings, hops: int) -> ByteStream:
        if bastion := settings.target.bastion(settings.proxy_jump):
            if hops >= MAX_HOPS:
                raise LoginError("its ProxyJump goes round in a circle")
            try:
                return self.link(bastion, hops + 1).tunnel(settings.hostname, settings.port)
            except NodeError as error:
                kind = LoginError if isinstance(error, LoginError) else UnreachableError
                raise kind(f"bastion {bastion.host}: {error}") from None
        if settings.proxy_command:
            argv = ["/bin/sh", "-c", settings.proxy_command]
            return ProcessChannel(argv, environment(self.keyring.credentials))
        try:
            sock = socket.create_connection((settings.hostname, settings.port), self.connect_s)
        except TimeoutError:
            raise UnreachableError(f"no answer in {self.connect_s:g}s") from None
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise UnreachableError(f"{settings.hostname}:{settings.port}: {reason}") from None
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock


def _allow_more_open_files() -> None:
    """A Mac allows 256 by default, which is fewer than a large cluster has nodes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
