"""Tasks that start, follow and stop sweeps."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from clustertool.errors import ClusterToolError
from clustertool.model.text import counted, plain
from clustertool.tasks.decorator import command
from clustertool.tasks.flags import required, whole_number
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import note, print_ranking, tell
from clustertool.tasks.terminal.ticker import ticking

if TYPE_CHECKING:
    from clustertool.api.cluster import Cluster
    from clustertool.api.sweep import Sweep
    from clustertool.config.sweep_file import SweepSource

RANKING_ROWS = 30
SWEEP_HELP = {
    "sweep": "The sweep file. Default: the task's own name with .yaml, here or in configs/.",
    "set": "Add or replace parameters in Hydra's syntax, as in 'lr=0.1,0.01 seed=range(3)'.",
    "trials": "How many settings to try, in place of the file's run_cap.",
    "command": "As in 'python train.py {{args}}' (--name=value each). It needs no sweep file.",
    "method": "grid, random or bayes, in place of the file's.",
    "metric": "The name of the metric to rank by, in place of the file's. Give --goal too.",
    "goal": "minimize or maximize.",
    "name": "A name for the sweep, in place of the file's.",
    "detach": "Queue the trials, and do not follow them.",
    "replace": "If this becomes a new sweep, cancel the earlier ones of its name.",
}


@command(**SWEEP_HELP)
def run_grid_search(
    run: Invocation,
    sweep: str | None = None,
    set: list[str] | None = None,
    trials: str | None = None,
    command: str | None = None,
    method: str | None = None,
    metric: str | None = None,
    goal: str | None = None,
    name: str | None = None,
    hosts: str | None = None,
    detach: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    yes: bool = False,
    json: bool = False,
) -> bool:
    """Run every setting of a sweep file on the free slots, follow them, and rank them."""
    source = sweep_source(sweep, command, "grid-search.yaml")
    options = sweep_options(set, trials, command, method, metric, goal)
    options |= {"name": name, "hosts": hosts}
    if dry_run:
        return _preview(run, source, options, json)
    again = _submission("run-grid-search", sweep, options)
    return submit_and_follow(run, source, options, detach, replace, yes, json, again=again)


@command(
    best_of="Take the settings from this finished search, in place of the file's.",
    per="With --best-of: the best setting for each value of this parameter.",
    **SWEEP_HELP,
)
def run_loss_curve(
    run: Invocation,
    sweep: str | None = None,
    best_of: str | None = None,
    per: str | None = None,
    set: list[str] | None = None,
    trials: str | None = None,
    command: str | None = None,
    method: str | None = None,
    metric: str | None = None,
    goal: str | None = None,
    name: str | None = None,
    hosts: str | None = None,
    detach: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    yes: bool = False,
    json: bool = False,
) -> bool:
    """Run a list of settings at full length, and draw their loss curves to a PNG."""

    def draw(finished: Sweep) -> None:
        (note if json else print)(f"Loss curves: {finished.plot()}")

    source = sweep_source(sweep, command, "loss-curve.yaml")
    options = sweep_options(set, trials, command, method, metric, goal)
    options |= {"name": name, "hosts": hosts, "best_of": best_of, "per": per}
    if dry_run:
        return _preview(run, source, options, json)
    again = _submission("run-loss-curve", sweep, options)
    return submit_and_follow(run, source, options, detach, replace, yes, json, draw, again)


@command(
    **{key: SWEEP_HELP[key] for key in ("set", "metric", "goal", "name", "detach", "replace")},
    command="What each node runs; with --launcher torchrun, each GPU; with ray, the head.",
    nodes="How many nodes it needs at once.",
    launcher="torchrun or ray. With none, the command gets RANK, WORLD_SIZE and MASTER_ADDR.",
    sweep="A sweep file, for keys such as resume_args and stall_after. The flags outrank it.",
)
def run_distributed(
    run: Invocation,
    command: str | None = None,
    nodes: str | None = None,
    launcher: str | None = None,
    sweep: str | None = None,
    set: list[str] | None = None,
    metric: str | None = None,
    goal: str | None = None,
    name: str | None = None,
    hosts: str | None = None,
    detach: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    yes: bool = False,
    json: bool = False,
) -> bool:
    """Run one command on several nodes at once, and follow it."""
    from clustertool.config.gang import MAX_NODES

    if sweep is None:
        required("command", command, "'python train.py'")
        required("nodes", nodes, "2")
    options = sweep_options(set, None, command, None, metric, goal)
    count = whole_number("nodes", nodes, least=1, most=MAX_NODES)
    options |= {"name": name, "hosts": hosts, "nodes": count, "launcher": launcher}
    if dry_run:
        return _preview(run, sweep, options, json)
    again = _submission("run-distributed", sweep, options)
    return submit_and_follow(run, sweep, options, detach, replace, yes, json, again=again)


@command()
def cancel(
    run: Invocation, name: str | None = None, trial: str | None = None, yes: bool = False
) -> bool:
    """Stop a sweep's running trials and drop its queued ones."""
    sweep = run.sweep(name)
    chosen = sweep.status().running if trial is None else sweep.results(trial)
    if running := sum(result.state == "running" for result in chosen):
        run.confirm(f"Stop {counted(running, 'running trial')} of {sweep.address}?", yes)
    count = sweep.cancel(trial)
    undo = f" To run them after all: fab resume --name {sweep.address}" if count else ""
    tell(f"Cancelled {counted(count, 'trial')} of {sweep.address}.{undo}")
    unfinished = run.cluster.unfinished()
    for other in run.cluster.other_versions(sweep):
        if other.name in unfinished:
            tell(f"{other.address} goes on. To stop it: fab cancel --name {other.address}")
    return True


@command(
    new_code="Use the workdir and the data as they are now, in place of the sweep's own.",
    rerun_old_code="Also rerun, from the start, the trials that finished before --new-code.",
    detach=SWEEP_HELP["detach"],
)
def resume(
    run: Invocation,
    name: str | None = None,
    trial: str | None = None,
    new_code: bool = False,
    rerun_old_code: bool = False,
    detach: bool = False,
) -> bool:
    """Queue failed, stalled, killed and cancelled trials again; lift a pause or a hold."""
    sweep = run.sweep(name)
    count = sweep.resume(trial, new_code, rerun_old_code)
    print(f"Queued {counted(count, 'trial')} of {sweep.address} again.", *sweep.notices, flush=True)
    if detach:
        _note_if_tied_here(sweep)
    return detach or _follow_interruptibly(run.cluster, sweep, as_json=False)


def sweep_source(sweep: str | None, command: str | None, default: str) -> SweepSource | None:
    """With --command, a file that happens to lie here is not read."""
    from clustertool.config.sweep_file import default_sweep_file

    return default_sweep_file(default) if sweep is None and command is None else sweep


def sweep_options(
    overrides: list[str] | None,
    trials: str | None,
    command: str | None,
    method: str | None,
    metric: str | None,
    goal: str | None,
) -> dict[str, Any]:
    from clustertool.config.search import MAX_TRIALS

    count = whole_number("trials", trials, least=1, most=MAX_TRIALS)
    keys = {"command": command, "method": method, "metric": metric, "goal": goal}
    return {"overrides": " ".join(overrides or ()), "trials": count, **keys}


def _submission(task: str, sweep: str | None, options: dict[str, Any]) -> str:
    """Empty if the command line itself may hold what the user must correct."""
    if options["command"] or options["overrides"]:
        return ""
    given = ((key, value) for key, value in {"sweep": sweep, **options}.items() if value)
    flags = (f"--{key.replace('_', '-')} {shlex.quote(str(value))}" for key, value in given)
    return " ".join(["fab", task, *flags])


def submit_and_follow(
    run: Invocation,
    source: SweepSource | None,
    options: dict[str, Any],
    detach: bool,
    replace: bool = False,
    yes: bool = False,
    as_json: bool = False,
    then: Callable[[Sweep], None] | None = None,
    again: str = "",
) -> bool:
    from clustertool.report.sweeps import counts_text
    from clustertool.results.export import results_json

    if replace and (unfinished := run.cluster.unfinished()):
        run.cluster.preview(source, **options)
        run.confirm(f"Cancel any of {', '.join(unfinished)} that this sweep replaces?", yes)
    with ticking("taking a snapshot of the workdir, and submitting"):
        sweep = run.cluster.submit(source, replace=replace, **options)
    say = note if as_json else tell
    for notice in sweep.notices:
        say("\n".join(map(plain, notice.split("\n"))))
    say(counts_text(sweep.status()) + ".")
    if detach:
        say(f"To follow it, run this again without --detach, or: fab status --name {sweep.address}")
        _note_if_tied_here(sweep)
        if as_json:
            print(results_json(sweep.results()))
        return True
    succeeded = _follow_interruptibly(run.cluster, sweep, as_json, again)
    try:
        if then:
            then(sweep)
    except ClusterToolError:
        if succeeded:  # else the trials' failure is the cause, and has been shown
            raise
    return succeeded


def _note_if_tied_here(sweep: Sweep) -> None:
    if (text := sweep.awake_notice) and sweep.status().unfinished:
        note(text)


def follow_to_end(
    cluster: Cluster, sweep: Sweep, as_json: bool = False, hints: bool = True, again: str = ""
) -> bool:
    from clustertool.report.sweeps import next_steps
    from clustertool.results.export import results_json
    from clustertool.tasks.terminal.live_view import follow

    out = sys.stderr if as_json else sys.stdout
    status = follow(cluster, sweep, out)
    found = sweep.results()
    if as_json:
        print(results_json(found), flush=True)
        for text in filter(None, [found.no_winner, *found.notes()]):
            note(plain(text))
    else:
        print()
        print_ranking(found, RANKING_ROWS)
    if hints:
        (note if as_json else tell)("\n" + next_steps(status, found, sweep.advice(), again))
    if not as_json:
        cluster.mark_seen(sweep)
    return found.ok and not (status.hook_failures or status.finishing)


def _follow_interruptibly(cluster: Cluster, sweep: Sweep, as_json: bool, again: str = "") -> bool:
    name = sweep.address
    try:
        return follow_to_end(cluster, sweep, as_json, again=again)
    except KeyboardInterrupt:
        note(f"\n{name} goes on; see fab status. To stop it: fab cancel --name {name}")
        raise


def _preview(
    run: Invocation, source: SweepSource | None, options: dict[str, Any], as_json: bool
) -> bool:
    from clustertool.results.export import to_json

    preview = run.cluster.preview(source, **options)
    trials = preview.trials
    for notice in preview.notices:
        note(plain(notice))
    if as_json:
        print(to_json(trials))
        return True
    for trial in trials:
        print(f"{trial.trial}  {plain(trial.command.strip())}")
    print(f"{counted(len(trials), 'trial')}. Nothing was started.")
    return True
