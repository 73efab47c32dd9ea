"""Tasks on what trials have produced."""

from __future__ import annotations

import contextlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from clustertool.errors import InputError
from clustertool.model.text import counted, plain, problem
from clustertool.tasks.invocation import Invocation, command, note, required, tell, whole_number
from clustertool.tasks.terminal.ticker import ticking

if TYPE_CHECKING:
    from clustertool.model.plan import Metric
    from clustertool.results.ranking import Results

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
    with collecting(run, collect, needs_files=False):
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
    if story := not (csv or json) and histories(found.address, found, every=bool(trial)):
        tell("\n" + story)
    if plot:
        note(f"Loss curves: {sweep.plot()}")
    return True


@command(
    from_="A log, a TensorBoard event file, a CSV file, or a folder with the last two.",
    name="Without --from: the sweep whose log is read. Default: the latest.",
    trial="Without --from: whose log. Default: the best trial's.",
    sweep="Take `metric` from this sweep file.",
    metric="The metric's name, or one of its series, such as acc::val.",
    pattern="A regular expression whose one group is the metric's number.",
    apply="Make it the sweep's metric: read all its logs again, and show the new ranking.",
)
def metrics(
    run: Invocation,
    from_: str | None = None,
    name: str | None = None,
    trial: str | None = None,
    sweep: str | None = None,
    metric: str | None = None,
    pattern: str | None = None,
    apply: bool = False,
    json: bool = False,
) -> bool:
    """Show which metrics would be read from a file or from a trial's log."""
    from clustertool.api.metrics import read_file
    from clustertool.report.metrics import MetricsPreview
    from clustertool.results.curves import Stretch
    from clustertool.results.export import results_json, to_json

    if from_ is not None:
        if name or trial or apply:
            raise InputError("--from reads a file. It takes no --name, --trial or --apply.")
        path = Path(required("from", from_, "train.log")).expanduser()
        chosen = _metric(None, sweep, metric, pattern)
        stretches = [Stretch(read_file(path, chosen))]
    elif apply:
        if trial:
            raise InputError("--apply is for the whole sweep. Leave out --trial.")
        submitted = run.sweep(name)
        own = submitted.metric
        chosen = _metric(own, sweep, metric, pattern)
        # A goal that is guessed or left over would put the worst trial first without a word.
        if not chosen or not (sweep or (own and _is_same_measure(own, chosen.name))):
            raise InputError("Another metric needs its `goal`. Put both in a file: --sweep FILE")
        found = submitted.set_metric(chosen)
        for text in [*submitted.notices, *(f"Warning: {w}" for w in found.warnings() if json)]:
            note(plain(text))
        if json:
            print(results_json(found))
        else:
            print_ranking(found)
        return not submitted.notices and any(one.candidates for one in found)
    else:
        submitted = run.sweep(name)
        chosen = _metric(submitted.metric, sweep, metric, pattern)
        trial, stretches = submitted.read_trial(trial, chosen)
        note(f"Trial {trial} of {submitted.name}:")
    preview = MetricsPreview(stretches, chosen)
    if text := to_json(preview.records()) if json else preview.text():
        print(text, flush=True)
    for warning in preview.warnings():
        note(plain(warning))
    return preview.ok


def _is_same_measure(metric: Metric, name: str) -> bool:
    """`acc::val` and `test acc` have the goal of `acc`."""
    from clustertool.results.series import measure_of

    return measure_of(metric.name) == measure_of(name)


def _metric(
    own: Metric | None, file: str | None, name: str | None, pattern: str | None
) -> Metric | None:
    """The flags, over the file's metric, over the sweep's own."""
    from msgspec.structs import replace

    from clustertool.config.item import Item
    from clustertool.config.sweep_file import check_pattern, read_metric
    from clustertool.model.plan import Metric

    metric = own if file is None else read_metric(file)
    if file and not metric:
        raise InputError(f"{file} has no `metric`.")
    if name is not None and not (metric and metric.name == name):
        is_same = metric and _is_same_measure(metric, name)
        name = required("metric", name, "val_loss")
        metric = replace(metric, name=name) if metric and is_same else Metric(name)
    if pattern is None:
        return metric
    if pattern:
        check_pattern(Item(pattern, "the command line", "--pattern", quoted=True))
    return replace(metric or Metric("metric"), pattern=pattern)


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
def collecting(run: Invocation, asked: bool, needs_files: bool) -> Iterator[None]:
    """A stopped cluster on `aws` has its last results, and all its files, on the shared storage."""
    from clustertool.report.sweeps import stale_text
    from clustertool.tasks.terminal.launch_view import watching

    cluster = run.cluster
    if stale := cluster.stale():
        note(stale_text(stale) if not asked else plain(stale.cause))
    is_out_of_reach = needs_files and cluster.capabilities.rents_nodes and not cluster.has_nodes
    question = "Start the master alone, collect, and stop it again? That bills for a few minutes."
    if not (asked or (((stale and stale.can_collect) or is_out_of_reach) and run.agrees(question))):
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


def print_ranking(found: Results, limit: int | None = None) -> None:
    from clustertool.report.sweeps import ranking

    width = shutil.get_terminal_size((0, 0)).columns if sys.stdout.isatty() else 0
    tell(ranking(found, limit, width))
