"""What an agent is told of an attempt. No I/O."""

from __future__ import annotations

import shlex

from msgspec.structs import asdict, replace

from clustertool.model.node import Node
from clustertool.model.plan import SweepPlan, python_of
from clustertool.model.space import Setting, texts, typed
from clustertool.model.sweeps import Attempt, Code, EarlierRun, SweepRecord, Trial, folder_of
from clustertool.model.visible_gpus import Gpu, variables
from clustertool.nodes.protocol import AttemptLimits, AttemptSpec, FollowerSpec, GangSpec
from clustertool.nodes.ship.snapshots import digest
from clustertool.results.series import base_of

LEAST_TIMEOUT_S = 0.001  # zero would mean no limit


def spec_of(
    attempt: Attempt,
    trial: Trial,
    sweep: SweepRecord,
    setting: Setting,
    node: Node,
    node_env: dict[str, str],
    place: int = 0,
    patience_s: float = 120,
    devices: tuple[Gpu, ...] = (),
    has_closed_ports: bool = False,
) -> AttemptSpec:
    """For the node at that `place`. Its nodes give each other up after `patience_s` of silence."""
    plan, params = sweep.plan, texts(setting)
    script, resume_script, values = plan.scripts(setting)
    slot = _slot_variables(attempt.places[place].gpus, node, devices)
    names = {"CLUSTERTOOL_TRIAL": attempt.trial, "CLUSTERTOOL_SWEEP": attempt.sweep}
    # Again after `activate`, which may choose GPUs of its own.
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in slot.items())
    clocks = plan.clocks
    has_moved = trial.last_node not in ("", node.name) and not sweep.shared
    is_plain_retry = trial.failures and not trial.home  # which has nothing to lose
    # A copy, since another thread encodes it.
    # A store that is restored from a copy may not know what was drawn since.
    ticket = replace(attempt, setting=setting) if plan.method.distributions else replace(attempt)
    gang = (
        GangSpec(
            rank=place,
            names=attempt.nodes,
            launcher=plan.gang.launcher,
            processes=plan.gang.processes,
            python=python_of(plan.command.text),
            join_timeout_s=plan.gang.join_timeout_s,
            needs_token=not (has_closed_ports or plan.gang.allows_open_ports),
            patience_s=patience_s,
            invitation=attempt.pulse.invitation if attempt.pulse and place else None,
        )
        if plan.gang
        else None
    )
    spec = AttemptSpec(
        key=attempt.key,
        trial=attempt.trial,
        number=attempt.number,
        folder=attempt.folder,
        ticket=ticket,
        setting=setting,
        origin=EarlierRun(node.name, attempt.folder, attempt.fence),
        version=version_of(attempt.code, plan),
        gang=gang,
        exports=exports,
        script=script,
        resume_script=resume_script,
        env={**node_env, **plan.env, **values, **names, **slot},
        params=typed(setting),
        metric=base_of(plan.metric.name) if plan.metric else "",
        pattern=plan.metric.pattern if plan.metric else "",
        tty=plan.tty,
        stop_signal=plan.stop_signal,
        stop_grace_s=plan.stop_grace_s,
        checkpoints=plan.resuming.pattern,
        keep_checkpoints=plan.resuming.keep,
        resume_from=plan.resuming.start_for(params),
        rejected=trial.rejected,
        predecessors=[
            folder_of(sweep, trial.id, n) for n in reversed(range(trial.first_fence, attempt.fence))
        ],
        left_behind=trial.last_node if has_moved and not is_plain_retry else "",
        limits=AttemptLimits(
            stall_after_s=clocks.stall_after_s,
            startup_s=clocks.startup_s,
            slice_s=clocks.slice_s,
            timeout_s=clocks.timeout_s and max(LEAST_TIMEOUT_S, clocks.timeout_s - trial.seconds),
            progress=clocks.progress,
            has_reported=trial.has_reported,
        ),
    )
    return replace(spec, **asdict(follower_of(spec))) if place else spec


def version_of(code: Code, plan: SweepPlan) -> str:
    """A result on the storage counts only for a sweep with the same."""
    return digest([code.version, plan.command.text])


def follower_of(spec: AttemptSpec) -> FollowerSpec:
    """The lead has the metrics and the clocks. Another rank can stall, if it shows progress."""
    is_ray = spec.gang and spec.gang.launcher == "ray"
    limits = AttemptLimits(
        stall_after_s=0 if is_ray else spec.limits.stall_after_s,
        progress=(*spec.limits.progress, spec.metric),
        may_be_silent=True,
    )
    return FollowerSpec(limits)


def _slot_variables(
    gpus: tuple[int, ...] | None, node: Node, devices: tuple[Gpu, ...]
) -> dict[str, str]:
    if gpus is None and node.gpus != ():
        return {}
    return variables(gpus or (), devices)
