"""Several sweeps on one cluster, several GPUs a trial, and `max_parallel`: the scheduler alone."""

import collections
import random
import sys

import pytest

from clustertool.model.slots import Slot
from clustertool.model.sweeps import AttemptEnd
from clustertool.scheduler import events as e
from clustertool.scheduler.step import step
from clustertool.scheduler.wait_reasons import wait_status
from tests.support.scheduler_rig import OK, Rig


def with_gpus(**gpus):
    """Each node's slots, as the GPU that each is on."""
    rig = Rig(**dict.fromkeys(gpus, 0))
    rig.slots = {name: [Slot(gpu) for gpu in numbers] for name, numbers in gpus.items()}
    return rig


def held(rig):
    return collections.Counter(a.sweep for a in rig.alive.values() for _ in a.places[0].slots)


def test_sweeps_take_turns_at_a_single_slot():
    rig = Rig(a=1)
    for name in "xyz":
        rig.submit(3, name)
    while rig.alive:
        rig.end(OK)
    assert "".join(key[0] for key in rig.started) == "xyzxyzxyz"


def test_sweeps_come_to_hold_equal_shares_of_the_gpus_whatever_their_width():
    rig = with_gpus(a=range(4), b=range(4))
    rig.submit(200, "thin")
    rig.submit(200, "wide", gpus=2)
    chance, seen = random.Random(0), collections.Counter()
    for _ in range(200):
        rig.end(OK, chance.choice(list(rig.alive)))
        seen += held(rig)
    assert 0.8 < seen["wide"] / seen["thin"] < 1.25
    assert seen.total() > 0.9 * 8 * 200


def test_a_trial_that_needs_a_whole_node_is_not_starved_and_does_not_starve():
    rig = with_gpus(a=range(4))
    rig.submit(100, "thin")
    rig.submit(2, "wide", gpus=4)
    rig.end(OK)
    assert wait_status(rig.scheduler, "wide", rig.now).waiting_for == [
        "a: gathering 4 GPUs for a trial"
    ]
    rig.restart()
    for _ in range(9):
        rig.end(OK)
        rig.wait(1)
    assert "".join(key[0] for key in rig.started) == "ttttwttttwtttt"


def test_only_as_many_nodes_are_emptied_as_there_are_wide_trials():
    rig = with_gpus(a=range(2), b=range(2), c=range(2), d=range(2))
    rig.submit(100, "thin")
    rig.submit(1, "wide", gpus=2)
    for node in "abcd":
        rig.end(OK, next(key for key, attempt in rig.alive.items() if attempt.node == node))
    assert held(rig) == {"thin": 7}
    rig.send(e.SweepCancelled("wide"))
    assert held(rig) == {"thin": 8}


def test_slots_that_share_gpus_give_a_trial_different_ones():
    rig = with_gpus(a=[0, 1, 2, 0, 1, 2])
    rig.submit(5, gpus=2)
    assert [sorted(a.places[0].gpus) for a in rig.alive.values()] == [[0, 1], [0, 2], [1, 2]]


def test_no_gpu_is_kept_idle_beside_one_that_someone_else_uses():
    rig = with_gpus(a=range(2))
    rig.slots["a"][1] = Slot(1, "GPU 1 is in use by bob")
    rig.submit(1, "wide", gpus=2)
    rig.submit(1, "thin")
    assert held(rig) == {"thin": 1}
    progress = wait_status(rig.scheduler, "wide", rig.now)
    assert (progress.waiting_for, progress.stuck) == (["a: GPU 1 is in use by bob"], False)


@pytest.mark.parametrize(("slots", "count"), [([0, 1, 0, 1], 2), ([None] * 4, 0)])
def test_a_request_that_fits_no_node_says_so_and_holds_nothing(slots, count):
    rig = with_gpus(a=slots)
    rig.submit(1, gpus=4)
    rig.submit(9, "thin")
    progress = wait_status(rig.scheduler, "s", rig.now)
    said = f"a: has too few GPUs: a trial needs 4 (`gpus`), and its slots are on {count}"
    assert (progress.waiting_for, progress.stuck, held(rig)) == ([said], True, {"thin": 4})


def test_a_small_node_is_passed_over_in_silence_and_no_gpus_means_none():
    rig = with_gpus(a=[0], b=range(2))
    rig.submit(2, gpus=2)
    rig.submit(1, "cpu", gpus=0)
    assert [(a.node, a.places[0].gpus) for a in rig.alive.values()] == [("b", (0, 1)), ("a", ())]
    assert wait_status(rig.scheduler, "s", rig.now).waiting_for == []


def test_max_parallel_leaves_the_rest_to_others_and_can_be_raised():
    rig = Rig(a=3, b=3)
    rig.submit(20, max_parallel=2)
    rig.end(AttemptEnd(lost="rebooted"))
    rig.restart()
    rig.end(OK)
    assert held(rig) == {"s": 2}
    rig.submit(20, max_parallel=3)
    rig.submit(20, "other")
    assert held(rig) == {"s": 3, "other": 3}


def lines_run_by_an_end(nodes, trials):
    rig = with_gpus(**{f"n{n}": range(4) for n in range(nodes)})
    rig.submit(nodes, "limited", max_parallel=2)
    rig.submit(trials, "thin")
    rig.submit(trials, "wide", gpus=4)
    events = [e.AttemptEnded(key, OK) for key in list(rig.alive)[:8]]
    lines = 0

    def count(frame, *_):
        nonlocal lines
        # Only ours: a garbage collection may run any finalizer in between.
        lines += frame.f_globals.get("__name__", "").startswith("clustertool.scheduler.")
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        for event in events:
            step(rig.scheduler, event, rig.now)
    finally:
        sys.settrace(before)
    return lines


def test_the_work_for_a_trial_does_not_grow_with_the_queue_or_the_cluster():
    assert lines_run_by_an_end(200, 5000) == lines_run_by_an_end(10, 100) > 0
