"""From what trials report to their ranking, through the store."""

import csv
import io
import json
import math

import pytest
from msgspec.structs import replace

from clustertool import TrialState
from clustertool.config.sweep_file import read_sweep
from clustertool.model.plan import Metric
from clustertool.model.space import Value
from clustertool.model.sweeps import Attempt, AttemptEnd, Code, Place, Pulse, SweepRecord, Trial
from clustertool.report.ranking import ranking
from clustertool.results.export import results_csv, results_json
from clustertool.results.ranking import Results
from clustertool.store.records import Store
from clustertool.tasks.output import print_ranking
from tests.support.results import result

CODE = Code("c", "c")


def stored(path, metric, *attempts):
    """A store with one trial. Each attempt is a list of (epoch, loss), and resumes the last."""
    store, plan = Store(path), read_sweep({"command": "x", "metric": metric}).plan
    sweep = SweepRecord(
        name="s", family="s", plan=plan, code=CODE, storage="", shared=True, submitted=0
    )
    store.add_settings("s", {"t": {"a": Value("1", 1)}})
    store.record([sweep, Trial("s", "t", 0, TrialState.SUCCEEDED, len(attempts))])
    for number, values in enumerate(attempts, 1):
        attempt = Attempt(
            sweep="s", trial="t", number=number, places=(Place("n", (0,), None),), folder="",
            code=CODE, started=0, end=AttemptEnd(0), pulse=Pulse(stamp="x" * (number > 1)),
        )  # fmt: skip
        store.record([attempt])
        rows = [{"seconds": 0, "values": {"epoch": epoch, "loss": loss}} for epoch, loss in values]
        store.add_points(attempt.key, list(enumerate(rows, 1)), len(rows))
    store.commit()
    return store


@pytest.mark.parametrize(
    ("goal", "rank_by", "attempts", "value", "epoch"),
    [
        ("minimize", "last", [[(1, 3), (2, 1), (3, 2)]], 2, 3),
        ("minimize", "best", [[(1, 3), (2, 1), (3, 1), (4, math.nan)]], 1, 2),
        ("maximize", "best", [[(1, 3), (2, math.inf)], [(3, 2)]], 3, 1),
        # The 0 was lost with its attempt: the next went over that epoch again.
        ("minimize", "best", [[(1, 3), (2, 1), (3, 0)], [(3, 2), (4, 2)]], 1, 2),
    ],
)
def test_the_ranked_value_and_its_step(tmp_path, goal, rank_by, attempts, value, epoch):
    store = stored(tmp_path / "s", {"name": "loss", "goal": goal, "rank_by": rank_by}, *attempts)
    results = store.ranking("s")
    (ranked,) = (row["ranked"] for row in json.loads(results_json(results)))
    assert (ranked["value"], ranked["epoch"]) == (value, epoch)
    cells = ranking(results).splitlines()[-1].split()
    assert (cells[3], cells[-2:]) == (str(value), ["epoch", str(epoch)])


@pytest.mark.parametrize(
    ("node", "saved_at", "losses"),
    [("a", 15, [3, 1, 2]), ("a", 25, [9, 0, 2]), ("b", 25, [9, 0, 2]), ("b", 15, [9, 0, 2])],
    ids=["its own older save", "the other's save", "the same node", "a clock that is behind"],
)
def test_a_trial_is_ranked_by_the_run_that_it_resumed(tmp_path, node, saved_at, losses):
    """It ran on `a`, and then from the start on `b`."""
    metric = {"name": "loss", "goal": "minimize", "rank_by": "best"}
    store = stored(tmp_path / "s", metric, [(1, 3), (2, 1)], [(1, 9), (2, 0)], [(3, 2)])
    pulses = Pulse(began=10), Pulse(began=20), Pulse(began=30, stamp="x", saved_at=saved_at)
    store.record(
        replace(attempt, places=(Place(name, (0,), None),), pulse=pulse)
        for attempt, name, pulse in zip(store.attempts("s", "t"), "ab" + node, pulses, strict=True)
    )
    (trial,) = results = store.ranking("s")
    assert store.curve("s", trial).series("loss", "epoch") == ([1, 2, 3], losses)
    assert results.standing(trial)["value"] == min(losses)


def test_what_an_old_pattern_matched_never_ranks(tmp_path):
    store = stored(tmp_path / "s", {"name": "loss", "goal": "minimize"}, [(1, 1)])
    store.read_again(store.sweeps()[0], Metric("loss", pattern="x(.)"), {})
    results = store.ranking("s")
    assert results.best is None
    assert "has not been read again" in results.warnings()[0]
    store.read_again(store.sweeps()[0], Metric("loss", "maximize"), {})
    assert store.ranking("s").best.metrics["loss"] == 1


@pytest.mark.parametrize(("columns", "spare"), [(200, ["node", "time"]), (62, ["time"]), (40, [])])
def test_a_narrow_terminal_loses_the_node_and_the_time_first(monkeypatch, capsys, columns, spare):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(columns))
    results = Results("s", Metric("acc", "maximize"), [result("a", params={"node": 1}, acc=2)])
    print_ranking(results)
    heading = capsys.readouterr().out.split("\n")[0].split()
    assert heading == ["#", "trial", "node", "acc", "state", *spare, "value", "from"]


def test_repeats_rank_by_their_mean_and_a_setting_that_lost_one_comes_after():
    accuracies = {"lucky": [9, 1, 2], "steady": [5, 6, 7], "fragile": [8, 8, math.nan]}
    trials = [
        result(f"{name}{seed}", params={"opt": name, "seed": seed}, acc=acc)
        for name, values in accuracies.items()
        for seed, acc in enumerate(values)
    ]
    trials += [result("cut", "pruned", {"opt": "slow", "seed": 0}, acc=99)]
    results = Results("s", Metric("acc", "maximize"), trials, "seed")
    assert [(g.params["opt"], g.mean, g.count) for g in results.groups] == [
        ("steady", 6, 3), ("lucky", 4, 3), ("fragile", 8, 2), ("slow", 99, 1),
    ]  # fmt: skip
    assert results.ok
    assert not Results("s", results.metric, trials[-1:]).ok
    assert (results.best.trial, results.best_per("seed")["0"].trial) == ("steady2", "steady0")
    lines = [" ".join(line.split()) for line in ranking(results).splitlines()]
    assert lines[2:5:2] == ["1 steady 6 ± 1 3 of 3", "3 fragile 8 ± 0 2 of 3"]
    first = next(csv.DictReader(io.StringIO(results_csv(results))))
    assert [first[f"ranked.{key}"] for key in ("value", "mean", "spread")] == ["7", "6.0", "1.0"]
    assert list(first)[-1] == "ranked.repeats", "readers may count on the other columns' places"
    assert json.loads(results_json(results.only("lucky1")))[0]["ranked"]["mean"] == 4


def test_names_stay_text_in_every_table_and_warning():
    name, value = "=x\x1b[2J[red]", "@y\x1b]0;t\x07"
    trials = [result("a", params={"p": value, "seed": 0}, **{name: 1}), result("b", **{value: 1})]
    results = Results("s", Metric(name), trials, "seed")
    text = ranking(results)
    assert (text.count(r"=x\x1b[2J[red]"), text.count(r"@y\x1b]0;t\x07")) == (3, 3)
    assert "\x1b" not in text
    cells = [cell for row in csv.reader(io.StringIO(results_csv(results))) for cell in row]
    assert not [cell for cell in cells if cell.startswith(("=", "@"))]
