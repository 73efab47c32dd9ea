"""An attempt on the first of its nodes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Callable

from ..attempt.records import AttemptRecord
from ..attempt.role import RankRole
from ..scope import Scope
from .ranks import Lead
from .rendezvous import Cancelled, RendezvousServer

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec, Pulse


def lead(
    scope: Scope,
    spec: AttemptSpec,
    record: AttemptRecord,
    folder: Path,
    checkpoint: str,
    pulse: Pulse,
    run_with: Callable[[RankRole], AttemptEnd],
) -> AttemptEnd:
    try:
        membership, wires = RendezvousServer(scope, spec, record).assemble(
            folder, checkpoint, pulse
        )
    except Cancelled as cancelled:
        record.write_pulse(pulse)  # without the invitation
        return cancelled.end
    try:
        return run_with(Lead(spec, membership, folder, dict(wires)))
    except OSError as error:
        return {"fault": f"cannot start trials: {error}", "survivors": bool(wires)}
    finally:
        for wire in wires.values():
            wire.close()
