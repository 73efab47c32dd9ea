"""What one cluster brought to this machine is never replaced by another's."""

import json
import shutil

import pytest

from tests.support.helpers import said

SWEEP = """
name: s
command: echo $WHO > model.pt; echo "$WHO score={{n}}"
parameters: {n: [1]}
metric: {name: score, goal: maximize}
"""


def trained(project, name):
    cluster = project.local(0, f"{name}.yaml", name=name, env={"WHO": name})
    sweep = cluster.submit(project.write("s.yaml", SWEEP))
    assert sweep.wait().ok
    return cluster, sweep


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def unmark(folder):
    """As the first release left it."""
    marks = list(folder.rglob(".clustertool-source"))
    assert marks
    for mark in marks:
        mark.unlink()


def model(fetched):
    return (fetched.folder / "work/model.pt").read_text().strip()


@pytest.mark.parametrize("is_marked", [True, False])
def test_two_clusters_in_one_folder_keep_their_own_results(project, is_marked):
    real, sweep = trained(project, "real")
    (first,) = sweep.fetch()
    sweep.report()
    assert real.shutdown(delete_storage=True).ok
    assert first.folder.absolute() == project.results / "s" / first.trial
    if not is_marked:
        unmark(project.results)
    before = contents(project.results / "s")

    smoke, other = trained(project, "smoke")
    told = said(project.fab("fetch", "--cluster", "smoke.yaml"))
    (second,) = other.fetch()
    (apart,) = other.fetch(output=project.results / "s")
    page, (saved,) = other.report(), smoke.shutdown().saved
    assert {path: path.read_bytes() for path in before} == before
    assert (second.trial, model(second), model(apart)) == (first.trial, "smoke", "smoke")
    assert page.parent == saved == second.folder.parent == other.folder()
    assert saved.name.startswith("s@smoke-")
    assert "another cluster's" in told
    assert json.loads((saved / "results.json").read_text())[0]["state"] == "succeeded"
    assert b"real score" in b"".join(chunk.data for chunk in sweep.logs())
    assert sweep.report().absolute() == project.results / "s/report.html"


def test_a_later_cluster_of_the_same_name_is_another(project):
    cluster, sweep = trained(project, "real")
    cluster.run("echo first > note")
    (first,), (own,), (got,) = sweep.fetch(), sweep.fetch(output="runs"), cluster.get("note")
    assert cluster.shutdown(delete_storage=True).ok
    cluster.close()
    shutil.rmtree(project.state / "clusters/real")
    before = contents(project.results) | contents(project.folder / "runs")

    cluster, sweep = trained(project, "real")
    cluster.run("echo second > note")
    (second,), (other,), (again,) = sweep.fetch(), sweep.fetch(output="runs"), cluster.get("note")
    assert {path: path.read_bytes() for path in before} == before
    assert len({first.folder, second.folder, own.folder, other.folder}) == 4
    assert [one.value[0].read_text() for one in (got, again)] == ["first\n", "second\n"]
    assert sweep.fetch(output="runs")[0].folder == other.folder
    assert cluster.submit("s.yaml").name == "s"  # what was fetched into the workdir is no code


def test_one_cluster_keeps_its_paths_also_in_folders_of_the_first_release(project):
    cluster, sweep = trained(project, "real")
    cluster.run("echo first > note")
    (first,), (got,) = sweep.fetch(), cluster.get("note")
    unmark(project.results)
    cluster.run("echo second > note")
    assert sweep.fetch() == [first]
    assert not list(first.folder.glob("before-*"))
    for _ in range(2):
        assert cluster.get("note") == [got]
    # Nothing tells which cluster that file came from.
    notes = {path.name: path.read_text() for path in got.value[0].parent.glob("note*")}
    assert notes == {"note": "second\n", "note.earlier": "first\n"}
    assert [path.name for path in cluster.shutdown().saved] == ["s"]


def test_a_trial_that_starts_over_leaves_what_was_fetched_of_its_last_run(project):
    cluster = project.local(0)
    project.write("t.sh", "echo old > model.txt; echo old > extra.txt; echo old run; exit 1")
    sweep = cluster.submit({"command": "bash t.sh"})
    sweep.wait()
    (old,) = sweep.fetch()
    assert cluster.shutdown(delete_storage=True).ok
    project.write("t.sh", "echo new > model.txt")
    sweep.resume(new_code=True)
    assert sweep.wait().ok
    for _ in range(2):
        (new,) = sweep.fetch()
        found = {str(p.relative_to(new.folder)): p.read_text() for p in new.folder.rglob("*.txt")}
        assert new.folder == old.folder
        assert found == {
            "work/model.txt": "new\n",
            "before-attempt-2/work/model.txt": "old\n",
            "before-attempt-2/work/extra.txt": "old\n",
        }
    assert b"old run" in b"".join(chunk.data for chunk in sweep.logs())


def test_saved_tables_follow_a_corrected_metric(project):
    cluster = project.local(0)
    file = {"name": "s", "command": "echo loss={{n}} acc={{n}}", "parameters": {"n": [1, 2]}}
    cluster.submit(file | {"metric": {"name": "loss", "goal": "minimize"}}).wait()
    (saved,) = cluster.shutdown(output="kept").saved
    project.write("s.yaml", file | {"metric": {"name": "acc", "goal": "maximize"}})
    project.fab("metrics", "--name", "s", "--sweep", "s.yaml", "--apply")
    assert json.loads((saved / "results.json").read_text())[0]["params"] == {"n": 2}
    assert not project.results.exists()
