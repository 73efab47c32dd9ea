"""A running program whose state lies in two files is stopped between them."""

import re

import pytest

from tests.support.checkpoint_split_state import SPLITTER, sweep_of
from tests.support.helpers import log_of


@pytest.mark.parametrize("names", ["a/model.pt a/optimizer.pt", "a/model_{}.pt b/optimizer_{}.pt"])
def test_a_time_slice_ends_between_saves(project, names):
    keys = {"time_slice": 1, "max_slices": 20, "keep_checkpoints": 1}
    sweep = project.local(workers=0).submit(sweep_of(project, f"{names} 8 .", **keys))
    (result,) = sweep.wait()
    assert (result.state, result.attempts > 1) == ("succeeded", True), log_of(sweep)
    assert {attempt.outcome for attempt in result.history[:-1]} == {"its time slice ended"}
    assert [row["step"] for row in sweep.history() if "loss" in row] == [*range(1, 9)]


RANKS = """
import multiprocessing, os, pickle, time, zipfile
def save(name):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"optimizer": {}}, 2))
def rank(number):
    save(f"ckpt_{number}.pt")
    while not os.path.exists("ckpt_101.pt") or os.path.exists("ckpt_100.pt"):
        time.sleep(0.05)
ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(n,)) for n in range(3)]
for one in ranks:
    one.start()
while not all(os.path.exists(f"ckpt_{n}.pt") for n in range(3)):
    time.sleep(0.05)
save("ckpt_100.pt"), save("ckpt_101.pt")  # the first goes once the folder has been pruned
for one in ranks:
    one.join()
print(sorted(name for name in os.listdir() if name.endswith(".pt")))
"""


def test_keep_checkpoints_spares_the_file_of_each_rank(project):
    project.write("ranks.py", RANKS)
    sweep = project.local(workers=0).submit({"command": "python3 ranks.py", "keep_checkpoints": 1})
    assert sweep.wait(120).ok
    assert "['ckpt_0.pt', 'ckpt_1.pt', 'ckpt_101.pt', 'ckpt_2.pt']" in log_of(sweep)


@pytest.mark.parametrize("names", ["a/model.pt a/optimizer.pt", "a/G.pth a/D.pth"])
def test_a_time_slice_ends_between_saves_that_come_faster_than_looks(project, names):
    file = sweep_of(project, f"{names} 250 .", time_slice=1, max_slices=100)
    project.write("splitter.py", re.sub(r"sleep\(0\.\d\)", "sleep(0.01)", SPLITTER))
    sweep = project.local(workers=0).submit(file)
    (result,) = sweep.wait()
    assert result.state == "succeeded", log_of(sweep)
    assert {attempt.outcome for attempt in result.history[:-1]} == {"its time slice ended"}
