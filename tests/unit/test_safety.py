"""What other accounts can see, where secrets go, and what commands at the same time do."""

import contextlib
import multiprocessing
import sqlite3

import pytest

from agent.files import TAIL_BYTES, tail_of
from clustertool import ClusterToolError
from clustertool.model.sweeps import Pulse
from clustertool.scheduler import events as e
from clustertool.store import replica
from clustertool.store.records import Store, opened
from clustertool.util.masking import masked
from tests.support.scheduler_rig import Gangs, Rig


@pytest.mark.parametrize("rest", ["\nlast " + "x" * 3000, " last " + "x " * 1500])
def test_the_end_of_a_log_never_starts_within_a_secret(tmp_path, rest):
    secret = "hf_0123456789abcdef"
    (tmp_path / "log").write_text(f"token {secret}{rest.ljust(TAIL_BYTES - 10, 'y')}")
    assert masked(tail_of(tmp_path / "log"), [secret]).startswith("last ")


@pytest.mark.parametrize("news", [Pulse(invitation={"door": 1}), Pulse(ranks=(1, 1))])
def test_an_invitation_is_not_stored_and_a_new_supervisor_waits_to_hear_the_lead(news):
    rig = Gangs(a=1, b=1)
    rig.submit(1, nodes=2)
    (stored,) = rig.store.running()
    assert rig.running()[0].pulse.invitation
    assert not stored.pulse.invitation
    rig.started.remove((stored.key, "b"))
    rig.restart()
    assert (stored.key, "b") not in rig.started, "with no invitation, it would give up"
    rig.send(e.AttemptPulsed(stored.key, news, "a"))
    assert (stored.key, "b") in rig.started


def test_a_masters_store_names_no_file_on_this_machine(tmp_path):
    def catch_up():
        rig.store.commit()
        replica.catch_up(copy, "master", lambda at: replica.page_after(tmp_path / "original", at))

    rig, copy = Rig(tmp_path / "original", a=1), tmp_path / "copy"
    rig.submit(1)
    rig.store.mark_saved("s.0.1", tmp_path / "original")
    catch_up()
    rig.submit(1, "../elsewhere")
    with pytest.raises(ClusterToolError, match="a path where a name belongs"):
        catch_up()
    with opened(copy) as store, contextlib.closing(rig.store):
        assert ([sweep.name for sweep in store.sweeps()], store.saved_log("s.0.1")) == (["s"], None)


def _create_stores(folder, barrier):
    for n in range(40):
        barrier.wait(60)
        try:
            Store(folder / f"{n}.sqlite").close()
        except sqlite3.Error:
            barrier.abort()
            raise


def test_several_processes_can_be_first_to_use_a_store(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    users = [context.Process(target=_create_stores, args=(tmp_path, barrier)) for _ in range(3)]
    for user in users:
        user.start()
    for user in users:
        user.join()
    assert [user.exitcode for user in users] == [0] * 3
