"""What each kind of end costs a trial, and how its attempts add up."""

import pytest

from clustertool.config.sweep_file import read_sweep
from clustertool.errors import InputError
from clustertool.model.sweeps import AttemptEnd, Pulse, StopReason
from clustertool.report.page_data import end_kind
from clustertool.results.curves import AttemptRows, curve_of
from clustertool.scheduler import events as e
from tests.support.scheduler_rig import OK, Rig, failure

SAVED = Pulse(has_saved=True, is_under_way=True)


def run_out(rig, end, pulse=None, most=200):
    while rig.alive and len(rig.started) < most:
        if pulse:
            rig.send(e.AttemptPulsed(next(iter(rig.alive)), pulse))
        rig.end(end)
    return rig.counts(), len(rig.started)


def stopped(cause):
    return AttemptEnd(exit=0, stopped=True, cause=cause)


@pytest.mark.parametrize(
    ("keys", "end", "pulse", "state", "attempts"),
    [
        ({}, AttemptEnd(lost="x"), SAVED, "failed", 20),
        ({}, AttemptEnd(lost="x", is_blameless=True), None, "running", 200),
        ({}, stopped(StopReason.NOTICED), None, "running", 200),
        ({"retries": 5}, stopped(StopReason.TIMEOUT), None, "failed", 1),
        ({"retries": 5}, AttemptEnd(exit=0, cause=StopReason.DIVERGED), None, "diverged", 1),
        ({"retries": 5, "stall_after": 1}, stopped(StopReason.STALLED), None, "stalled", 1),
        ({"stall_after": 1, "on_stall": "retry"}, stopped(StopReason.STALLED), None, "stalled", 4),
        ({"time_slice": 1}, stopped(StopReason.SLICED), SAVED, "failed", 100),
        ({"time_slice": 1}, stopped(StopReason.SLICED), None, "failed", 2),
        ({"time_slice": 1, "max_slices": 7}, stopped(StopReason.SLICED), None, "failed", 7),
        ({}, failure(), Pulse(stamp="s"), "failed", 4),
        ({}, failure(), Pulse(stamp="s", is_under_way=True), "failed", 1),
    ],
)
def test_how_often_a_trial_is_tried(keys, end, pulse, state, attempts):
    rig = Rig(a=1)
    rig.submit(1, **keys)
    assert run_out(rig, end, pulse) == ({state: 1}, attempts)


@pytest.mark.parametrize(
    ("fault", "marks", "attempts"),
    [("arguments", 0, 1), ("weights_only", 0, 1), ("node", 0, 2), ("", 1, 4), ("damage", 3, 4)],
)
def test_only_signs_of_damage_give_a_checkpoint_the_second_mark_that_discards_it(
    fault, marks, attempts
):
    rig = Rig(a=1)
    rig.submit(1)
    end = AttemptEnd(exit=1, resume_fault=fault)
    assert run_out(rig, end, Pulse(stamp="s")) == ({"failed": 1}, attempts)
    (trial,) = rig.scheduler.sweeps["s"].trials.values()
    assert trial.rejected.count("s") == marks


@pytest.mark.parametrize(
    ("end", "pulse", "is_shared", "next_node"),
    [
        (AttemptEnd(lost="its runner was killed"), None, False, "b"),
        (AttemptEnd(lost="its runner was killed"), Pulse(), False, "b"),
        (AttemptEnd(lost="its runner was killed"), Pulse(), True, "a"),
        (failure(), SAVED, False, "b"),
        (failure(), Pulse(), False, "a"),
    ],
)
def test_a_trial_returns_to_the_only_node_that_may_have_its_checkpoint(
    end, pulse, is_shared, next_node
):
    rig = Rig(a=1, b=1)
    rig.submit(2, retries=1)
    rig.scheduler.sweeps["s"].record.shared = is_shared
    on_a, on_b = sorted(rig.alive.values(), key=lambda attempt: attempt.node)
    rig.end(OK, on_a.key)
    if pulse:
        rig.send(e.AttemptPulsed(on_b.key, pulse))
    rig.end(end, on_b.key)
    assert [attempt.node for attempt in rig.alive.values()] == [next_node]


def run_with(rig, fails):
    """Failures come at once, and so before any success."""
    while rig.alive:
        attempt = max(rig.alive.values(), key=fails)
        rig.end(failure() if fails(attempt) else OK, attempt.key)
    return rig.counts()


def test_a_broken_node_costs_no_trial():
    rig = Rig(a=1, b=1)
    rig.submit(20)
    assert run_with(rig, lambda attempt: attempt.node == "b") == {"succeeded": 20}
    assert len(rig.started) == 23


def test_a_run_of_bad_settings_fails_them_and_not_the_node():
    rig = Rig(a=1, b=1)
    rig.submit(20)
    counts = run_with(rig, lambda attempt: 5 <= int(attempt.trial) < 12)
    assert counts == {"succeeded": 13, "failed": 7}
    assert not any(streak.aside_at for streak in rig.scheduler.sweeps["s"].record.streaks.values())


def test_a_node_that_was_set_aside_is_tried_again_later():
    rig = Rig(a=1, b=1)
    rig.submit(20)
    rig.end(OK, "s.0.1")
    while on_b := [key for key, attempt in rig.alive.items() if attempt.node == "b"]:
        rig.end(failure(), on_b[0])
    rig.restart()
    assert len(rig.alive) == 1
    rig.wait(600)
    (probe,) = (key for key, attempt in rig.alive.items() if attempt.node == "b")
    rig.end(OK, probe)
    assert len(rig.alive) == 2


def test_a_notice_closes_the_node_and_its_loss_is_no_trials_fault():
    rig = Rig(a=2)
    rig.submit(3)
    rig.send(e.NodeNoticed("a", "soon"))
    rig.end(stopped(StopReason.NOTICED))
    rig.send(e.NodeAwaited("a", "booting"))
    assert rig.counts() == {"queued": 3}
    assert not any(trial.losses for trial in rig.scheduler.sweeps["s"].trials.values())
    kinds = [end_kind(attempt) for attempt in rig.store.attempts("s")]
    assert kinds == ["reclaimed", "reclaimed"]  # one stopped in time, and one lost with the machine


def joined(*attempts):
    stretches = [
        AttemptRows([{"seconds": n, "values": row} for n, row in enumerate(rows)], pulse, 10)
        for pulse, rows in attempts
    ]
    return [values for _, values in curve_of(None, stretches).points]


def steps(*numbers, loss=1):
    return [{"step": n, "loss": loss} for n in numbers]


def test_a_resumed_curve_replaces_the_steps_that_it_repeats():
    first = [*steps(1, 2), {"val": 5}, *steps(3, 4), {"val": 6}]
    second = [{"step": 0}, *steps(3, 4, loss=2), {"val": 7}]
    points = joined((Pulse(), first), (None, []), (Pulse(stamp="s"), second))
    assert [(p["step"], p["loss"]) for p in points if "loss" in p] == [
        (1, 1),
        (2, 1),
        (3, 2),
        (4, 2),
    ]
    assert [(p["step"], p["val"]) for p in points if "val" in p] == [(2, 5), (4, 7)]


def test_a_fresh_start_drops_the_old_curve_whether_or_not_it_was_handed_a_checkpoint():
    for pulse in (Pulse(), Pulse(stamp="s")):
        assert joined((Pulse(), steps(1, 2, 3)), (pulse, steps(1, loss=2))) == steps(1, loss=2)


def test_steps_that_start_again_each_epoch_are_ordered_by_the_epoch():
    rows = [{"epoch": epoch, "step": step, "loss": 1} for epoch in (1, 2) for step in (1, 2)]
    assert joined((Pulse(), rows), (Pulse(stamp="s"), rows[2:])) == rows


def test_an_epoch_line_that_follows_its_steps_loses_and_doubles_none():
    def epochs(numbers, step_of):
        return [row for n in numbers for row in [*steps(*step_of(n)), {"epoch": n, "val": 1}]]

    def losses(points):
        return [point["step"] for point in points if "loss" in point]

    first, second = epochs([1, 2, 3], lambda n: (0, 1)), epochs([3, 4], lambda n: (0, 1))
    assert losses(joined((Pulse(), first), (Pulse(stamp="s"), second))) == [0, 1] * 4
    first, second = (epochs(ns, lambda n: (2 * n - 1, 2 * n)) for ns in ([1, 2, 3], [3, 4]))
    resumed = (Pulse(stamp="s"), [{"epoch": 3}, *second])
    assert losses(joined((Pulse(), first), resumed)) == [*range(1, 9)]


def test_an_attempt_that_was_lost_before_its_pulse_is_joined_by_its_steps():
    assert joined((Pulse(), steps(1, 2, 3)), (None, steps(3, 4))) == steps(1, 2, 3, 4)


def test_with_no_step_the_checkpoints_time_cuts_the_curve():
    first, second = [{"loss": n} for n in (9, 8, 7)], [{"loss": 6}]
    points = joined((Pulse(began=100), first), (Pulse(stamp="s", saved_at=101.5), second))
    assert [point["loss"] for point in points] == [9, 8, 6]


@pytest.mark.parametrize(
    ("command", "resumed"),
    [
        ("python t.py\n", "python t.py -r X"),
        ("cd a && python t.py --x 'a | b # c'", "cd a && python t.py --x 'a | b # c' -r X"),
        ("yes | python t.py > log", "yes | python t.py > log -r X"),
        ("python t.py {{resume_args}} | tee log", "python t.py -r X | tee log"),
    ],
)
def test_where_resume_args_go(command, resumed):
    plan = read_sweep({"command": command, "resume_args": "-r {{checkpoint}}"}).plan
    assert plan.resuming.command.filled({}, {"checkpoint": "X"}) == resumed
    assert "-r" not in plan.command.text


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"command": "t | tee log", "resume_args": "-r"}, "Write {{resume_args}} where"),
        ({"command": "t # go", "resume_args": "-r"}, "Write {{resume_args}} where"),
        ({"command": "for n in 1; do t; done", "resume_args": "-r"}, "Write {{resume_args}} where"),
        (
            {"command": "python t.py && python eval.py", "resume_args": "-r"},
            "{{resume_args}} where",
        ),
        ({"command": "python t.py; touch done", "resume_args": "-r"}, "{{resume_args}} where"),
        ({"on_finish": "cp -r {{best_dir}}/ x"}, "needs a `metric`"),
        ({"command": "t {{resume_args}}"}, "there is no `resume_args`"),
        ({"command": "t {{checkpoint}}"}, "is unknown"),
        ({"resume_args": "{{checkpoint}}", "parameters": {"checkpoint": "bert"}}, "a parameter"),
        ({"resume_from": "s3://bucket/x.pt"}, "with `data`"),
        ({"resume_from": "runs/{{seed}}.pt"}, "not a parameter"),
        ({"checkpoints": "/scratch/*.pt"}, "in the trial's folder"),
        ({"keep_checkpoints": 0}, "from 1"),
        ({"on_stall": "retry"}, "without `stall_after`"),
        ({"stall_after": "1m", "on_stall": "restart"}, "retry"),
        ({"on_finish": "echo {{trial}}"}, "is unknown"),
    ],
)
def test_a_wrong_key_says_what_to_do(keys, advice):
    with pytest.raises(InputError) as refusal:
        read_sweep({"command": "t", **keys})
    assert advice in str(refusal.value)
