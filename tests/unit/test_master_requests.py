"""What a master makes sure of before it answers a command."""

import msgspec
import pytest

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from clustertool.providers.cloud.master.backup import pending
from clustertool.providers.cloud.master.backup.schedule import LostStoreError
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from tests.support.master_rig import DEPLOYMENT, MasterRig

BROKEN = ClusterToolError("it is broken")
WORK, CANCEL = r.Resume("s", None, None), r.Cancel("s")


@pytest.fixture
def rig():
    return MasterRig().launch()


def test_work_is_acknowledged_only_by_a_backup_that_began_after_it(rig):
    rig.hung = (a.UploadBackup,)
    reply = rig.run(20).ask(WORK)
    rig.hung = (a.CopyStore,)
    rig.run(1)
    assert not reply()
    rig.hung = ()
    rig.run(0)
    assert reply() == r.Reply()


def test_work_that_cannot_be_backed_up_is_not_acknowledged(rig):
    rig.hung = (a.UploadBackup,)
    work, launch, sync = map(rig.ask, (WORK, rig.deploy(), q.CloudDeploy(DEPLOYMENT)))
    rig.run(31)
    assert "would be lost with it" in work().error
    assert "cannot back it up" in launch().error
    assert not sync().error


def test_a_command_is_kept_in_the_ledger_until_a_backup_has_it(rig):
    rig.hung = (a.UploadBackup,)
    reply = rig.run(20).ask(CANCEL)
    rig.run(3)
    assert (reply(), rig.ledger.pending) == (r.Reply(), (pending.encode(CANCEL),))
    rig.hung = (a.CopyStore,)
    assert rig.run(5).ledger.pending, "that backup is from before the command"
    rig.hung = ()
    assert not rig.run(2).ledger.pending


@pytest.mark.parametrize("fault", ["fails", "hangs", "has no room"])
def test_a_command_that_nothing_can_keep_says_so_but_a_kill_goes_on(rig, fault):
    rig.answers = {a.UploadBackup: BROKEN} | ({a.WriteLedger: BROKEN} if fault == "fails" else {})
    rig.hung = (a.WriteLedger,) * (fault == "hangs")
    names = ["n" * pending.MAX_CHARACTERS if fault == "has no room" else "n"]
    cancel, kill = rig.ask(r.Cancel("s", names)), rig.ask(r.Kill(names, False))
    rig.run(25)
    assert "the next master would undo it" in cancel().error
    assert not kill().error


def test_new_work_waits_until_the_ledger_no_longer_holds_a_cancel_that_would_undo_it(rig):
    rig.answers = {a.UploadBackup: BROKEN}
    rig.ask(CANCEL)
    rig.answers = {a.WriteLedger: BROKEN}
    assert "it is broken" in rig.ask(WORK)().error
    assert "it is broken" in rig.ask(WORK)().error
    rig.answers = {}
    assert (rig.ask(WORK)(), rig.ledger.pending) == (r.Reply(), ())


def test_a_submission_needs_no_call_to_the_secret_store(rig):
    rig.ask(WORK)
    rig.run(2).hung = (a.WriteLedger,)
    assert rig.ask(q.CloudDeploy(DEPLOYMENT))() == rig.ask(WORK)() == r.Reply()


@pytest.mark.parametrize("finder", [a.CopyStore, a.Forward])
def test_a_damaged_store_is_never_backed_up_and_the_master_starts_anew(rig, finder):
    rig.answers, rig.actions = {finder: LostStoreError("damaged")}, []
    reply = rig.ask(h.GetRows({}) if finder is a.Forward else WORK)
    rig.run(5)
    assert len(rig.made(a.StepDown)) == 1
    assert not rig.made(a.UploadBackup)
    assert reply() is None if finder is a.Forward else reply().error


def test_close_tells_of_an_instance_that_was_being_started_and_starts_no_other(rig):
    rig.hung = (f.StartInstances,)
    rig.ask(rig.deploy(count=2))
    reply = rig.ask(q.Close())
    rig.run(5).hung = ()
    rig.end("i-1")
    rig.run(60)
    assert {one.id for one in reply().value.machines} == rig.instances.keys()
    assert (reply().value.is_quiet, len(rig.made(f.StartInstances))) == (True, 1)
    assert "being shut down" in rig.ask(WORK)().error
    assert not rig.ask(rig.deploy(count=2))().error
    assert len(rig.run(5).made(f.StartInstances)) == 2


def test_close_is_answered_although_the_supervisor_and_the_cloud_hang(rig):
    rig.hung = (f.StartInstances, a.Forward)
    rig.ask(rig.deploy(count=2))
    reply = rig.ask(q.Close())
    rig.run(41)
    assert (reply().value.is_quiet, reply().value.problem) == (False, "it gave no answer in 20s")


def test_a_survey_after_a_launch_has_its_workers_and_a_worker_that_would_not_go(rig):
    rig.hung = (f.Terminate,)
    rig.ask(rig.deploy(count=0))
    assert [node.leaving for node in rig.ask(q.GetSurvey())().value.workers] == [True]
    rig.hung, rig.answers = (), {f.Terminate: BROKEN}
    for _ in range(10):
        assert rig.run(1).ask(q.GetSurvey())().value.problem == "it is broken"
    rig.answers = {}
    assert not rig.run(5).ask(q.GetSurvey())().value.problem


def test_a_launch_is_not_acknowledged_without_the_kit_on_the_storage_and_that_is_written_once():
    rig = MasterRig()
    rig.answers = {a.UploadKit: BROKEN}
    assert "cannot back it up" in rig.launch().first_reply().error
    rig.answers, rig.actions = {a.UploadBackup: BROKEN}, []
    assert len(rig.run(60).made(a.UploadKit)) == 1 < len(rig.made(a.UploadBackup))


def test_a_deployment_keeps_the_form_that_other_releases_read(rig):
    fields = msgspec.to_builtins(rig.deploy())
    assert (fields.pop("type"), *fields) == ("Deploy", "deployment", "master", "site", "signers")
