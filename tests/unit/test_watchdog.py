"""An attempt's clocks, on a virtual one."""

import pytest

from agent.attempt.watchdog import Watchdog, WatchdogLimits
from agent.metrics.parser import MetricReader, Redrawn


def play(lines, until=1000, **limits):
    """`lines` has what is printed, by second. Returns when it is stopped, and why."""
    watchdog, reader = Watchdog(WatchdogLimits(**limits), "score", 0), MetricReader("score")
    for now in range(until):
        if now in lines:
            watchdog.saw_output(now)
            for row in reader.feed(lines[now].encode()):
                watchdog.saw_row(row, isinstance(row, Redrawn), now)
        if verdict := watchdog.verdict(now):
            return now, verdict[0]
    return None


def every(seconds, text, until=1000):
    return {now: text.format(now) for now in range(seconds, until, seconds)}


@pytest.mark.parametrize(
    "text",
    ["score={}\n", "train_loss: {}\n", "step {}\n", "Epoch {}/999\n", "loss=0.5\n", "dots {}\n"],
)
def test_these_are_progress(text):
    assert play(every(9, text), stall_after_s=10) is None


@pytest.mark.parametrize(
    "noise", ["WARNING: retrying {}\n", "gpu_util={}\n", "step=1 loss=0.5\n", "loss_scale={}\n"]
)
def test_once_it_has_reported_noise_is_not(noise):
    lines = every(2, noise) | {1: "step=1 loss=0.5\n"}
    assert play(lines, stall_after_s=10) == (11, "stalled")


@pytest.mark.parametrize(
    "settings", ["start_epoch=0", "aux_loss: 0.4", "Namespace(lr=1, epoch=90, bs=8, seed=1)"]
)
def test_a_printed_setting_is_no_report(settings):
    assert play(every(2, "working\n") | {1: settings + "\n"}, stall_after_s=10) is None


def test_the_user_can_name_other_progress():
    lines = every(2, "tokens={}\n") | {1: "loss=1\n"}
    assert play(lines, stall_after_s=10, progress=["tokens"]) is None


def test_noise_does_not_count_after_an_earlier_attempt_has_reported():
    assert play(every(2, "waiting\n"), stall_after_s=10, has_reported=True) == (10, "stalled")


@pytest.mark.parametrize(
    ("lines", "startup_s", "stopped"),
    [
        ({}, 0, 10),
        ({}, 100, 100),
        ({}, 5, 5),
        ({1: "Epoch 1/3\n"}, 100, 100),
        ({1: "loading\n"}, 100, 100),
        ({1: "Namespace(lr=0.1, aux_loss=0.4)\n"}, 100, 100),
        ({1: "loaded (epoch 4, loss 0.25)\n"}, 100, 100),
        ({49: "loss=2\n", 50: "loss=1\n"}, 100, 60),
    ],
)
def test_start_up_has_its_own_allowance(lines, startup_s, stopped):
    assert play(lines, stall_after_s=10, startup_s=startup_s) == (stopped, "stalled")


@pytest.mark.parametrize(
    ("texts", "has_diverged"),
    [
        (["score=nan\n", "score=inf\n", "score=-inf\n"], True),
        (["score=nan\n", "score=nan\n", "score=1\n", "score=nan\n", "score=nan\n"], False),
        (["loss=nan\n"] * 5, False),
        (["Epoch 1: score=nan\r"] * 9, False),
        ([f"Epoch {n}: score=nan\r" for n in (1, 1, 2, 2, 3)], True),
    ],
)
def test_three_running_of_the_sweeps_metric_diverge(texts, has_diverged):
    assert bool(play(dict(enumerate(texts)))) is has_diverged


def test_the_timeout_outranks_the_slice():
    assert play({}, slice_s=20, timeout_s=30) == (20, "sliced")
    assert play({}, slice_s=20, timeout_s=20) == (20, "timeout")


def test_time_that_the_storage_took_is_not_a_stall():
    watchdog = Watchdog(WatchdogLimits(stall_after_s=10, slice_s=100), "", 0)
    watchdog.saw_checkpoint(1)
    watchdog.excuse(500, 505)
    assert (watchdog.verdict(510), watchdog.verdict(511)[0]) == (None, "stalled")


@pytest.mark.parametrize(("gap_s", "flagged_after_s"), [(1, 30), (600, 3000)])
def test_quiet_is_judged_by_the_trials_own_rhythm(gap_s, flagged_after_s):
    watchdog = Watchdog(WatchdogLimits(), "", 0)
    for n in range(4):
        watchdog.saw_row({"loss": n}, False, n * gap_s)
    due = 3 * gap_s + flagged_after_s
    assert (watchdog.quiet_s(due - 1), watchdog.quiet_s(due)) == (0, flagged_after_s)
