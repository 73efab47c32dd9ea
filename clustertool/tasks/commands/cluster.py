"""Commands that launch a cluster and shut it down."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from clustertool.errors import ClusterToolError, InputError
from clustertool.model.text import counted, paragraph, plain
from clustertool.tasks.commands.sweeps import (
    SWEEP_HELP,
    follow_to_end,
    submit_and_follow,
    sweep_options,
    sweep_source,
)
from clustertool.tasks.decorator import command
from clustertool.tasks.flags import whole_number
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import note, tell
from clustertool.tasks.terminal.ticker import ticking

if TYPE_CHECKING:
    from clustertool.api.cluster import Cluster
    from clustertool.model.cost import Cost

WORKERS_HELP = "How many workers, in place of the file's count."


@command(
    workers=WORKERS_HELP,
    skip_checks="On aws, end once the nodes are set up, without waiting for their status checks.",
    backup="On aws, if a new master has refused the backup of the results: discard, or trust.",
    json="With --dry-run: print the plan, with every offer, as one JSON value.",
)
def launch(
    run: Invocation,
    workers: str | None = None,
    skip_checks: bool = False,
    backup: str = "",
    dry_run: bool = False,
    yes: bool = False,
    json: bool = False,
) -> bool:
    """Make the cluster match its file: ship the code and run its setup. Safe to repeat."""
    from clustertool.report.nodes import launch_plan
    from clustertool.report.offers import offers_table
    from clustertool.results.export import to_json

    if json and not dry_run:
        raise InputError("--json prints the plan alone. Add --dry-run, or leave it out.")
    count = whole_number("workers", workers)
    with ticking("planning"):
        plan = run.cluster.plan_launch(count)
    if json:
        print(to_json(plan))
        return not plan.obstacle
    if dry_run:
        if plan.offers:
            print(offers_table(plan.offers), end="\n\n")
        tell(launch_plan(plan))
        return not plan.obstacle
    if plan.trials_moved:
        trials = counted(plan.trials_moved, "running trial")
        run.confirm(f"Remove {', '.join(plan.removed)}, and start {trials} again elsewhere?", yes)
    ready = _launch(run.cluster, count, plan.notes, not skip_checks, backup)
    tell("Next: fab run-grid-search" if ready else "Once that is fixed: fab launch")
    return ready


@command(
    delete_storage="Also delete the trials' files, the code and the uploaded data.",
    forget="Nodes that are gone for good: do not try to save, stop or delete anything there.",
)
def shutdown(
    run: Invocation, delete_storage: bool = False, forget: str = "", yes: bool = False
) -> bool:
    """Stop all that the cluster runs, verify it, and save the results and logs here."""
    from clustertool.api import known_clusters

    run.tolerate_a_broken_file()
    if delete_storage and not (yes or run.on_terminal):
        raise InputError("--delete-storage needs --yes when there is no terminal to ask on.")
    if delete_storage and not yes:
        run.cluster.plan_shutdown(delete_storage=True)  # a refusal comes before the question
        run.confirm(
            f"Delete every checkpoint and output of `{run.cluster.name}` on its nodes?", yes
        )
    is_down = _shut_down(run, yes, delete_storage, forget)
    for config in known_clusters.launched_from(run.cluster_file):
        if config.name != run.cluster.name:
            note(
                f"`{config.name}` was launched from this file too, and still runs. "
                "To stop it, put that `name` back, then: fab shutdown"
            )
            is_down = False
    for config in known_clusters.left_behind():
        note(
            f"`{config.name}` still runs for {plain(config.workdir)}, which is gone. To stop "
            f"it, put {{name: {config.name}, provider: local}} in old.yaml, then: "
            "fab shutdown --cluster old.yaml"
        )
    return is_down


@command(workers=WORKERS_HELP, **SWEEP_HELP)
def clean_launch_and_run(
    run: Invocation,
    sweep: str | None = None,
    set: list[str] | None = None,
    trials: str | None = None,
    command: str | None = None,
    method: str | None = None,
    metric: str | None = None,
    goal: str | None = None,
    name: str | None = None,
    workers: str | None = None,
    detach: bool = False,
    yes: bool = False,
) -> bool:
    """shutdown, launch, then run-grid-search."""
    source = sweep_source(sweep, command, "grid-search.yaml")
    options = sweep_options(set, trials, command, method, metric, goal)
    options["name"] = name
    count = whole_number("workers", workers)
    # A mistake in either file must show before anything is stopped.
    run.cluster.preview(source, **options)
    if obstacle := run.cluster.plan_launch(count, after_shutdown=True).obstacle:
        raise ClusterToolError(f"{paragraph(obstacle)}\nNothing was stopped.")
    clean = _shut_down(run, yes)
    ready = _launch(run.cluster, count, run.cluster.plan_launch(count).notes)
    return submit_and_follow(run, source, options, detach=detach) and clean and ready


@command(cluster="Not used: the demo always has a local cluster of its own.")
def demo(run: Invocation) -> bool:
    """Launch, a PyTorch grid search, loss curves and shutdown, on a local cluster of its own."""
    from clustertool.api.demo import OUTPUT, demo_cluster, sweep_file

    with demo_cluster() as cluster:
        if not _launch(cluster, None):
            return False
        print("\nSearching learning rate by batch size.")
        search = cluster.submit(sweep_file("grid-search.yaml"))
        if not follow_to_end(cluster, search, hints=False):
            return False
        print("\nTraining each batch size's best setting at full length.")
        curves = cluster.submit(
            sweep_file("loss-curve.yaml"), best_of=search.name, per="batch_size"
        )
        if not follow_to_end(cluster, curves, hints=False):
            return False
        plot = curves.plot(curves.folder(OUTPUT) / "loss-curve.png")
        (best,) = curves.fetch(best=True, output=curves.folder(OUTPUT))
    print(f"\nThe cluster is shut down. Tables and logs: {OUTPUT}")
    print(f"The best run's files: {best.error or best.folder}\nLoss curves: {plot}")
    return not best.error


def _launch(
    cluster: Cluster,
    workers: int | None,
    notes: Iterable[str] = (),
    wait_for_checks: bool = True,
    backup: str = "",
) -> bool:
    from clustertool.report.account import cost_line
    from clustertool.report.nodes import launch_summary
    from clustertool.tasks.terminal.launch_view import watching

    print(
        f"Launching `{cluster.name}` on {cluster.provider}.",
        *map(paragraph, notes),
        sep="\n",
        flush=True,
    )
    try:
        with watching(cluster.capabilities.rents_nodes) as show:
            nodes = cluster.launch(
                workers, on_change=show, wait_for_checks=wait_for_checks, backup=backup
            )
    except KeyboardInterrupt:
        if cluster.capabilities.rents_nodes:
            note(
                "\nWhat has started goes on, and bills. To go on: fab launch. To stop: fab shutdown"
            )
        raise
    problems, words, succeeded = launch_summary(nodes)
    for text in problems:
        note(text)
    tell(words)
    if cluster.capabilities.rents_nodes:
        print(cost_line(_cost_or_none(cluster)))
    return succeeded


def _cost_or_none(cluster: Cluster) -> Cost | None:
    """AWS credentials may have expired, while all that goes over SSH still works."""
    try:
        return cluster.cost()
    except ClusterToolError as error:
        note(plain(error))
        return None


def _shut_down(run: Invocation, yes: bool, delete_storage: bool = False, forget: str = "") -> bool:
    from clustertool.report.nodes import shutdown_summary

    cluster, is_rented = run.cluster, run.cluster.capabilities.rents_nodes
    if unfinished := cluster.plan_shutdown() if run.on_terminal and not yes else 0:
        run.confirm(f"Stop {counted(unfinished, 'unfinished trial')} and shut down?", yes)
    elif is_rented and run.on_terminal and not yes and (count := cluster.unrecorded_instances()):
        running = f"{counted(count, 'instance')}, which this machine has no record of"
        run.confirm(f"`{cluster.name}` has {running}. Stop any trials and shut down?", yes)
    elif unfinished is None:
        run.confirm(f"It is not known what `{cluster.name}` runs. Stop it and shut down?", yes)
    try:
        with ticking("shutting down"):
            report = cluster.shutdown(delete_storage=delete_storage, forget=forget)
    except KeyboardInterrupt:
        if is_rented:
            note("\nThe shutdown is not finished, and may leave a bill. To finish: fab shutdown")
        raise
    tell(shutdown_summary(cluster.name, report, can_forget=not is_rented))
    return report.ok
