"""What the loop tells others of the scheduler's state. No I/O."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.model.readiness import Readiness, SetUpStep
from clustertool.model.sweeps import SweepStage
from clustertool.scheduler.demand import needed_nodes
from clustertool.scheduler.state import NodePhase, NodeState, SchedulerState
from clustertool.scheduler.wait_reasons import wait_status
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.protocol import Workload


def is_active(scheduler: SchedulerState, deployment: Deployment, now: float) -> bool:
    """Set-up, trials or hooks are under way, or will be by themselves."""
    return any(
        scheduler.nodes[node.name].phase is NodePhase.SETTING_UP for node in deployment.nodes
    ) or any(
        sweep.running or not wait_status(scheduler, name, now).stuck
        for name, sweep in scheduler.sweeps.items()
        if sweep.is_unfinished or sweep.record.ending.stage is SweepStage.HOOKS
    )


def workload_of(
    scheduler: SchedulerState, deployment: Deployment, active_at: float, staged: bool
) -> Workload:
    nodes = [scheduler.nodes[node.name] for node in deployment.nodes]
    sweeps = [sweep for sweep in scheduler.sweeps.values() if sweep.is_unfinished]
    machines = deployment.nodes + deployment.former
    noticed = {name for name, node in scheduler.nodes.items() if node.notice}
    return Workload(
        busy=frozenset(
            node for s in sweeps for attempt in s.running.values() for node in attempt.nodes
        ),
        active_at=active_at,
        staged=staged,
        all_ready=all(node.connected and node.phase is not NodePhase.SETTING_UP for node in nodes),
        grace_s=max((sweep.record.plan.stop_grace_s for sweep in sweeps), default=0),
        doomed=frozenset(n.instance.id for n in machines if n.instance and n.name in noticed),
        is_done=scheduler.is_done(),
    )


def with_demand(workload: Workload, scheduler: SchedulerState, now: float) -> Workload:
    nodes = scheduler.nodes.values()
    return replace(
        workload,
        needed=needed_nodes(scheduler, now),
        occupied=frozenset(node.name for node in nodes if node.attempts or node.strays),
        setting_up=frozenset(node.name for node in nodes if node.phase is not NodePhase.SETTLED),
        uses={node.name: node.uses for node in nodes},
    )


def slow_step(step: SetUpStep | None) -> str:
    """The others are over before anyone could read of them."""
    return step.text if step and step.kind in ("upload", "cache", "run") else ""


def readiness_of(node: NodeState, last_step: SetUpStep | None) -> Readiness:
    step = last_step if node.phase is NodePhase.SETTING_UP else None
    return Readiness(
        node=node.name,
        stage=step.text if step else node.problem or "ready",
        settled=node.phase is NodePhase.SETTLED,
        ready=not node.problem,
        connected=node.connected,
        needs_login=node.needs_user and not node.connected,
        mounted=bool(last_step and last_step.kind != "mount"),
        step=step,
    )
