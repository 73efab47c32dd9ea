"""One ranking has one version of code and data, and a name means the newest."""

import json
import os
import re
import shutil

import pytest

import clustertool
from clustertool.store.cluster_state import StateFolder
from tests.support.helpers import log_of, said, wait_until, wait_until_started

SCORE = {"name": "score", "goal": "maximize"}
READS_DATA = """
import os, sys, time
print("started", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
print("score=" + open("data/value").read())
"""


def notebook(source, output=""):
    cell = {"cell_type": "code", "source": [source], "metadata": {}, "outputs": [output]}
    return {"cells": [{"cell_type": "markdown", "source": [output]}, cell]}


def reading_sweep(project, count=2):
    project.write("train.py", READS_DATA)
    command = f"python3 train.py '{project.gate}' {{{{n}}}}"
    return {"name": "b", "command": command, "parameters": {"n": [*range(count)]}, "metric": SCORE}


def scores(sweep):
    return [result.metrics.get("score") for result in sweep.wait()]


def copies_on(folder):
    return sorted(path.read_text() for path in folder.glob("**/.clustertool/*/data/*/value"))


def test_notes_make_no_new_version_but_prompts_and_the_notebook_that_runs_do(project):
    cluster = project.local(0)
    sweep = {"name": "b", "command": "grep -c . train.ipynb prompts/*"}

    def after_writing(path, content):
        project.write(path, content)
        return cluster.submit(sweep)

    project.write("prompts/a.md", "Be brief.")
    assert after_writing("train.ipynb", notebook("lr = 1")).wait().ok
    for path, content in {
        "NOTES.md": "Try a lower rate.",
        "plots.ipynb": notebook("plot()"),
        "train.ipynb": notebook("lr = 1", "an output"),
    }.items():
        assert after_writing(path, content).name == "b"
    edited = after_writing("train.ipynb", notebook("lr = 2"))
    assert (
        edited.notices[0] == "This is a new sweep, b-2, because since b:\n  train.ipynb was changed"
    )
    assert after_writing("prompts/a.md", "Be thorough.").name == "b-3"


def test_a_name_means_the_newest_version(project):
    cluster = project.local(1, slots=2)
    project.write("train.py", "import sys; print('score=' + sys.argv[1])")
    first = {"name": "b", "command": "python3 train.py {{x}}", "parameters": {"x": [1, 2]}}
    first["metric"] = SCORE
    assert cluster.submit(first).wait().best.params == {"x": 2}
    assert project.fab("results", "--name", "b").stderr == ""
    project.write("train.py", "import sys; print('score=-' + sys.argv[1])")
    assert cluster.submit(first).wait().best.params == {"x": 1}

    names = {name: cluster.sweep(name).name for name in ("b", "b@1", "b@2", "b-2")}
    assert names == {"b": "b-2", "b@1": "b", "b@2": "b-2", "b-2": "b-2"}
    shown = project.fab("results", "--name", "b", "--json")
    assert json.loads(shown.stdout)[0]["params"] == {"x": 1}
    assert shown.stderr == "b is b-2, its newest version. Before it: b@1.\n"
    for name, best in {"b": 1, "b@1": 2}.items():
        preview = cluster.preview({"command": "echo {{x}}"}, best_of=name)
        assert [trial.params for trial in preview.trials] == [{"x": best}]
        assert any("its newest version" in text for text in preview.notices) == (name == "b")
    assert "It has b@1, b-2." in project.fab("results", "--name", "b@3", expect=2).stderr
    project.fab("fetch", "--name", "b@1", "--best")
    assert [path.name for path in project.results.iterdir()] == ["b"]

    project.write("train.py", "import sys; print('score=' + sys.argv[1])")  # the fix was wrong
    cluster.submit(first)
    assert cluster.sweep("b").name == "b"


def test_cancel_names_an_older_version_that_still_runs(project):
    cluster = project.local(1)
    older = cluster.submit(project.waiting_sweep(2, name="b"))
    project.write("more.py", "")
    newer = cluster.submit(project.waiting_sweep(2, name="b"))
    hint = "b@1 goes on. To stop it: fab cancel --name b@1"
    assert hint in newer.notices
    assert hint in said(project.fab("cancel", "--name", "b"))
    assert (older.status().unfinished, newer.status().unfinished) == (2, 0)
    assert "fab resume --name b@1" in said(project.fab("cancel", "--name", "b@1"))
    assert older.status().unfinished == 0


def test_mixed_code_has_no_winner_until_the_rest_is_rerun_from_the_start(project):
    cluster = project.local(0)
    script = """
        import os, sys
        x, had = int(sys.argv[1]), os.path.exists("model.pt")
        assert {check}  # before the save: a trial that went on from it would be mixed too
        open("model.pt", "w").write("{code}")
        print(f"score={{{score} + 100 * (had and x < 3)}}")
    """
    project.write("train.py", script.format(code="old", check="x < 3", score="10 * x"))
    keys = {"command": "python3 train.py {{x}}", "parameters": {"x": [1, 2, 3]}, "metric": SCORE}
    sweep = cluster.submit(keys | {"name": "b"})
    assert sweep.wait().best.params == {"x": 2}
    project.write("train.py", script.format(code="new", check="True", score="-x"))
    command = "fab resume --name b --rerun-old-code"
    assert said(project.fab("resume", "--new-code")).count(command) == 1
    assert sweep.results().best is None
    with pytest.raises(clustertool.ClusterToolError, match=command):
        sweep.fetch(best=True)
    with pytest.raises(clustertool.ClusterToolError, match=command):
        cluster.preview({"command": "echo {{x}}"}, best_of="b")

    assert "Queued 2 trials" in said(project.fab(*command.split()[1:]))
    results = sweep.results()
    assert [(t.metrics["score"], t.attempts) for t in results] == [(-1, 2), (-2, 2), (-3, 2)]
    assert results.best.params == {"x": 1}
    assert [len(curve.points) for curve in sweep.curves()] == [1] * 3
    (best,) = sweep.fetch(best=True)
    assert (best.folder / "work/model.pt").read_text() == "new"
    kept = [path.read_text() for path in project.state.glob(f"**/{best.trial}*/work/model.pt")]
    assert sorted(kept) == ["new", "old"]
    assert sweep.resume(rerun_old_code=True) == 0


def test_each_version_keeps_its_data_and_unchanged_files_are_stored_once(project):
    value = project.write("sets/value", "1")
    project.write("sets/images", "x" * 1000)
    cluster, sweep = project.local(0, data={"data": "sets"}), reading_sweep(project)
    first = cluster.submit(sweep)
    value.write_text("2")  # at once, perhaps before the upload
    second = cluster.submit(sweep)
    assert "b-2, because since b:\n  `data` for data was changed" in second.notices[0]
    wait_until(lambda: "started" in log_of(first) + log_of(second))
    status = value.stat()
    value.write_text("3")
    os.utime(value, ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` would leave it
    cluster.launch()
    project.gate.touch()
    assert (scores(first), scores(second)) == ([1, 1], [2, 2])
    assert len({path.stat().st_ino for path in project.state.glob("**/data/*/images")}) == 1
    assert scores(cluster.submit(sweep)) == [3, 3]

    shutil.move(shutil.copytree(value.parent, "copy", copy_function=shutil.copy), "new")
    project.write("new/.DS_Store", "")
    shutil.rmtree(value.parent)
    os.rename("new", value.parent)
    assert cluster.submit(sweep).name == "b-3", "the same content is the same version"
    cluster.launch()
    assert copies_on(project.state) == ["3"], "nothing can run on the others any more"


@pytest.mark.parametrize("padding", [0, 2_000_000], ids=["small", "large"])
def test_a_node_that_joins_never_gives_a_sweep_other_data(project, padding):
    value = project.write("sets/value", "1")
    project.write("sets/padding", "x" * padding)
    cluster = project.local(0, data={"data": "sets"}, max_workdir_mb=1)
    sweep = cluster.submit(reading_sweep(project, 3))
    wait_until_started(sweep, 1)
    value.write_text("2")
    assert all(node.ready for node in cluster.launch(workers=1))
    if padding:
        wait_until(lambda: "has changed, and this node has no copy" in str(sweep.status()))
    else:
        wait_until_started(sweep, 2)
    project.gate.touch()
    assert scores(sweep) == [1, 1, 1]


def test_resume_keeps_the_data_and_gains_a_path_that_was_missing(project):
    project.gate.touch()
    project.write("data/.gitkeep", "")
    keys = reading_sweep(project, 1)
    assert not project.local(0).submit(keys).wait().ok
    value = project.write("../sets/value", "broken")
    cluster = project.local(0, data={"data": "../sets"})
    sweep = cluster.sweep("b")
    sweep.resume()
    wait_until(lambda: "score=broken" in log_of(sweep))
    assert sweep.wait().ok

    keys["command"] += "; grep -q '[0-9]' data/value"
    failing = cluster.submit(keys)
    assert not failing.wait().ok
    value.write_text("5")
    failing.resume()
    assert "--new-code" in failing.notices[0]
    assert not failing.wait().ok
    failing.resume(new_code=True)
    assert scores(failing) == [5]
    assert cluster.submit(keys).name == failing.name


def test_data_on_the_nodes_is_not_versioned_but_its_path_is(project):
    project.gate.touch()
    one, two = (project.write(f"../{n}/value", n) for n in "12")
    cluster, keys = project.local(0, data={"data": f"node:{one.parent}"}), reading_sweep(project, 1)
    assert scores(cluster.submit(keys)) == [1]
    one.write_text("7")
    assert cluster.submit(keys).name == "b"
    assert scores(project.local(0, data={"data": f"node:{two.parent}"}).submit(keys)) == [2]


def test_a_sweep_stored_without_versions_of_data_or_with_notes_as_code_goes_on(project):
    value = project.write("sets/value", "1")
    project.write("NOTES.md", "before")
    project.gate.touch()
    cluster, keys = project.local(0, data={"data": "sets"}), reading_sweep(project, 1)
    assert scores(cluster.submit(keys)) == [1]
    cluster.shutdown()
    with cluster._context.store() as store:
        (record,) = store.sweeps()
        record.code = type(record.code)(record.code.snapshot, "as released")
        store.record([record])
    path = StateFolder.of("test").snapshots / f"{record.code.snapshot}.json"
    listing = json.loads(path.read_text())
    path.write_text(json.dumps(listing | {"code": listing["code"] | {"NOTES.md": "its hash"}}))

    project.write("NOTES.md", "after")
    keys["parameters"]["n"] = [0, 1]
    again = cluster.submit(keys)
    assert (again.name, scores(again)) == ("b", [1, 1])
    value.write_text("2")
    newer = cluster.submit(keys)
    assert (newer.name, scores(newer)) == ("b-2", [2, 2])


@pytest.mark.parametrize(("crashing", "is_mixed"), [([2], True), ([1, 2], False)])
def test_training_that_went_on_from_the_old_code_is_mixed_unless_all_did(
    project, crashing, is_mixed
):
    cluster = project.local(0, slots=2)
    script = """
        import os, sys, zipfile
        x, had = int(sys.argv[1]), os.path.exists("checkpoint.pt")
        assert x in {trains}
        with zipfile.ZipFile("checkpoint.pt", "w") as file:
            file.writestr("archive/data.pkl", str(x))
        assert {ends}
        print(f"score={{x + 100 * had}}")
    """
    project.write("train.py", script.format(trains=crashing, ends=False))
    keys = {"command": "python3 train.py {{x}}", "parameters": {"x": [1, 2]}, "metric": SCORE}
    sweep = cluster.submit(keys | {"name": "b", "retries": 0})
    assert not sweep.wait().ok
    project.write("train.py", script.format(trains=[1, 2], ends=True))
    sweep.resume(new_code=True)
    results = sweep.wait()
    assert sorted(t.params["x"] for t in results if t.earlier_code) == crashing
    assert (results.best is None, "+" in results.no_winner) == (is_mixed, is_mixed)
    assert sweep.resume(rerun_old_code=True) == len(crashing)
    assert scores(sweep) == [2, 1]
    assert sweep.results().best.params == {"x": 2}


def test_an_older_version_s_hints_name_that_version(project):
    cluster = project.local(0)
    for text in ("exit 1", "exit 0"):
        cluster.submit({"name": "b", "command": text, "retries": 0}).wait()
    shown = said(project.fab("resume", "--name", "b@1", expect=1))
    assert set(re.findall(r"--name (\S+)", shown)) == {"b@1"}
