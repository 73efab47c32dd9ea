"""What counts as news, from a store that the scheduler has written."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from clustertool.api.news import with_cluster_news
from clustertool.config.notify import Notify
from clustertool.model.cluster_events import ClusterEvent, Delivery, EventKind
from clustertool.model.cost import Cost
from clustertool.model.plan import Metric
from clustertool.model.sweeps import AttemptEnd, StopReason, Trial, TrialState
from clustertool.report.news import news_text
from clustertool.results import news as n
from clustertool.results.ranking import Results
from clustertool.results.troubles import MAX_CAUSES, InterruptionKind, failures_of
from clustertool.scheduler import events as e
from clustertool.store.records import opened
from clustertool.supervisor.membership import reclaims_of
from clustertool.supervisor.notify.events import shutdown_events
from clustertool.supervisor.notify.schedule import unsent
from clustertool.supervisor.protocol import Membership
from tests.support.results import result
from tests.support.scheduler_rig import OK, Rig, failure
from tests.support.stores import add_sweep


class Reader:
    def __init__(self):
        self.look = n.Look()

    def looks_at(self, rig):
        store = rig.store
        (sweep,) = store.sweeps()
        seen = self.look.sweeps.get("s", n.SeenSweep())
        facts = store.counts("s"), store.progress_mark("s"), store.troubles("s")
        changes = n.changes_of(sweep, *facts, seen)
        if changes.is_worth_telling or changes.interruptions:
            assert seen.version != changes.seen.version, "`status` would have passed it over"
        self.look = self.look.joined(n.Look(None, {"s": changes.seen}))
        return changes


def causes(changes):
    return [(one.count, one.cause) for one in changes.failures]


def after(*ends):
    rig = Rig(a=1)
    rig.submit(4)
    for end in ends:
        rig.end(end)
    return rig


def test_a_cause_is_told_again_only_when_it_strikes_again_and_at_the_end():
    rig, reader = after(OK, failure("KeyError: 1")), Reader()
    assert causes(reader.looks_at(rig)) == [(1, "KeyError: 1")]
    assert not reader.looks_at(rig).is_worth_telling
    rig.end(failure("OSError: full"))
    assert causes(reader.looks_at(rig)) == [(1, "OSError: full")]
    rig.end(failure("KeyError: 22"))
    last = reader.looks_at(rig)
    assert (last.has_ended, causes(last)) == (True, [(2, "KeyError: 22"), (1, "OSError: full")])
    assert not reader.looks_at(rig).is_worth_telling


def test_a_copy_that_is_behind_neither_hides_news_nor_brings_old_news_back():
    ends = [OK, failure(), OK, OK]
    reader = Reader()
    assert not reader.looks_at(after(*ends[:1])).is_worth_telling
    assert causes(reader.looks_at(after(*ends))) == [(1, "ImportError: x")]
    assert not reader.looks_at(after(*ends[:2])).is_worth_telling
    assert not reader.looks_at(after(*ends)).is_worth_telling


def test_a_pause_is_news_once():
    rig, reader = after(failure(), failure(), failure()), Reader()
    changes = reader.looks_at(rig)
    assert (rig.paused(), changes.has_ended) == (True, False)
    assert causes(changes) == [(3, "ImportError: x")]
    assert not reader.looks_at(rig).is_worth_telling


def test_reclaims_and_lost_nodes_are_told_apart_from_a_cancellation():
    rig, reader = Rig(a=2, b=1, c=1, d=1), Reader()
    rig.submit(5)
    on = {attempt.node: key for key, attempt in rig.alive.items()}
    rig.send(e.NodeAwaited("a", "", confirmed_dead=True, is_reclaimed=True))
    rig.end(AttemptEnd(exit=143, stopped=True, cause=StopReason.PREEMPTED), on["c"])
    rig.send(e.NodeDisconnected("b", "unreachable"))
    rig.wait(101)
    found = n.summed_up([("s", one) for one in reader.looks_at(rig).interruptions])
    assert [(one.kind, one.nodes, one.trials) for one in found] == [
        ("reclaimed", ["a"], 2),
        ("preempted", ["c"], 1),
        ("lost", ["b"], 1),
    ]
    text = news_text(n.News(interruptions=found))
    assert "1 trial was interrupted on b because b stopped answering" in text
    rig.send(e.NodeDisconnected("d", "unreachable"))
    rig.send(e.SweepCancelled("s"))
    assert not reader.looks_at(rig).interruptions


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (AttemptEnd(exit=1, tail="ValueError: x\nwandb: Synced 3 files"), "ValueError: x"),
        (AttemptEnd(exit=1, tail="[rank1]: KeyError: 3\na.ChildFailedError: \n==="), "KeyError: 3"),
        (AttemptEnd(exit=2, tail="\x1b[31mno such file\x1b[0m\n"), "no such file"),
        (AttemptEnd(exit=137, tail="epoch 3"), "the reason"),
        (AttemptEnd(exit=1), "the reason"),
        (None, "the reason"),
    ],
)
def test_the_cause_is_the_line_that_says_it(end, cause):
    (found,) = failures_of([(Trial("s", "1", 0, TrialState.FAILED, reason="the reason"), end)])
    assert found.cause == cause


def test_rare_causes_are_counted_together():
    trial = Trial("s", "1", 0, TrialState.FAILED)
    found = failures_of((trial, failure("x" * size)) for size in range(1, 51))
    assert (len(found), sum(one.count for one in found)) == (MAX_CAUSES + 1, 50)


def test_the_winner_is_the_rankings_or_there_is_none():
    metric = Metric("loss")
    trials = [
        result(f"{lr}{seed}", params={"lr": lr, "seed": seed}, loss=loss)
        for lr, seed, loss in [(1, 1, 0.0), (1, 2, 9.0), (2, 1, 2.0), (2, 2, 1.0)]
    ]
    best, _ = n.winner_of(Results("s", metric, trials, "seed"))
    assert (best.trial, best.varied, best.mean, best.repeats) == ("22", {"lr": "2"}, 1.5, 2)
    mixed = Results("s", metric, [replace(one, code=one.trial) for one in trials])
    assert n.winner_of(mixed) == (None, mixed.no_winner)


def test_a_shutdown_is_told_once_whether_the_store_or_only_the_cloud_knows_of_it():
    cost = Cost(stopped="it was idle", stopped_at=5000.0)
    recorded = ClusterEvent(key="k", kind=EventKind.SHUTDOWN, at=4900, cause="it was idle")
    assert n.with_own_shutdown([recorded], cost) == [recorded]
    events = n.with_own_shutdown([replace(recorded, at=1, cause="of yesterday")], cost)
    text = news_text(n.News(events=events, spent_usd=3, on_demand_usd=12))
    assert all(words in text for words in ("because it was idle.", "$3.00", "$12.00"))


def test_a_pause_is_still_told_after_the_shutdown_that_it_led_to():
    def event(kind, cause, **fields):
        return ClusterEvent(key=kind, kind=EventKind(kind), at=1, cause=cause, **fields)

    events = n.announced(
        [
            event("failed", "exit 1", sweep="s", trial="t"),
            event("paused", "all failed\nthe log", sweep="s", trial="t"),
            *shutdown_events("its budget was spent", 2, is_out_of_budget=True),
        ]
    )
    assert [(one.kind, one.cause) for one in events] == [
        ("paused", "all failed"),
        ("shutdown", "its budget was spent"),
    ]
    stopped = n.SweepNews(name="s", address="s", counts={TrialState.CANCELLED: 1}, ended=True)
    for sweep in (stopped, replace(stopped, ended=False, paused="all failed")):
        text = news_text(n.News(events=events, sweeps=[sweep]))
        assert (text.count("all failed"), text.count("fab resume --name s")) == (1, 1)


def test_thirty_sweeps_with_many_causes_fit_a_screen_or_two_and_the_paused_one_leads():
    failures = [n.FailureNews(TrialState.FAILED, f"Error \x1b{k}", 9, "t") for k in range(20)]
    sweeps = [
        n.SweepNews(name=f"s{k}", address=f"s{k}", counts={}, ended=True, failures=failures)
        for k in range(30)
    ]
    sweeps[3] = replace(sweeps[3], ended=False, paused="all failed")
    text = news_text(n.News(sweeps=sweeps))
    assert len(text.splitlines()) < 50
    assert text.splitlines()[1].startswith("  s3 is paused")
    assert all(sweep.name in text for sweep in sweeps)
    assert "\x1b" not in text


def test_the_latest_sweep_is_told_in_full_however_many_older_ones_had_failures():
    failed = n.FailureNews(TrialState.FAILED, "KeyError", 1, "t")
    sweeps = [
        n.SweepNews(name=f"s{at}", address=f"s{at}", counts={}, ended=True, failures=failures)
        for at, failures in enumerate([[failed]] * 20 + [[]])
    ]
    assert news_text(n.News(sweeps=sweeps)).splitlines()[1].startswith("  s20 finished")


def test_the_reclaim_of_an_idle_worker_is_news_once_and_is_not_sent(tmp_path):
    nodes = [
        SimpleNamespace(name=f"worker-{rank}", rank=rank, instance=SimpleNamespace(id=f"i-{rank}"))
        for rank in range(4)
    ]
    membership = Membership([], [], {}, frozenset(), frozenset({"i-0", "i-2", "i-3"}))
    context = SimpleNamespace(store=lambda: opened(path))
    with opened(add_sweep(path := tmp_path / "store.sqlite", "s", 0)) as store:
        for now in (1, 2):
            store.add_events(reclaims_of(membership, nodes, now))
        assert not unsent(store.events(), Delivery(), Notify().events, 3)

    def told(news, look=None):
        return with_cluster_news(context, news, None, look or n.Look(), None)

    first = told(n.News())
    assert news_text(first).endswith(":\n  Reclaimed worker-[2-3].")
    assert not told(n.News(), first.look)
    busy = n.InterruptionNews(InterruptionKind.RECLAIMED, ["worker-2"], 1, "")
    text = news_text(told(n.News(interruptions=[busy])))
    assert text.endswith(":\n  Reclaimed worker-[2-3]: 1 trial was interrupted.")
