"""A trial's own files, in its folder and behind links that lead out of the workdir."""

import os

import pytest

from tests.support.helpers import log_of
from tests.support.outside_links import check_training, walked, write_training


def test_a_link_that_only_looks_ignored_is_shown_where_the_node_has_its_folder(project):
    base = project.write("../scratch/runs/base.txt", "base")
    project.write("../scratch/sets/a", "")
    project.write(".gitignore", "runs/\ndata/\nprivate\n")
    (project.folder / "private").symlink_to(base.parent)
    (project.folder / "data").symlink_to(base.parent.parent / "sets")
    file = write_training(project, base.parent)
    file["command"] += " && [ ! -L data ] && [ ! -L private ]"
    cluster = project.local(0, setup=[f"rm -r '{base.parent.parent}/sets'"])
    check_training(cluster.submit(file))
    assert os.listdir(base.parent) == ["base.txt"]


SAVES_IN_DATA = """
import os, sys
assert os.path.exists("data/tokens.txt")
best = os.path.join(*sys.argv[2:])
assert not os.path.exists(best), "another trial's"
os.makedirs(os.path.dirname(best), exist_ok=True)
open(best, "w").write(sys.argv[1])
print("score:", open(best).read())
"""


@pytest.mark.parametrize("path", ["data/models/best.pt", "data models best.pt"])
@pytest.mark.parametrize("kind", ["", "node:"])
def test_trials_that_save_in_data_never_share_a_save(project, path, kind):
    sets = project.write("../sets/tokens.txt", "").parent.resolve()
    project.write("train.py", SAVES_IN_DATA)
    file = {"command": "python3 train.py {{n}} " + path, "parameters": {"n": [1, 2]}}
    sweep = project.local(0, data={"data": f"{kind}{sets}"}, slots=1).submit(file)
    if " " in path:  # nothing tells beforehand
        assert [result.state for result in sweep.wait()].count("failed") >= 1
        sweep.resume()
    assert sweep.wait().ok, log_of(sweep)
    for result in sweep.results():
        (fetched,) = sweep.fetch(trial=result.trial)
        assert walked(fetched.folder / "work/data") == {"models/best.pt": str(result.params["n"])}


@pytest.mark.parametrize("kind", ["", "node:"])
def test_data_that_is_only_read_is_a_link_that_may_hold_a_cache(project, kind):
    sets = project.write("../sets/model.pt", "pretrained").parent.resolve()
    command = "test -L data && touch data/cache-{{n}}"
    cluster = project.local(0, data={"data": f"{kind}{sets}"})
    assert cluster.submit({"command": command, "parameters": {"n": [1, 2]}}).wait().ok


def test_a_trials_own_saves_are_not_shared_for_lying_within_a_data_folder(project):
    disk = project.write("../disk/runs/readme", "").parent.parent.resolve()
    cluster = project.local(0, data={"data": f"node:{disk}"}, shared={"path": f"{disk}/runs"})
    assert cluster.submit({"command": "test -L data && touch best.pt ../../last.pt"}).wait().ok


def test_a_file_of_metrics_behind_a_link_is_read_but_not_an_earlier_runs(project):
    old = project.write("../scratch/runs/old/metrics.csv", "step,score\n1,9\n")
    (project.folder / "runs").symlink_to(old.parent.parent)
    command = "mkdir runs/new; printf 'step,score\\n1,%s\\n' {{n}} > runs/new/metrics.csv"
    metric = {"name": "score", "goal": "maximize"}
    file = {"command": command, "parameters": {"n": [1, 2]}, "metric": metric}
    assert [result.metrics["score"] for result in project.local(0).submit(file).wait()] == [2, 1]
