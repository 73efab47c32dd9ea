"""The scheduler alone, with its store: examples, then a seeded simulation."""

import random

import pytest

from clustertool.model.slots import Slot
from clustertool.model.sweeps import AttemptEnd
from clustertool.scheduler import events as e
from clustertool.scheduler.step import step
from clustertool.scheduler.wait_reasons import wait_status
from clustertool.supervisor.membership import events_of
from clustertool.supervisor.protocol import Membership
from tests.support.scheduler_rig import OK, Rig, failure, rented


def test_failures_alike_pause_the_sweep_and_the_pause_survives_a_restart():
    rig = Rig(a=1)
    rig.submit(10)
    for n in range(3):
        rig.end(failure(f"no file /runs/{n}abcdef01234/x at 0.{n}"))
    rig.restart()
    assert (rig.paused(), rig.counts()) == (True, {"queued": 7, "failed": 3})
    rig.send(e.SweepResumed("s"))
    assert list(rig.alive) == ["s.3.1"]  # one that has not failed yet


@pytest.mark.parametrize(
    "ends", [[failure("a"), failure("b"), failure("a")], [OK, failure(), failure(), failure()]]
)
def test_unlike_or_late_failures_do_not_pause(ends):
    rig = Rig(a=1)
    rig.submit(10)
    for end in [*ends, failure(), failure(), failure()]:
        rig.end(end)
    assert (rig.paused(), rig.counts()["running"]) == (False, 1)


def test_one_first_trial_that_runs_well_prevents_the_pause():
    rig = Rig(a=2)
    rig.submit(10)
    for n in (1, 2, 3):
        rig.end(failure(), f"s.{n}.1")
    assert rig.counts() == {"queued": 6, "running": 1, "failed": 3}
    rig.wait(61)
    assert (rig.paused(), rig.counts()["running"]) == (False, 2)


def test_a_node_that_fails_what_others_can_run_is_set_aside_until_resume():
    rig = Rig(a=1, b=1)
    rig.submit(20)
    rig.end(OK, "s.0.1")
    while on_b := [key for key, attempt in rig.alive.items() if attempt.node == "b"]:
        rig.end(failure("command not found"), on_b[0])
    assert rig.counts() == {"succeeded": 1, "running": 1, "queued": 18}
    assert wait_status(rig.scheduler, "s", rig.now).waiting_for[0].startswith("b: set aside")
    rig.send(e.SweepResumed("s"))
    assert rig.counts()["running"] == 2


def test_pause_after_zero_never_pauses():
    rig = Rig(a=1)
    rig.submit(6, pause_after=0)
    while rig.alive:
        rig.end(failure())
    assert rig.counts() == {"failed": 6}


def test_nothing_starts_on_the_strength_of_an_old_inspection():
    rig = Rig(a=1)
    rig.submit(2)
    rig.now += 8
    rig.slots["a"] = [Slot(None, "someone came")]
    rig.end(OK)
    assert not rig.alive
    assert wait_status(rig.scheduler, "s", rig.now).waiting_for == ["a: someone came"]


def test_a_slot_that_a_long_trial_frees_waits_for_no_inspection():
    rig = Rig(a=1)
    rig.submit(2)
    for _ in range(1003):
        rig.wait(1)
    actions = step(rig.scheduler, e.AttemptEnded("s.0.1", OK), rig.now).actions
    assert [type(action) for action in actions] == [e.Forget, e.Start]


def test_sweeps_take_turns_at_freed_slots():
    rig = Rig(a=2)
    rig.submit(5, "first")
    rig.submit(5, "second")
    rig.end(OK)
    assert sorted(attempt.sweep for attempt in rig.alive.values()) == ["first", "second"]


def test_when_every_node_is_silent_no_trial_is_given_up():
    rig = Rig(a=1, b=1)
    rig.submit(2)
    for name in "ab":
        rig.send(e.NodeDisconnected(name, "unreachable"))
    rig.wait(1000)
    assert wait_status(rig.scheduler, "s", rig.now).stuck
    rig.connect("a")
    rig.wait(99)
    assert rig.counts() == {"running": 2}
    rig.wait(1)
    assert rig.counts() == {"queued": 1, "running": 1}


def test_a_refused_login_is_never_node_loss():
    rig = Rig(a=1, b=1)
    rig.submit(2)
    rig.send(e.NodeDisconnected("b", "needs login", needs_login=True))
    rig.wait(10_000)
    assert rig.counts() == {"running": 2}


def test_a_trial_that_finished_just_before_the_cancel_keeps_its_result():
    rig = Rig(a=2)
    rig.submit(2)
    rig.send(e.SweepCancelled("s"))
    rig.end(OK)
    rig.end(AttemptEnd(exit=0, stopped=True))
    assert rig.counts() == {"succeeded": 1, "cancelled": 1}


@pytest.mark.parametrize(("survivors", "folder"), [(False, "0"), (True, "0.1")])
def test_a_retry_reuses_the_folder_only_if_every_process_is_dead(survivors, folder):
    rig = Rig(a=1)
    rig.submit(1, retries=1)
    rig.end(AttemptEnd(exit=1, survivors=survivors))
    assert rig.alive["s.0.2"].folder == f"~/sweeps/s/{folder}"


def test_a_trial_that_is_lost_again_and_again_fails():
    rig = Rig(a=1)
    rig.submit(1)
    while rig.alive:
        rig.end(AttemptEnd(lost="rebooted"))
    assert (rig.counts(), len(rig.started)) == ({"failed": 1}, 5)


def take_membership(rig, before, nodes=(), leaving=(), awaited=(), dead=()):
    membership = Membership(list(nodes), list(leaving), dict(awaited), frozenset(dead))
    events = events_of(membership, before, rig.scheduler)
    for event in events:
        rig.send(event)
    return events


@pytest.mark.parametrize(("dead", "folder"), [(["i-old"], "0"), ([], "0.1")])
def test_a_new_machine_gets_a_new_attempt_and_the_folder_only_of_a_dead_one(dead, folder):
    rig = Rig(a=1)
    rig.submit(1)
    take_membership(rig, [rented("a", "i-old")], [rented("a", "i-new")], dead=dead)
    rig.connect("a")
    assert rig.started == ["s.0.1", "s.0.2"]
    assert rig.alive["s.0.2"].folder == f"~/sweeps/s/{folder}"


@pytest.mark.parametrize("needs_user", [False, True])
def test_a_sweep_waits_for_capacity_however_long_but_not_for_a_quota(needs_user):
    rig = Rig()
    rig.submit(1)
    awaited = {"a": ("no room", needs_user)}
    assert take_membership(rig, [], awaited=awaited)
    assert not take_membership(rig, [], awaited=awaited)
    rig.wait(1e6)
    progress = wait_status(rig.scheduler, "s", rig.now)
    assert (progress.waiting_for, progress.stuck) == (["a: no room"], needs_user)


def test_a_leaving_node_has_its_trial_stopped_and_the_others_are_not_disturbed():
    rig = Rig(a=1, b=1)
    rig.submit(2)
    a, b = rented("a", "i-a"), rented("b", "i-b")
    assert take_membership(rig, [a, b], [a], leaving=[b]) == [e.NodeRemoved("b")]
    assert rig.stopped == ["s.1.1"]
    rig.end(AttemptEnd(stopped=True), "s.1.1")
    assert rig.counts() == {"queued": 1, "running": 1}


@pytest.mark.parametrize("seed", range(60))
def test_no_trial_is_lost_or_doubled_whatever_happens(seed):
    chance = random.Random(seed)
    rig = Rig(a=1, b=2, c=3)
    rig.submit(25, retries=1)
    accepted = {}

    def check():
        places = [(a.node, a.places[0].slots) for a in rig.alive.values()]
        folders = [attempt.folder for attempt in rig.alive.values()]
        assert len(set(places)) == len(places), "a slot is booked twice"
        assert len(set(folders)) == len(folders), "a folder has two writers"
        assert sum(rig.counts().values()) == 25
        for trial in rig.scheduler.sweeps["s"].trials.values():
            if trial.state == "succeeded" or trial.id in accepted:
                assert accepted.setdefault(trial.id, trial.attempts) == trial.attempts
                assert trial.state == "succeeded"

    def end_one(ends):
        heard = [key for key, a in rig.alive.items() if rig.scheduler.nodes[a.node].connected]
        if heard:
            key = chance.choice(heard)
            rig.end(
                chance.choice([AttemptEnd(stopped=True), OK] if key in rig.stopped else ends), key
            )

    def kill(node):
        for signalled in (False, True):
            rig.send(e.NodesKilled([node], signalled))

    def replace_machine(node):
        rig.alive = {key: attempt for key, attempt in rig.alive.items() if attempt.node != node}
        rig.send(e.NodeAwaited(node, "booting"))

    happenings = [
        replace_machine,
        *[lambda node: end_one([OK, failure(), failure("other"), AttemptEnd(lost="rebooted")])] * 4,
        *[lambda node: rig.wait(chance.choice([1, 60, 120]))] * 2,
        lambda node: rig.send(e.NodeDisconnected(node, "unreachable", chance.random() < 0.2)),
        lambda node: rig.connect(node),
        lambda node: rig.restart(),
        lambda node: rig.send(e.SweepCancelled("s", [str(chance.randrange(25))])),
        lambda node: rig.send(e.SweepResumed("s")),
        kill,
    ]
    for _ in range(150):
        chance.choice(happenings)(chance.choice("abc"))
        check()
    rig.restart()
    for _ in range(100):
        rig.send(e.SweepResumed("s"))
        end_one([OK])
        check()
    assert (rig.counts(), rig.alive, rig.scheduler.attempts) == ({"succeeded": 25}, {}, {})
