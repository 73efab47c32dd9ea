"""Find the sweep or the trial that the user names. The caller has refreshed the store."""

from __future__ import annotations

from clustertool.errors import ClusterToolError, InputError, suggest
from clustertool.model.sweep_names import address_of, find_sweep, versions_of
from clustertool.model.sweeps import (
    SweepRecord,
    TrialState,
)
from clustertool.providers.context import Context
from clustertool.results.ranking import Results
from clustertool.results.trial_result import TrialResult


def choose_sweep(context: Context, name: str | None) -> tuple[str, list[str]]:
    """Its stored name, and a notice if `name` has several versions."""
    cluster = context.config.name
    with context.store() as store:
        known = store.sweeps()
    if not known:
        is_unknown = context.config.capabilities.tags_resources and not context.is_launched
        hint = "\nIf it was launched from another machine: fab attach" if is_unknown else ""
        raise InputError(f"`{cluster}` has no sweep yet. Start one: fab run-grid-search{hint}")
    if name is None:
        return known[-1].name, []
    versions = [address_of(one.name, known) for one in versions_of(name.split("@")[0], known)]
    if not (found := find_sweep(name, known)):
        hint = suggest(name, [one.name for one in known])
        hint = f"It has {', '.join(versions)}." if versions else hint
        raise InputError(f"`{cluster}` has no sweep `{name}`. {hint}")
    if found.family != name or not versions[1:]:
        return found.name, []
    chosen = address_of(found.name, known)
    others = ", ".join(version for version in versions if version != chosen)
    return found.name, [f"{name} is {chosen}, its newest version. Before it: {others}."]


def sweep_record(context: Context, name: str) -> SweepRecord:
    with context.store() as store:
        return next(sweep for sweep in store.sweeps() if sweep.name == name)


def find_trial(context: Context, name: str, prefix: str | None) -> str | None:
    if prefix is None:
        return None
    with context.store() as store:
        known = store.trial_ids(name)
        found = [trial for trial in known if prefix and trial.startswith(prefix)]
        if not found and len(known) < sum(store.counts(name).values()):
            store.ranking(name).check_whole(f"finding `{prefix}`")
    if len(found) > 1:
        raise InputError(f"`{prefix}` starts {len(found)} trials' ids. Give more of the id.")
    if not found:
        raise InputError(f"{name} has no trial `{prefix}`. {suggest(prefix, known)}")
    return found[0]


def count_trials(context: Context, name: str, trial: str | None, *states: TrialState) -> int:
    with context.store() as store:
        if trial:
            return int(store.results(name, trial)[0].state in states)
        counts = store.counts(name)
    return sum(counts.get(state, 0) for state in states)


def best_trial(name: str, results: Results) -> TrialResult:
    if not results.metric:
        raise InputError(f"{name} has no `metric`, so no trial is best. Use --trial.")
    if results.no_winner:
        raise ClusterToolError(results.no_winner)
    if not results.best:
        metric = results.metric.name
        raise ClusterToolError(f"No trial of {name} has succeeded and reported `{metric}`.")
    return results.best


def check_rank(context: Context, name: str, rank: int) -> None:
    with context.store() as store:
        counts = [sum(a.pulse.ranks) for a in store.attempts(name) if a.pulse]
    most = max(counts, default=0) if sweep_record(context, name).plan.gang else 1
    if rank < 0 or 0 < most <= rank:
        raise InputError(f"--rank: {name} has no rank {rank}. Its last is {most - 1}.")
