"""A master hands over, and the next one takes over, with never two acting at once."""

import pytest
from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.providers.aws.fleet.quotas import quota_of
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.supervisor import protocol as r
from tests.support.cloud_values import M7, machine
from tests.support.master_rig import BEGAN, MasterRig

BROKEN = ClusterToolError("it is broken")
OLD = machine(0, id="i-old", generation=1, launched=BEGAN - 1000)
ACTS = (a.RestoreBackup, a.WriteSettings, a.WriteLedger, a.StartSupervisor)


def noticed(rig, *ids):
    rig.actions.clear()
    rig.work(doomed=frozenset(ids or ["i-0"]))
    return rig.run(1)


def test_a_noticed_master_retires_and_asks_for_a_successor_once_the_ledger_says_so():
    rig = MasterRig().launch()
    rig.hung = (a.WriteLedger,)
    assert noticed(rig).made(a.RetireSupervisor)
    assert not rig.run(5).made(f.StartInstances)
    assert rig.saved.records["i-0"].doomed_at
    rig.hung = ()
    (request,) = rig.run(1).made(f.StartInstances)
    assert (request.master.generation, request.master.succeeds) == (2, "i-0")
    assert rig.run(2).ledger.succession == f"its successor is {rig.ledger.masters[0].id}"
    assert len(rig.made(a.CopyStore)) > 5, "every change is due"
    assert rig.ask(a.MayExec())().error


@pytest.mark.parametrize("hung", [a.WriteLedger, f.SaveInstances, a.ToSupervisor, a.UploadBackup])
def test_nothing_that_hangs_keeps_a_master_from_starting_its_successor(hung):
    rig = MasterRig().launch()
    rig.hung = (hung,)
    assert noticed(rig.run(20)).run(11).made(f.StartInstances)


def test_the_successor_comes_before_any_worker_and_is_asked_for_again_at_once():
    rig = MasterRig().launch()
    rig.answers = {f.StartInstances: CloudError("none", Failure.NO_CAPACITY)}
    noticed(rig, "i-0", "i-1").run(5)
    assert "no successor: AWS has no spot capacity" in rig.ledger.succession
    rig.answers = {}
    assert [one.ranks for one in rig.run(5).made(f.StartInstances)][-3:] == [[0], [0], [1]]


def test_an_idle_worker_is_given_up_when_the_quota_refuses_the_successor():
    rig = MasterRig(workers=2)
    rig.spec = replace(rig.spec, master=replace(rig.spec.master, types=(replace(M7, name="g5"),)))
    rig.launch().work(busy=frozenset({"worker-2"}))
    rig.answers = {f.StartInstances: CloudError("full", Failure.OVER_QUOTA)}
    assert noticed(rig).run(20).live() == {"i-0", "i-2"}
    assert quota_of("g5", "spot").code in rig.ledger.succession


def test_a_process_that_restarts_goes_on_with_the_handover_and_starts_no_trial():
    rig = MasterRig().launch()
    rig.hung = (f.StartInstances,)
    noticed(rig).work(doomed=frozenset())
    rig.hung, rig.actions = (), []
    steps = [a.RetireSupervisor, a.Publish], [f.RepeatLastRequest, f.StartInstances]
    assert [rig.restart().order_of(*pair) for pair in steps] == list(steps)


def test_a_successor_secures_itself_and_does_nothing_else_until_the_old_master_is_terminated():
    rig = MasterRig().succeed(OLD).run(120)
    assert rig.made(f.LogIn)
    assert "waits for the end of i-old" in rig.ask(q.GetSurvey())().error
    assert "i-old" in rig.live()
    assert "i-old" not in rig.run(20).live()
    assert not rig.run(600).made(*ACTS)
    rig.end("i-old")
    assert rig.run(3).order_of(*ACTS) == list(ACTS)
    assert (rig.ledger.generation, rig.ledger.started) == (2, BEGAN)


def test_a_master_that_only_the_ledger_knows_is_waited_for():
    rig = MasterRig()
    rig.ledger = replace(rig.ledger, masters=(replace(OLD, generation=5, launched=BEGAN),))
    assert "i-old is to be the master instead" in rig.launch().first_reply().error
    assert not rig.made(*ACTS)


def test_what_the_ledger_gains_during_the_restore_counts():
    for late in ({"pending": ("cancel",)}, {"masters": (replace(OLD, id="i-9", generation=9),)}):
        rig = MasterRig()
        rig.hung = (a.RestoreBackup,)
        rig.succeed(replace(OLD, state="terminated"))
        rig.instances |= {one.id: one for one in late.get("masters", ())}
        rig.hung, rig.ledger = (), replace(rig.ledger, **late)
        caught_up = [one.pending for one in rig.run(1).made(a.CatchUp)]
        assert caught_up == ([("cancel",)] if "pending" in late else [])


def test_no_agent_hears_of_a_generation_that_the_ledger_lacks():
    rig = MasterRig()
    rig.answers = {a.WriteLedger: BROKEN}
    assert rig.launch().first_reply().error == "master: it is broken"
    assert rig.restart().made(a.Exit)
    assert not rig.made(a.StartSupervisor)


def test_a_successor_takes_only_a_backup_signed_with_its_own_key_and_needs_one():
    rig = MasterRig()
    rig.answers = {a.RestoreBackup: None}
    assert rig.succeed(replace(OLD, state="terminated")).made(a.RestoreBackup)[0].trusts_own_key
    assert "holds no backup" in rig.run(10).ask(r.GetNodes())().error
    assert not rig.made(a.WriteSettings)


def test_after_fab_shutdown_the_backups_trials_and_instances_are_over():
    rig = MasterRig()
    del rig.instances["i-1"]
    rig.ledger = replace(rig.ledger, supervised=False)
    assert rig.launch().made(a.CatchUp)[0].is_over
    assert "i-1" not in rig.made(a.WriteSettings)[0].instances.records


def test_after_a_restore_a_worker_that_may_run_trials_is_met_before_any_trial_starts():
    rig = MasterRig(workers=2)
    del rig.saved.records["i-2"]
    rig.answers = {f.LogIn: lambda one: f.FirstLogin(is_through=one.machine.id != "i-2")}
    assert not rig.succeed(replace(OLD, state="terminated")).run(10).made(a.Publish, f.Terminate)
    rig.answers = {}
    assert len(rig.run(2).made(a.Publish)[0].members.nodes) == 3
