"""Stay clear of OpenSSH's PerSourcePenalties, which lock out plain `ssh` too.

From 9.8, each connection whose login fails adds to a penalty on our address, which runs down with
the clock and is enforced once it passes 15 s. We keep the same account, in files that all of this
user's commands and supervisors share.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator

from clustertool.errors import LoginError
from clustertool.util.deadline import HungError, from_disk
from clustertool.util.fanout import check_interrupt
from clustertool.util.home import state_home
from clustertool.util.trace import trace

FAILED_LOGIN_S = 5.0
NO_LOGIN_S = 1.0  # for hanging up first, as we do at a wrong host key
OWED_S = 5.0  # with one more failure of ours, and one of the user's own, it is still not enforced
MOST_S = 15.0
ROUTE_S = 24 * 3600.0
REFUSAL = b"Not allowed at this time"
EXPLANATION = (
    "sshd does that for up to ten minutes after failed logins from your address "
    "(PerSourcePenalties), or while too many logins are under way (MaxStartups). "
    "Stop whatever fails to log in there, and wait"
)


def penalises(version: str) -> bool:
    found = re.search(r"OpenSSH_(\d+)\.(\d+)", version)
    return bool(found and (int(found[1]), int(found[2])) >= (9, 8))


class Countdown:
    """It ends at a file's modification time. Without the file, this process still keeps it."""

    _is_hung = False  # the state folder, which must not keep `shutdown` from the nodes

    def __init__(self, name: str) -> None:
        self._path = state_home() / "logins" / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        self._end = 0.0

    def left_s(self) -> float:
        self._on_disk(self._read)
        return max(0.0, self._end - time.time())

    def set(self, seconds: float) -> None:
        self._end = time.time() + seconds
        self._on_disk(self._write)

    def _read(self) -> None:
        self._end = self._path.stat().st_mtime

    def _write(self) -> None:
        for folder in (self._path.parent.parent, self._path.parent):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._path.touch()
        os.utime(self._path, (self._end, self._end))

    def _on_disk(self, work: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(OSError):
                if not Countdown._is_hung:
                    from_disk(self._path, work)
        except HungError:
            Countdown._is_hung = True


class Penalty(Countdown):
    def add(self, seconds: float) -> None:
        self.set(min(MOST_S, self.left_s() + seconds))

    def wait(self) -> None:
        """Until another login may fail without harm."""
        give_up = time.monotonic() + MOST_S  # the clock may have been set back
        if self.left_s() > OWED_S:
            trace("ssh: wait after failed logins, for", f"{self.left_s() - OWED_S:.0f}s")
        while self.left_s() > OWED_S and time.monotonic() < give_up:
            check_interrupt()
            time.sleep(0.1)


class ProxyRefusedError(LoginError):
    """A ProxyCommand could not log in to its bastion."""


class ProxyGate:
    """Each ProxyCommand logs in to the bastion. One goes first, in case that is refused."""

    def __init__(self, command: str) -> None:
        self._penalty = Penalty(command)
        self._lock = threading.Lock()
        self._is_open = False
        self._refused_at, self._refusal = -math.inf, ""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        asked_at = time.monotonic()
        with contextlib.ExitStack() as alone:
            alone.enter_context(self._lock)
            if self._refused_at >= asked_at:
                raise ProxyRefusedError(self._refusal)
            if self._is_open:
                alone.close()
            self._penalty.wait()
            self._is_open = True
            try:
                yield
            except ProxyRefusedError as error:
                self._penalty.add(FAILED_LOGIN_S)
                self._is_open, self._refused_at, self._refusal = False, time.monotonic(), str(error)
                raise
