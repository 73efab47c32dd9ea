"""How far each node has come in a launch. No I/O."""

from __future__ import annotations

from clustertool.model.node import name_of
from clustertool.model.readiness import LAUNCH_STEPS, Readiness
from clustertool.providers.cloud.fleet.reconciler import Seat

TO_REQUEST = "to be requested"


def stage_of(seat: Seat) -> str:
    """Until the supervisor takes the node over."""
    if seat.trouble:
        return seat.trouble.text
    if seat.leaving:
        return "stopping its trials, to leave"
    if not seat.machine:
        return TO_REQUEST
    if seat.secured:
        return "connecting"
    return "booting" if seat.machine.state == "running" else "requested"


def readiness_of(seat: Seat, node: Readiness | None, checks_due: bool | None) -> Readiness:
    """`checks_due` tells whether its status checks are overdue; None, if they are not awaited."""
    machine = seat.machine
    node = node if seat.secured and not seat.leaving else None
    stage = node.stage if node else stage_of(seat)
    ready, settled = bool(node and node.ready), bool(node.settled if node else seat.trouble)
    if ready and not seat.checked and checks_due is not None:
        late = "works, but its status checks did not pass within timeouts.launch"
        stage, ready, settled = late if checks_due else "status checks", False, checks_due
    if seat.replaces and not (node or seat.trouble or seat.leaving):
        stage += f", as {seat.replaces}"
    passed = (
        bool(machine),
        bool(machine and machine.state == "running"),
        seat.checked,
        seat.secured,
        bool(node and node.mounted),
        bool(node and node.ready),
    )
    return Readiness(
        node=name_of(seat.rank),
        stage=stage,
        settled=settled,
        ready=ready,
        connected=bool(node and node.connected),
        mounted=passed[4],
        step=node.step if node and stage == node.stage else None,
        instance=machine.instance if machine else None,
        steps=tuple(
            step for step, is_passed in zip(LAUNCH_STEPS, passed, strict=True) if is_passed
        ),
        pending=bool(seat.trouble and not seat.trouble.needs_user),
    )
