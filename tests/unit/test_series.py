"""All trials of a sweep are ranked, stopped and drawn by the same series of its metric."""

import json

import pytest
from msgspec.structs import replace

from clustertool.model.plan import Metric
from clustertool.model.space import Value
from clustertool.model.sweeps import TrialState
from clustertool.report.ranking import ranking
from clustertool.results.curves import AttemptRows, curve_of
from clustertool.results.eta import forecast_of
from clustertool.results.export import results_json
from clustertool.results.ranking import Results
from clustertool.results.series_choice import candidates_of, ranked_in, tier_of
from clustertool.results.summary import MetricSummary, last_values_of
from clustertool.results.trial_result import TrialResult
from tests.support.metrics import points

ACC = Metric("acc", "maximize")


def trial(name, *attempts, state="succeeded"):
    """Each attempt is a log, or a summary."""
    summaries = [
        MetricSummary.of(points(one, "acc")) if isinstance(one, str) else one for one in attempts
    ]
    result = replace(
        TrialResult.blank(),
        trial=name,
        state=TrialState(state),
        metric="acc",
        metrics=last_values_of(summaries),
        candidates=candidates_of(summaries, ACC),
        kinds=tuple(kind for summary in summaries for kind in summary.kinds("acc")),
    )
    return ranked_in(result, tier_of([result]))


def both(train, val):
    return f"Val: acc: {val}\nTrain: acc: {train}\n"


def test_evaluation_ranks_and_a_trial_that_never_got_to_it_has_no_value():
    trials = [trial("a", both(0.9, 0.5)), trial("b", both(0.7, 0.6)), trial("c", "Train: acc: 1\n")]
    results = Results("s", ACC, trials)
    assert [(one.trial, one.metrics.get("acc")) for one in results] == [
        ("b", 0.6),
        ("a", 0.5),
        ("c", None),
    ]
    assert results.only("c")[0].ranked(ACC) is None
    (warning,) = results.warnings()
    assert warning.startswith("trial c ended without `acc::val`")
    assert "Ranked by `acc::val`, from validation, and not by `acc::train`." in ranking(results)
    ranked = json.loads(results_json(results))[0]["ranked"]
    assert (ranked["series"], ranked["candidates"]) == (
        "acc::val",
        {"acc::val": 0.6, "acc::train": 0.7},
    )
    curves = [
        curve_of(result, [AttemptRows(points(log, "acc"))])
        for result, log in ((results[0], both(0.7, 0.6)), (results[2], "Train: acc: 1\n"))
    ]
    assert [curve.series("acc", None)[1] for curve in curves] == [[0.6], []]
    assert [curve.series("acc::train", None)[1] for curve in curves] == [[0.7], [1]]


def test_a_word_that_follows_the_setting_keeps_no_trials_apart():
    results = Results("s", ACC, [trial("a", "resnet acc: 0.5\n"), trial("b", "vgg acc: 0.6\n")])
    assert (results.best.trial, results.warnings(), results.notes()) == ("b", [], [])


def test_a_tie_for_the_first_place_is_pointed_out():
    def notes(*values):
        trials = [
            trial(name, f"acc: {value}\n") for name, value in zip("abcd", values, strict=False)
        ]
        return Results("s", ACC, [*trials, trial("e", "acc: 0.9\n", state="failed")]).notes()

    assert notes(0.5, 0.9, 0.9) == ["2 trials tie for the best `acc`. `--best` takes trial b."]
    assert notes(0.5, 0.5, 0.9) == notes(0.9, 0.90000001) == notes("nan", "nan") == notes() == []


@pytest.mark.parametrize(("last", "tied"), [(0.5, True), (0.25, False)])
def test_settings_tie_by_their_means_and_not_by_their_best_repeats(last, tied):
    low, high = Value("1", 1), Value("2", 2)
    runs = [("a", low, 0.75), ("b", low, 0.5), ("c", high, 0.75), ("d", high, last)]
    trials = [
        replace(trial(name, f"acc: {acc}\n"), setting={"lr": lr, "seed": Value(name, name)})
        for name, lr, acc in runs
    ]
    note = "2 settings tie for the best mean `acc`. `--best` takes trial a."
    assert Results("s", ACC, trials, repeat_over="seed").notes() == [note] * tied


def test_an_ambiguous_name_has_no_winner():
    results = Results("s", ACC, [trial(n, f"macro acc: 0.5, micro acc: 0.{n}\n") for n in "67"])
    assert (results.best, forecast_of(results).best, results.best_per("lr")) == (None, None, {})
    assert results.warnings() == [results.no_winner]
    assert "`acc::macro` (0.5), `acc::micro` (0.6)" in results.no_winner
    header, _, *rows = ranking(results).splitlines()
    assert header.split()[2:4] == ["acc::macro", "acc::micro"]
    assert rows[1].split()[:3] == ["7", "0.5", "0.7"]
    assert [row["ranked"]["value"] for row in json.loads(results_json(results))] == [None] * 2


@pytest.mark.parametrize(("closing", "best"), [(3, "a"), (4, "b")])
def test_runs_of_nulls_count_across_attempts(closing, best):
    value, null = '{"acc": 0.9}\n', '{"acc": null}\n'
    resumed = trial("a", 3 * null + value, '{"step": 9}\n' + closing * null)
    results = Results("s", ACC, [resumed, trial("b", "acc=0.5\n")])
    assert results.best.trial == best
    assert any("turned null for good" in text for text in results.warnings()) == (best == "b")


def test_what_the_first_release_read_keeps_its_value_and_is_not_compared_with_series():
    def stored(kinds):
        reading = [0.9, {}, 2, "line", 0]
        series = {"acc": {"line": [reading, reading, reading, kinds, 0]}}
        return MetricSummary.decode(json.dumps([{"series": series}]))

    mixed, new = trial("old", stored(["val", "train"])), trial("new", both(0.7, 0.6))
    alone = Results("s", ACC, [mixed])
    assert alone.best.ranked(ACC).value == 0.9
    assert alone.warnings()[0].endswith("fab metrics --name s --apply")
    assert Results("s", ACC, [mixed, new]).no_winner.endswith("fab metrics --name s --apply")
    assert Results("s", ACC, [trial("old", stored(["val"])), new]).best.trial == "old"


def say(rig, key, log):
    read = rig.store.points_read(key)
    rows = list(enumerate(points(log, "loss"), read + 1))
    rig.store.add_points(key, rows, read + len(rows))
    rig.review()


def halving(rig):
    rig.search(parameters={"x": [1, 2, 3]}, early_terminate=HALVING)
    return [attempt.key for attempt in rig.scheduler.sweeps["s"].running.values()]


def stopping(rig):
    return [bool(attempt.stopping) for attempt in rig.scheduler.sweeps["s"].running.values()]


HALVING = {"type": "hyperband", "min_iter": 1, "eta": 2}


def test_early_stopping_waits_for_evaluation(searcher):
    rig = searcher(a=3)
    keys = halving(rig)
    for key, loss in zip(keys, (1, 2, 3), strict=True):
        say(rig, key, f"Train: loss: {loss}\n")
    assert stopping(rig) == [False] * 3
    for key, loss in zip(keys[::-1], (4, 5, 6), strict=True):
        say(rig, key, f"Val: loss: {loss}\n")
    assert stopping(rig) == [True, True, False]


def test_rungs_are_judged_again_when_evaluation_turns_up(searcher):
    rig = searcher(a=3)
    first, second, _ = halving(rig)
    say(rig, first, "loss: 1\n")
    say(rig, first, "Val: loss: 9\n")
    say(rig, second, "loss: 2\nVal: loss: 8\n")
    assert [trial.rungs for trial in rig.scheduler.sweeps["s"].trials.values()] == [(9,), (8,), ()]
    assert stopping(rig) == [False] * 3
