"""How a master keeps its workers: never two for one node, and none that bills for nothing."""

import pytest
from msgspec.structs import replace

from clustertool.errors import ClusterToolError
from clustertool.nodes.set_up_outcomes import SetUpFailure
from clustertool.providers.cloud.calls import Log
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.fleet import actions as f
from clustertool.providers.cloud.instance import CONSISTENT_S
from clustertool.providers.cloud.master import actions as a
from clustertool.providers.cloud.master import protocol as q
from tests.support.cloud_values import G5, G6
from tests.support.master_rig import MasterRig

BROKEN = ClusterToolError("it is broken")


@pytest.fixture
def rig():
    rig = MasterRig().launch()
    rig.actions.clear()
    return rig


def problem_of(rig):
    return rig.ask(q.GetSurvey())().value.workers[-1].problem


def test_a_request_is_forgotten_and_the_next_made_only_once_its_answer_is_saved(rig):
    def start_one(action):
        rig.hung = (f.SaveInstances,)
        return rig.usual_answer(replace(action, ranks=action.ranks[:1]))

    rig.answers = {f.StartInstances: start_one}
    rig.ask(rig.deploy(count=3))
    assert len(rig.run(60).made(f.StartInstances, f.ForgetLastRequest)) == 1
    rig.hung = ()
    assert [one.ranks for one in rig.run(1).made(f.StartInstances)] == [[2, 3], [3]]


def test_a_request_that_had_no_answer_is_repeated_before_any_other(rig):
    rig.answers = {f.StartInstances: CloudError("silence", Failure.NO_ANSWER)}
    rig.ask(rig.deploy(count=2))
    rig.answers = {f.RepeatLastRequest: BROKEN}
    assert len(rig.run(100).made(f.StartInstances)) == 1
    rig.answers = {}
    assert len(rig.run(20).made(f.StartInstances)) == 2


def test_a_listing_from_before_a_start_neither_doubles_nor_ends_the_new_instance(rig):
    rig.answers = {f.ListInstances: list(rig.instances.values())}
    rig.ask(rig.deploy(count=2))
    assert len(rig.run(200).made(f.StartInstances, f.Terminate)) == 1


def test_a_listing_that_took_minutes_does_not_write_off_an_instance_that_was_new_when_it_began(rig):
    rig.answers = {f.ListInstances: list(rig.instances.values())}
    rig.ask(rig.deploy(count=2))
    rig.hung = (f.ListInstances,)
    rig.run(CONSISTENT_S + 60).hung = ()
    rig.run(0).answers = {}
    assert len(rig.run(60).live()) == 3


@pytest.mark.parametrize("error", [BROKEN, OSError("it is broken"), KeyError("it is broken")])
@pytest.mark.parametrize(
    "kind", [f.ReadPrices, f.StartInstances, f.SaveInstances, f.ForgetLastRequest]
)
def test_launch_is_told_of_whatever_keeps_a_worker_from_being_started(rig, kind, error):
    def start_one(action):
        return rig.usual_answer(replace(action, ranks=action.ranks[:1]))

    def causes():
        survey = rig.ask(q.GetSurvey())().value
        return survey.problem + "".join(one.problem.text for one in survey.workers if one.problem)

    rig.answers = {f.StartInstances: start_one, kind: error}
    rig.ask(rig.deploy(count=3))
    assert len(rig.run(20).live()) < 4
    assert "it is broken" in causes()
    rig.answers = {}
    assert (len(rig.run(150).live()), causes()) == (4, "")


def test_a_disk_that_is_full_for_a_while_does_not_cost_a_booting_worker(rig):
    rig.answers = {f.LogIn: OSError("No space left on device")}
    rig.ask(rig.deploy(count=2))
    rig.run(30).answers = {}
    assert not rig.run(10).made(f.Terminate)
    assert rig.ask(q.GetSurvey())().value.workers[-1].secured


def test_the_log_names_the_instance_on_which_a_call_failed(rig):
    rig.answers = {a.ReadMeter: BROKEN}
    assert "ReadMeter i-1: it is broken" in [one.text for one in rig.run(10).made(Log)]


def test_a_smaller_type_is_still_asked_for_when_the_quota_refuses_a_larger(rig):
    def start(action):
        is_large = action.offer.type.vcpus > 4
        return CloudError("full", Failure.OVER_QUOTA) if is_large else rig.usual_answer(action)

    rig.answers = {f.StartInstances: start}
    types = (replace(G6, vcpus=8), G5)
    rig.ask(rig.deploy(count=2, workers=replace(rig.spec.workers, types=types)))
    assert [one.offer.type.name for one in rig.made(f.StartInstances)] == ["g6", "g5"]


def test_no_instance_starts_that_the_budget_cannot_pay_for_or_before_there_is_data_for_it():
    rig = MasterRig(workers=0, budget_usd=1).launch()
    rig.work(staged=False)
    rig.ask(rig.deploy(count=1))
    assert not rig.run(30).made(f.StartInstances)
    rig.work(staged=True)
    rig.ask(rig.deploy(count=100))
    assert "budget_usd" in problem_of(rig).text
    rig.ask(rig.deploy(count=1))
    (request,) = rig.made(f.StartInstances)
    assert request.deadline < rig.now + 1900, "it powers off by itself before the budget is spent"


def test_an_unwanted_worker_goes_only_once_the_supervisor_has_let_go_of_it(rig):
    rig.hung = (a.Publish,)
    rig.ask(rig.deploy(count=0))
    assert "i-1" in rig.run(10).live()
    rig.hung = ()
    rig.work(busy=frozenset({"worker-1"}), grace_s=30)
    assert "i-1" in rig.run(100).live()
    assert "i-1" not in rig.run(75).live(), "trials that never stop do not keep it"


def test_a_worker_that_cannot_be_terminated_is_not_replaced(rig):
    rig.answers = {f.Terminate: BROKEN, f.ReadStatusChecks: {"i-1": "impaired"}}
    assert rig.run(400).made(f.Terminate)
    assert not rig.made(f.StartInstances)


def test_a_failed_boot_is_terminated_with_its_console_and_not_repeated_at_once(rig):
    console = "no such package\nclustertool: the boot script failed"
    rig.answers = {f.LogIn: f.FirstLogin(), f.ReadConsole: console}
    rig.ask(rig.deploy(count=2))
    assert rig.run(300).live() == {"i-0", "i-1"}
    assert problem_of(rig).text.endswith("no such package")
    assert len(rig.made(f.StartInstances)) == 1


def test_a_boot_that_never_ends_is_terminated_although_its_console_hangs(rig):
    rig.answers, rig.hung = {f.LogIn: f.FirstLogin(obstacle="refused")}, (f.ReadConsole,)
    rig.ask(rig.deploy(count=2, boot_s=60))
    assert rig.run(80).live() == {"i-0", "i-1"}
    assert "did not boot within timeouts.launch (1m00s): refused" in problem_of(rig).text


def test_instances_that_keep_ending_as_they_boot_are_given_up_for_a_while(rig):
    rig.answers = {f.LogIn: lambda one: rig.end(one.machine.id) or f.FirstLogin()}
    rig.ask(rig.deploy(count=2))
    assert len(rig.run(300).made(f.StartInstances)) == 3
    assert "3 instances in a row failed" in problem_of(rig).text


def test_a_worker_that_cannot_be_set_up_goes_unless_it_runs_trials(rig):
    failure = SetUpFailure("no driver", rig.now, lacks_gpus=True)
    rig.work(busy=frozenset({"worker-1"}), set_up_failures={"i-1": failure})
    assert "i-1" in rig.run(30).live()
    rig.work(busy=frozenset())
    assert rig.run(30).live() == {"i-0"}


@pytest.mark.parametrize("code", ["node_failed", "needs_launch"])
def test_the_next_step_for_such_a_worker_is_added_unless_its_error_has_it(rig, code):
    rig.work(set_up_failures={"i-1": SetUpFailure("no driver", rig.now, True, code)})
    rig.run(30)
    assert ("To start another" in problem_of(rig).text) == (code != "needs_launch")


def test_a_count_that_reached_the_disk_just_before_a_crash_is_kept_to(rig):
    rig.spec = replace(rig.spec, count=0)
    assert rig.restart().run(5).live() == {"i-0"}
