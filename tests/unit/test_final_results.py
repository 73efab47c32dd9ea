"""The ranking that a master leaves behind, and reading it over a replica."""

import base64
import math
import zlib
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from clustertool.api.lookup import find_trial
from clustertool.errors import ClusterToolError
from clustertool.model.plan import Metric
from clustertool.model.space import Value
from clustertool.model.sweeps import SweepStage, Trial, TrialState
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.final_results import packing, parameters
from clustertool.providers.cloud.final_results.local_copy import LocalCopy
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.results.export import results_csv, results_json
from clustertool.results.news import winner_of
from clustertool.results.winners import winners_of
from clustertool.store.cluster_state import StateFolder
from clustertool.store.final import opened_final
from clustertool.store.records import opened
from clustertool.store.result_tables import write_tables
from tests.support.clouds.toy.provider import Secrets
from tests.support.stores import add_sweep

SECRET = "hunter2-hunter2"


@pytest.fixture
def master(tmp_path):
    return tmp_path / "master.sqlite"


@pytest.fixture
def replica(tmp_path):
    return tmp_path / "replica.sqlite"


def left_by(master, place=None):
    place = place or Secrets({})
    parameters.save(master, place, 1, [SECRET], 45)
    return place


def over(replica, place):
    final = packing.unpack(parameters.load(place, 1))
    with opened_final(replica) as store:
        behind = store.sweeps_behind(final)
    return opened_final(replica, final, behind)


def ranking_in(path, name="s"):
    with opened(path) as store:
        return store.ranking(name)


def test_a_machine_with_no_store_reads_what_the_master_would_have_said(master, replica):
    add_sweep(master, "s", 30, repeat_over="seed")
    with opened(master) as store:
        key = store.attempts("s")[0].key
        store.add_points(key, [(2, {"values": {"loss": math.nan}})], 2)
        troubles = store.troubles("s")
    with over(replica, left_by(master)) as store:
        assert results_json(store.ranking("s")) == results_json(ranking_in(master))
        assert math.isnan(store.results("s", key.split(".")[1])[0].metrics["loss"])
        assert (store.troubles("s"), store.ranking("s").omitted) == (troubles, 0)
        assert len(store.results("s", eventful=True)) == store.counts("s")[TrialState.FAILED] == 3


def test_only_a_sweep_that_the_replica_lacks_something_of_is_laid_over_it(master, replica):
    for path, unfinished in ((master, 0), (replica, 4)):
        add_sweep(path, "old", 5)
        add_sweep(path, "s", 5, unfinished=unfinished)
    with over(replica, left_by(master)) as store:
        old, new = store.sweeps()
        assert (store.unfinished(), new.plan.command.text) == ({}, "x")
        store.read_again(old, Metric("loss", "maximize"), {})
        assert store.ranking("old").best.trial == ranking_in(master, "old")[-1].trial
        with pytest.raises(ClusterToolError, match="--collect"):
            store.read_again(new, Metric("acc"), {})


def test_a_replica_that_has_every_trial_is_not_cut_for_its_hooks(master, replica, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PARTS", 1)
    for path, stage in ((master, SweepStage.OVER), (replica, SweepStage.HOOKS)):
        with opened(add_sweep(path, "s", 299)) as store:
            (sweep,) = store.sweeps()
            store.record([replace(sweep, ending=replace(sweep.ending, stage=stage))])
    with over(replica, left_by(master)) as store:
        (sweep,) = store.sweeps()
        assert (len(store.ranking("s")), sweep.ending.stage) == (299, SweepStage.OVER)
        store.read_again(sweep, Metric("loss", "maximize"), {})
    with opened(replica) as store:
        assert store.sweeps()[0].ending.stage is SweepStage.HOOKS


def test_trials_that_were_slow_to_stop_count_as_cancelled(master, replica):
    with over(replica, left_by(add_sweep(master, "s", 5, unfinished=2))) as store:
        assert store.counts("s") == {TrialState.SUCCEEDED: 3, TrialState.CANCELLED: 2}
    with opened(master) as store:
        assert store.unfinished() == {"s": 2}


@pytest.mark.parametrize("keys", [{}, {"repeat_over": "seed"}])
def test_a_ranking_that_is_too_long_keeps_its_head_and_says_so(master, replica, keys, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PARTS", 3)
    whole = ranking_in(add_sweep(add_sweep(master, "small", 4), "s", 600, **keys))
    with over(replica, left_by(master)) as store:
        head = store.ranking("s")
        assert packing.FEW_TRIALS + 3 < len(head) == 600 - head.omitted < 600
        assert [head.standing(one) for one in head] == list(map(whole.standing, head))
        assert [one.trial for one in head] == [one.trial for one in whole[: len(head)]]
        assert (winner_of(head), head.ok) == (winner_of(whole), False)
        assert f"best {len(head)} of 600" in head.notes()[-1]
        assert (store.troubles("s").failures[0].count, store.ranking("small").omitted) == (60, 0)


def test_the_head_names_no_winner_if_the_whole_has_none(master, replica, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PARTS", 1)
    with opened(add_sweep(master, "s", 399)) as store:
        last = max(store.attempts("s"), key=lambda attempt: attempt.started)
        store.record([replace(last, code=replace(last.code, version="other"))])
    with over(replica, left_by(master)) as store:
        head = store.ranking("s")
        assert last.trial not in store.trial_ids("s")
        assert (head.best, "different versions" in head.no_winner) == (None, True)


def test_what_needs_every_trial_refuses_the_head(master, replica, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PARTS", 1)
    whole, place = ranking_in(add_sweep(master, "s", 299)), left_by(master)
    with over(replica, place) as store:
        head = store.ranking("s")
    context = SimpleNamespace(store=lambda: over(replica, place))
    for ask in (
        lambda: head.best_per("lr"),
        lambda: head.no_winner_per("lr"),
        lambda: winners_of(head, (), None),
        lambda: results_json(head),
        lambda: results_csv(head),
        head.records,
        lambda: find_trial(context, "s", whole[-1].trial),
    ):
        with pytest.raises(ClusterToolError, match=r"of 299 trials.*--collect"):
            ask()
    assert results_json(head.only(head.best.trial)) == results_json(whole.only(head.best.trial))
    for ranking, stem in ((head, "partial-results"), (whole, "results")):
        write_tables(ranking, tmp_path / "saved")
        assert {path.stem for path in (tmp_path / "saved").iterdir()} == {stem}


def test_the_head_is_not_ranked_by_another_series_than_the_whole(master, replica, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PARTS", 1)
    with opened(add_sweep(master, "s", 299)) as store:
        last = max(store.attempts("s"), key=lambda attempt: attempt.started)
        store.add_points(last.key, [(2, {"values": {"loss::val": math.nan}})], 2)
    whole = ranking_in(master)
    with over(replica, left_by(master)) as store:
        head = store.ranking("s")
    assert (head.best, whole.best, bool(head.omitted)) == (None, None, True)
    assert [head.standing(one) for one in head] == [whole.standing(t) for t in whole[: len(head)]]


def test_the_head_of_an_older_version_names_that_version(master, replica, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PARTS", 2)
    with opened(add_sweep(add_sweep(master, "s", 399), "s-2", 1)) as store:
        last = max(store.attempts("s"), key=lambda attempt: attempt.started)
        other_code = replace(last, code=replace(last.code, version="other"))
        store.record([other_code, replace(store.sweeps()[1], family="s")])
    with over(replica, left_by(master)) as store:
        assert "--name s@1 " in store.ranking("s").no_winner


def test_settings_that_hold_secrets_are_hidden_and_stay_apart(master, replica):
    with opened(add_sweep(master, "s", 0, repeat_over="seed")) as store:
        for number, team in enumerate([SECRET, "another-one"]):
            store.add_settings("s", {f"t{number}": {"team": Value(team, {"name": team})}})
            store.record([Trial("s", f"t{number}", number, TrialState.CANCELLED)])
    place = Secrets({})
    parameters.save(master, place, 1, [SECRET, "another-one"], 45)
    with over(replica, place) as store:
        assert len(store.ranking("s").groups) == 2
        assert SECRET not in results_json(store.ranking("s"))


@pytest.mark.parametrize("limit_s", [10, 45])
def test_as_much_is_written_as_the_time_allows_at_three_writes_a_second(
    master, replica, limit_s, monkeypatch
):
    place = Secrets({})
    clock = SimpleNamespace(monotonic=lambda: len(place.texts("")) / 3)
    monkeypatch.setattr(parameters, "time", clock)
    monkeypatch.setattr(packing, "PART_CHARACTERS", 400)
    parameters.save(add_sweep(master, "s", 1000), place, 1, [], limit_s)
    assert limit_s / 2 < clock.monotonic() < limit_s - 1
    with over(replica, place) as store:
        assert len(store.ranking("s")) > 4 * packing.FEW_TRIALS


def test_a_log_that_is_yet_to_be_read_leaves_the_winner_open(master, replica):
    with opened(add_sweep(master, "s", 3)) as store:
        (sweep,), key = store.sweeps(), store.attempts("s")[0].key
        rows = '[{"replaces": ["line"]}, {"values": {"loss": 1}}]'
        store.read_again(sweep, Metric("loss", pattern="(x)"), {key: rows})
    with over(replica, left_by(master)) as store:
        assert (store.ranking("s").best, "--collect" in store.ranking("s").no_winner) == (
            None,
            True,
        )


def test_a_short_ranking_stands_if_the_long_one_is_cut_off(master, replica):
    class Failing(Secrets):
        throttled = False

        def _create(self, name, value):
            if not self.throttled:
                self.throttled = True
                raise CloudError("slow down", Failure.THROTTLED)
            if name.endswith("/3"):
                raise CloudError("no", Failure.DENIED)
            return super()._create(name, value)

    place = Failing({})
    with pytest.raises(CloudError):
        left_by(add_sweep(master, "s", 600), place)
    with over(replica, place) as store:
        head = store.ranking("s").partial()
        assert head.records() == ranking_in(master).records()[: packing.FEW_TRIALS]


def test_they_hold_no_secret_and_fit_the_free_size(master):
    add_sweep(
        master,
        "s",
        400,
        command="x --token typed-in-the-command",
        env={"API": "set-under-env"},
        tail=f"ValueError: {SECRET} at https://me:in-the-log@host",
    )
    with opened(master) as store:
        store.add_settings("s", {"odd": {"state": Value(SECRET, SECRET)}})
        store.record([replace(store.changed_trials("s", (0, 0))[1][0][0], id="odd")])
    place = left_by(master)
    assert max(map(len, place.texts("").values())) == 4096
    text = zlib.decompress(base64.b64decode(parameters.load(place, 1))).decode()
    assert "ValueError: ***" in text
    for secret in (SECRET, "typed-in-the-command", "set-under-env", "in-the-log"):
        assert secret not in text


def test_those_of_another_master_or_with_a_part_missing_are_not_read(master):
    place = left_by(add_sweep(master, "s", 200))
    assert parameters.load(place, 2) is None
    place.delete_texts("results/1")
    assert packing.unpack(parameters.load(place, 1)) is None


def test_the_copy_here_is_final_only_until_another_master_has_run(master, tmp_path):
    account = SimpleNamespace(
        secret_store=left_by(add_sweep(master, "s", 5)),
        identity=SimpleNamespace(id="1"),
        update_cache=lambda **_: None,
    )
    account.cache = account
    stopped = Ledger(at=9, started=0, heard_at=9, generation=1, stopped="it was idle")

    def is_current_after(ledger, has_master=False):
        LocalCopy(account, StateFolder(tmp_path)).follow(ledger, has_master)
        return LocalCopy(account, StateFolder(tmp_path)).is_current

    assert not is_current_after(stopped, has_master=True)
    assert is_current_after(stopped)
    assert is_current_after(replace(stopped, is_visit=True, at=99), has_master=True)
    assert not is_current_after(stopped, has_master=True)
    lost = replace(stopped, generation=2, heard_at=99, stopped="")
    for later in (None, lost, replace(lost, stopped="it was idle, and left no results")):
        assert is_current_after(stopped)
        assert not is_current_after(later)
    LocalCopy(account, StateFolder(tmp_path)).discard()
    assert not is_current_after(stopped)
