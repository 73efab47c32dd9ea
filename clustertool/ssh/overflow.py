"""More connections to a host whose MaxSessions allows too few commands on one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from clustertool.errors import NodeError
from clustertool.ssh.connection import SessionRefusedError
from clustertool.ssh.link import ByteStream, Channel, Link

MAX_CONNECTIONS = 32


class OverflowLink:
    def __init__(self, first: Link, connect: Callable[[], Link]) -> None:
        self.name = first.name
        self._links = [first]
        self._connect = connect
        self._growing = threading.Lock()
        self._is_closed = False

    @property
    def is_alive(self) -> bool:
        return any(link.is_alive for link in self._links)

    def execute(self, command: str) -> Channel:
        tried = self._living()
        if channel := _first_with_room(tried, command):
            return channel
        with self._growing:
            living = self._living()
            newer = [link for link in living if link not in tried]
            return _first_with_room(newer, command) or self._grow(living, command)

    def tunnel(self, host: str, port: int) -> ByteStream:
        return self._living()[0].tunnel(host, port)

    def close(self) -> None:
        self._is_closed = True
        for link in self._links:
            link.close()

    def _living(self) -> list[Link]:
        """Else a dead one, to say that the connection was lost."""
        return [link for link in self._links if link.is_alive] or self._links[:1]

    def _grow(self, living: list[Link], command: str) -> Channel:
        problem = "its sshd allows no more sessions on a connection (MaxSessions)"
        advice = "Ask its administrator to raise MaxSessions"
        if len(living) >= MAX_CONNECTIONS:
            raise SessionRefusedError(f"{problem}, and we have {len(living)} of those. {advice}")
        try:
            link = self._connect()
        except NodeError as error:  # of its own kind, since that says whether to try again
            raise type(error)(f"{problem}, and another connection failed: {error}") from None
        try:
            channel = link.execute(command)
        except BaseException as error:
            link.close()
            if isinstance(error, SessionRefusedError):
                raise SessionRefusedError(f"{problem}, not even one. {advice}") from None
            raise
        self._links = [*living, link]
        if self._is_closed:
            link.close()
        return channel


def _first_with_room(links: list[Link], command: str) -> Channel | None:
    for link in links:
        with contextlib.suppress(SessionRefusedError):
            return link.execute(command)
    return None
