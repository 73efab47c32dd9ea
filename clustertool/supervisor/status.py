"""What the loop tells others of the scheduler's state. No I/O."""

from __future__ import annotations

from clustertool.model.readiness import CONNECTING, SETTING_UP, Readiness
from clustertool.model.sweeps import SweepStage
from clustertool.nodes.provision import MOUNTING
from clustertool.scheduler.state import NodeState, SchedulerState
from clustertool.scheduler.wait_reasons import wait_status
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.protocol import Workload


def is_active(scheduler: SchedulerState, deployment: Deployment, now: float) -> bool:
    """Set-up, trials or hooks are under way, or will be by themselves."""
    return any(
        scheduler.nodes[node.name].problem == SETTING_UP for node in deployment.nodes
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
        all_ready=all(node.connected and node.problem != SETTING_UP for node in nodes),
        grace_s=max((sweep.record.plan.stop_grace_s for sweep in sweeps), default=0),
        doomed=frozenset(n.instance.id for n in machines if n.instance and n.name in noticed),
        is_done=scheduler.is_done(),
    )


def slow_step(set_up_stage: str) -> str:
    """The others are over before anyone could read of them."""
    return set_up_stage if set_up_stage.startswith(("uploading", "caching", "running")) else ""


def readiness_of(node: NodeState, set_up_stage: str) -> Readiness:
    stage = node.problem or "ready"
    return Readiness(
        node=node.name,
        stage=(set_up_stage or stage) if stage == SETTING_UP else stage,
        settled=stage not in (CONNECTING, SETTING_UP),
        ready=not node.problem,
        connected=node.connected,
        needs_login=node.needs_user and not node.connected,
        mounted=set_up_stage not in ("", MOUNTING),
    )
