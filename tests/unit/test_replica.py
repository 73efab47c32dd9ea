"""A copy of the store, kept up to date by asking only for what has changed."""

import contextlib
import random
from pathlib import Path

import msgspec
import pytest

from clustertool.scheduler import events as e
from clustertool.store import replica
from clustertool.store.records import opened
from tests.support.scheduler_rig import OK, Rig, failure


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path / "original", a=2)
    with contextlib.closing(rig.store):
        yield rig


def catch_up(rig, copy, source="master"):
    """Returns how many rows travelled."""
    rig.store.commit()
    pages = []

    def next_page(position):
        sent = msgspec.json.encode(replica.page_after(copy.with_name("original"), position))
        pages.append(msgspec.json.decode(sent, type=replica.Page))
        return pages[-1]

    replica.catch_up(copy, source, next_page)
    return sum(len(rows) for page in pages for rows in page.rows.values())


def contents(store):
    attempts = store.attempts("s")
    points = [store.points(attempt.key) for attempt in attempts]
    return store.sweeps(), store.results("s"), attempts, points, store.notes("s", 0)


def submit(rig, count):
    rig.store.add_settings("s", {str(n): {} for n in range(count)})
    rig.submit(count, retries=1)


@pytest.mark.parametrize("seed", range(5))
def test_the_copy_equals_the_original_whenever_it_has_caught_up(rig, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(replica, "PAGE_ROWS", 4)
    chance, copy = random.Random(seed), tmp_path / "copy"
    submit(rig, 12)
    for offset in range(1, 60):
        if rig.alive and chance.random() < 0.5:
            rig.store.add_points(
                chance.choice(list(rig.alive)), [(offset, {"values": {"x": offset}})], offset
            )
        elif rig.alive:
            rig.end(chance.choice([OK, failure(), failure("other")]))
        else:
            rig.send(e.SweepResumed("s"))
        if chance.random() < 0.5:
            catch_up(rig, copy)
            with opened(copy) as store:
                assert contents(store) == contents(rig.store)


def test_only_what_has_changed_travels(rig, tmp_path):
    submit(rig, 1000)
    assert catch_up(rig, tmp_path / "copy") > 2000
    assert catch_up(rig, tmp_path / "copy") == 0
    rig.end(OK)
    assert 0 < catch_up(rig, tmp_path / "copy") < 10


@pytest.mark.parametrize("source", ["master", "a new master"])
def test_the_copy_remembers_where_it_saved_a_log(rig, tmp_path, source):
    copy = tmp_path / "copy"
    submit(rig, 1)
    catch_up(rig, copy)
    with opened(copy) as store:
        store.mark_saved("s.0.1", Path(__file__))
    rig.end(OK)
    catch_up(rig, copy, source)
    with opened(copy) as store:
        assert (store.saved_log("s.0.1"), store.unfinished()) == (Path(__file__), {})


def test_a_copy_that_breaks_off_stays_as_it_was(rig, tmp_path):
    copy = tmp_path / "copy"
    submit(rig, 3)
    catch_up(rig, copy)

    def broken(position):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        replica.catch_up(copy, "a new master", broken)
    with opened(copy) as store:
        assert contents(store) == contents(rig.store)
