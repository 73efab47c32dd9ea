"""Reading metrics: lines, bars, event files and metrics.csv, on what real libraries wrote."""

import json
import math
import shutil

import pytest

from agent.attempt.watchdog import Watchdog, WatchdogLimits
from agent.metrics.lines import number_in
from agent.metrics.parser import MetricReader
from agent.metrics.points import ROWS_AT_FULL_RATE, OutputPoints
from agent.metrics.tails import CsvTail, EventTail
from clustertool.api.metrics import read_file
from clustertool.model.plan import Metric
from clustertool.nodes.tensorboard_events import rows_of
from clustertool.results.curves import AttemptRows, curve_of
from clustertool.results.summary import MetricSummary, last_values_of
from tests.support.helpers import ROOT
from tests.support.metrics import DIP, assert_it_keeps_the_dip_and_the_end, points

DATA = ROOT / "tests/data/metrics"
EVENTS = "events.out.tfevents.0"
TOP_1 = "val/top 1.acc"


def series(rows, name, counter="epoch"):
    curve = curve_of(None, [AttemptRows(rows)])
    return [(values.get(counter), values[name]) for _, values in curve.points if name in values]


def taken(tail, is_over=False):
    sent = [{"seconds": 0, **point} for news in tail.read(is_over) for point in news.points]
    return [row for one in sent for row in rows_of(one)]


@pytest.mark.parametrize(
    ("file", "name", "counter", "places", "tolerance"),
    [
        ("hugging_face/output.log", "loss", "epoch", [0.5, 1, 1.5, 2, 2.5, 3], 1e-3),
        ("hugging_face/output.log", "eval_loss", "epoch", [1, 2, 3], 1e-3),
        (f"hugging_face/{EVENTS}", "eval/loss", "step", [4, 8, 12], 1e-6),
        ("lightning/output.log", "val_loss", "epoch", [0, 1, 2], 1e-3),
        ("lightning/metrics.csv", "val_loss", "step", [3, 7, 11], 0),
        ("lightning/metrics.csv", TOP_1, "epoch", [0, 1, 2], 0),
        (f"lightning/{EVENTS}", "val_loss", "epoch", [0, 1, 2], 1e-6),
        (f"lightning/{EVENTS}", TOP_1, "step", [3, 7, 11], 0),
        ("lightning", "val_loss", "epoch", [0, 1, 2], 1e-6),
        ("keras-1/output.log", "loss", "epoch", [1, 2, 3], 1e-4),
        ("keras-1/output.log", "val_accuracy", "epoch", [1, 2, 3], 1e-4),
        ("keras-2/output.log", "val_loss", "epoch", [1, 2, 3], 1e-4),
        ("tqdm-named/output.log", "loss", "epoch", [1, 2, 3], 1e-3),
        ("tqdm-heading/output.log", "loss", "epoch", [1, 2, 3], 1e-3),
        ("tqdm-outer/output.log", "loss", "epoch", [None] * 3, 1e-3),
        ("mnist/output.log", "Average loss", "epoch", [1, 2, 3], 1e-4),
        ("mnist/output.log", "Accuracy", "epoch", [1, 2, 3], 0),
        ("nano_gpt/output.log", "train loss", "step", [0, 250, 500], 1e-4),
        ("nano_gpt/output.log", "val loss", "step", [0, 250, 500], 1e-4),
    ],
)
def test_a_recording_gives_the_values_that_its_library_held(file, name, counter, places, tolerance):
    truth = json.loads((DATA / file.partition("/")[0] / "truth.json").read_text())
    rows = read_file(DATA / file, None)
    found = series(rows, name, counter)
    assert [place for place, _ in found] == places
    expected = truth[name.replace("eval/", "eval_")]
    assert [value for _, value in found] == pytest.approx(expected, abs=tolerance, rel=0)
    reading = MetricSummary.of(rows).reading(Metric(name))
    assert (reading.at.get(counter), reading.value) == found[-1]


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("tqdm-heading", {"loss"}),
        ("keras-1", {"loss", "accuracy", "val_loss", "val_accuracy"}),
        ("mnist", {"Loss", "Average loss", "Accuracy"}),
    ],
)
def test_a_bars_meter_is_no_metric(folder, names):
    summary = MetricSummary.of(points((DATA / folder / "output.log").read_bytes()))
    assert last_values_of([summary]).keys() == {"epoch", *names}


@pytest.mark.parametrize("log", sorted(DATA.glob("*/output.log")), ids=lambda log: log.parent.name)
def test_a_running_trial_gives_what_the_preview_shows_however_its_output_is_cut(log):
    previewed = [row | {"seconds": 0} for row in read_file(log, None)]
    for size in (1, 7, 500):
        assert points(log.read_bytes(), size=size) == previewed


@pytest.mark.parametrize(
    ("line", "name", "values"),
    [
        ("Accuracy: 9912/10000 (99%)", "", {"Accuracy": 99.12}),
        ("val acc: 49/50, batch: 3/10, Epoch: 2/9", "", {"val acc": 98, "epoch": 2}),
        ("Train Epoch: 4 [0/64 (0%)]\tLoss: 0.5", "", {"epoch": 4, "Loss": 0.5}),
        ('12:00:01 INFO {"a b": 1, "c": {"d/e": "2"}}', "", {"a b": 1, "c.d/e": 2}),
        ("{'a b': tensor(-0.5), 'c': np.float32(2), 'd': [1]}", "", {"a b": -0.5, "c": 2}),
        ('{"\\ud800": 1, "": 2, "ok": 3}', "", {"ok": 3}),
        ("Top 1 error (%): 7.5", "Top 1 error (%)", {"Top 1 error (%)": 7.5}),
        (" * Acc@1 76.1 Acc@5 92.9", "Acc@1", {"Acc@1": 76.1}),
        ("train accuracy 0.9, the accuracy 3 times", "accuracy", {}),
        ("lr=1.e-3s loss=1.5e", "", {}),
        ("Map: 100%|██| 9/9 [00:00<00:00, 12.3 examples/s]", "", {}),
        ("train split: 100 examples [00:00, 9 examples/s]", "", {}),
        ("loss: 0.3: 42% 4/9 [00:01<00:01,  2.0s/it, f=[1], a=2]", "", {"loss": 0.3, "a": 2}),
        (" 42%|█| 4/9 [00:01<00:01,  2.0s/it, a=2, loss=0.2", "", {"a": 2}),
        ("9/9 [=====] - 1s 2ms/step - loss: 0.2", "", {"loss": 0.2}),
        ("loss: 1,234.5 ppl: 12,345 layers=128,256 x=0,5", "", {"loss": 1234.5, "ppl": 12345}),
        ("ppl=12,345", "ppl", {"ppl": 12345}),
        ("train loss 1e-05, val loss -Inf", "", {"train loss": 1e-5, "val loss": -math.inf}),
        ("\x1b(B\x1b[mreward: \N{MINUS SIGN}2.5 a=tensor([0.5])", "", {"reward": -2.5, "a": 0.5}),
        ("  eval_loss               =     0.3", "", {"eval_loss": 0.3}),
        ("Accuracy: 9912.0 / 10000 (99%)", "", {"Accuracy": 99.12}),
        ("train/val loss: 0.1 / 0.5, acc: 0.5 -> 0.6", "", {}),
        ("12:00:00.123 | INFO     | __main__:score:42 - f1=0.5", "score", {"f1": 0.5}),
        ("val_loss=0.5 (best so far val_loss=0.3)", "", {"val_loss": 0.5}),
        ("[D loss: 0.6] loss: 0.5 kl loss: 0.1", "", {"loss": 0.5}),
        ("clustertool: left running: python x.py --loss=3", "", {}),
    ],
)
def test_what_a_line_holds(line, name, values):
    assert last_values_of([MetricSummary.of(points(line + "\n", name))]) == values


@pytest.mark.parametrize(
    ("text", "value"),
    [("98%", 98), ("0.5,", 0.5), ("2.", 2), ("1,234.5", 1234.5), ("3/4", 75), ("n/a", None)],
)
def test_what_a_pattern_may_match(text, value):
    assert number_in(text) == value


def test_a_bar_that_is_broken_off_does_not_pass_an_old_value_for_a_new_one():
    log = (DATA / "lightning/output.log").read_bytes()
    rows = points(log[: log.index(b"\rEpoch 2:  75%")])
    assert [epoch for epoch, _ in series(rows, "val_loss")] == [0, 1]
    assert [epoch for epoch, _ in series(rows, "train_loss")] == [0, 1, 2]


def test_a_bar_shows_in_the_last_values_before_it_is_a_point():
    printed = OutputPoints(MetricReader("loss"))
    rows = printed.rows_in(b"Epoch 1: 50%|x| 1/2 [00:01<00:01, 1.0it/s, loss=0.5]\r")
    summary = MetricSummary.of(printed.points_of(rows, 0) + printed.draft(0))
    assert (last_values_of([summary]), summary.count("loss")) == ({"epoch": 1, "loss": 0.5}, 0)


def test_a_name_from_several_sources_is_taken_from_one():
    bar = "\rEpoch {0}: 100%|x| 2/2 [00:01<00:00, 1.0it/s, loss=0.{0}]"
    both = points("".join(f"{bar}loss=0.{{0}}1\n".format(n) for n in (1, 2, 3)))
    assert series(both, "loss") == [(1, 0.11), (2, 0.21), (3, 0.31)]
    echo = 'loss=0.{0}\n{{"_from": "wandb", "loss": 0.{0}5}}\n'
    echoed = points(echo.format(1) + echo.format(2))
    assert [value for _, value in series(echoed, "loss")] == [0.15, 0.25]
    # One that is printed just once, as a check at the start, does not hide the series.
    logged = [row | {"seconds": 9} for row in read_file(DATA / "lightning/metrics.csv", None)]
    reading = MetricSummary.of(points("val_loss=9\n") + logged).reading(Metric("val_loss"))
    assert (reading.source, reading.place) == ("csv", "epoch 2, step 11")
    # At the end, it is the result, though a bar is closed or a file is flushed after it.
    summary = [row | {"seconds": 8} for row in points("val_loss=9\n")]
    assert last_values_of([MetricSummary.of(summary + logged)])["val_loss"] == 9
    ended = points("".join(bar.format(n) for n in range(1, 6)) + "\nloss=7\n")
    timed = [row | {"seconds": n} for n, row in enumerate(ended)]
    assert last_values_of([MetricSummary.of(timed)])["loss"] == 7


@pytest.mark.parametrize("name", ["train_loss", "val_loss"])
def test_the_rounded_last_words_of_lightnings_rich_bar_yield_to_its_file(name):
    printed, logged = (
        read_file(DATA / "lightning-rich" / file, Metric(name)) for file in ("output.log", EVENTS)
    )
    assert series(printed + logged, name) == series(logged, name)
    for metric in (Metric(name), Metric(name, rank_by="best")):
        assert MetricSummary.of(printed + logged).reading(metric) == MetricSummary.of(
            logged
        ).reading(metric)


def test_a_flood_of_other_lines_costs_the_metric_no_point_and_no_step():
    lines = (
        f"step={n} loss=1.5\n" + f"val_loss={abs(n - 21_000)}\n" * (n % 1000 == 0)
        for n in range(3 * ROWS_AT_FULL_RATE)
    )
    rows = points("".join(lines), "val_loss")
    assert len(rows) < ROWS_AT_FULL_RATE + 100
    expected = [(n, abs(n - 21_000)) for n in range(0, 3 * ROWS_AT_FULL_RATE, 1000)]
    assert series(rows, "val_loss", "step") == expected


def test_a_flood_of_draws_is_skimmed_and_each_epoch_keeps_its_last():
    bar = "\rEpoch {}: 42%|x| 1/2 [00:01<00:01, 1.0it/s, loss={}]"
    log = "".join(bar.format(n // 300, n) for n in range(15_000)).encode()
    assert series(points(log, "loss"), "loss") == [(n, 300 * n + 299) for n in range(50)]
    reader = MetricReader("loss")
    reader.feed(log)
    assert len(reader.feed(log)) < 100


@pytest.mark.parametrize(
    ("form", "size"),
    [
        ("step={} acc={}", 200),
        ("step={} acc={}", 1 << 16),
        ("step={} n=198 acc={:.2e}", 1 << 16),
        ("step={} acc: {}/100", 1 << 16),
        ('{{"step": {}, "acc": {}}}', 1 << 16),
    ],
)
def test_a_thinned_metric_keeps_its_best_and_its_last_value(form, size):
    log = "".join(form.format(*pair) + "\n" for pair in enumerate(DIP))
    assert_it_keeps_the_dip_and_the_end(points(log, "acc", size=size))


@pytest.mark.parametrize(("name", "kind"), [(EVENTS, EventTail), ("metrics.csv", CsvTail)])
def test_a_file_is_followed_while_it_grows_and_what_it_held_before_is_skipped(tmp_path, name, kind):
    whole, path = (DATA / "lightning" / name).read_bytes(), tmp_path / name
    tail, rows = kind(path, ""), []
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        rows += taken(tail)
    assert series(rows, "val_loss") == series(taken(kind(path, "")), "val_loss") != []
    later = kind(path, "")
    later.skip()
    assert taken(later, is_over=True) == []


def test_a_csv_file_that_is_written_anew_gives_each_row_once(tmp_path):
    path = tmp_path / "metrics.csv"
    tail, rows = CsvTail(path, ""), []
    for text in (
        "step,z\n1,1\n2,2\n",
        "",
        "a,step,z\n,1,1\n",
        "a,step,z\n,1,1\n,2,2\n3,3,\n",
        "a,step,z\n4,1,\n",  # another run's
        "class,z\n1,5\n",
    ):
        path.write_text(text)
        rows += taken(tail)
    assert [list(row["values"].values()) for row in rows] == [[1, 1], [2, 2], [3, 3], [4, 1]]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_a_csv_file_may_end_its_lines_in_any_way(tmp_path, end):
    whole, path = end.join(["step,loss", "1,0.5", "2,0.25", ""]).encode(), tmp_path / "metrics.csv"
    tail, rows = CsvTail(path, ""), []
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        rows += taken(tail)
    assert series(rows, "loss", "step") == [(1, 0.5), (2, 0.25)]


def test_a_files_steps_are_progress_and_its_nans_diverge(tmp_path):
    whole, path = (DATA / "lightning" / EVENTS).read_bytes(), tmp_path / EVENTS
    path.write_bytes(whole[: whole.index(b"train_loss")])  # its settings, at step 0
    tail = EventTail(path, "")
    assert not any(news.has_stepped for news in tail.read(False))
    shutil.copy(DATA / "lightning" / EVENTS, path)
    assert [news.has_stepped for news in tail.read(False)] == [True]
    watchdog = Watchdog(WatchdogLimits(stall_after_s=10), "loss", 0)
    for file in ("metrics.csv", EVENTS):
        watchdog.saw_logged(file, [math.nan] * 2, True, 8)
    assert (watchdog.verdict(17), watchdog.verdict(18)[0]) == (None, "stalled")
    watchdog.saw_logged(EVENTS, [math.nan], True, 9)
    assert watchdog.verdict(9)[0] == "diverged"
