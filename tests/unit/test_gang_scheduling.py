"""How the scheduler places trials that need several nodes."""

import random

import pytest

from agent.gang.failure import joint_end
from clustertool.config.sweep_file import read_sweep
from clustertool.errors import InputError
from clustertool.model.node import NodeStatus
from clustertool.model.slots import Slot
from clustertool.model.sweeps import AttemptEnd
from clustertool.model.visible_gpus import Gpu
from clustertool.scheduler import events as e
from clustertool.scheduler.gang_fit import misfit
from clustertool.scheduler.wait_reasons import wait_status
from tests.support.scheduler_rig import OK, Gangs, failure


def test_a_gang_takes_whole_nodes_and_starts_on_none_until_it_has_all():
    rig = Gangs(a=-2, b=-2)
    rig.submit(1, "small")
    rig.submit(1, nodes=2)
    (small,) = rig.running()
    assert wait_status(rig.scheduler, "s", 0).waiting_for == [
        "a: trials to end, for 2 nodes at once"
    ]
    rig.finish(small)
    assert [(place.node, place.gpus) for place in rig.parts.values()] == [
        ("a", (0, 1)),
        ("b", (0, 1)),
    ]


@pytest.mark.parametrize("gangs", [1, 2])
def test_neither_big_nor_small_trials_starve(gangs):
    rig = Gangs(a=2, b=2, c=2)
    rig.submit(1000, "small")
    for n in range(gangs):
        rig.submit(1000, f"big{n}", nodes=3)
    for _ in range(60):
        rig.finish(min(rig.running(), key=lambda attempt: attempt.started))
        rig.wait(1)
    done = {name: rig.counts(name).get("succeeded", 0) for name in rig.scheduler.sweeps}
    assert min(done.values()) >= 6, done
    assert done["small"] >= 30, "it gets every slot on its turn"


def test_a_stream_of_new_sweeps_does_not_starve_a_gang():
    rig = Gangs(a=1, b=1)
    rig.submit(2, nodes=2)
    for n in range(8):
        rig.submit(1, f"new{n}")
        rig.finish(min(rig.running(), key=lambda attempt: attempt.started))
        rig.wait(1)
    assert rig.counts() == {"succeeded": 2}


def test_no_node_stands_idle_for_a_gang_that_cannot_be_had():
    rig = Gangs(a=1, b=1)
    rig.slots["b"] = [Slot(None, "in use by ann")]
    rig.submit(1, nodes=2)
    rig.submit(1, "small")
    assert [attempt.sweep for attempt in rig.running()] == ["small"]
    progress = wait_status(rig.scheduler, "s", 0)
    assert (progress.waiting_for, progress.stuck) == (["b: in use by ann"], False)
    rig.cut_off("b")
    rig.wait(101)
    assert wait_status(rig.scheduler, "s", rig.now).stuck


def test_ranks_are_alike_but_ray_gets_a_gpu_head_and_any_workers():
    rig = Gangs(cpu=1, x=-4, y=-1)
    rig.submit(1, nodes=2, launcher="torchrun")
    (attempt,) = rig.running()
    assert attempt.nodes == ["x", "y"]
    rig.submit(1, "ray", nodes=3, launcher="ray", gpus=2)
    rig.finish(attempt)
    assert [(p.node, p.gpus) for p in rig.running()[0].places] == [
        ("x", (0, 1)),
        ("cpu", None),
        ("y", (0,)),
    ]


def test_a_node_whose_part_has_finished_stays_booked_even_after_a_restart():
    rig = Gangs(a=1, b=1)
    rig.submit(1, nodes=2)
    (attempt,) = rig.running()
    rig.submit(1, "small")
    rig.send(e.AttemptEnded(attempt.key, AttemptEnd(), "b"))
    rig.restart()
    assert [one.key for one in rig.running()] == [attempt.key]
    rig.finish(attempt)
    assert (rig.counts(), rig.counts("small")) == ({"succeeded": 1}, {"running": 1})


def test_a_reclaim_stops_the_rest_and_costs_no_retry():
    rig = Gangs(a=1, b=1, c=1)
    rig.submit(1, nodes=2)
    rig.send(e.NodeAwaited("b", "starting", is_reclaimed=True))
    (attempt,) = rig.running()
    assert (attempt.nodes, attempt.number, attempt.fence) == (["a", "c"], 2, 1)
    assert ("s.0.1", "a") not in rig.parts
    assert rig.scheduler.sweeps["s"].trials["0"].losses == 0


def test_a_retry_avoids_the_node_on_which_it_failed():
    rig = Gangs(a=1, b=1, c=1)
    rig.submit(1, nodes=2, retries=1)
    (attempt,) = rig.running()
    rig.send(e.AttemptEnded(attempt.key, AttemptEnd(), "b"))
    rig.finish(attempt, AttemptEnd(exit=1, node="b", rank=1))
    assert rig.running()[0].nodes == ["a", "c"]


@pytest.mark.parametrize("seed", range(40))
def test_no_slot_is_booked_twice_and_no_trial_lost_whatever_happens(seed):
    chance = random.Random(seed)
    rig = Gangs(a=-2, b=-2, c=-2, d=-2)
    kinds = [{}, {"gpus": 2}, {"nodes": 2}, {"nodes": 3, "gpus": 1}, {"nodes": 4}]
    for n, keys in enumerate(kinds):
        rig.submit(6, f"s{n}", retries=100, pause_after=0, **keys)
    for turn in range(400):
        node, luck = chance.choice("abcd"), chance.random() if turn < 200 else 1
        heard = [a for a in rig.running() if not rig.down & set(a.nodes)]
        if luck < 0.03:
            rig.cut_off(node)
        elif luck < 0.06:
            rig.restart()
        elif luck < 0.08:
            rig.parts = {part: place for part, place in rig.parts.items() if part[1] != node}
            rig.send(e.NodeAwaited(node, "starting", is_reclaimed=True))
            rig.connect(node)
        elif node in rig.down and luck > 0.7:
            rig.connect(node)
        elif heard:
            rig.finish(chance.choice(heard), failure() if luck < 0.3 else OK)
        rig.wait(chance.choice([1, 1, 60]))
        booked = [(place.node, slot) for place in rig.parts.values() for slot in place.slots]
        assert len(booked) == len(set(booked))
    assert [rig.counts(f"s{n}") for n in range(5)] == [{"succeeded": 6}] * 5
    assert not rig.parts
    assert not rig.store.scheduler_state(0).attempts


def seen(name, gpus):
    cards = tuple(Gpu(n, "", "", None, None, None) for n in range(gpus))
    return NodeStatus(name=name, role="", address="", state="idle", slots=gpus or 1, gpus=cards)


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"nodes": 3}, ""),
        ({"nodes": 4}, "cpu: no GPU, while other nodes have some"),
        ({"nodes": 4, "gpus": 0}, ""),
        ({"nodes": 4, "launcher": "ray", "gpus": 4}, ""),
        ({"nodes": 3, "gpus": 4}, "cpu,small: fewer than 4 GPUs"),
        ({"nodes": 5, "launcher": "ray"}, "only 4 could serve"),
    ],
)
def test_what_can_never_fit(keys, why):
    slots = dict.fromkeys(["cpu", "small", "big", "unreachable"])
    looks = [seen("cpu", 0), seen("small", 1), seen("big", 4)]
    found = misfit(read_sweep({"command": "x", **keys}).plan, slots, looks)
    assert (why in found, bool(found)) == (True, bool(why))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nodes": 0}, "from 1"),
        ({"launcher": "torchrn"}, "torchrun"),
        ({"processes": 2}, "does nothing without"),
        ({"launcher": "torchrun", "command": "torchrun t.py"}, "what each rank runs"),
        ({"launcher": "torchrun", "command": "t.py --lr 1"}, "Start it with: python t.py"),
        ({"command": "mpirun {{hostfile}}"}, "hostfile"),
    ],
)
def test_a_wrong_key_says_what_to_do(keys, message):
    with pytest.raises(InputError, match=message):
        read_sweep({"command": "x", **keys})


PEER = {"exit": 143, "stopped": True, "cause": "peer"}
RESET = {"exit": 1, "tail": "RuntimeError: Connection closed by peer"}


@pytest.mark.parametrize(
    ("in_order", "is_served", "culprit"),
    [
        ({0: RESET, 1: {"exit": 2}}, False, 1),
        ({0: {"exit": 1}, 1: {"lost": "gone"}}, False, 1),
        ({0: {"exit": 1}, 1: {**PEER, "cause": "noticed"}}, False, 1),
        ({0: {**PEER, "cause": "sliced"}, 1: {"exit": 1}}, False, 0),
        ({0: {"exit": 0}, 1: {"exit": 1}}, False, 1),
        ({1: RESET, 0: PEER}, False, 1),
        ({0: {"exit": 0}, 1: {"exit": 1}}, True, 0),
    ],
)
def test_which_rank_is_blamed(in_order, is_served, culprit):
    ends = {rank: {**end, "rank": rank} for rank, end in in_order.items()}
    joint = joint_end(ends, is_served)
    assert joint.items() >= ends[culprit].items()
