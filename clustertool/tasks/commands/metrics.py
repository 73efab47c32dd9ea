"""The command that shows which metrics are read, and changes a sweep's."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from clustertool.errors import InputError
from clustertool.model.text import plain
from clustertool.tasks.decorator import command
from clustertool.tasks.flags import required
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import note, print_ranking

if TYPE_CHECKING:
    from clustertool.model.plan import Metric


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
    from clustertool.results.curves import AttemptRows
    from clustertool.results.export import results_json, to_json

    if from_ is not None:
        if name or trial or apply:
            raise InputError("--from reads a file. It takes no --name, --trial or --apply.")
        path = Path(required("from", from_, "train.log")).expanduser()
        chosen = _metric(None, sweep, metric, pattern)
        by_attempt = [AttemptRows(read_file(path, chosen))]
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
        trial, by_attempt = submitted.read_trial(trial, chosen)
        note(f"Trial {trial} of {submitted.name}:")
    preview = MetricsPreview(by_attempt, chosen)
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
    from clustertool.config.metric import check_pattern
    from clustertool.config.sweep_file import read_metric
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
