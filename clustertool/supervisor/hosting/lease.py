"""Which machine runs the supervisor, where several share the home folder.

File locks may not reach from one machine to another, so a claim is a file, `claims/N`, which only
one contender can make. The highest holds, for as long as its holder keeps touching it.
"""

from __future__ import annotations

import contextlib
import enum
import os
import secrets
import select
import shutil
import struct
import threading
import time
from pathlib import Path
from typing import NamedTuple

RENEW_S = 1.0
WATCH_S = 4.0  # a claim that is not renewed for this long has no holder that is well
VALID_S = 30.0  # from its last renewal, after which the supervisor ends itself
EXPIRY_S = 60  # after which another machine may take over
DEADLINES = "CLUSTERTOOL_LEASE_FD"
SERVICE = "CLUSTERTOOL_SERVICE"  # the script that can start another watchdog

RESERVED, RELEASED = 0, -1  # in the place of a pid
_DEADLINE = struct.Struct("d")


class Claim(NamedTuple):
    host: str
    boot: str  # within which a pid means something
    pid: int
    birth: str = "-"


class Verdict(enum.Enum):
    FREE = enum.auto()
    HELD = enum.auto()
    UNKNOWN = enum.auto()


class Sighting(NamedTuple):
    """What a contender has seen of a claim."""

    is_alive: bool  # its pid is, on this machine
    is_renewed: bool  # while it watched
    watched_s: float
    age_s: float  # of the last renewal, by the clock of the file system


def judge(claim: Claim, own: Claim, seen: Sighting) -> Verdict:
    if claim.pid == RELEASED:
        return Verdict.FREE
    is_here = claim.boot == own.boot
    if is_here and not seen.is_alive:
        return Verdict.FREE
    if seen.is_renewed or (is_here and seen.age_s < WATCH_S):
        return Verdict.HELD
    # Clocks may differ, and two machines may have one name. So it is always watched for a while.
    has_rebooted = claim.host == own.host and not is_here
    has_expired = max(seen.age_s, seen.watched_s) >= EXPIRY_S
    is_over = seen.watched_s >= WATCH_S and (has_rebooted or has_expired)
    return Verdict.FREE if is_over else Verdict.UNKNOWN


class Lease:
    def __init__(self, folder: Path, host: str) -> None:
        self._folder = folder
        self._own = Claim(host, this_boot(), os.getpid(), _birth(os.getpid()))

    def reserve(self) -> Claim:
        """For this machine, unless it is held. Returns the claim that holds."""
        return self._contend(self._own._replace(pid=RESERVED))

    def acquire(self) -> bool:
        return self._contend(self._own) == self._own

    def renew(self) -> bool:
        """False if another has taken over. A new time takes no room on a disk that is full."""
        number, claim = self._newest()
        if claim == self._own:
            os.utime(self._folder / str(number))
        return claim == self._own

    def release(self) -> None:
        number, claim = self._newest()
        if claim == self._own:
            self._add(number + 1, self._own._replace(pid=RELEASED))

    def _contend(self, wanted: Claim) -> Claim:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        while True:
            number, claim = self._newest()
            if claim == wanted:
                return claim
            with contextlib.suppress(FileNotFoundError):  # a newer one has replaced it
                if claim and self._watch(number, claim) is Verdict.HELD:
                    return claim
                self._add(number + 1, wanted)

    def _watch(self, number: int, claim: Claim) -> Verdict:
        path, began = self._folder / str(number), time.monotonic()
        first = _modified(path)
        while True:
            os.utime(self._folder)
            now, last = self._folder.stat().st_mtime, _modified(path)
            is_alive = claim.pid > 0 and _birth(claim.pid) == claim.birth
            seen = Sighting(is_alive, last != first, time.monotonic() - began, now - last)
            if (verdict := judge(claim, self._own, seen)) is not Verdict.UNKNOWN:
                return verdict
            time.sleep(RENEW_S / 5)

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(self._folder) if name.isdigit())

    def _newest(self) -> tuple[int, Claim | None]:
        for number in self._numbers()[-1:]:
            try:
                host, boot, pid, birth = (self._folder / str(number)).read_text().split()
                return number, Claim(host, boot, int(pid), birth)
            except FileNotFoundError:
                return self._newest()
            except ValueError:  # after a power cut
                return number, None
        return 0, None

    def _add(self, number: int, claim: Claim) -> None:
        """Whether that worked is for `_newest` to say: over NFS, a link that failed may exist."""
        draft = self._folder / f".{secrets.token_hex(8)}"
        try:
            draft.write_text(" ".join(map(str, claim)) + "\n")
            with contextlib.suppress(FileExistsError):
                os.link(draft, self._folder / str(number))
        finally:
            draft.unlink(missing_ok=True)
        for old in self._numbers()[:-1]:
            (self._folder / str(old)).unlink(missing_ok=True)


def extend(pipe: int, renewed_at: float) -> None:
    """Tell the supervisor until when it may run."""
    with contextlib.suppress(BlockingIOError, BrokenPipeError):
        os.write(pipe, _DEADLINE.pack(renewed_at + VALID_S))


def end_with_lease() -> None:
    """In the supervisor: end it when its watchdog dies, hangs, or cannot renew the lease.

    A dead watchdog is replaced in this very process: the host may have no cron to do that.
    """
    if not (named := os.environ.pop(DEADLINES, "")):
        return
    pipe = int(named)
    os.set_inheritable(pipe, False)
    service, bash = os.environ.pop(SERVICE, ""), shutil.which("bash", path=os.defpath)

    def watch() -> None:
        deadline = time.monotonic() + VALID_S
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (data := os.read(pipe, _DEADLINE.size)):
                if service and bash:  # the system's, which a home that hangs does not hold up
                    with contextlib.suppress(OSError):
                        os.execv(bash, [bash, service, "revive"])
                break
            (deadline,) = _DEADLINE.unpack(data)
        os._exit(1)  # with no word in the log, whose disk may be what hangs

    threading.Thread(target=watch, daemon=True).start()


def this_boot() -> str:
    """As in the agent's relay."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.readlink('/proc/self/ns/pid')}"


def _birth(pid: int) -> str:
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "" if state == b"Z" else fields[18].decode()
    return ""


def _modified(path: Path) -> float:
    """Opening it makes an NFS client ask the server."""
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime
