"""A program that saves faster than its folder is looked at. No cluster takes part."""

import os
import random
import sys
import threading
from zipfile import ZipFile

import pytest

from agent.checkpoints import write_order
from agent.checkpoints.directory import CheckpointDirectory
from agent.checkpoints.resuming import resume
from agent.checkpoints.watcher import CheckpointWatcher
from agent.checkpoints.write_order import WriteOrder
from tests.support.helpers import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells the order")

LAYOUTS = [
    ["model.pt", "optimizer.pt"],
    ["optimizer.pt", "model.pt"],
    ["G.pth", "D.pth"],
    ["model.pt", "ema.pt", "optimizer.pt"],
]
# Milliseconds before the first file of a save, and before each other. Files may have equal times.
PACES = {"even": (10, 10), "quick save": (20, 0), "quick step": (0, 20)}


class Trial:
    def __init__(self, root, names, pace=PACES["even"]):
        self.root, self.names, self._pace = root, names, pace
        self._written, self._clock_ms = 0, 1_700_000_000_000
        (root / "work").mkdir()
        self.watching = CheckpointWatcher(
            CheckpointDirectory(root), 0, set, pytest.fail, is_first=True
        )
        self.watching.begin()

    def write(self, count):
        for _ in range(count):
            step, place = divmod(self._written, len(self.names))
            file = self.root / "work" / self.names[place]
            with ZipFile(file, "w") as archive:
                archive.writestr("step", str(step + 1))
            self._written += 1
            self._clock_ms += self._pace[bool(place)]
            os.utime(file, ns=(self._clock_ms * 10**6,) * 2)

    def resumed(self):
        """The steps of the files that the next attempt finds."""
        self.watching.close()
        resume(self.root, 2, "", [], [])
        files = [self.root / "work" / name for name in self.names]
        return {int(ZipFile(file).read("step")) if file.exists() else None for file in files}


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize("names", LAYOUTS, ids="+".join)
def test_whichever_writes_the_looks_fall_between_a_resume_gets_one_save(tmp_path, names, pace):
    for seed in range(4):
        chance, root = random.Random(seed), tmp_path / str(seed)
        root.mkdir()
        trial, whole = Trial(root, names, PACES[pace]), {None}
        written = 0
        for _ in range(6):
            count = chance.randint(1, 3 * len(names))
            trial.write(count)
            trial.watching.look()
            written += count
            whole = whole if written % len(names) else {written // len(names)}
        unseen = chance.randrange(3 * len(names))  # before a power cut
        trial.write(unseen)
        (step,) = trial.resumed()
        assert (step or 0) >= (whole.pop() or 0), seed


@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize("names", LAYOUTS, ids="+".join)
def test_a_signal_waits_for_the_last_file_although_no_first_save_was_seen(tmp_path, names, pace):
    trial = Trial(tmp_path, names, PACES[pace])
    trial.write(5 * len(names) + 1)
    trial.watching.look()
    for _ in range(2):
        trial.write(len(names))
        assert trial.watching.is_amid_a_save()
    trial.write(len(names) - 1)
    assert not trial.watching.is_amid_a_save()
    assert trial.resumed() == {8}


def test_all_of_a_save_is_copied_although_the_next_begins_while_the_disk_works(
    tmp_path, monkeypatch
):
    trial = Trial(tmp_path, LAYOUTS[0])
    trial.write(2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: trial.write(2))
        trial.watching.look()
    trial.write(1)
    assert trial.resumed() == {1}


def test_a_search_that_takes_longer_than_a_save_still_finds_one(tmp_path, monkeypatch):
    trial, scan = Trial(tmp_path, LAYOUTS[0]), CheckpointDirectory.scan
    trial.write(2)

    def slow_scan(directory):
        families = scan(directory)
        trial.write(2 * (directory.root == tmp_path))
        return families

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointDirectory, "scan", slow_scan)
        trial.watching.look()
    trial.write(3)
    assert trial.resumed() == {3}


@pytest.mark.parametrize("names", LAYOUTS, ids="+".join)
def test_with_no_copy_left_a_mixture_is_no_checkpoint(tmp_path, names):
    trial = Trial(tmp_path, names)
    trial.write(len(names))
    trial.watching.look()
    for copy in tmp_path.glob("kept/*/work/*"):
        copy.unlink()
    trial.write(len(names) + 1)
    assert trial.resumed() == {None}


def test_the_order_is_known_in_folders_that_the_program_makes(tmp_path):
    (tmp_path / "work").mkdir()
    threads, writes = threading.active_count(), WriteOrder(tmp_path)
    writes.listen(["work"])
    writes.follow()
    (tmp_path / "work/out/a").mkdir(parents=True)
    for name in ("G.pth", "D.pth", "G.pth"):
        (tmp_path / "work/out/a/draft").write_text(name)
        (tmp_path / "work/out/a/draft").rename(tmp_path / "work/out/a" / name)
        first, last = writes.turns()
    assert first["work/out/a/G.pth"] < first["work/out/a/D.pth"]
    assert last["work/out/a/G.pth"] > last["work/out/a/D.pth"]
    writes.close()
    assert writes.turns() == ({}, {})
    wait_until(lambda: threading.active_count() <= threads)


def test_without_a_listener_looks_still_find_the_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(write_order, "MAX_LISTENERS", 0)
    monkeypatch.setattr(write_order, "_idle", [])
    trial = Trial(tmp_path, LAYOUTS[2])
    for _ in range(5):
        trial.write(1)
        trial.watching.look()
    assert trial.resumed() == {2}
