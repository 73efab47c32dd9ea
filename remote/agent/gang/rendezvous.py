"""The nodes of an attempt find each other. No program starts before all of them are ready.

The lead listens on a port, and publishes an invitation in its pulse. The supervisor starts the
others with it. Each connects, and so learns by which addresses the two reach each other. One that
cannot see the lead's folder works apart in its own, and is sent the checkpoints.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import hmac
import os
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from ..attempt.ports import reserve_port
from ..attempt.records import AttemptRecord
from ..files import read_bytes, refresh, write_bytes
from ..networks import interface_of, nearest_first, offered, read_interfaces
from ..scope import VISIBLE_GPUS, Scope
from ..spot_notice import notice_of
from .checkpoint_copy import receive_checkpoints, send_checkpoints
from .membership import GangMembership
from .wire import Wire, await_any

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, Pulse

POLL_S = 0.2
CONNECT_S = 3.0
SLOW_S = 20.0
MOST_STRANGERS = 256
PROOF = ".meeting"
LOOPBACK = "127.0.0.1"


class Cancelled(Exception):
    """The attempt is over before its program has started."""

    def __init__(self, end: AttemptEnd | None = None) -> None:
        self.end: AttemptEnd = end or {}


class Invitation(NamedTuple):
    addresses: list[str]
    door: int  # the port. Stored in pulses under this name.
    secret: str
    folder: str
    checkpoint: str  # from the trial's folder, unless it starts with / or ~


class _Member:
    def __init__(self, scope: Scope, spec: AttemptSpec, record: AttemptRecord) -> None:
        self._scope, self._spec, self._record = scope, spec, record
        assert spec["gang"]
        self._gang = spec["gang"]
        self._names: list[str] = self._gang["names"]
        self._env = {**os.environ, **spec["env"]}
        self._gpus = len([gpu for gpu in self._env.get(VISIBLE_GPUS, "").split(",") if gpu])
        self._interfaces = read_interfaces()

    def _seat(self, address: str) -> dict[str, Any]:
        slots = self._gang["processes"] or self._gpus or 1
        processes = slots if self._gang["launcher"] == "torchrun" else 1
        return {"addresses": address, "processes": processes, "slots": slots}

    def _membership(self, agreed: dict[str, Any], secret: str) -> GangMembership:
        rank = self._gang["rank"]
        membership = GangMembership(
            rank=rank,
            names=self._names,
            secret=secret,
            interface=interface_of(agreed["addresses"][rank], self._interfaces),
            gpus=self._gpus,
            join_timeout_s=self._gang["join_timeout_s"],
            folder=self._record.folder,
            **agreed,
        )
        write_bytes(membership.hostfile, membership.hostfile_text().encode())
        return membership

    def _check_for_stop(self) -> None:
        if request := self._record.stop_request():
            raise Cancelled(
                {"stopped": True, "cause": request["reason"], "detail": request["detail"]}
            )
        if notice := notice_of(self._scope):
            raise Cancelled({"stopped": True, "cause": "noticed", "detail": notice})


class RendezvousServer(_Member):
    """On the lead."""

    def assemble(
        self, folder: Path, checkpoint: str, pulse: Pulse
    ) -> tuple[GangMembership, dict[int, Wire]]:
        """Adds to `pulse` what tells where each rank's log is."""
        addresses = [LOOPBACK] if self._scope.token else offered(self._interfaces, self._env)
        secret = os.urandom(32).hex()
        self._wires: dict[int, Wire] = {}
        self._seats: dict[int, dict[str, Any]] = {}
        try:
            write_bytes(folder / PROOF, _proof(secret).encode())
            place = (addresses[0] if len(addresses) == 1 else "", 0)
            with socket.create_server(place, backlog=len(self._names) + 8) as listener:
                invitation = Invitation(
                    addresses, listener.getsockname()[1], secret, str(folder), checkpoint
                )
                self._admit(listener, invitation, pulse)
            apart = sorted(rank for rank, seat in self._seats.items() if seat["is_apart"])
            self._lend(folder, apart)
        except BaseException:
            for wire in self._wires.values():
                wire.close()
            raise
        finally:
            (folder / PROOF).unlink(missing_ok=True)
        reached = collections.Counter(wire.own_address for wire in self._wires.values())
        own = self._seat(max(reached, key=reached.__getitem__, default=addresses[0]))
        seats = [own, *(self._seats[rank] for rank in sorted(self._seats))]
        with reserve_port() as holder:
            port = holder.getsockname()[1]
        agreed = {"port": port, **{key: [seat[key] for seat in seats] for key in own}}
        membership = self._membership(agreed, secret)
        for wire in self._wires.values():
            wire.say(agreed=agreed)
        pulse.update({"ranks": membership.processes, "apart": apart})
        return membership, self._wires

    def _admit(self, listener: socket.socket, invitation: Invitation, pulse: Pulse) -> None:
        began, is_slow = time.monotonic(), False
        self._record.write_pulse({**pulse, "invitation": invitation._asdict()})
        listener.setblocking(False)
        unknown: list[Wire] = []
        try:
            while missing := [n for r, n in enumerate(self._names) if r and r not in self._seats]:
                self._check_for_stop()
                waited_s = time.monotonic() - began
                # Twice, so that a node that cannot connect is the first to say why.
                if waited_s > 2 * self._gang["join_timeout_s"]:
                    raise Cancelled(
                        {"lost": f"{', '.join(missing)} did not join in {waited_s:.0f}s"}
                    )
                if waited_s > SLOW_S and not is_slow:
                    is_slow, where = True, _where(invitation)
                    pulse["notes"].append(f"it waited for {', '.join(missing)} to reach {where}")
                    self._record.write_pulse({**pulse, "invitation": invitation._asdict()})
                await_any([listener, *unknown], POLL_S)
                with contextlib.suppress(BlockingIOError, ConnectionError):
                    unknown.append(Wire(listener.accept()[0], self._gang["patience_s"]))
                    unknown[-1].say(proof=_proof(invitation.secret))
                if len(unknown) > MOST_STRANGERS + len(missing):
                    unknown.pop(0).close()
                unknown[:] = [wire for wire in unknown if self._is_unknown(wire, invitation)]
        finally:
            for wire in unknown:
                wire.close()

    def _is_unknown(self, wire: Wire, invitation: Invitation) -> bool:
        """False once it has a seat, or is sent away."""
        if (hello := wire.hear()) is None:
            return wire.is_open
        shown = str(hello.get("secret")).encode(errors="replace")
        if hmac.compare_digest(shown, invitation.secret.encode()):
            self._wires[hello["rank"]], self._seats[hello["rank"]] = wire, hello["seat"]
        else:
            wire.close()
        return False

    def _lend(self, folder: Path, apart: list[int]) -> None:
        for rank, wire in self._wires.items():
            try:
                if rank in apart:
                    send_checkpoints(wire, folder, self._spec["checkpoints"], self._check_for_stop)
                    wire.say(sent=True)
                while rank in apart and wire.is_open and not wire.hear(POLL_S):
                    self._check_for_stop()
                wire.hear()
            except (ConnectionError, socket.timeout, TimeoutError):
                wire.close()
            if not wire.is_open:
                raise Cancelled({"lost": f"{self._names[rank]} left before the start"})


class RendezvousClient(_Member):
    """On every other node."""

    def join(self, own_folder: Callable[[], Path]) -> tuple[GangMembership, Wire, Path]:
        """`own_folder` makes one, if the lead's is out of sight."""
        if not self._gang["invitation"]:  # the others have met without it
            raise Cancelled
        invitation = Invitation(**self._gang["invitation"])
        folder = Path(invitation.folder)
        is_apart = not _shows(folder, invitation.secret)
        folder = own_folder() if is_apart else folder
        wire = self._knock(invitation)
        try:
            seat = {**self._seat(wire.own_address), "is_apart": is_apart}
            wire.say(secret=invitation.secret, rank=self._gang["rank"], seat=seat)
            if is_apart:
                receive_checkpoints(wire, folder, lambda: self._await(wire))
                wire.say(is_ready=True)
            return self._membership(self._await(wire)["agreed"], invitation.secret), wire, folder
        except (ConnectionError, socket.timeout, TimeoutError):
            wire.close()
            raise Cancelled from None  # the lead will say what happened
        except BaseException:
            wire.close()
            raise

    def _knock(self, invitation: Invitation) -> Wire:
        deadline, problem = time.monotonic() + self._gang["join_timeout_s"], ""
        while time.monotonic() < deadline:
            for address in nearest_first(invitation.addresses, self._interfaces):
                self._check_for_stop()
                try:
                    connection = socket.create_connection((address, invitation.door), CONNECT_S)
                except OSError as error:
                    problem = error.strerror or str(error)
                    continue
                wire = Wire(connection, self._gang["patience_s"])
                if wire.hear(CONNECT_S) == {"proof": _proof(invitation.secret)}:
                    return wire
                wire.close()
                problem = "something else answers there"
            time.sleep(POLL_S)
        why = (
            f"it cannot reach {self._names[0]} at {_where(invitation)}: {problem}. "
            "The nodes of a trial need all TCP ports open to each other"
        )
        raise Cancelled({"error": why})

    def _await(self, wire: Wire) -> dict[str, Any]:
        """The lead has a deadline of its own, and hangs up then."""
        while (message := wire.hear(POLL_S)) is None:
            self._check_for_stop()
            if not wire.is_open:
                raise ConnectionError
        return message


def _proof(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _where(invitation: Invitation) -> str:
    return f"{' or '.join(invitation.addresses)}, port {invitation.door}"


def _shows(folder: Path, secret: str) -> bool:
    """The same path on another machine may be another folder."""
    for place in (folder.parent.parent, folder.parent, folder):
        refresh(place)
    try:
        return read_bytes(folder / PROOF) == _proof(secret).encode() and os.access(folder, os.W_OK)
    except OSError:
        return False
