"""Which workers the waiting trials need, and what the scheduler makes of those given back."""

import pytest

from clustertool.model.slots import Slot
from clustertool.scheduler import events as e
from clustertool.scheduler.demand import needed_nodes
from clustertool.scheduler.wait_reasons import wait_status
from tests.support.scheduler_rig import CODE, OK, Gangs


class Fleet(Gangs):
    """Its nodes are those of `Gangs`, and as many released workers as are asked for."""

    def __init__(self, released=0, gpus=1, **slots):
        super().__init__(**slots)
        self.plans = {name: e.NodePlan(tuple(slots)) for name, slots in self.slots.items()}
        self.plan()
        for n in range(1, released + 1):
            self.plans[f"w{n}"] = e.NodePlan(tuple(map(Slot, range(gpus))))
            self.release(f"w{n}")

    def plan(self, **plans):
        self.plans |= plans
        self.send(e.NodesPlanned(self.plans))

    def release(self, name):
        self.send(e.NodeAwaited(name, "given back"))
        self.plan(**{name: e.NodePlan(self.plans[name].slots, is_released=True)})

    def needed(self):
        return sorted(needed_nodes(self.scheduler, self.now))

    def progress(self):
        return wait_status(self.scheduler, "s", self.now)


@pytest.mark.parametrize(
    ("trials", "keys", "workers"),
    [
        (1, {}, 1),
        (5, {}, 2),
        (99, {}, 5),
        (3, {"gpus": 2}, 2),
        (3, {"gpus": 3}, 3),
        (99, {"max_parallel": 5}, 2),
        (1, {"nodes": 3}, 3),
        (9, {"nodes": 2}, 4),
        (9, {"nodes": 2, "max_parallel": 1}, 2),
    ],
)
def test_only_as_many_return_as_the_trials_can_use(trials, keys, workers):
    fleet = Fleet(released=5, gpus=4, master=0)
    fleet.submit(trials, **keys)
    assert len(fleet.needed()) == workers
    assert (fleet.progress().stuck, fleet.progress().waiting_for) == (False, [])


@pytest.mark.parametrize("keys", [{"gpus": 2}, {"nodes": 3}])
def test_none_returns_for_a_trial_that_cannot_fit(keys):
    fleet = Fleet(released=2, master=0)
    fleet.submit(1, **keys)
    assert (fleet.needed(), fleet.progress().stuck) == ([], True)


def test_a_worker_on_its_way_counts_and_one_that_is_refused_is_only_asked_for():
    fleet = Fleet(released=3, master=0)
    fleet.submit(1)
    for problem, needs_user, needed in [("booting", False, ["w3"]), ("quota", True, ["w1", "w3"])]:
        fleet.send(e.NodeAwaited("w3", problem, needs_user))
        fleet.plan(w3=e.NodePlan((Slot(0),)))
        assert fleet.needed() == needed


def test_a_sweep_calls_only_the_workers_that_it_may_use_now():
    fleet = Fleet(released=3, master=0)
    fleet.submit(1, name="anywhere")
    fleet.submit(5)
    sweep = fleet.scheduler.sweeps["s"]
    sweep.record.hosts = ("w1",)
    assert needed_nodes(fleet.scheduler, 0) == {"w1": "s", "w2": "anywhere"}
    sweep.record.paused = "it fails"
    assert needed_nodes(fleet.scheduler, 0) == {"w1": "anywhere"}
    sweep.record.paused = ""
    fleet.send(e.NodesKilled(["w1", "w2", "w3"], signalled=False))
    assert (fleet.needed(), fleet.progress().stuck) == ([], True)


def test_a_search_calls_workers_for_the_trials_that_it_has_yet_to_draw():
    fleet = Fleet(released=3, master=0)
    fleet.submit(0)
    fleet.scheduler.sweeps["s"].record.search.undrawn = 2
    assert fleet.needed() == ["w1", "w2"]


@pytest.mark.parametrize("keys", [{}, {"nodes": 2, "gpus": 1}])
def test_a_master_with_no_gpu_leaves_the_trials_to_workers_that_were_given_back(keys):
    fleet = Fleet(released=2, master=1)
    fleet.send(e.NodeConnected("master", is_spare=True, is_master=True))
    fleet.send(e.NodeSetUp("master"))
    fleet.submit(2, **keys)
    assert (fleet.running(), fleet.needed()) == ([], ["w1", "w2"])


def test_a_cordoned_worker_takes_no_trial_but_is_needed_before_any_that_is_gone():
    fleet = Fleet(released=1, a=-1)
    fleet.plan(a=e.NodePlan((Slot(0),), is_cordoned=True))
    fleet.submit(1)
    assert (fleet.running(), fleet.needed(), fleet.progress().waiting_for) == ([], ["a"], [])
    fleet.send(e.NodeConnected("a", has_gpus=True))
    assert fleet.progress().waiting_for == ["a: setting up"]
    fleet.send(e.NodeSetUp("a"))
    fleet.plan(a=e.NodePlan((Slot(0),)))
    assert (len(fleet.running()), fleet.needed()) == (1, [])


def test_a_gang_that_waits_for_a_busy_node_keeps_the_idle_ones_and_then_calls_the_rest():
    fleet = Fleet(released=1, a=-1, b=-1)
    fleet.submit(1, name="long")
    fleet.submit(1, nodes=3)
    (long,) = fleet.running()
    assert fleet.needed() == list({"a", "b"} - {long.node})
    fleet.finish(long, OK)
    assert fleet.needed() == ["a", "b", "w1"]


def test_a_worker_does_not_return_for_a_sweep_that_could_not_be_prepared_on_it():
    fleet = Fleet(a=-1)
    fleet.down.add("a")
    fleet.submit(1)
    fleet.scheduler.nodes["a"].prepared["s"] = None
    fleet.send(e.SweepPrepared("a", "s", CODE, "`before` failed"))
    fleet.release("a")
    assert (fleet.needed(), fleet.progress().waiting_for) == ([], ["a: `before` failed"])
    fleet.send(e.SweepResumed("s"))
    assert fleet.needed() == ["a"]


def test_a_gang_does_not_count_on_a_worker_that_was_given_up():
    fleet = Fleet(released=3, master=0)
    fleet.send(e.NodeAwaited("w3", "`setup` failed", needs_user=True))
    fleet.plan(w3=e.NodePlan((Slot(0),)))
    fleet.submit(1, nodes=2)
    assert fleet.needed() == ["w1", "w2", "w3"]


@pytest.mark.parametrize(
    ("nodes", "needed"), [(1, ["w1"]), (2, ["w1", "w2"]), (3, ["master", "w1", "w2"])]
)
def test_ray_gets_a_master_with_no_gpu_only_if_the_workers_are_too_few(nodes, needed):
    fleet = Fleet(released=2, master=1)
    fleet.send(e.NodeConnected("master", is_spare=True, is_master=True))
    fleet.send(e.NodeSetUp("master"))
    fleet.submit(1, launcher="ray", nodes=nodes, gpus=1)
    assert (fleet.running(), fleet.needed()) == ([], needed)


def test_one_of_the_workers_that_return_for_ray_is_large_enough_for_its_program():
    fleet = Fleet(released=3, master=0)
    fleet.plan(w3=e.NodePlan((Slot(0), Slot(1)), is_released=True))
    fleet.submit(1, launcher="ray", nodes=2, gpus=2)
    assert fleet.needed() == ["w1", "w3"]
