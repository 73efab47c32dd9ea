"""Tasks on the cluster as a whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from clustertool.errors import InputError
from clustertool.report.text import counted, problem
from clustertool.tasks.invocation import Invocation, command, note, or_all, whole_number
from clustertool.tasks.on_sweeps import SWEEP_HELP, follow_to_end, submit_and_follow

if TYPE_CHECKING:
    from clustertool.cluster import Cluster
    from clustertool.nodes.node import NodeStatus
    from clustertool.supervisor.requests import Readiness

WORKERS_HELP = "How many workers, in place of the file's count."


@command(workers=WORKERS_HELP)
def launch(
    run: Invocation, workers: str | None = None, dry_run: bool = False, yes: bool = False
) -> bool:
    """Make the cluster match its file: ship the code and run its setup. Safe to repeat."""
    from clustertool.report.nodes import launch_plan

    count = whole_number("workers", workers)
    plan = run.cluster.plan_launch(count)
    if dry_run:
        print(launch_plan(plan))
        return True
    if plan.trials_moved:
        trials = counted(plan.trials_moved, "running trial")
        run.confirm(f"Remove {', '.join(plan.removed)}, and start {trials} again elsewhere?", yes)
    ready = _launch(run.cluster, count)
    print("Next: fab run-grid-search" if ready else "Once that is mended: fab launch")
    return ready


@command(
    delete_storage="Also delete the trials' files, the code and the uploaded data.",
    forget="Nodes that are gone for good: do not try to stop or delete anything on them.",
)
def shutdown(
    run: Invocation, delete_storage: bool = False, forget: str = "", yes: bool = False
) -> bool:
    """Save the results and logs here, stop all that the cluster runs, and verify it."""
    run.tolerate_a_broken_file()
    if delete_storage and not (yes or run.on_terminal):
        raise InputError("--delete-storage needs --yes when there is no terminal to ask on.")
    if delete_storage:
        run.confirm(
            f"Delete every checkpoint and output of `{run.cluster.name}` on its nodes?", yes
        )
    return _shut_down(run, yes, delete_storage, forget)


@command(workers=WORKERS_HELP, **SWEEP_HELP)
def clean_launch_and_run(
    run: Invocation,
    sweep: str | None = None,
    set: list[str] | None = None,
    name: str | None = None,
    workers: str | None = None,
    detach: bool = False,
    yes: bool = False,
) -> bool:
    """shutdown, launch, then run-grid-search."""
    from clustertool.config.sweep_file import default_sweep_file

    source = default_sweep_file("grid-search.yaml") if sweep is None else sweep
    options: dict[str, Any] = {"overrides": " ".join(set or ()), "name": name}
    count = whole_number("workers", workers)
    # A mistake in either file must show before anything is stopped.
    run.cluster.preview(source, **options)
    run.cluster.plan_launch(count)
    clean = _shut_down(run, yes)
    ready = _launch(run.cluster, count)
    return submit_and_follow(run, source, options, detach=detach) and clean and ready


@command()
def list_running_instances(run: Invocation, hosts: str | None = None, json: bool = False) -> bool:
    """List the nodes, each as idle, busy or unreachable."""
    _print_nodes(run, run.cluster.nodes(or_all(hosts)), json)
    return True


@command()
def list_idle_instances(run: Invocation, hosts: str | None = None, json: bool = False) -> bool:
    """List the nodes on which nobody trains or computes, by looking at their processes."""
    nodes = run.cluster.nodes(or_all(hosts))
    idle = [node for node in nodes if node.state == "idle"]
    if nodes and not idle and not json:
        print("No node is idle. To see why: fab status")
    else:
        _print_nodes(run, idle, json)
    for node in nodes:
        if node.state == "unreachable":
            note(problem(node.name, f"unreachable: {node.error}"))
    return True


@command(name="Only this sweep. Default: the unfinished ones and the latest.")
def status(run: Invocation, name: str | None = None, json: bool = False) -> bool:
    """Show the nodes, who and what makes them busy, and the sweeps' progress."""
    from clustertool.report.export import status_json
    from clustertool.report.nodes import node_table
    from clustertool.report.sweeps import status_text

    cluster = run.cluster
    sweeps, unfinished = cluster.sweeps(), cluster.unfinished()
    sweeps = [s for s in sweeps if s.name in unfinished or s is sweeps[-1]]
    sweeps = sweeps if name is None else [cluster.sweep(name)]
    nodes = cluster.nodes()
    progress = [sweep.status() for sweep in sweeps]
    if json:
        print(status_json(cluster, nodes, progress))
    else:
        state = "launched" if cluster.is_launched else "not launched"
        parts = [f"`{cluster.name}` on {cluster.provider}: {state}"]
        parts += [node_table(nodes, with_occupants=True)] if nodes else []
        print("\n\n".join([*parts, *map(status_text, progress)]))
    return True


@command()
def get_hosts(run: Invocation, output: str = "clustertool-results") -> bool:
    """Write hosts, hosts_alias, hosts_address and an MPI or DeepSpeed hostfile."""
    files, missing = run.cluster.write_host_files(output)
    print("\n".join(map(str, files)))
    for node, why in missing.items():
        note(problem(node, f"left out, because it is unreachable: {why}"))
    return not missing


@command(cluster="Not used: the demo always has a local cluster of its own.")
def demo(run: Invocation) -> bool:
    """Launch, a PyTorch grid search, loss curves and shutdown, on a local cluster of its own."""
    from clustertool.demo import OUTPUT, demo_cluster, sweep_file

    with demo_cluster() as cluster:
        if not _launch(cluster, None):
            return False
        print("\nSearching learning rate by batch size.")
        search = cluster.submit(sweep_file("grid-search.yaml"))
        if not follow_to_end(search, hints=False):
            return False
        print("\nTraining each batch size's best setting at full length.")
        curves = cluster.submit(
            sweep_file("loss-curve.yaml"), best_of=search.name, per="batch_size"
        )
        if not follow_to_end(curves, hints=False):
            return False
        plot = curves.plot(OUTPUT / curves.name / "loss-curve.png")
        (best,) = curves.fetch(best=True, output=OUTPUT / curves.name)
    print(f"\nThe cluster is shut down. Tables and logs: {OUTPUT}")
    print(f"The best run's files: {best.error or best.folder}\nLoss curves: {plot}")
    return not best.error


def _launch(cluster: Cluster, workers: int | None) -> bool:
    from clustertool.config.hosts import fold

    def show(node: Readiness) -> None:
        if node.ready or node.stage.startswith(("uploading", "running")):
            print(f"{node.node}: {node.stage}", flush=True)

    print(f"Launching `{cluster.name}` on {cluster.provider}.", flush=True)
    nodes = cluster.launch(workers, on_change=show)
    failures = {node.stage: [n.node for n in nodes if n.stage == node.stage] for node in nodes}
    ready = failures.pop("ready", [])
    for text, names in failures.items():
        note(problem(fold(names), text))
    members = [node for node in nodes if not node.removed]
    print(f"{len(ready)} of {counted(len(members), 'node')} ready.")
    return not failures


def _shut_down(run: Invocation, yes: bool, delete_storage: bool = False, forget: str = "") -> bool:
    from clustertool.report.nodes import shutdown_summary

    if unfinished := sum(run.cluster.unfinished().values()):
        run.confirm(f"Stop {counted(unfinished, 'unfinished trial')} and shut down?", yes)
    report = run.cluster.shutdown(delete_storage=delete_storage, forget=forget)
    print(shutdown_summary(run.cluster.name, report))
    return report.ok


def _print_nodes(run: Invocation, nodes: list[NodeStatus], as_json: bool) -> None:
    from clustertool.report.export import to_json
    from clustertool.report.nodes import node_table

    if as_json:
        print(to_json(nodes))
    elif nodes:
        print(node_table(nodes))
    else:
        print(f"`{run.cluster.name}` has no nodes. To start them: fab launch")
