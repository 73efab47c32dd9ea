"""Whether a submission is a sweep that exists or a new version, and which one a name means."""

from __future__ import annotations

import itertools

from msgspec.structs import replace

from clustertool.model.plan import Gang, SweepPlan
from clustertool.model.space import texts
from clustertool.model.sweeps import Code, DataEntry, SweepRecord

VERBS = {(False, True): "added", (True, False): "removed", (True, True): "changed"}


def plan_changes(old: SweepPlan, new: SweepPlan) -> list[str]:
    """The differences that make results incomparable. Retries or the metric do not."""
    keys = ("command", "before", "env")
    changed = [key for key in keys if getattr(old, key) != getattr(new, key)]
    changed += ["resume_from"] * (old.resuming.start != new.resuming.start)
    changed += [key for key, value in _gang(old).items() if value != _gang(new)[key]]
    changed += _search_changes(old, new)
    return [f"`{key}` was changed" for key in changed]


def data_changes(sweep: SweepRecord, today: tuple[DataEntry, ...]) -> list[str]:
    if sweep.code.data is None:  # then only the files' times can tell
        return [f"`data` for {d.path} was changed" for d in today if d.changed_at > sweep.submitted]
    before, after = (dict(data.identity for data in one) for one in (sweep.code.data, today))
    return [
        f"`data` for {path} was {VERBS[path in before, path in after]}"
        for path in sorted(before.keys() | after.keys())
        if before.get(path) != after.get(path)
    ]


def with_added_data(code: Code, today: tuple[DataEntry, ...]) -> Code:
    """A sweep keeps its data, and gains what it lacked, such as the folder that it failed on."""
    if code.data is None:
        return code
    paths = [f"{data.path}/" for data in code.data]
    added = (
        data
        for data in today
        if not any(f"{data.path}/".startswith(p) or p.startswith(f"{data.path}/") for p in paths)
    )
    return replace(code, data=(*code.data, *added))


def _gang(plan: SweepPlan) -> dict[str, object]:
    gang = plan.gang or Gang(1)
    return {"nodes": gang.nodes, "launcher": gang.launcher, "processes": gang.processes}


def _search_changes(old: SweepPlan, new: SweepPlan) -> list[str]:
    """A grid can take more values. A search can take only more draws, or more repeats."""
    if old.method.name != new.method.name:
        return ["method"]
    if not new.method.distributions:
        return []

    def space_of(plan: SweepPlan) -> object:
        bases = (texts(base) | {plan.repeat_over: ""} for base in plan.method.bases)
        return plan.method.distributions, {frozenset(base.items()) for base in bases}

    changed = ["parameters"] * (space_of(old) != space_of(new))
    return changed + ["seed"] * (old.method.seed != new.method.seed)


def place_in_family(
    family: str, plan: SweepPlan, code: Code, known: list[SweepRecord], replaces: bool = False
) -> tuple[str, list[SweepRecord]]:
    """The sweep's name, and the other sweeps of its family, the latest first."""
    kin = sorted((s for s in known if s.family == family), key=lambda s: -s.submitted)
    same = (
        sweep.name
        for sweep in kin
        if sweep.code.version == code.version
        and not plan_changes(sweep.plan, plan)
        and not sweep.files_deleted
        # Its queue holds the settings that failed, which the user may have corrected.
        and not (replaces and sweep.paused and sweep.early_failures)
    )
    taken = {sweep.name for sweep in known}
    candidates = itertools.chain([family], (f"{family}-{n}" for n in itertools.count(2)))
    name = next(same, None) or next(name for name in candidates if name not in taken)
    return name, [sweep for sweep in kin if sweep.name != name]


def versions_of(family: str, known: list[SweepRecord]) -> list[SweepRecord]:
    """The first one first."""
    kin = (sweep for sweep in known if sweep.family == family)
    return sorted(kin, key=lambda sweep: (len(sweep.name), sweep.name))


def find_sweep(name: str, known: list[SweepRecord]) -> SweepRecord | None:
    """`b` is the version that was submitted last, `b@1` the first, and `b-2` the one so named."""
    family, at, number = name.partition("@")
    versions = versions_of(family, known)
    if at:
        return {str(place): sweep for place, sweep in enumerate(versions, 1)}.get(number)
    numbered = (sweep for sweep in known if sweep.name == name and sweep.family != name)
    return next(numbered, None) or max(versions, key=lambda sweep: sweep.submitted, default=None)


def address_of(name: str, known: list[SweepRecord]) -> str:
    """What `--name` must be to mean the sweep that is stored under this name, and no other."""
    versions = versions_of(name, known)
    return f"{name}@1" if versions[1:] and versions[0].name == name else name
