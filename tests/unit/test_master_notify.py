"""What an `aws` master has the supervisor announce, and how long it waits for that to be sent."""

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.master import actions as a
from tests.support.master_rig import MasterRig

HOUR = 3600


def told_at_the_stop(rig):
    rig.run(2 * HOUR, until=lambda: rig.made(a.StopTrials))
    return {str(event.kind): event.cause for event in rig.made(a.StopTrials)[0].events}


def test_a_budget_is_warned_of_once_in_time_and_named_at_the_stop():
    rig = MasterRig(budget_usd=1).launch()
    rig.answers = {a.Announce: ClusterToolError("the disk is full")}
    rig.run(HOUR, until=lambda: rig.made(a.Announce))
    assert 0.8 <= rig.state.budget.ledger.usd < 0.81
    rig.answers = {}
    told = told_at_the_stop(rig)
    refused, taken = (action.events[0] for action in rig.made(a.Announce))
    assert refused.key == taken.key
    assert "of its budget of $1.00 is spent" in taken.cause
    assert told == dict.fromkeys(("budget", "shutdown"), "its budget of $1.00 was nearly spent")


def test_another_limit_is_not_put_down_to_the_budget():
    told = told_at_the_stop(MasterRig(budget_usd=100, idle_shutdown_s=10).launch())
    assert told == {"shutdown": "it had been idle for 10s"}


def test_a_shutdown_waits_for_the_last_messages_but_not_for_ever():
    for is_sent in (True, False):
        rig = MasterRig(idle_shutdown_s=10).launch()
        rig.work(has_last_messages=True)
        told_at_the_stop(rig)
        assert rig.run(10).live() == {"i-0", "i-1"}
        rig.work(has_last_messages=not is_sent)
        assert not rig.run(5 if is_sent else 30).live()


def test_a_message_that_was_sent_is_backed_up_at_once():
    rig = MasterRig().launch().run(20)
    rig.state.backup.pause_s = HOUR  # as for a large store
    rig.actions.clear()
    assert not rig.run(5).made(a.CopyStore)
    rig.work(messages_sent=1)
    assert rig.run(1).made(a.CopyStore)
