"""How far each node has come in a launch. No I/O."""

from __future__ import annotations

from clustertool.model.node import name_of
from clustertool.model.readiness import LAUNCH_STEPS, Readiness
from clustertool.providers.cloud.fleet.state import FleetNode

TO_REQUEST = "to be requested"


def stage_of(rented: FleetNode) -> str:
    """Until the supervisor takes the node over."""
    if rented.problem:
        return rented.problem.text
    if rented.leaving:
        return "stopping its trials, to leave"
    if not rented.machine:
        return TO_REQUEST
    if rented.secured:
        return "connecting"
    return "booting" if rented.machine.state == "running" else "requested"


def readiness_of(rented: FleetNode, node: Readiness | None, checks_due: bool | None) -> Readiness:
    """`checks_due` tells whether its status checks are overdue; None, if they are not awaited."""
    machine = rented.machine
    node = node if rented.secured and not rented.leaving else None
    stage = node.stage if node else stage_of(rented)
    ready, settled = bool(node and node.ready), bool(node.settled if node else rented.problem)
    if ready and not rented.checked and checks_due is not None:
        late = "works, but its status checks did not pass within timeouts.launch"
        stage, ready, settled = late if checks_due else "status checks", False, checks_due
    if rented.replaces and not (node or rented.problem or rented.leaving):
        stage += f", as {rented.replaces}"
    passed = (
        bool(machine),
        bool(machine and machine.state == "running"),
        rented.checked,
        rented.secured,
        bool(node and node.mounted),
        bool(node and node.ready),
    )
    return Readiness(
        node=name_of(rented.rank),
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
        pending=bool(rented.problem and not rented.problem.needs_user),
    )
