"""From what trials report to their ranking, through real sweeps."""

import pytest

from tests.support.helpers import ROOT, wait_until

DATA = ROOT / "tests/data/metrics"


def test_the_preview_needs_no_cluster_and_says_what_it_cannot_find(project):
    log = str(DATA / "mnist/output.log")
    found = project.json("metrics", "--from", log, "--pattern", r"Accuracy: (\d+)")
    (own,) = (entry for entry in found if entry["ranked"])
    assert [(point["epoch"], point["value"]) for point in own["points"]] == [
        (1, 58),
        (2, 59),
        (3, 60),
    ]
    missing = project.fab("metrics", "--from", log, "--metric", "accuracy", expect=1)
    assert "Average loss" in missing.stdout
    assert "Did you mean `Accuracy`?" in missing.stderr
    assert "one group" in project.fab("metrics", "--from", log, "--pattern", "x", expect=2).stderr
    assert "there is no" in project.fab("metrics", "--from", "nothing", expect=2).stderr
    assert not list(project.state.glob("clusters/*"))


def test_a_changed_pattern_reads_the_logs_again_also_after_shutdown(project):
    cluster = project.local(0)
    sweep = {
        "command": "echo 'Epoch 1, got {{n}} of 9, then -{{n}}'; echo size=4",
        "parameters": {"n": [1, 2]},
        "metric": {"name": "score", "goal": "maximize"},
    }
    project.write("grid-search.yaml", sweep)
    out = project.fab("run-grid-search").stdout
    assert out.partition("---")[0].count("ended without `score`") == 1
    assert "The names seen: `size`." in out
    assert "ended without `score`" in project.fab("status").stdout

    def scores(rows):
        assert [(row["attempts"], row["ranked"]["epoch"]) for row in rows] == [(1, 1)] * 2
        return [(row["params"]["n"], row["metrics"]["score"]) for row in rows]

    sweep["metric"]["pattern"] = r"got (\d+)"
    project.write("grid-search.yaml", sweep)
    assert scores(project.json("run-grid-search")) == [(2, 2), (1, 1)]
    assert cluster.shutdown().ok
    then = ("metrics", "--pattern", r"then (\S+)")
    assert "Ranked by its last value: -2, at epoch 1." in project.fab(*then).stdout
    assert scores(project.json(*then, "--apply")) == [(1, -1), (2, -2)]
    assert [row["score"] for row in cluster.sweep().history() if "score" in row] == [-1, -2]
    assert "`goal`" in project.fab("metrics", "--metric", "size", "--apply", expect=2).stderr
    (project.folder / "cluster.yaml").rename(project.folder / "other.yaml")
    nothing = ("metrics", "--cluster", "other.yaml", "--pattern", r"no (\S+)", "--apply")
    assert "--cluster other.yaml" in project.fab(*nothing, expect=1).stdout


def test_files_are_read_while_the_trial_runs_and_those_of_the_code_are_not(project):
    for name in ("events.out.tfevents.0", "metrics.csv"):
        (project.folder / "old").mkdir(exist_ok=True)
        (project.folder / "old" / name).write_bytes((DATA / "lightning" / name).read_bytes())
    project.write(
        "train.py",
        """
        import os, sys, time
        from tensorboard.summary import Writer

        writer, table = Writer("runs"), open("metrics.csv", "w", buffering=1)
        print("step,top 1", file=table)
        for step, loss in enumerate([3, 1, 2], 1):
            while step == 3 and not os.path.exists(sys.argv[1]):
                time.sleep(0.05)
            writer.add_scalar("val/loss", loss, step)
            writer.flush()
            print(f"{step},{10 * step}", file=table)
        """,
    )
    metric = {"name": "val/loss", "goal": "minimize", "rank_by": "best"}
    command = f"python train.py '{project.gate}'"
    sweep = project.local(0).submit({"command": command, "metric": metric})
    wait_until(lambda: sweep.results()[0].metrics == {"step": 2, "val/loss": 1, "top 1": 20})
    project.gate.touch()
    (done,) = sweep.wait()
    assert done.metrics == {"step": 3, "val/loss": 2, "top 1": 30}
    assert (done.reading.value, done.reading.place, done.reading.source) == (1, "step 2", "events")


def test_events_that_came_without_the_library_are_read_once_it_is_there(project, monkeypatch):
    absent = project.folder.parent / "absent"
    absent.mkdir()
    (absent / "tensorboard.py").write_text("raise ImportError")
    events = DATA / "lightning/events.out.tfevents.0"
    metric = {"name": "val_loss", "goal": "minimize"}
    project.write("grid-search.yaml", {"command": f"cp '{events}' .", "metric": metric})
    project.local(0)
    with monkeypatch.context() as without:
        without.setenv("PYTHONPATH", f"{absent}:{ROOT}")
        assert "pip install 'clustertool[search]'" in project.fab("run-grid-search").stdout
    (row,) = project.json("results")
    assert (row["ranked"]["value"], row["ranked"]["step"]) == (pytest.approx(0.234311), 11)
