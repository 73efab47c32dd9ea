"""When a master stops its cluster, and that nothing which hangs or fails keeps it from that."""

import pytest
from msgspec.structs import replace

from clustertool.config.cloud import Limits
from clustertool.errors import ClusterToolError, NodeError, UnreachableError
from clustertool.model.cost import Cost
from clustertool.nodes.set_up_outcomes import SetUpFailure
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.budget import final_results, spend
from clustertool.providers.cloud.master.budget.traffic import Reading, Volume
from clustertool.report.account import cost_line
from clustertool.supervisor import protocol as r
from tests.support.cloud_values import HOUR
from tests.support.master_rig import BEGAN, MasterRig

BROKEN = ClusterToolError("it is broken")
PARTS = {
    "disk": (f.SaveInstances, a.CopyStore),
    "storage": (a.UploadBackup, a.MeasureStorage),
    "secret store": (a.WriteLedger, a.SaveFinalResults),
    "supervisor": (a.Publish, a.Forward, a.StopTrials),
    "listing": (f.ListInstances, f.ReadStatusChecks, a.FollowPrices),
    "nodes": (a.SetDeadline, a.ReadMeter, a.LookForUse),
}


def until_stopped(rig, seconds):
    return rig.run(seconds, until=lambda: not rig.live())


def deadline_of(rig, instance="i-1"):
    return [one.deadline for one in rig.made(a.SetDeadline) if one.instance == instance][-1]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("fault", ["hangs", "fails"])
def test_a_limit_ends_every_instance_whatever_is_broken(part, fault):
    rig = MasterRig(max_lifetime_s=400).launch()
    rig.work(grace_s=120)
    if fault == "hangs":
        rig.hung = PARTS[part]
    else:
        rig.answers = dict.fromkeys(PARTS[part], BROKEN)
    assert not until_stopped(rig, 399).live()


@pytest.mark.parametrize("part", [part for part in PARTS if part != "nodes"])
def test_deadlines_are_renewed_whatever_else_hangs(part):
    rig = MasterRig(orphan_after_s=100).launch()
    rig.hung = PARTS[part]
    assert deadline_of(rig.run(120)) > rig.now + 70


def test_one_node_that_hangs_keeps_no_other_from_its_deadline_or_its_meter():
    rig = MasterRig(workers=2, orphan_after_s=100).launch()
    rig.hung = (a.OnNode,)
    rig.run(30)
    rig.hung, stuck = (), [one for one in rig.under_way if one.instance == "i-1"]
    rig.under_way[:] = [one for one in rig.under_way if one not in stuck]
    rig.actions.clear()
    rig.run(100)
    for kind in (a.SetDeadline, a.ReadMeter):
        assert {one.instance for one in rig.made(kind)} == {"i-0", "i-2"}


def test_a_call_to_terminate_that_hangs_is_made_again_in_a_shutdown():
    rig = MasterRig(idle_shutdown_s=10).launch()
    rig.hung = (f.Terminate,)
    rig.run(20, until=lambda: rig.made(f.Terminate))
    rig.hung, rig.under_way[:] = (), []
    assert not until_stopped(rig, 30).live()


def test_the_trials_stop_and_are_backed_up_before_the_workers_go_and_the_master_goes_last():
    rig = MasterRig(budget_usd=0.2).launch()
    rig.work(busy=frozenset({"worker-1"}), grace_s=60)
    rig.run(HOUR, until=lambda: rig.made(a.StopTrials))
    assert "budget" in rig.run(5).ledger.stopped
    assert rig.live() == {"i-0", "i-1"}
    rig.actions.clear()
    rig.work(busy=frozenset())
    until_stopped(rig, 5)
    steps = [a.UploadBackup, f.Terminate, a.WriteLedger, a.TerminateSelf]
    assert rig.order_of(*steps) == steps
    steps[2] = a.SaveFinalResults
    assert rig.order_of(*steps) == steps
    assert rig.made(a.UploadBackup)[0].with_tables
    assert (rig.ledger.usd < 0.2, rig.ledger.deadline <= rig.now) == (True, True)


def test_final_results_that_hang_keep_only_the_master_and_not_for_long():
    rig = MasterRig(idle_shutdown_s=10).launch()
    rig.hung = (a.SaveFinalResults,)
    assert rig.run(60, until=lambda: rig.made(a.SaveFinalResults)).run(5).live() == {"i-0"}
    assert not until_stopped(rig, final_results.LIMIT_S).live()


def test_a_supervisor_that_did_not_stop_the_trials_leaves_no_final_results():
    rig = MasterRig(idle_shutdown_s=10).launch()
    rig.answers = {a.StopTrials: BROKEN}
    assert not until_stopped(rig, 60).live()
    assert not rig.made(a.SaveFinalResults)


def test_trials_that_never_stop_do_not_keep_the_cluster():
    rig = MasterRig(max_lifetime_s=600).launch()
    rig.work(busy=frozenset({"worker-1"}), grace_s=HOUR)
    assert not until_stopped(rig, 599).live()


def test_a_shutdown_pulls_the_deadlines_in_and_a_master_that_cannot_end_itself_powers_off():
    rig = MasterRig(idle_shutdown_s=10).launch()
    rig.hung, rig.answers = (a.StopTrials,), {a.TerminateSelf: BROKEN}
    assert deadline_of(rig.run(15)) < rig.now + 240
    assert deadline_of(rig.run(30), "i-0") <= rig.now
    assert len(rig.made(a.TerminateSelf)) > 1


def test_an_instance_that_was_being_started_goes_too():
    rig = MasterRig(workers=0, idle_shutdown_s=10).launch()
    rig.hung = (f.StartInstances,)
    rig.ask(rig.deploy(count=1))
    assert rig.run(20).ledger.stopped
    assert rig.live() == {"i-0"}
    rig.hung = ()
    assert not until_stopped(rig, 5).live()
    assert (len(rig.instances), len(rig.made(f.StartInstances))) == (2, 1)


@pytest.mark.parametrize("failing", [a.UploadBackup, a.CopyStore])
def test_the_master_outstays_its_workers_for_its_backup_unless_its_own_disk_has_failed(failing):
    rig = MasterRig(idle_shutdown_s=10).launch()
    rig.answers = {failing: BROKEN}
    assert until_stopped(rig, 60).live() == ({"i-0"} if failing is a.UploadBackup else set())
    assert not until_stopped(rig, 180).live()
    assert rig.ledger.stopped.endswith(spend.UNSAVED)


def test_a_master_that_crashes_at_every_start_renews_no_deadline():
    rig = MasterRig()
    for _ in range(5):
        rig.restart().run(25)
    assert not rig.made(a.SetDeadline)
    assert rig.run(10).made(a.SetDeadline)


def test_a_shutdown_is_finished_by_the_next_process_but_not_by_the_next_launch():
    for start, generation in ((MasterRig.restart, 1), (MasterRig.launch, 0)):
        rig = MasterRig()
        rig.ledger = replace(rig.ledger, stopped="it was idle", generation=generation)
        assert bool(start(rig).run(10).live()) == (start is MasterRig.launch)


def test_a_shutdown_that_the_next_process_finishes_still_gives_the_trials_their_grace():
    rig = MasterRig()
    rig.ledger = replace(rig.ledger, stopped="it was idle", generation=1)
    rig.work(busy=frozenset({"worker-1"}), grace_s=120)
    assert rig.restart().run(240).live() == {"i-0", "i-1"}
    assert deadline_of(rig) > rig.now + 30
    assert not until_stopped(rig, 40).live()


def test_work_that_comes_before_the_decision_to_stop_prevents_it_and_work_after_it_is_refused():
    rig = MasterRig().launch()
    rig.work(is_done=True)
    rig.hung = (a.Forward, a.StopTrials)
    rig.run(4).now += 2
    rig.ask(r.Resume("s", None, None))
    assert not rig.run(4).ledger.stopped
    assert rig.run(3).ledger.stopped
    for request in (r.Resume("s", None, None), rig.deploy()):
        assert "shutting itself down" in rig.ask(request)().error
    assert rig.ask(a.MayExec())().error


@pytest.mark.parametrize("use", ["login", "trial", "boot", "command", "status"])
def test_use_holds_off_the_idle_shutdown_but_a_look_at_the_status_does_not(use):
    rig = MasterRig(idle_shutdown_s=20).launch()
    rig.answers = {a.LookForUse: use == "login", f.LogIn: f.FirstLogin()}
    rig.ask(rig.deploy(count=1 + (use == "boot")))
    for _ in range(12):
        rig.work(active_at=rig.now * (use == "trial"))
        rig.ask(q.GetSurvey(is_use=use == "command"))
        rig.run(5)
    assert ("idle" in rig.ledger.stopped) == (use == "status")


def test_no_meter_is_read_while_the_nodes_are_looked_at_for_use():
    rig = MasterRig(idle_shutdown_s=28).launch()
    rig.hung = (a.ReadMeter, a.LookForUse)
    assert not rig.run(9).made(a.LookForUse)
    rig.hung = (a.LookForUse,)
    rig.run(1).actions.clear()
    assert not rig.run(5).made(a.ReadMeter)
    assert rig.run(5).made(a.ReadMeter), "a look that hangs must not hide the traffic"


def test_a_meter_that_fails_is_named_with_the_cost_until_it_works():
    rig = MasterRig(workers=2).launch()
    errors = {
        "i-1": NodeError("could not read its traffic meter: No space left\nmore"),
        "i-2": UnreachableError("no answer"),
    }
    rig.answers = {a.ReadMeter: lambda one: errors.get(one.instance, Reading(Volume()))}
    failures = rig.run(10).ledger.unmetered
    assert failures == {"worker-1": "could not read its traffic meter: No space left"}
    words = cost_line(Cost(unmetered=failures))
    assert "traffic of worker-1 is not counted" in words
    assert "No space left" in words
    errors.clear()
    rig.actions.clear()
    assert not rig.run(10).ledger.unmetered
    assert {one.instance for one in rig.made(a.ReadMeter) if one.install} == {"i-1"}


def test_a_node_is_told_only_of_the_traffic_that_the_stored_ledger_has():
    rig = MasterRig().launch()
    rig.answers = {a.ReadMeter: Reading(Volume(out=2**30)), a.WriteLedger: BROKEN}
    assert rig.run(20).made(a.ReadMeter)[-1].settings["recorded"] == "0 0 0 0"
    del rig.answers[a.WriteLedger]
    assert rig.run(20).made(a.ReadMeter)[-1].settings["recorded"] == f"0 0 0 {2**30}"


def test_a_new_price_counts_from_when_it_was_seen():
    rig = MasterRig(workers=0).launch()
    rig.answers = {a.FollowPrices: {("m7", "a"): 3600 - 0.1}}
    rig.run(200, until=lambda: rig.now - BEGAN >= 70)
    assert rig.state.budget.ledger.usd == pytest.approx(10, abs=0.1)


def test_a_smaller_budget_applies_at_once():
    rig = MasterRig().launch().run(60)
    rig.ask(rig.deploy(limits=Limits(budget_usd=0.01)))
    assert not until_stopped(rig, 5).live()


def test_a_master_without_its_gpus_ends_itself_only_if_it_keeps_no_workers():
    for workers in (0, 1):
        rig = MasterRig(workers).launch()
        rig.work(set_up_failures={"i-0": SetUpFailure("no driver", rig.now, lacks_gpus=True)})
        assert bool(rig.run(10).live()) == bool(workers)


def test_a_supervisor_that_hangs_while_a_worker_boots_does_not_keep_an_idle_cluster():
    rig = MasterRig(idle_shutdown_s=20).launch()
    rig.answers = {f.LogIn: f.FirstLogin()}
    rig.ask(rig.deploy(count=2))
    rig.run(5).hung, rig.answers = (a.ToSupervisor,), {}
    assert not until_stopped(rig, 60).live()
