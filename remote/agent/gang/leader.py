"""An attempt on the first of its nodes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

from ..attempt.records import AttemptRecord
from ..attempt.role import End, Role
from ..scope import Scope
from .ranks import Lead
from .rendezvous import Cancelled, RendezvousServer


def lead(
    scope: Scope,
    spec: dict[str, Any],
    record: AttemptRecord,
    folder: Path,
    checkpoint: str,
    pulse: dict[str, Any],
    run_with: Callable[[Role], End],
) -> End:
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
