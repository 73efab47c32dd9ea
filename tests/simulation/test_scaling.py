"""What workers that follow the queue cost, over hours of the real master's decisions."""

import math

import pytest
from msgspec.structs import replace

from clustertool.config.cloud import RELEASE_AFTER_S, Machines, Scaling
from clustertool.config.sweep_file import read_sweep
from clustertool.model.search_method import Choice, SearchMethod
from clustertool.model.space import trial_id
from clustertool.providers.cloud.spec import RoleSpec
from clustertool.supervisor import protocol as r
from tests.simulation.checks import SWEEP
from tests.simulation.cloud import NO_GPU, SMALL
from tests.simulation.world import CODE, SCALING_SEEDS, STEP_S, Job, World, simulate

HOUR = 3600
BOOT_S = 180
STEPS = 6


def run_sweep(monkeypatch, lengths_s, release_after_s=RELEASE_AFTER_S, is_bayes=False, **keys):
    """On 8 workers with a GPU each, and no faults. Returns the workers' instances."""
    workers = []

    def run(world):
        cluster, cloud = world.rented, world.rented.cloud
        world.armed, world.lag, world.scaling.mess, cloud.boot_s = set(), 0, 0, (BOOT_S, BOOT_S)
        world.scaling.rules = Scaling(0, release_after_s)
        config = replace(world.config, scaling=world.scaling.rules)
        world.disk.write(replace(world.disk.read(), config=config))
        roles = {"master": NO_GPU, "workers": SMALL}
        roles = {role: RoleSpec(Machines(), (kind,), 8) for role, kind in roles.items()}
        limits = replace(cluster.spec.limits, orphan_after_s=HOUR)
        cluster.spec = replace(cluster.spec, count=8, limits=limits, **roles)
        jobs = [
            Job(n, STEPS, overwrites=False, ticks_a_step=round(length_s / STEPS / STEP_S))
            for n, length_s in enumerate(lengths_s)
        ]
        world.jobs = {trial_id(job.setting): job for job in jobs}
        sweep = {"command": "train {{n}}", "parameters": {"n": [0]}, **keys}
        sweep["metric"] = {"name": "loss", "goal": "minimize"}
        world.plan = read_sweep(sweep | {"on_finish": ["sync"], "stall_after": "10h"}).plan
        settings = {id: job.setting for id, job in world.jobs.items()}
        if is_bayes:
            space = {"n": Choice(tuple(job.setting["n"] for job in jobs))}
            method = SearchMethod("bayes", space, len(jobs), 0, None, bases=({},))
            world.plan, settings = replace(world.plan, method=method), {}
        while not cluster.is_launched():
            world._advance()
        world._submit(r.Submit(SWEEP, world.plan, CODE, settings, None, False))
        world._until(world._is_over, "the sweep finishes", sum(lengths_s))
        world.checks.at_the_end()
        if release_after_s:
            world._until(world.scaling.has_settled, "idle workers are given back")
        ended = (replace(one, ended=one.ended or world.now) for one in cloud.instances())
        workers.extend(one for one in ended if one.rank)

    monkeypatch.setattr(World, "run", run)
    simulate(SCALING_SEEDS[0])
    return workers


def billed_s(workers):
    return sum(one.ended - one.launched for one in workers)


@pytest.mark.parametrize(
    ("release_after_s", "least", "most"), [(RELEASE_AFTER_S, 1, 1.2), (None, 2, math.inf)]
)
def test_the_tail_of_a_sweep_bills_one_worker_unless_they_are_never_given_back(
    monkeypatch, release_after_s, least, most
):
    lengths_s = [HOUR] * 39 + [8 * HOUR]
    workers = run_sweep(monkeypatch, lengths_s, release_after_s)
    print(f"billed {billed_s(workers) / HOUR:.2f} worker-hours for {sum(lengths_s) / HOUR:.0f}")
    assert least <= billed_s(workers) / sum(lengths_s) <= most
    assert len(workers) == 8


@pytest.mark.parametrize("max_parallel", [0, 3])
def test_a_bayesian_search_starts_no_worker_twice_and_keeps_only_those_that_it_uses(
    monkeypatch, max_parallel
):
    lengths_s = [240 + 168 * (n % 7) for n in range(24)]  # some shorter than `release_after`
    keys = {"max_parallel": max_parallel} if max_parallel else {}
    workers = run_sweep(monkeypatch, lengths_s, is_bayes=True, **keys)
    assert len(workers) == 8
    if max_parallel:
        assert sum(billed_s([one]) > 3 * RELEASE_AFTER_S for one in workers) == max_parallel
