"""Random and Bayesian search, early stopping and targets: the real loop, store and Optuna.

Nodes are played, and a review is made as soon as it is asked for.
"""

import collections
import itertools
import math
import re
import statistics
import subprocess
import sys

import pytest
from msgspec.structs import replace

from clustertool.model.search_method import (
    Beta,
    Choice,
    EarlyStopping,
    Normal,
    SearchMethod,
    Uniform,
)
from clustertool.model.space import Value
from clustertool.model.sweeps import AttemptEnd, Pulse, StopReason, SweepStage
from clustertool.scheduler import events as e
from clustertool.scheduler.wait_reasons import wait_status
from clustertool.search import pruner, samplers
from clustertool.search.scales import place_of, random_value, value_at
from clustertool.supervisor import protocol as r
from clustertool.supervisor.executors.spec import spec_of
from tests.support.helpers import ROOT
from tests.support.scheduler_rig import OK, failure, rented
from tests.support.search_rig import LOSS

X = {"x": {"min": 0.0, "max": 1.0}}
HALVING = {"type": "hyperband", "min_iter": 2, "eta": 2}


def drawn(distribution, count=2000):
    return [random_value(distribution, (n + 0.5) / count) for n in range(count)]


@pytest.mark.parametrize(
    ("distribution", "pattern", "median", "ends"),
    [
        (Uniform(0, 0.5), r"0\.0*\d{1,6}", 0.25, (0, 0.5)),
        (Uniform(1e-6, 1e-2, is_log=True), r"0\.0*\d{1,6}|\d(\.\d{1,5})?e-0\d", 1e-4, (1e-6, 1e-2)),
        (Uniform(0.9999990, 0.9999999), r"0\.999999\d{0,6}", 0.9999995, (0.999999, 0.9999999)),
        (Uniform(0, 0.7, q=0.1), r"0\.\d", 0.35, (0, 0.7)),
        (Uniform(16, 256, is_log=True, q=8.0), r"\d+", 64, (16, 256)),
        (Uniform(-2, 2, is_integer=True), r"-?\d", 0, (-2, 2)),
        (Uniform(1, 100, is_log=True, is_integer=True), r"\d+", 7, (1, 100)),
        (Normal(10, 2, q=1), r"\d+", 10, (2, 18)),
        (Normal(math.log(5), 0.1, is_log=True), r"\d\.\d{1,7}", 5, (3, 8)),
        (Beta(20, 20, q=0.05), r"0\.\d\d?", 0.5, (0.1, 0.9)),
    ],
)
def test_drawn_values_follow_their_distribution_as_clean_text(distribution, pattern, median, ends):
    values = drawn(distribution)
    assert [
        v for v in values if not re.fullmatch(pattern, v.text) or float(v.text) != v.typed
    ] == []
    assert statistics.median(value.typed for value in values) == pytest.approx(median, rel=0.01)
    assert all(ends[0] <= value.typed <= ends[1] for value in values)
    assert all(value_at(distribution, place_of(distribution, v)) == v for v in values[::50])


def test_whole_numbers_are_equally_likely_and_choices_as_likely_as_asked():
    counts = collections.Counter(v.typed for v in drawn(Uniform(1, 4, is_integer=True)))
    assert counts == dict.fromkeys([1, 2, 3, 4], 500)
    choice = Choice(tuple(Value(text, text) for text in "abc"), (0.25, 0, 0.75))
    assert collections.Counter(value.text for value in drawn(choice)) == {"a": 500, "c": 1500}


def test_the_model_takes_a_value_that_was_rounded_to_zero_and_keeps_off_an_impossible_choice():
    choice = Choice((Value("a", "a"), Value("b", "b")), (1, 0))
    space = {"n": Uniform(1, 64, is_log=True, q=8), "c": choice, "m": Normal(0, 1, True, 1)}
    method = SearchMethod("bayes", space, 20)
    points = list(itertools.islice(samplers.random_points(method), 12))
    assert 0 in {point["n"].typed for point in points}
    findings = [samplers.Observation(point, point["n"].typed) for point in points]
    assert {point["c"].text for point in samplers.suggestions(method, findings)} == {"a"}


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_a_search_is_the_same_with_restarts_and_in_two_submissions(searcher, method):
    keys = {"method": method, "parameters": X | {"opt": {"values": ["a", "b"]}, "k": {"value": 1}}}

    def loss(x, opt, k):
        return abs(x - 0.3) + (opt == "a")

    plain = searcher(a=1)
    plain.search(run_cap=16, **keys)
    plain.play(loss)
    first = samplers.first_trials(plain.record.plan.method)
    assert list(first) == plain.store.trial_ids("s")[: 10 if method == "bayes" else 16]

    broken = searcher(a=1)
    for cap, added in [(12, 12), (12, 0), (16, 4), (5, 0)]:
        assert broken.search(run_cap=cap, **keys) == r.Submitted("s", added)
        while broken.alive:
            broken.restart()
            broken.play(loss, trials=1)
    assert broken.tried() == plain.tried()
    assert (broken.counts(), broken.record.ending.round) == ({"succeeded": 16}, 2)

    assert broken.search(run_cap=16, seed=1, **keys).name == "s-2"
    assert broken.tried("s-2")[0] != plain.tried()[0]
    keys["parameters"] |= {"k": {"value": 2}}
    assert broken.search(run_cap=16, **keys).name == "s-3"


@pytest.mark.parametrize("sign", [1, -1])
def test_bayes_closes_in_on_the_best(searcher, sign):
    rig = searcher(a=2)
    lr = {"distribution": "log_uniform_values", "min": 1e-6, "max": 1}
    metric = LOSS | {"goal": "minimize" if sign > 0 else "maximize"}
    rig.search(method="bayes", run_cap=50, parameters={"lr": lr}, metric=metric)
    rig.play(lambda lr: sign * abs(math.log10(lr) + 4))
    # At random, the median would be 1.5 powers of ten away.
    assert statistics.median(abs(math.log10(p["lr"]) + 4) for p in rig.tried()[-20:]) < 0.75


def test_a_search_is_unfinished_between_its_draws_and_can_be_cancelled_and_resumed(searcher):
    rig = searcher(a=1)
    keys = {"method": "bayes", "run_cap": 5, "parameters": X, "shutdown_when_done": True}
    rig.search(**keys)
    assert (len(rig.tried()), rig.counts()) == (1, {"queued": 4, "running": 1})
    rig.end(OK)
    rig.restart()
    rig.wait(1)
    assert (rig.counts(), rig.store.unfinished()) == ({"queued": 4, "succeeded": 1}, {"s": 4})
    assert rig.record.ending.stage is SweepStage.TRIALS
    assert not rig.scheduler.is_done()
    assert not wait_status(rig.scheduler, "s", rig.now).stuck

    rig._search_workers.begin(rig.scheduler)  # this draw comes too late
    rig.send(e.SweepCancelled("s"))
    rig.search(**keys)
    assert (rig.counts(), rig.store.unfinished()) == ({"succeeded": 1, "cancelled": 4}, {})
    assert len(rig.store.trial_ids("s")) == 1
    rig.send(e.SweepResumed("s"))
    rig.review()
    rig.send(e.SweepCancelled(None, reason=StopReason.SHUTDOWN))
    rig.end(AttemptEnd(stopped=True))
    rig.search(**keys)
    rig.play(lambda x: x)
    assert (rig.counts(), rig.scheduler.is_done()) == ({"succeeded": 5}, True)


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_a_space_that_runs_out_ends_the_search(searcher, method):
    rig = searcher(a=3)
    parameters = {"n": {"min": 1, "max": 7}, "b": {"values": [True, False]}}
    for added in (100, 0):
        assert rig.search(method=method, run_cap=100, parameters=parameters).added == added
        rig.play(lambda n, b: n)
        assert (rig.counts(), rig.record.ending.stage) == ({"succeeded": 14}, SweepStage.OVER)
    assert rig.record.search.ended == "its parameters have no other settings"


def test_a_search_keeps_its_turn_while_it_draws_and_draws_no_more_than_it_can_run(searcher):
    rig = searcher(a=2, b=2)
    rig.submit(100, "grid")
    rig.search(method="bayes", run_cap=20, parameters=X)
    rig.search("one", method="random", run_cap=20, parameters=X, max_parallel=1)
    for _ in range(12):
        rig.end(OK)
        rig.wait(1)
        rig.review()
    assert {attempt.sweep for attempt in rig.alive.values()} == {"grid", "s", "one"}
    assert not rig.scheduler.sweeps["s"].queue
    assert not rig.scheduler.sweeps["one"].queue


def test_a_search_with_nothing_to_draw_or_watch_does_not_wake_the_loop(searcher):
    rig = searcher(a=1)
    rig.search(method="random", run_cap=2, parameters=X, metric=None)
    rig._search_workers.begin(rig.scheduler)
    assert (len(rig.alive), rig._reviews) == (1, [])


def test_a_search_whose_first_trials_fail_alike_pauses(searcher):
    rig = searcher(a=1)
    rig.search(method="random", run_cap=10, parameters=X)
    while rig.alive:
        rig.end(failure())
        rig.review()
    assert (rig.paused(), rig.counts()) == (True, {"queued": 7, "failed": 3})


def test_a_sampler_that_cannot_work_pauses_the_sweep_and_says_why(searcher, monkeypatch):
    rig = searcher(a=1)
    with monkeypatch.context() as patch:
        patch.delattr("clustertool.search.samplers")
        patch.setitem(sys.modules, "clustertool.search.samplers", None)
        rig.search(method="random", run_cap=2, parameters=X)
    progress = wait_status(rig.scheduler, "s", rig.now)
    assert progress.stuck
    assert "pip install 'clustertool[search]'" in progress.paused
    rig.submit(1, "other")
    assert [attempt.sweep for attempt in rig.alive.values()] == ["other"]


def test_a_restored_store_takes_up_a_running_trial_that_it_never_drew(searcher):
    keys = {"method": "bayes", "run_cap": 3, "parameters": X | {"seed": [0, 1]}}
    lost = searcher(a=1)
    lost.search(repeat_over="seed", **keys)
    lost.play(lambda x, seed: x, trials=3)
    (attempt,) = lost.alive.values()
    trial, setting = lost.scheduler.sweeps["s"].trials[attempt.trial], lost.store.settings("s")
    spec = spec_of(attempt, trial, lost.record, setting[trial.id], rented("a", "i"), {})
    assert spec.ticket.setting

    rig = searcher()
    rig.search(repeat_over="seed", **keys)
    rig.slots, rig.alive = lost.slots, lost.alive
    rig.send(e.NodesConfigured(["a"], 100))
    rig.send(
        e.NodeConnected("a", tickets={attempt.key: replace(attempt, setting=setting[trial.id])})
    )
    rig._keep_settings("s", {trial.id: setting[trial.id]})
    rig.send(e.NodeSetUp("a"))
    assert rig.counts() == {"queued": 5, "running": 1}
    rig.play(lambda x, seed: x)
    assert sorted(collections.Counter(params["x"] for params in rig.tried()).values()) == [2, 2, 2]


def test_halving_stops_the_laggards_and_a_sweep_without_it_takes_them_up_again(searcher):
    rig = searcher(a=1)
    parameters = {"x": [3, 5, 1, 4, 2, 6]}
    epochs = rig.search(parameters=parameters, early_terminate=HALVING) and rig.play(lambda x: x, 9)
    results = rig.store.results("s")
    assert [result.params["x"] for result in results if result.state == "succeeded"] == [3, 1]
    assert epochs == 9 + 2 + 9 + 2 + 4 + 2
    assert (
        results[4].reason == "stopped early: loss was 1.25 at report 4, not in the best 1/2 so far"
    )
    rig.search(parameters=parameters, early_terminate=HALVING)
    assert not rig.alive
    rig.search(parameters=parameters)
    assert rig.counts() == {"queued": 3, "running": 1, "succeeded": 2}


def test_a_restart_keeps_the_rivals_and_judges_no_rung_twice(searcher):
    rig = searcher(a=3)
    rig.search(parameters={"x": [0, 1, 2]}, early_terminate=HALVING)
    first, second, third = rig.alive
    rig.report(first, [5, 5])
    rig.report(second, [1, 1])
    rig.restart()
    rig.report(first, [5], first_step=3)
    rig.report(third, [3, 3])
    assert rig.stopped == [third]


def test_reports_that_a_resumed_attempt_repeats_count_once(searcher):
    rig = searcher(a=2)
    rig.search(parameters={"x": [0, 1]}, early_terminate=HALVING | {"min_iter": 4})
    good, slow = rig.alive
    rig.report(good, [1] * 4)
    rig.report(slow, [9, 8, 7])
    rig.end(AttemptEnd(lost="rebooted"), slow)
    again = slow[:-1] + "2"
    rig.send(e.AttemptPulsed(again, Pulse(checkpoint="step-1", stamp="x")))
    rig.report(again, [8, 7], first_step=2)
    assert not rig.stopped
    rig.report(again, [6], first_step=4)
    assert rig.stopped == [again]
    rig.send(e.NodeAwaited("a", "reclaimed"))  # it is not run again for that
    assert rig.counts() == {"queued": 1, "pruned": 1}


@pytest.mark.parametrize(
    ("keys", "goal", "losses", "is_pruned"),
    [
        ({}, "minimize", [1, 9], True),
        ({"strict": False}, "minimize", [1, 9], False),
        ({}, "maximize", [1, 9], False),
        ({}, "maximize", [9, math.nan], True),
        ({}, "minimize", [9, 5], False),
    ],
)
def test_what_a_rung_compares(searcher, keys, goal, losses, is_pruned):
    rig = searcher(a=2)
    metric = LOSS | {"goal": goal}
    rig.search(parameters={"x": [0, 1]}, early_terminate=HALVING | keys, metric=metric)
    first, second = rig.alive
    rig.report(first, [5, 5])
    rig.report(second, losses)
    rig.restart()
    assert set(rig.stopped) == ({second} if is_pruned else set())


def test_the_repeats_of_a_setting_are_pruned_together_even_those_added_later(searcher):
    rig = searcher(a=1)
    keys = {"method": "random", "run_cap": 6, "repeat_over": "seed", "early_terminate": HALVING}
    for seeds in ([0, 1], [0, 1, 2]):
        assert rig.search(parameters=X | {"seed": seeds}, **keys).name == "s"
        rig.play(lambda x, seed: x + 100 * seed, epochs=3)
    states = collections.defaultdict(list)
    for result in rig.store.results("s"):
        states[result.params["x"]].append((str(result.state), result.attempts))
    kinds = {(("succeeded", 1),) * 3, (("pruned", 1), ("pruned", 0), ("pruned", 0))}
    assert (len(states), set(map(tuple, states.values()))) == (6, kinds)


def test_a_rung_is_no_news_for_a_repeat_that_the_cap_left_out(searcher):
    rig = searcher(a=3)
    keys = {"method": "random", "repeat_over": "seed", "early_terminate": HALVING}
    rig.search(parameters=X | {"seed": [0, 1]}, run_cap=3, **keys)
    rig.play(lambda x, seed: x)
    rig.search(parameters=X | {"seed": [0, 1, 2, 3]}, run_cap=2, **keys)
    rig.play(lambda x, seed: x, epochs=3)
    rig.search(parameters=X | {"seed": [0, 1, 2, 3, 4, 5]}, run_cap=2, **keys)
    rig.play(lambda x, seed: 0, epochs=5)
    assert (sum(rig.counts().values()), rig.record.ending.stage) == (12, SweepStage.OVER)


def findings_of(rig):
    return rig._search_workers._by_sweep["s"]._study._observations()


def test_bayes_takes_the_result_of_a_trial_that_finished_before_it_could_be_pruned(searcher):
    rig = searcher(a=1)
    rig.search(method="bayes", run_cap=5, parameters=X, early_terminate=HALVING)
    rig.play(lambda x: 1, epochs=2, trials=1)
    (late,) = rig.alive
    rig.report(late, [9, 9])
    assert rig.stopped == [late]
    rig.report(late, [-5], first_step=3)
    rig.end(OK)
    rig.review()
    before = findings_of(rig)
    rig.restart()
    rig.review()
    assert (before[1].score, findings_of(rig)) == (-5, before)


def test_bayes_ranks_a_setting_that_lost_a_repeat_behind_the_whole_ones(searcher):
    rig = searcher(a=1)
    keys = {"parameters": X | {"seed": [0, 1]}, "repeat_over": "seed", "pause_after": 0}
    rig.search(method="bayes", run_cap=40, **keys)
    # The higher, the better; but above a half, only one seed survives.
    rig.play(lambda x, seed: math.nan if x > 0.5 and seed else -x)
    assert statistics.median(params["x"] for params in rig.tried()[-40:]) < 0.7


def test_repeats_that_blew_up_do_not_pause_the_search(searcher):
    rig = searcher(a=1)
    keys = {"parameters": X | {"seed": [0, 1]}, "repeat_over": "seed"}
    rig.search(method="bayes", run_cap=2, **keys)
    rig.play(lambda x, seed: 1.5e308)
    assert rig.counts() == {"succeeded": 4}


def test_a_rung_keeps_its_standard_when_it_forgets_old_rivals(monkeypatch):
    monkeypatch.setattr(pruner, "KEPT_SCORES", 20)
    rung = pruner.Rung(EarlyStopping((1,), eta=2.6))
    decisions = [(n * 7 % 10, rung.admits(n * 7 % 10)) for n in range(200)]
    assert {score for score, goes_on in decisions[20:] if not goes_on} >= set(range(4, 10))
    assert all(goes_on for score, goes_on in decisions[20:] if score < 2)


def test_a_target_ends_a_grid_by_the_mean_and_a_harder_one_takes_it_further(searcher):
    rig = searcher(a=1)
    keys = {"parameters": {"x": [4, 3, 2, 1, 0], "seed": [-1, 1]}, "repeat_over": "seed"}
    for target, succeeded in [(3, 4), (3, 4), (1.5, 8)]:
        rig.search(metric=LOSS | {"target": target}, **keys)
        rig.play(lambda x, seed: x + seed)
        assert rig.counts() == {"succeeded": succeeded, "pruned": 10 - succeeded}
    assert "reached the target of 1.5, with loss = 1" in rig.record.search.ended


@pytest.mark.parametrize(
    "keys",
    [{"parameters": {"x": [0.1, 0.2, 0.3]}}, {"parameters": X, "method": "random", "run_cap": 3}],
)
def test_more_repeats_put_a_reached_target_to_the_test_again(searcher, keys):
    rig = searcher(a=1)
    keys = keys | {"metric": LOSS | {"target": 1}, "repeat_over": "seed"}
    for seeds, succeeded in [([0, 1], 2), ([0, 1, 9], 9)]:
        rig.search(**keys | {"parameters": keys["parameters"] | {"seed": seeds}})
        rig.play(lambda x, seed: seed)
        assert (rig.counts()["succeeded"], bool(rig.record.search.ended)) == (
            succeeded,
            9 not in seeds,
        )


@pytest.mark.parametrize(("allows", "succeeded"), [(False, 3), (True, 1)])
def test_a_trial_with_a_crashed_part_does_not_reach_the_target(searcher, allows, succeeded):
    rig = searcher(a=1)
    metric = LOSS | {"target": 1, "allow_crashes": allows}
    rig.search(metric=metric, parameters={"x": [0, 5, 1, 7]})
    (key,) = rig.alive
    rig.report(key, [0])
    rig.end(replace(OK, doubted_crash="ValueError at t.py, line 2"), key)
    rig.review()
    rig.play(lambda x: x)
    assert rig.counts() == {"succeeded": succeeded, "pruned": 4 - succeeded}


def test_a_target_ends_a_search_across_a_restart_and_lets_running_trials_finish(searcher):
    rig = searcher(a=2)
    keys = {"method": "random", "run_cap": 99, "parameters": X}
    rig.search(metric={"name": "loss", "goal": "maximize", "target": 0.9}, **keys)
    rig.play(lambda x: 0.5, trials=2)
    rig.report(next(iter(rig.alive)), [0.95])
    rig.end(OK)
    rig.restart()
    rig.review()
    assert rig.counts() == {"running": 1, "succeeded": 3}
    rig.end(OK)
    assert rig.record.ending.stage is SweepStage.OVER


def test_a_grid_with_a_target_never_imports_optuna():
    script = """
import sys
from pathlib import Path
from clustertool.config.sweep_file import read_sweep
from clustertool.supervisor import loop, search_worker
from clustertool.store import records as store
metric = {"name": "loss", "goal": "minimize", "target": 1}
plan = read_sweep({"command": "x", "metric": metric}).plan
search_worker.SearchWorker("s", plan).update(store.Store(Path(":memory:")), 1, 0)
sys.exit("optuna" in sys.modules or "numpy" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
