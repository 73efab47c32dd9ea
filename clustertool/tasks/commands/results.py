"""Tasks on what trials have produced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from clustertool.errors import InputError
from clustertool.model.text import counted, plain, problem
from clustertool.tasks.decorator import command
from clustertool.tasks.flags import whole_number
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import note, print_ranking, tell
from clustertool.tasks.terminal.ticker import ticking

LISTED_FILES = 30


@command(csv="Print CSV.", plot="Also draw the loss curves to a PNG.")
def results(
    run: Invocation,
    name: str | None = None,
    trial: str | None = None,
    json: bool = False,
    csv: bool = False,
    plot: bool = False,
    collect: bool = False,
) -> bool:
    """Show a sweep's trials, best first. It works after shutdown too."""
    from clustertool.report.sweeps import histories
    from clustertool.results.export import results_csv, results_json

    if json and csv:
        raise InputError("--json and --csv are both given. Keep one of them.")
    with collecting(run, collect, needs_files=False, needs_only_ranking=not plot):
        sweep = run.sweep(name)
        sweep.status()  # starts the supervisor if it has died, so that results come in again
        found = sweep.results(trial)
    remarks = [*(f"Warning: {warning}" for warning in found.warnings()), *found.notes()]
    for text in [*sweep.notices, *(remarks if csv or json else ())]:
        note(plain(text))
    if csv or json:
        print(results_csv(found) if csv else results_json(found) + "\n", end="")
    else:
        print_ranking(found)
    if attempts_text := not (csv or json) and histories(found.address, found, every=bool(trial)):
        tell("\n" + attempts_text)
    if plot:
        note(f"Loss curves: {sweep.plot()}")
    return True


@command(
    follow="Go on printing until the trials end.",
    rank="Of a trial on several nodes or under torchrun: whose output. Default: 0.",
)
def logs(
    run: Invocation,
    name: str | None = None,
    trial: str | None = None,
    follow: bool = False,
    rank: str | None = None,
    collect: bool = False,
) -> bool:
    """Print a trial's output, or every trial's with its id before each line."""
    from clustertool.tasks.terminal.node_output import LinePrinter, write_bytes

    chosen = whole_number("rank", rank, least=0, most=1 << 20)
    printer, complete, attempt = LinePrinter(), True, 1
    with collecting(run, collect, needs_files=False):
        pass  # which saves the logs here
    for chunk in run.sweep(name).logs(trial, follow, chosen or 0):
        if chunk.error:
            complete = False
            note(problem(chunk.node, f"no log of trial {chunk.trial}: {chunk.error}"))
        elif trial is None:
            printer(chunk.trial, "stdout", chunk.data)
        else:
            if chunk.attempt != attempt:
                attempt = chunk.attempt
                note(f"--- attempt {attempt}, on {chunk.node}")
            write_bytes("stdout", chunk.data)
    printer.finish()
    return complete


@command(best="Only the best trial.")
def fetch(
    run: Invocation,
    name: str | None = None,
    trial: str | None = None,
    best: bool = False,
    output: str | None = None,
    collect: bool = False,
) -> bool:
    """Bring trials' checkpoints, outputs and logs to this machine."""
    with collecting(run, collect, needs_files=True), ticking("fetching"):
        sweep = run.sweep(name)
        fetched = sweep.fetch(trial, best, output)
    for one in fetched[:1] if not output else ():
        if one.folder.parent.name != sweep.name:
            note(f"{one.folder.parent.with_name(sweep.name)} has another cluster's results.")
    for one in fetched:
        if one.error:
            note(plain(f"trial {one.trial}: {one.error}"))
        else:
            print(f"{one.folder}: {counted(len(one.files), 'file')}")
    if len(fetched) == 1:
        for path in fetched[0].files[:LISTED_FILES]:
            print(f"  {plain(path.relative_to(fetched[0].folder))}")
    if not fetched:
        print("No trial has started yet.")
    return not any(one.error for one in fetched)


@contextlib.contextmanager
def collecting(
    run: Invocation, asked: bool, needs_files: bool, needs_only_ranking: bool = False
) -> Iterator[None]:
    """A stopped cluster on `aws` has its last results, and all its files, on the shared storage."""
    from clustertool.report.sweeps import stale_text
    from clustertool.tasks.terminal.launch_view import watching

    cluster = run.cluster
    if stale := cluster.stale():
        note(stale_text(stale) if not asked else plain(stale.cause))
    is_out_of_reach = needs_files and cluster.capabilities.rents_nodes and not cluster.has_nodes
    question = "Start the master alone, collect, and stop it again? That bills for a few minutes."
    lacks_more = stale and stale.can_collect and not (needs_only_ranking and stale.is_ranking_final)
    if not (asked or ((lacks_more or is_out_of_reach) and run.agrees(question))):
        yield
        return
    with contextlib.ExitStack() as stack:
        with watching(cluster.capabilities.rents_nodes, to_stderr=True) as show:
            for warning in stack.enter_context(cluster.collecting(on_change=show)):
                note(plain(warning))
        yield


@command(output="An .html file, or its folder. Default: ./clustertool-results/SWEEP/report.html.")
def report(
    run: Invocation, name: str | None = None, output: str | None = None, collect: bool = False
) -> bool:
    """Write one HTML file with a sweep's ranking, curves, timeline and logs. It works offline."""
    with collecting(run, collect, needs_files=False):
        sweep = run.sweep(name)
        sweep.status()  # starts the supervisor if it has died, so that results come in again
    print(sweep.report(output))
    return True
