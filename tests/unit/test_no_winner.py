"""A ranking whose values cannot be compared names no winner, anywhere."""

import json

import pytest
from msgspec.structs import replace

from clustertool import ClusterToolError
from clustertool.report.ranking import ranking
from clustertool.results.eta import forecast_of
from clustertool.results.export import results_json
from clustertool.results.ranking import Results
from clustertool.results.winners import winners_of
from tests.support.results import ACCURACY, result


def ran(code, trial, acc, state="succeeded"):
    return replace(result(trial, state, {"lr": trial, "seed": 0}, acc=acc), code=code)


@pytest.mark.parametrize("repeat_over", ["", "seed"])
def test_mixed_code_has_no_best_and_no_order(repeat_over):
    trials = [ran("old", "a", 1), ran("new", "b", 3), ran("new", "c", 2)]
    results = Results("s", ACCURACY, trials, repeat_over)
    assert "(1 ran old, 2 ran new)" in results.no_winner
    assert results.no_winner.endswith("fab resume --name s --rerun-old-code")
    assert (results.best, results.best_per("lr"), forecast_of(results).best) == (None, {}, None)
    assert [row["trial"] for row in json.loads(results_json(results))] == ["a", "b", "c"]
    assert results.no_winner in ranking(results)
    assert results.only("b").best is None


@pytest.mark.parametrize("repeat_over", ["", "seed"])
def test_a_trial_with_a_crashed_part_is_not_the_best_for_its_value(repeat_over):
    def trials(*rows):
        return [
            replace(result(name, "succeeded", setting, acc=acc), doubted_crash=crash)
            for name, acc, crash in rows
            for setting in [{"model": name[0], "lr": name[1], "seed": 0}]
        ]

    ranked = trials(("a1", 9, ""), ("a2", 8, "a crash"), ("b1", 5, "a crash"), ("b2", 4, ""))
    results = Results("s", ACCURACY, ranked, repeat_over)
    assert {value: best.trial for value, best in results.best_per("model").items()} == {"a": "a1"}
    with pytest.raises(ClusterToolError, match=r"no winner for model=b, .* b1.*allow_crashes"):
        winners_of(results, (), "model")
    allowed = Results("s", replace(ACCURACY, allow_crashes=True), ranked, repeat_over)
    assert (allowed.best_per("model")["b"].trial, allowed.no_winner_per("model")) == ("b1", "")


def test_only_trials_that_are_compared_make_the_code_mixed():
    trials = [ran("old", "a", 9, "failed"), ran("new", "b", 3), ran("new", "c", 2)]
    assert Results("s", ACCURACY, trials).best.trial == "b"
    assert Results("s", ACCURACY, [*trials, ran("old", "d", 1, "pruned")]).best is None
