"""Which changes are events, and that the store and its replica keep them."""

import sqlite3

from clustertool.model.cluster_events import ClusterEvent, Delivery, EventKind
from clustertool.model.sweeps import AttemptEnd, StopReason
from clustertool.scheduler import events as e
from clustertool.store import replica
from clustertool.store.records import Store, opened
from clustertool.store.schema import LATER_TABLES, tables_in
from clustertool.supervisor.notify.events import LASTING_S
from clustertool.supervisor.notify.restored import settle_restored
from tests.support.notify_rig import NotifyRig
from tests.support.scheduler_rig import OK, failure

EVENT = ClusterEvent(key="k", kind=EventKind.DONE, at=5, sweep="s")


def test_a_sweep_is_done_once_for_each_time_that_it_ends():
    rig = NotifyRig(a=2)
    rig.submit(2, retries=1)
    rig.end(failure())
    rig.end(OK)
    assert rig.told() == []
    rig.end(failure("KeyError: 'x'"))
    assert rig.told() == ["failed s 0", "done s"]
    rig.restart()
    rig.submit(2, retries=1)
    assert rig.told() == []
    rig.send(e.SweepResumed("s"))
    rig.end(OK)
    assert rig.told() == ["done s"]


def test_a_sweep_with_no_success_has_failed_and_is_never_done():
    rig = NotifyRig(a=1)
    rig.submit(1)
    rig.end(failure())
    assert rig.told() == ["failed s 0", "failed s"]


def test_what_the_user_stops_is_no_news():
    rig = NotifyRig(a=1)
    rig.submit(2)
    rig.send(e.SweepCancelled("s"))
    rig.end(AttemptEnd(stopped=True))
    rig.submit(2, name="killed")
    rig.send(e.NodesKilled(["a"], signalled=False))
    rig.end(AttemptEnd(stopped=True))
    rig.watch(2 * LASTING_S)
    assert rig.told() == []


def test_done_waits_for_the_hooks_and_a_cancel_meanwhile_is_no_end():
    rig = NotifyRig(a=2)
    for name in "st":
        rig.submit(1, name=name, on_finish="upload")
        rig.end(OK)
    assert rig.told() == []
    rig.restart()
    rig.send(e.HooksRan("s", 1, {"upload": "exit 1"}))
    rig.send(e.SweepCancelled("t"))
    assert rig.told() == ["failed s", "done s"]


def test_a_pause_has_the_cause_and_is_not_also_a_stall():
    rig = NotifyRig(a=1)
    rig.submit(9, retries=2)
    for _ in range(3):
        rig.end(failure("ImportError: timm"))
    rig.restart()
    rig.watch(2 * LASTING_S)
    assert rig.told() == ["paused s 2"]
    assert rig.events()[0].cause.endswith("same way\nTraceback\nImportError: timm")


def test_a_stall_is_told_also_when_the_trial_is_tried_again():
    rig = NotifyRig(a=1)
    rig.submit(1, stall_after="1m", on_stall="retry")
    rig.end(AttemptEnd(stopped=True, cause=StopReason.STALLED))
    assert rig.told() == ["stalled s 0"]


def test_a_sweep_that_stays_stuck_is_told_of_once_even_over_a_restart():
    rig = NotifyRig(a=1)
    rig.send(e.NodeSetUp("a", "pip failed"))
    rig.submit(1)
    rig.watch(LASTING_S / 2)
    assert rig.told() == []
    rig.watch(LASTING_S)
    assert rig.told() == ["stalled s"]
    assert rig.events()[0].cause == "a: pip failed"
    rig.slots = {}
    rig.restart()
    rig.watch(2 * LASTING_S)
    assert rig.told() == []


def test_a_login_is_asked_for_only_when_it_lasts_and_there_is_work():
    rig = NotifyRig(a=1)
    refused = e.NodeDisconnected("a", "the password was refused", needs_login=True)
    rig.send(refused)
    rig.watch(2 * LASTING_S)
    rig.submit(2)
    rig.watch(LASTING_S / 2)
    rig.connect("a")
    rig.watch(LASTING_S)
    assert rig.told() == []
    rig.send(refused)
    rig.watch(5 * LASTING_S)
    assert rig.told() == ["needs_login a"]


def test_a_restored_store_has_its_ends_on_record_as_sent():
    rig = NotifyRig(a=2)
    rig.store.put_deliveries({"HOOK": Delivery()})
    for name in ("over", "running"):
        rig.submit(1, name=name)
    rig.scheduler.is_retired = True  # as while it catches up
    rig.end(OK)
    settle_restored(rig.store, unheard=())
    rig.restart()
    rig.end(OK)
    news = rig.store.events(after=rig.store.deliveries()["HOOK"].since)
    assert rig.told() == ["done over", "done running"]
    assert [event.sweep for _, event in news] == ["running"]


def test_a_restored_store_keeps_the_backlog_of_an_address_that_was_failing():
    rig = NotifyRig(a=1)
    rig.store.put_deliveries({"UP": Delivery(), "DOWN": Delivery(problem="HTTP 500")})
    rig.store.add_events([EVENT])
    settle_restored(rig.store, unheard=())
    assert {name: one.since for name, one in rig.store.deliveries().items()} == {"UP": 1, "DOWN": 0}


def test_a_sweep_that_is_resumed_before_a_restored_store_has_seen_its_end_is_done_later():
    rig = NotifyRig(a=1)
    rig.submit(1)
    rig.scheduler.is_retired = True
    rig.end(failure())
    settle_restored(rig.store, unheard=())
    rig.told()
    rig.send(e.SweepResumed("s"))
    rig.restart()
    rig.end(OK)
    assert rig.told() == ["done s"]


def test_a_store_of_the_first_release_is_read_as_it_is_and_takes_events_whole_or_not(tmp_path):
    store = Store(tmp_path / "store")  # which, like that release, makes only the first tables
    assert (store.events(), store.events_end(), store.delivery_problems()) == ([], 0, [])
    store.add_events([EVENT])
    store.roll_back()
    assert tables_in(store._db).isdisjoint(LATER_TABLES)
    store.add_events([EVENT, EVENT])
    store.commit()
    with opened(tmp_path / "store") as again:
        assert (again.events(), again.events(since=6)) == ([(1, EVENT)], [])
    assert sqlite3.connect(tmp_path / "store").execute("PRAGMA user_version").fetchone() == (3,)


def test_a_replica_follows_events_and_deliveries_and_either_side_may_be_older(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"

    def follow():
        replica.catch_up(copy, "master", lambda at: replica.page_after(original, at))
        with opened(copy) as store:
            return store.events(), [one.cause for one in store.delivery_problems()]

    assert follow() == ([], [])
    for problem in ("HTTP 500", "HTTP 404", ""):
        with opened(original) as store:
            store.add_events([EVENT])
            store.put_deliveries({"HOOK": Delivery(problem=problem)})
        assert follow() == ([(1, EVENT)], [problem] * bool(problem))
    older = {table: 0 for table in replica.position_of(copy) if table not in LATER_TABLES}
    assert replica.page_after(original, older).rows.keys() == older.keys()
