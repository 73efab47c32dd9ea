"""Whether a submission is a sweep that exists, or a new one."""

from __future__ import annotations

import itertools

from clustertool.config.gang import Gang
from clustertool.config.sweep_file import Plan
from clustertool.sweep.model import Code, SweepRecord
from clustertool.sweep.space import texts


def plan_changes(old: Plan, new: Plan) -> list[str]:
    """The differences that make results incomparable. Retries or the metric do not."""
    keys = ("command", "before", "env")
    changed = [key for key in keys if getattr(old, key) != getattr(new, key)]
    changed += ["resume_from"] * (old.resuming.start != new.resuming.start)
    changed += [key for key, value in _gang(old).items() if value != _gang(new)[key]]
    changed += _search_changes(old, new)
    return [f"`{key}` was changed" for key in changed]


def _gang(plan: Plan) -> dict[str, object]:
    gang = plan.gang or Gang(1)
    return {"nodes": gang.nodes, "launcher": gang.launcher, "processes": gang.processes}


def _search_changes(old: Plan, new: Plan) -> list[str]:
    """A grid can take more values. A search can take only more draws, or more repeats."""
    if old.method.name != new.method.name:
        return ["method"]
    if not new.method.distributions:
        return []

    def space_of(plan: Plan) -> object:
        bases = (texts(base) | {plan.repeat_over: ""} for base in plan.method.bases)
        return plan.method.distributions, {frozenset(base.items()) for base in bases}

    changed = ["parameters"] * (space_of(old) != space_of(new))
    return changed + ["seed"] * (old.method.seed != new.method.seed)


def place_in_family(
    family: str, plan: Plan, code: Code, known: list[SweepRecord]
) -> tuple[str, list[SweepRecord]]:
    """The sweep's name, and the other sweeps of its family, the latest first."""
    kin = sorted((s for s in known if s.family == family), key=lambda s: -s.submitted)
    same = (
        sweep.name
        for sweep in kin
        if sweep.code.version == code.version
        and not plan_changes(sweep.plan, plan)
        and not sweep.files_deleted
    )
    taken = {sweep.name for sweep in known}
    candidates = itertools.chain([family], (f"{family}-{n}" for n in itertools.count(2)))
    name = next(same, None) or next(name for name in candidates if name not in taken)
    return name, [sweep for sweep in kin if sweep.name != name]
