"""What a message says, and which events share one."""

import msgspec
import pytest
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.notify import Notify
from clustertool.model.cluster_events import ClusterEvent, Delivery, EventKind
from clustertool.model.space import Value
from clustertool.model.sweeps import AttemptEnd, StopReason
from clustertool.scheduler import events as e
from clustertool.store.records import Store
from clustertool.supervisor.notify import schedule
from clustertool.supervisor.notify.events import shutdown_events
from clustertool.supervisor.notify.message import compose, read_facts
from tests.support.notify_rig import NotifyRig
from tests.support.scheduler_rig import OK, failure

CONFIG = ClusterConfig("lab", "ssh", "/p", "/p/cluster.yaml")
LOSS = {"name": "loss", "goal": "minimize"}
ALL = tuple(EventKind)


def message_of(rig, config=CONFIG, secrets=None):
    events = rig.events()
    return compose(events, config, read_facts(rig.store, events, config), secrets or {}, rig.now)


def finished(*ends, **keys):
    rig = NotifyRig(a=len(ends))
    rig.submit(len(ends), **keys)
    for loss, end in ends:
        rig.report(loss=loss)
        rig.end(end)
    return rig


def test_done_names_the_winner_and_never_a_crash_with_a_better_value():
    rig = finished((0.5, OK), (0.1, failure("KeyError: 7")), (0.2, OK), metric=LOSS)
    message = message_of(rig)
    assert message.best.trial == rig.store.ranking("s").best.trial == "2"
    assert message.text.splitlines() == [
        "lab: s is done (2 succeeded, 1 failed)",
        "Best: trial 2, loss 0.2: n=2",
        "a: trial 1 failed: exit 1 after 0s (try 1 of 1)",
        "  Traceback",
        "  KeyError: 7",
        "The ranking: fab results --name s",
        "The best trial's files: fab fetch --name s --best",
        "The full log: fab logs --name s --trial 1",
        "To run 1 trial again: fab resume --name s",
    ]
    fields = msgspec.to_builtins(message)
    assert fields.keys() >= {"event", "cluster", "sweep", "counts", "best", "text"}
    assert (fields["event"], fields["events"]) == ("done", ["failed", "done"])


@pytest.mark.parametrize(
    ("end", "keys", "why"),
    [
        (AttemptEnd(exit=0, doubted_crash="eval.py"), {"metric": LOSS}, "which leads, crashed"),
        (OK, {"metric": LOSS | {"name": "f1"}}, "no trial succeeded and reported f1"),
        (OK, {"metric": LOSS | {"name": "f1"}}, "The names seen: `loss`"),
        (OK, {}, "no `metric` to rank by"),
    ],
)
def test_where_results_names_no_winner_the_message_says_why(end, keys, why):
    message = message_of(finished((0.1, end), (0.2, OK), **keys))
    assert message.best is None
    assert why in message.text
    assert "--best" not in message.text


def test_no_winner_is_named_from_logs_that_results_would_read_again_or_after_a_resume():
    rig = finished((0.1, OK), (0.2, failure()), metric=LOSS)
    record = rig.scheduler.sweeps["s"].record
    rig.store.read_again(record, replace(record.plan.metric, pattern="cost (.*)"), {})
    assert "must be read again" in message_of(rig).text
    assert message_of(rig).best is None
    rig.send(e.SweepResumed("s"))
    assert "resumed since" in message_of(rig).text


def test_many_failures_are_one_short_message_with_an_example_of_the_commonest():
    rig = NotifyRig(a=301)
    rig.submit(301, pause_after=0)
    for n in range(300):
        rig.end(
            failure(f"OSError: shard {n} {'x' * 999}" if n % 100 else f"{'abc'[n // 100]}Error")
        )
    message = message_of(rig, replace(CONFIG, file="/p/big lab.yaml"))
    assert message.text.startswith("lab: 300 trials of s failed (now 1 running, 300 failed)\n")
    assert "trial 1 failed (and 296 alike)" in message.text
    assert "… and 2 more, in other ways." in message.text
    assert "fab logs --name s --trial 1 --cluster 'big lab.yaml'\n" in message.text
    assert len(message.text) < 2000


def test_a_job_that_hung_is_told_of_as_stalled():
    message = message_of(finished((1, AttemptEnd(stopped=True, cause=StopReason.STALLED))))
    assert (message.event, message.events) == ("stalled", ["stalled", "failed", "done"])


def test_a_log_line_pings_nobody_links_nowhere_and_keeps_its_secrets():
    marks = ["@everyone", "<!channel>", "<@U1>", "<https://evil|x>", "](https://evil)", "\x1b"]
    hidden = ["s3cr3t-value", "hf_" + "a" * 30]
    tail = f"{' '.join(marks)}[31m\n{' '.join(hidden)} in <module> recall@10"
    text = message_of(finished((1, failure(tail))), secrets={"A": hidden[0]}).text
    assert [one for one in marks + hidden if one in text] == []
    assert "*** *** in <module> recall@10" in text


def test_whoever_waits_for_done_alone_hears_of_a_sweep_in_which_every_trial_failed():
    rig, kinds = finished((1, failure("KeyError: 7")), (2, failure())), (EventKind.DONE,)
    assert message_of(rig).event == "failed"
    config = replace(CONFIG, notify=Notify(events=kinds))
    (batch,) = schedule.unsent(rig.store.events(), Delivery(), kinds, rig.now)
    message = compose(batch.events, config, read_facts(rig.store, batch.events, config), {}, 0)
    assert (message.event, message.best) == ("done", None)
    assert message.text.startswith("lab: s failed (2 failed)\n")
    assert "KeyError: 7" in message.text


def test_a_winner_s_setting_is_whole_though_its_names_sound_secret_but_a_token_is_hidden():
    rig, token = NotifyRig(a=1), "hf_" + "a" * 30
    given = {"sig": 0.1, "n_pass": 3, "sort_key": "len", "eos_token": "end", "hub": token}
    rig.store.add_settings("s", {"0": {name: Value(str(v), v) for name, v in given.items()}})
    rig.submit(1, metric=LOSS)
    rig.report(loss=1)
    rig.end(OK)
    message = message_of(rig)
    assert "sig=0.1 n_pass=3 sort_key=len eos_token=end hub=***\n" in message.text
    assert message.best.params == given | {"hub": "***"}


@pytest.mark.parametrize(
    "tail",
    [
        "cannot log in with Zq8hunterhunter",
        f"{'x' * 230} Zq8hunterhunter",  # where a line is cut
        "-----BEGIN PRIVATE KEY-----\nAAAA\nZq8hunter\nBBBB\n-----END PRIVATE KEY-----",
    ],
)
@pytest.mark.parametrize("has_ended", [True, False])
def test_no_part_of_a_secret_under_a_sweep_s_env_or_of_a_key_is_quoted(tail, has_ended):
    rig = NotifyRig(a=2)
    rig.submit(2 - has_ended, env={"DB_PASS": "Zq8hunterhunter"})
    rig.end(failure(tail))
    assert "***" in (text := message_of(rig).text)
    assert "Zq8" not in text


def test_no_log_is_quoted_while_a_secret_is_unknown_and_so_cannot_be_hidden():
    rig, config = finished((1, failure("bad hunter2"))), replace(CONFIG, secrets=("HUB",))
    assert "hunter2" not in (text := message_of(rig, config).text)
    assert "failed: exit 1" in text
    assert "bad ***" in message_of(rig, config, {"HUB": "hunter2"}).text


def test_an_older_version_is_called_by_the_name_under_which_results_shows_it():
    rig = finished((1, OK))
    newer = replace(rig.scheduler.sweeps["s"].record, name="s-2", submitted=1)
    Store.record(rig.store, [newer])
    assert message_of(rig).text.startswith("lab: s@1 is done")


def test_a_stop_at_the_budget_is_one_message_whichever_of_its_kinds_is_asked_for():
    warning = ClusterEvent(key="w", kind=EventKind.BUDGET, at=0, cause="$8 of $10 is spent")
    stop = shutdown_events("it is spent", 1, is_out_of_budget=True)

    def told(*events):
        message = compose(list(events), CONFIG, None, {}, 1)
        return message.event, message.text.splitlines()[0]

    assert told(warning) == ("budget", "lab: $8 of $10 is spent")
    stopping = "lab: shutting down, because it is spent"
    assert told(warning, *stop) == told(stop[0]) == ("budget", stopping)
    assert told(warning, stop[1]) == ("shutdown", stopping)


def numbered(*events):
    return list(enumerate(events, 1))


def failed(at, sweep="s"):
    return ClusterEvent(key=f"{at}", kind=EventKind.FAILED, at=at, sweep=sweep, trial="t")


def test_a_sweep_that_keeps_failing_is_a_few_messages_and_its_end_is_not_held_back():
    end = ClusterEvent(key="end", kind=EventKind.DONE, at=3600, sweep="s", ends_sweep=True)
    events, delivery, sent = numbered(*map(failed, range(0, 3600, 5)), end), Delivery(), {}
    for now in range(3700):
        batches = schedule.unsent([e for e in events if e[1].at <= now], delivery, ALL, now)
        if batch := schedule.next_batch(batches, delivery, now):
            delivery, sent[now] = schedule.after_success(delivery, batch, now), len(batch.events)
    assert list(sent) == [15, 915, 1815, 2715, 3602]
    assert sum(sent.values()) == len(events)


def test_an_address_gets_neither_what_came_before_it_nor_what_is_old_or_not_asked_for():
    events = numbered(failed(0, "before"), failed(0, "old"), failed(9, "new"))

    def subjects(kinds):
        batches = schedule.unsent(events, Delivery(since=1), kinds, schedule.KEEP_S + 1)
        return [batch.subject for batch in batches]

    assert (subjects(ALL), subjects([EventKind.DONE])) == (["sweep new"], [])


def test_a_message_that_is_always_refused_does_not_block_the_others():
    batches = schedule.unsent(numbered(failed(0, "a"), failed(0, "b")), Delivery(), ALL, 99)
    delivery, tried = Delivery(), []
    for now in range(100, 106):
        tried.append(schedule.next_batch(batches, delivery, now).subject[-1])
        delivery = schedule.after_failure(delivery, "HTTP 400", 2, now)
    assert ("".join(tried), delivery.failing_since) == ("aaaaab", 100)
    assert [schedule.retry_after_s(tries) for tries in (1, 2, 3, 9999)] == [2, 4, 8, 300]
