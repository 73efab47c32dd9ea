"""What a sweep is waiting for, in the user's words, and whether that will pass by itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from clustertool.model.host_ranges import fold
from clustertool.model.sweep_names import address_of
from clustertool.model.sweeps import SweepStage
from clustertool.scheduler.state import CORDONED, NodeState, SchedulerState, SweepState


class WaitStatus(Struct):
    paused: str
    waiting_for: list[str]  # what keeps queued trials from starting
    stuck: bool  # nothing runs, and nothing will start until the user acts
    passing: list[str] = []  # those of `waiting_for` that are only nodes on their way up


class _Obstacle(NamedTuple):
    text: str
    may_pass: bool = False  # by itself
    is_unfit: bool = False  # which is worth saying only when no node is of use


def wait_status(
    scheduler: SchedulerState, name: str, now: float, doing: Mapping[str, str] | None = None
) -> WaitStatus:
    """`doing` is the step of its set-up that each node is at."""
    sweep = scheduler.sweeps[name]
    if sweep.record.ending.stage is SweepStage.HOOKS:
        return _progress_of_hooks(scheduler, now)
    obstacles: dict[str, list[str]] = {}
    usable, unfit, passing = 0, set(), set()
    for node in scheduler.nodes.values() if sweep.waiting and not sweep.record.paused else ():
        if not node.removed and node.name in (sweep.record.hosts or scheduler.nodes):
            obstacle, may_pass, is_unfit = _obstacle(scheduler, sweep, node, now)
            usable += may_pass
            if node.is_coming_up and node.name not in sweep.record.held:
                if step := node.connected and doing and doing.get(node.name):
                    obstacle += f" ({step})"
                else:
                    passing.add(obstacle)
            if obstacle:
                obstacles.setdefault(obstacle, []).append(node.name)
            if is_unfit:
                unfit.add(obstacle)
    silent = []
    for attempt in sweep.running.values():
        for place, node in enumerate(scheduler.nodes[name] for name in attempt.nodes):
            if attempt.runs_at(place) and (not node.connected or node.hung_since is not None):
                silent += [] if place else [node]  # only the first reports on the trial
                if node.name not in obstacles.setdefault(node.obstacle, []):
                    obstacles[node.obstacle].append(node.name)
                if node.is_coming_up:
                    passing.add(node.obstacle)
    # While others answer, the trials of a lost one are about to be queued again.
    alone, unstored = not scheduler.network_works(), not scheduler.has_storage()
    unwatched = sum(
        (node.needs_user and not node.connected)
        or (alone and scheduler.is_lost(node, now))
        or (unstored and scheduler.is_hung(node, now))
        for node in silent
    )
    idle = len(sweep.running) == unwatched
    needed = sweep.gang.nodes if sweep.gang else 1
    stuck = sweep.is_unfinished and idle and usable < needed
    if not stuck:
        obstacles = {k: v for k, v in obstacles.items() if k not in unfit}
    lines = {text: f"{fold(names)}: {text}" for text, names in obstacles.items()}
    waiting_for = list(lines.values())
    if needed > 1 and sweep.waiting and not (sweep.running or sweep.record.paused):
        if usable < needed:
            waiting_for.append(f"{needed} nodes at once: only {usable} can serve")
        elif busy := [name for name in sweep.reserved_nodes if scheduler.nodes[name].attempts]:
            waiting_for.append(f"{fold(busy)}: trials to end, for {needed} nodes at once")
    return WaitStatus(
        sweep.record.paused, waiting_for, stuck, [lines[text] for text in sorted(passing)]
    )


def _progress_of_hooks(scheduler: SchedulerState, now: float) -> WaitStatus:
    master = scheduler.master()
    if not master:
        nodes = [node for node in scheduler.nodes.values() if not (node.connected or node.removed)]
        is_coming = any(not (n.needs_user or scheduler.is_lost(n, now)) for n in nodes)
        return WaitStatus(
            "", ["the master: unreachable, and `on_finish` runs there"], not is_coming
        )
    is_stuck = master.needs_user or scheduler.is_lost(master, now) or scheduler.is_hung(master, now)
    lines = [f"{master.name}: {master.obstacle or 'running `on_finish`'}"]
    return WaitStatus("", lines, is_stuck, lines if master.is_coming_up else [])


def _resume(scheduler: SchedulerState, name: str) -> str:
    return (
        f"fab resume --name {address_of(name, [one.record for one in scheduler.sweeps.values()])}"
    )


def _obstacle(
    scheduler: SchedulerState, sweep: SweepState, node: NodeState, now: float
) -> _Obstacle:
    """Why the node starts none of the sweep's trials."""
    name = sweep.record.name
    if node.name in sweep.record.held:
        return _Obstacle(f"held since kill-python, until: {_resume(scheduler, name)}")
    is_back_when_needed = not node.is_coming_up and (node.is_released or node.obstacle == CORDONED)
    if node.obstacle and not is_back_when_needed:
        is_down = node.needs_user or scheduler.is_lost(node, now) or scheduler.is_hung(node, now)
        return _Obstacle(node.obstacle, may_pass=not is_down)
    if sweep.has_set_aside(node.name):
        return _Obstacle(
            f"set aside, as it fails every trial. To try it: {_resume(scheduler, name)}"
        )
    if problem := node.prepared.get(name):
        return _Obstacle(problem)
    has_none = not node.expected if node.is_released else node.slots == []
    if has_none or scheduler.yields_to_gpu_nodes(node, sweep):
        is_odd = not (has_none or node.is_spare)
        return _Obstacle(
            "has no GPU, while other nodes have some" if is_odd else "has no slots", is_unfit=True
        )
    if node.is_too_small(sweep):
        have = f"its slots are on {node.gpu_count()}"
        return _Obstacle(
            f"has too few GPUs: a trial needs {sweep.width} (`gpus`), and {have}", is_unfit=True
        )
    blockers = [(node.slots or [])[index].blocker for index in node.unused_slots()]
    if name in node.prepared and node.prepared[name] is None and sweep.record.plan.before:
        return _Obstacle("running `before`", may_pass=True)
    if sweep.width > 1 and any(owner == name for owner, _ in node.reserved):
        blockers.append(f"gathering {sweep.width} GPUs for a trial")
    return _Obstacle("; ".join(dict.fromkeys(filter(None, blockers))), may_pass=True)
