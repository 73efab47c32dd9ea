"""Whether a submission joins a sweep that exists or becomes a new version of it, and why."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from clustertool.model.plan import Gang, SweepPlan
from clustertool.model.space import texts
from clustertool.model.sweeps import Code, DataEntry, SweepRecord

VERBS = {(False, True): "added", (True, False): "removed", (True, True): "changed"}
MAX_LISTED_CHANGES = 10

FileChanges = Callable[[Code], list[str]]  # how today's files differ from those of that code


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


def code_changes(sweep: SweepRecord, today: Code, file_changes: FileChanges) -> list[str]:
    if sweep.code.version == today.version:
        return []
    return data_changes(sweep, today.data or ()) + file_changes(sweep.code)


def with_known_version(
    today: Code, sweeps: Iterable[SweepRecord], file_changes: FileChanges
) -> Code:
    """The same files had another hash if what counts as code was different then. That one stays."""
    likeliest = sorted(sweeps, key=lambda s: (s.code.version != today.version, -s.submitted))
    same = (s.code.version for s in likeliest if not code_changes(s, today, file_changes))
    return replace(today, version=next(same, today.version))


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
    versions = sorted((s for s in known if s.family == family), key=lambda s: -s.submitted)
    same = (
        sweep.name
        for sweep in versions
        if sweep.code.version == code.version
        and not plan_changes(sweep.plan, plan)
        and not sweep.files_deleted
        # Its queue holds the settings that failed, which the user may have corrected.
        and not (replaces and sweep.paused and sweep.early_failures)
    )
    taken = {sweep.name for sweep in known}
    candidates = itertools.chain([family], (f"{family}-{n}" for n in itertools.count(2)))
    name = next(same, None) or next(name for name in candidates if name not in taken)
    return name, [sweep for sweep in versions if sweep.name != name]


def choose_version(
    family: str,
    plan: SweepPlan,
    today: Code,
    known: list[SweepRecord],
    unfinished: Collection[str],
    replaces: bool,
    file_changes: FileChanges,
) -> tuple[Code, list[str]]:
    """The code to submit, and what to tell the user if that makes a new version."""
    alike = (s for s in known if s.family == family and not plan_changes(s.plan, plan))
    code = with_known_version(today, alike, file_changes)
    name, others = place_in_family(family, plan, code, known, replaces)
    if not others or any(sweep.name == name for sweep in known):
        return code, []
    last = others[0]
    changes = plan_changes(last.plan, plan) + code_changes(last, code, file_changes)
    if len(changes) > MAX_LISTED_CHANGES:
        changes[MAX_LISTED_CHANGES:] = [f"and {len(changes) - MAX_LISTED_CHANGES} more files"]
    otherwise = "its files were deleted" if last.files_deleted else "its first trials failed"
    listing = "".join(f"\n  {change}" for change in changes or [otherwise])
    notices = [f"This is a new sweep, {name}, because since {last.name}:{listing}"]
    for older in (sweep for sweep in others if sweep.name in unfinished):
        address = f"{older.name}@1" if older.name == older.family else older.name
        fate = "is cancelled." if replaces else f"goes on. To stop it: fab cancel --name {address}"
        notices.append(f"{address} {fate}")
    return code, notices
