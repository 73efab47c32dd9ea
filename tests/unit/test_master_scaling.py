"""When the master gives a worker back, keeps it, and starts it again."""

import pytest
from msgspec.structs import replace

from clustertool.config.cloud import Scaling
from clustertool.errors import UnreachableError
from clustertool.model.scaling import NodeUse
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.supervisor import protocol as r
from tests.support.master_rig import DEPLOYMENT, MasterRig

AFTER_S = 100
WORK = r.Resume("s", None, None)


def deployment_with(least=0, after_s=AFTER_S):
    return replace(DEPLOYMENT, config=replace(DEPLOYMENT.config, scaling=Scaling(least, after_s)))


def launched(workers=2, **rules):
    rig = MasterRig(workers)
    rig.deployment = deployment_with(**rules)
    rig.launch().run(3)
    rig.ask(WORK)
    return rig


def workers_of(rig):
    return sorted(rig.instances[id].rank for id in rig.live() if rig.instances[id].rank)


def status_of(rig):
    return rig.ask(q.GetSurvey())().value.scaling


def test_the_clock_starts_with_the_first_sweep_and_with_each_trial_however_short():
    rig = MasterRig(2)
    rig.deployment = deployment_with()
    rig.ledger = replace(rig.ledger, has_sweeps=True, supervised=False)  # as `shutdown` leaves it
    rig.launch().run(3)
    assert workers_of(rig.restart().run(3 * AFTER_S)) == [1, 2]
    assert status_of(rig).kept["worker-1"] == "no sweep has been submitted yet"
    rig.ask(WORK)
    rig.run(AFTER_S - 10).work(uses={"worker-1": 1})
    assert status_of(rig).release_in_s["worker-2"] == pytest.approx(10, abs=1)
    assert workers_of(rig.run(15)) == [1]
    assert workers_of(rig.run(AFTER_S)) == []
    survey = rig.ask(q.GetSurvey())().value
    assert (survey.workers, survey.scaling.released) == ([], ["worker-1", "worker-2"])
    assert not rig.made(f.StartInstances)


def test_a_cluster_that_never_releases_keeps_its_workers_and_gets_back_those_that_went():
    assert workers_of(launched(after_s=None).run(1000)) == [1, 2]
    rig = launched().run(AFTER_S + 5)
    rig.ask(q.CloudDeploy(deployment_with(after_s=None)))
    assert workers_of(rig.run(5)) == [1, 2]


def test_the_last_look_comes_after_the_loop_has_taken_the_cordon():
    rig = launched(1).run(AFTER_S - 5)
    rig.hung = (a.Publish,)
    assert not rig.run(30).made(a.LookAtWorker)
    assert rig.made(a.Publish)[-1].members.plans["worker-1"].is_cordoned
    rig.hung = ()
    assert workers_of(rig.run(3)) == []


@pytest.mark.parametrize("use", ["trial", "waiting trial", "command"])
def test_a_use_during_the_last_look_calls_the_release_off(use):
    rig = launched(1)
    rig.hung = (a.LookAtWorker,)
    assert rig.run(AFTER_S + 5).made(a.LookAtWorker)
    if use == "command":
        rig.ask(q.GetSurvey(True, ("workers",)))
    else:
        rig.work(**{"uses": {"worker-1": 1}} if use == "trial" else {"needed": {"worker-1": "s"}})
    rig.hung = ()
    assert workers_of(rig.run(30)) == [1]
    assert not rig.made(a.Publish)[-1].members.plans["worker-1"].is_cordoned


def test_a_command_on_other_nodes_keeps_no_worker():
    rig = launched().run(AFTER_S - 5)
    rig.ask(q.GetSurvey(True, ("master", "i-1")))
    assert workers_of(rig.run(10)) == [1]


@pytest.mark.parametrize(
    ("found", "why", "lingers"),
    [
        (NodeUse(busy=("/usr/bin/python train.py",)), "busy with python train.py", True),
        (NodeUse(logins=("tmux",)), "has a login", True),
        (NodeUse(files=("/data/model.pt",)), "such as /data/model.pt", False),
        (UnreachableError("no answer"), "could not be checked", False),
    ],
)
def test_a_worker_is_kept_for_as_long_as_something_might_be_lost(found, why, lingers):
    rig = launched(1)
    rig.answers = {a.LookAtWorker: found}
    assert workers_of(rig.run(3 * AFTER_S)) == [1]
    assert why in status_of(rig).kept["worker-1"]
    rig.answers = {}
    assert workers_of(rig.run(65)) == [1] * lingers
    assert workers_of(rig.run(AFTER_S)) == []


def test_a_worker_that_is_kept_anyway_counts_towards_the_least():
    rig = launched(3, least=1)
    rig.answers = {a.LookAtWorker: lambda look: NodeUse(files=("x",) * (look.instance == "i-3"))}
    assert workers_of(rig.run(AFTER_S + 10)) == [3]
    rig.ask(q.CloudDeploy(deployment_with(least=2)))
    assert workers_of(rig.run(2 * AFTER_S)) == [1, 3]
    assert status_of(rig).kept["worker-1"] == "`workers.min` is 2"


def test_only_a_need_that_lasts_brings_a_worker_back():
    rig = launched().run(AFTER_S + 5)
    rig.work(needed={"worker-2": "s"})
    rig.run(2).work(needed={})
    assert workers_of(rig.run(30)) == []
    rig.work(needed={"worker-2": "s"})
    assert workers_of(rig.run(3 * AFTER_S)) == [2]


def test_it_stops_asking_for_a_worker_that_is_no_longer_needed():
    rig = launched(1).run(AFTER_S + 5)
    rig.answers = {f.StartInstances: CloudError("full", Failure.NO_CAPACITY)}
    rig.work(needed={"worker-1": "s"})
    assert rig.run(2 * AFTER_S).made(f.StartInstances)
    rig.work(needed={})
    rig.run(1).answers = {}
    assert workers_of(rig.run(AFTER_S)) == []


def test_launch_brings_them_all_back_and_their_clocks_start_when_the_last_is_ready():
    rig = launched().run(AFTER_S + 5)
    rig.work(setting_up=frozenset({"worker-3"}))
    rig.ask(rig.deploy(count=3))
    assert workers_of(rig.run(2 * AFTER_S)) == [1, 2, 3]
    rig.work(setting_up=frozenset())
    assert workers_of(rig.run(AFTER_S - 5)) == [1, 2, 3]
    assert workers_of(rig.run(10)) == []


@pytest.mark.parametrize("how", ["restart", "failover"])
def test_the_next_master_starts_no_released_worker_and_still_counts_on_its_gpus(how):
    rig = launched().run(AFTER_S + 5)
    rig.actions = []
    if how == "restart":
        rig.restart()
    else:
        old, rig.me = replace(rig.me, state="terminated", token="old"), replace(rig.me, id="i-next")
        rig.succeed(old)
    assert not rig.run(60).made(f.StartInstances)
    plan = rig.made(a.Publish)[0].members.plans["worker-1"]
    assert (plan.is_released, [slot.gpu for slot in plan.slots]) == (True, [0])


def test_a_worker_that_returned_after_the_last_backup_is_taken_over():
    rig = launched(1).run(AFTER_S + 5)
    behind = rig.saved
    rig.work(needed={"worker-1": "s"})
    rig.run(10).saved = behind
    rig.restart().run(10)
    assert (workers_of(rig), status_of(rig).released) == ([1], [])
    assert len(rig.made(f.StartInstances)) == 1


def test_a_cluster_with_no_worker_left_still_shuts_down_when_idle():
    rig = MasterRig(1, idle_shutdown_s=400)
    rig.deployment = deployment_with()
    rig.launch().ask(WORK)
    assert workers_of(rig.run(AFTER_S + 10)) == []
    assert not rig.run(500).live()
