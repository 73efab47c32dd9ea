"""From a sweep file to queued trials."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from clustertool.api import versions
from clustertool.api.sweep import Sweep
from clustertool.config.sweep_file import Flags, SweepConfig, SweepSource, for_workdir, read_sweep
from clustertool.errors import ClusterToolError, InputError, suggest
from clustertool.model.node import Node, NodeStatus, name_of
from clustertool.model.plan import SweepPlan
from clustertool.model.search_method import SearchMethod
from clustertool.model.space import constants_of, typed
from clustertool.model.sweep_names import place_in_family, plan_changes, versions_of
from clustertool.model.sweeps import Code
from clustertool.nodes.selection import Hosts
from clustertool.nodes.ship.workdir import left_at_home
from clustertool.providers.context import Control
from clustertool.providers.hosts import launch
from clustertool.scheduler.gang_fit import misfit
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.supervisor import protocol as r

MAX_LISTED_CHANGES = 10


class PlannedTrial(Struct, frozen=True):
    trial: str
    params: dict[str, Any]
    command: str


class Preview(Struct, frozen=True):
    trials: list[PlannedTrial]
    notices: list[str]


def load(
    source: SweepSource | None,
    overrides: str,
    name: str | None,
    search: Sweep | None,
    per: str | None,
    flags: Flags,
) -> SweepConfig:
    if search is not None:
        return _load_winners(source, overrides, name, search, per, flags)
    if per:
        raise InputError("--per needs the search to take the best from: --best-of NAME.")
    config = read_sweep(source, overrides, name, flags=flags)
    _check_extra(config.plan.method)
    return config


def _check_extra(method: SearchMethod) -> None:
    if (method.distributions or method.halving) and not importlib.util.find_spec("optuna"):
        wish = f"A `{method.name}` search" if method.distributions else "`early_terminate`"
        raise InputError(
            f"{wish} needs Optuna, which comes with the `search` extra: "
            "pip install 'clustertool[search]' (in a clone: pip install -e '.[search]')"
        )


def _load_winners(
    source: SweepSource | None,
    overrides: str,
    name: str | None,
    search: Sweep,
    per: str | None,
    flags: Flags,
) -> SweepConfig:
    results = search.results()
    if unfinished := search.status().unfinished:
        raise InputError(f"{search.name} has {unfinished} unfinished trials. Wait, or cancel it.")
    if per is not None and per not in results.parameter_names():
        hint = suggest(per, results.parameter_names())
        raise InputError(f"--per: {search.name} has no parameter `{per}`. {hint}")
    if undecided := results.no_winner_per(per) if per else results.no_winner:
        raise ClusterToolError(undecided)
    if not results.best:
        raise ClusterToolError(f"No trial of {search.name} has succeeded and reported a metric.")
    best_by_value = results.best_per(per) if per else {}
    best = list(best_by_value.values()) if per else [results.best]
    # What the search held constant, such as a short `epochs`, is the new file's to change.
    drawn = search.plan.method.distributions  # which may have come out alike by chance
    searched = {*results.varying_parameters(), *drawn, per} - ({results.repeat_over} - {per})
    winners = [{n: v for n, v in result.setting.items() if n in searched} for result in best]
    inherited = constants_of([t.setting for t in results])
    inherited |= {n: v for n, v in results.best.setting.items() if n == results.repeat_over}
    config = read_sweep(source, overrides, name, winners, inherited, flags)
    tried = dict.fromkeys(t.setting[per].text for t in results if per and per in t.setting)
    dropped = (
        f"{per}={value} is left out: none of its trials succeeded and reported the metric."
        for value in tried
        if value not in best_by_value
    )
    return msgspec.structs.replace(config, notices=(*search.notices, *config.notices, *dropped))


def preview(control: Control, config: SweepConfig, hosts: Hosts | None) -> Preview:
    _check_hosts(control, hosts)
    config = for_workdir(config, Path(control.config.workdir))
    # Once it is launched, `--workers` may have changed the count.
    if _needs_our_nodes(control, config.plan) and not control.is_launched:
        _check_fit(config.plan, _planned_slots(control), [])
    method, notices = config.plan.method, [*config.notices, *_doubts(control, config)]
    if method.distributions:
        from clustertool.search.samplers import FIRST_AT_RANDOM, first_trials  # imports Optuna

        settings = first_trials(method)
        drawn = len(settings) // len(method.bases)
        if drawn < method.run_cap:
            notices.append(
                f"These are the first {drawn} settings of {method.run_cap}. The rest depend on "
                "their results."
                if method.name == "bayes" and drawn == FIRST_AT_RANDOM
                else f"There are only {drawn} different settings, and each runs once."
            )
    else:
        settings = config.space.settings()
    trials = [
        PlannedTrial(trial, typed(setting), config.plan.command_line(setting, {"trial": trial}))
        for trial, setting in settings.items()
    ]
    return Preview(trials, notices)


def submit(
    control: Control,
    config: SweepConfig,
    source: SweepSource | None,
    hosts: Hosts | None,
    replace: bool,
) -> Sweep:
    _check_hosts(control, hosts)
    files = launch.check_inputs(control)
    config = for_workdir(config, Path(control.config.workdir))
    sweep_file = (
        None if source is None or isinstance(source, Mapping) else Path(source).expanduser()
    )
    method = config.plan.method
    settings = {} if method.distributions else config.space.settings()  # the supervisor draws
    total = len(settings) or method.run_cap * len(method.bases)
    is_placed = _needs_our_nodes(control, config.plan)
    with control.state.locked():
        chosen = None
        was_running = (hosts is not None or config.plan.gang) and control.nodes()
        if hosts is not None and was_running:
            chosen = control.select(hosts)
        if is_placed:
            _check_nodes(control, config.plan, chosen)
        given = [*method.bases, *settings.values()]
        code = versions.take(control, files, config.plan, given, sweep_file, *config.tables)
        control.hosting.refresh()
        with control.store() as store:
            kin = versions_of(config.name, store.sweeps())
        kin = [sweep for sweep in kin if not plan_changes(sweep.plan, config.plan)]
        code = versions.hand_over(control, code, kin)
        if hosts is not None:
            chosen = chosen or control.select(hosts)
        if is_placed and not was_running:
            _check_nodes(control, config.plan, chosen)
        with control.store() as store:
            journal_start = store.journal_end()
        notices = _what_changed(control, config, code, replace)
        names = tuple(node.name for node in chosen) if chosen else None
        output = str(Path(RESULTS_FOLDER).absolute())
        request = r.Submit(config.name, config.plan, code, settings, names, replace, output)
        reply = control.hosting.client.ask(request, r.Submitted)
    launch.log_in_where_needed(control)
    sweep = Sweep(control, reply.name, journal_start)
    if not reply.added and method.distributions and (why := sweep.status().search_ended):
        notices.append(f"{reply.name} draws no more trials: {why}.")
    elif reply.added < total:
        notices.append(
            f"{reply.name} has {total - reply.added} of these {total} trials "
            "already; those that finished are not run again."
        )
    reads_folders = any({"sweep_dir", "best_dir"} & hook.names for hook in config.plan.finish.hooks)
    if reads_folders and not control.config.shared and len(control.nodes()) > 1:
        notices.append(
            "With no `shared` folder, `on_finish` sees the tables of results, but only the "
            "folders of trials that ran on the master."
        )
    notices += _doubts(control, config) + left_at_home(control.config, files)
    sweep.notices = [*notices, *config.notices, *filter(None, [reply.warning, control.unapplied()])]
    sweep.read_again()
    return sweep


def _doubts(control: Control, config: SweepConfig) -> list[str]:
    clocks, notices = config.plan.clocks, _missing_program(control, config)
    if clocks.max_slices and not (clocks.slice_s or control.config.capabilities.queues_jobs):
        notices.append("`max_slices` does nothing without `time_slice`, except on Slurm.")
    return notices


def _missing_program(control: Control, config: SweepConfig) -> list[str]:
    """Only a notice: `before` or a launcher may know better."""
    program, workdir = config.program, Path(control.config.workdir)
    if not program.endswith(".py") or Path(program).is_absolute() or (workdir / program).exists():
        return []
    return [f"There is no {program} in {workdir}, the `workdir`, where trials look for `program`."]


def _check_hosts(control: Control, hosts: Hosts | None) -> None:
    if hosts is not None:
        control.check_names(hosts)


def _needs_our_nodes(control: Control, plan: SweepPlan) -> bool:
    """Slurm has nodes of its own, and refuses what cannot fit."""
    return bool(plan.gang and not control.config.capabilities.queues_jobs)


def _check_fit(plan: SweepPlan, slots: dict[str, int | None], seen: list[NodeStatus]) -> None:
    """A gang that can never start is refused, not queued."""
    if why := misfit(plan, slots, seen):
        raise InputError(f"{why} Ask for less, or add nodes to the cluster.")


def _check_nodes(control: Control, plan: SweepPlan, chosen: list[Node] | None) -> None:
    nodes = chosen or control.nodes()
    slots = {node.name: node.slots for node in nodes}
    if not chosen and (
        control.config.capabilities.rents_nodes or not nodes
    ):  # some are still to come
        planned = _planned_slots(control)
        absent = [name for name in planned if name not in slots]
        # After a shrink, the workers that are left may have any numbers.
        slots |= {name: planned[name] for name in absent[: max(0, len(planned) - len(slots))]}
    _check_fit(plan, slots, [])
    _check_fit(plan, slots, control.statuses(nodes))


def _planned_slots(control: Control) -> dict[str, int | None]:
    config = control.config
    if not config.cloud:
        return {node.name: node.slots for node in control.provider.plan(None)}
    ranks = range(control.worker_count() + 1)
    return {name_of(rank): config.slots_for(rank) for rank in ranks}


def _what_changed(control: Control, config: SweepConfig, code: Code, replace: bool) -> list[str]:
    with control.store() as store:
        known, unfinished = store.sweeps(), store.unfinished()
    name, kin = place_in_family(config.name, config.plan, code, known, replace)
    if not kin or any(sweep.name == name for sweep in known):
        return []
    last = kin[0]
    changes = plan_changes(last.plan, config.plan) + versions.changes(control, last, code)
    if len(changes) > MAX_LISTED_CHANGES:
        changes[MAX_LISTED_CHANGES:] = [f"and {len(changes) - MAX_LISTED_CHANGES} more files"]
    otherwise = "its files were deleted" if last.files_deleted else "its first trials failed"
    listing = "".join(f"\n  {change}" for change in changes or [otherwise])
    notices = [f"This is a new sweep, {name}, because since {last.name}:{listing}"]
    for older in kin:
        if older.name in unfinished:
            address = f"{older.name}@1" if older.name == older.family else older.name
            fate = (
                "is cancelled." if replace else f"goes on. To stop it: fab cancel --name {address}"
            )
            notices.append(f"{address} {fate}")
    return notices
