"""From a sweep file to queued trials: read, freeze, decide, send."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from clustertool.api.sweep import Sweep
from clustertool.api.versions import freeze
from clustertool.config.sweep_file import Flags, SweepConfig, SweepSource, for_workdir, read_sweep
from clustertool.errors import InputError
from clustertool.model.node import Node, NodeStatus
from clustertool.model.plan import SweepPlan
from clustertool.model.search_method import SearchMethod
from clustertool.model.space import typed
from clustertool.model.sweep_versions import choose_version
from clustertool.nodes.selection import Hosts
from clustertool.nodes.ship.workdir import unshipped_notice
from clustertool.providers.base import Provider
from clustertool.results.winners import winners_of
from clustertool.scheduler.gang_fit import misfit
from clustertool.store.cluster_state import RESULTS_FOLDER
from clustertool.supervisor import protocol as r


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
    """Read the sweep. With `search`, its winners take the place of the file's settings."""
    if search is None:
        if per:
            raise InputError("--per needs the search to take the best from: --best-of NAME.")
        config = read_sweep(source, overrides, name, flags=flags)
        _check_extra(config.plan.method)
        return config
    results = search.results()
    if unfinished := search.status().unfinished:
        raise InputError(f"{search.name} has {unfinished} unfinished trials. Wait, or cancel it.")
    winners = winners_of(results, search.plan.method.distributions, per)
    config = read_sweep(source, overrides, name, winners.settings, winners.inherited, flags)
    notices = (*search.notices, *config.notices, *winners.notices)
    return msgspec.structs.replace(config, notices=notices)


def _check_extra(method: SearchMethod) -> None:
    if (method.distributions or method.halving) and not importlib.util.find_spec("optuna"):
        wish = f"A `{method.name}` search" if method.distributions else "`early_terminate`"
        raise InputError(
            f"{wish} needs Optuna, which comes with the `search` extra: "
            "pip install 'clustertool[search]' (in a clone: pip install -e '.[search]')"
        )


def preview(provider: Provider, config: SweepConfig, hosts: Hosts | None) -> Preview:
    _check_hosts(provider, hosts)
    config = for_workdir(config, Path(provider.context.config.workdir))
    # Once it is launched, `--workers` may have changed the count.
    if _needs_our_nodes(provider, config.plan) and not provider.context.is_launched:
        _check_fit(config.plan, provider.planned_slots(), [])
    method, notices = config.plan.method, [*config.notices, *_ineffective_keys(provider, config)]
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
    provider: Provider,
    config: SweepConfig,
    source: SweepSource | None,
    hosts: Hosts | None,
    replace: bool,
) -> Sweep:
    context = provider.context
    _check_hosts(provider, hosts)
    files = provider.check_inputs()
    config = for_workdir(config, Path(context.config.workdir))
    plan, method = config.plan, config.plan.method
    file = None if source is None or isinstance(source, Mapping) else Path(source).expanduser()
    settings = {} if method.distributions else config.space.settings()  # the supervisor draws
    with context.state.locked():
        # Freezing launches a cluster that is down, and only then are there nodes to choose from.
        is_up = bool((hosts is not None or plan.gang) and provider.nodes())
        chosen = _choose_nodes(provider, plan, hosts if is_up else None)
        given = [*method.bases, *settings.values()]
        today = freeze(provider, files, plan, given, file, *config.tables)
        chosen = chosen if is_up else _choose_nodes(provider, plan, hosts)
        context.hosting.refresh()
        with context.store() as store:
            known, unfinished, journal_end = store.sweeps(), store.unfinished(), store.journal_end()
        file_changes = functools.cache(lambda old: context.hosting.differences(old, today))
        code, notices = choose_version(
            config.name, plan, today, known, unfinished, replace, file_changes
        )
        output = str(Path(RESULTS_FOLDER).absolute())
        request = r.Submit(config.name, plan, code, settings, chosen, replace, output)
        reply = context.hosting.client.ask(request)
    provider.log_in_where_needed()
    sweep = Sweep(provider, reply.name, journal_end)
    sweep.notices = [
        *provider.launch_notes(),
        *notices,
        *_known_trials(sweep, method, reply.added, len(settings)),
        *_unshared_folders(provider, plan),
        *_ineffective_keys(provider, config),
        *unshipped_notice(context.config, files),
        *config.notices,
        *filter(None, [reply.warning, provider.unapplied_changes()]),
    ]
    sweep.read_again()
    return sweep


def _known_trials(sweep: Sweep, method: SearchMethod, added: int, listed: int) -> list[str]:
    total = listed or method.run_cap * len(method.bases)
    if not added and method.distributions and (why := sweep.status().search_ended):
        return [f"{sweep.name} draws no more trials: {why}."]
    if added >= total:
        return []
    return [
        f"{sweep.name} has {total - added} of these {total} trials already; "
        "those that finished are not run again."
    ]


def _unshared_folders(provider: Provider, plan: SweepPlan) -> list[str]:
    reads_folders = any({"sweep_dir", "best_dir"} & hook.names for hook in plan.finish.hooks)
    if not reads_folders or provider.context.config.shared or len(provider.nodes()) < 2:
        return []
    return [
        "With no `shared` folder, `on_finish` sees the tables of results, but only the "
        "folders of trials that ran on the master."
    ]


def _ineffective_keys(provider: Provider, config: SweepConfig) -> list[str]:
    clocks, notices = config.plan.clocks, _missing_program(provider, config)
    if clocks.max_slices and not (
        clocks.slice_s or provider.context.config.capabilities.queues_jobs
    ):
        notices.append("`max_slices` does nothing without `time_slice`, except on Slurm.")
    return notices


def _missing_program(provider: Provider, config: SweepConfig) -> list[str]:
    """Only a notice: `before` or a launcher may know better."""
    program, workdir = config.program, Path(provider.context.config.workdir)
    if not program.endswith(".py") or Path(program).is_absolute() or (workdir / program).exists():
        return []
    return [f"There is no {program} in {workdir}, the `workdir`, where trials look for `program`."]


def _check_hosts(provider: Provider, hosts: Hosts | None) -> None:
    if hosts is not None:
        provider.check_names(hosts)


def _needs_our_nodes(provider: Provider, plan: SweepPlan) -> bool:
    """Slurm has nodes of its own, and refuses what cannot fit."""
    return bool(plan.gang and not provider.context.config.capabilities.queues_jobs)


def _check_fit(plan: SweepPlan, slots: dict[str, int | None], seen: list[NodeStatus]) -> None:
    """A gang that can never start is refused, not queued."""
    if why := misfit(plan, slots, seen):
        raise InputError(f"{why} Ask for less, or add nodes to the cluster.")


def _choose_nodes(
    provider: Provider, plan: SweepPlan, hosts: Hosts | None
) -> tuple[str, ...] | None:
    chosen, absent = (None, []) if hosts is None else provider.select_with_absent(hosts)
    if _needs_our_nodes(provider, plan):
        _check_nodes(provider, plan, chosen, absent)
    return None if chosen is None else (*(node.name for node in chosen), *absent)


def _check_nodes(
    provider: Provider, plan: SweepPlan, chosen: list[Node] | None, to_come: list[str]
) -> None:
    nodes = provider.nodes() if chosen is None else chosen
    slots = {node.name: node.slots for node in nodes}
    slots |= dict.fromkeys(to_come, provider.context.config.slots_for(1))
    may_lack_some = provider.context.config.capabilities.rents_nodes or not nodes
    if may_lack_some and chosen is None:
        planned = provider.planned_slots()
        absent = [name for name in planned if name not in slots]
        # After a shrink, the workers that are left may have any numbers.
        slots |= {name: planned[name] for name in absent[: max(0, len(planned) - len(slots))]}
    _check_fit(plan, slots, [])
    _check_fit(plan, slots, provider.context.statuses(nodes))
