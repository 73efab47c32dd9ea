"""Rankings, tables, CSV and plots."""

import csv
import io
import math

from msgspec.structs import replace

from clustertool.config.sweep_file import read_sweep
from clustertool.model.plan import Metric
from clustertool.report.plot import curves_figure
from clustertool.report.ranking import ranking
from clustertool.report.sweeps import latest_metrics
from clustertool.results.curves import AttemptRows, Curve, curve_of
from clustertool.results.export import results_csv
from clustertool.results.ranking import Results
from clustertool.results.summary import MetricValue
from tests.support.results import ACCURACY, result


def test_broken_runs_and_missing_or_nan_metrics_rank_last():
    trials = [result("nan", acc=math.nan), result("none"), result("broke", "failed", acc=1)]
    trials += [result("inf", acc=math.inf), result("low", acc=0), result("high", acc=0.9)]
    results = Results("s", ACCURACY, trials)
    assert [r.trial for r in results] == ["high", "low", "broke", "nan", "none", "inf"]
    assert Results("s", Metric("acc"), trials).best.trial == "low"
    assert Results("s", ACCURACY, trials[:4]).best is None


def test_a_metric_that_nobody_printed_is_pointed_out():
    assert "Did you mean `val_acc`" in ranking(Results("s", ACCURACY, [result("a", val_acc=1)]))


def test_values_stay_text_in_the_table_and_in_a_spreadsheet():
    values = ["007", "=cmd()", "\x1b[2J\n", -1.5]
    results = Results("s", None, [result("t", params={"@v": value}) for value in values])
    assert [line.split()[1] for line in ranking(results).splitlines()[2:]] == [
        "007", "=cmd()", r"\x1b[2J\n", "-1.5",
    ]  # fmt: skip
    rows = csv.reader(io.StringIO(results_csv(results)))
    assert [row[-1] for row in rows] == ["'@v", "007", "'=cmd()", "\x1b[2J\n", "-1.5"]


def test_a_name_that_is_taken_never_overwrites_a_column():
    (row,) = Results("s", None, [result("t", params={"lr": 1, "node": 2}, lr=3)]).records()
    assert (row["node"], row["param.node"], row["lr"], row["metric.lr"]) == ("n", 2, 1, 3)


def test_the_plot_has_a_panel_a_loss_and_a_labelled_line_a_trial():
    def curve(lr):
        # The step restarts in each epoch, so it cannot be the axis.
        rows = [{"epoch": n, "step": 0, "loss": lr / n, "val_loss": n, "acc": 1} for n in (1, 2)]
        trial = result("t", params={"lr": lr, "opt": "a", "tag": f"${lr}^$"})
        return curve_of(trial, [AttemptRows([{"seconds": 0, "values": row} for row in rows])])

    figure = curves_figure("s", [curve(1), curve(2)], read_sweep({"command": "x"}).plan)
    figure.savefig(io.BytesIO())
    assert [(a.get_xlabel(), a.get_ylabel()) for a in figure.axes] == [
        ("epoch", "loss"),
        ("epoch", "val_loss"),
    ]
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[1, 0.5], [2, 1]]
    assert [text.get_text() for text in figure.legends[0].texts] == [
        rf"lr={n}, tag=\${n}^\$" for n in (1, 2)
    ]


def test_a_finished_trial_is_announced_with_the_epoch_of_its_value():
    done = replace(result("a", loss=0.5, epoch=7, step=244), reading=MetricValue(0.5, {"epoch": 9}))
    assert latest_metrics(done, Metric("loss", "minimize")) == "epoch=9 loss=0.5"


def test_a_closing_summary_gets_no_panel_and_leaves_the_epochs_as_the_axis():
    reports = [{"epoch": n, "eval_loss": 1 / n} for n in (1, 2, 3, 3)]
    reports += [{"epoch": 3, "train_loss": value} for value in (1.2, 1.23)]
    curve = Curve(result("a"), list(enumerate(reports)))
    (panel,) = curves_figure("s", [curve], read_sweep({"command": "true"}).plan).axes
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("epoch", "eval_loss")
