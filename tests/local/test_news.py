"""`status` begins with what has happened since the user last looked."""

import errno
import os

from clustertool import Metric
from clustertool.store import seen
from tests.support.helpers import said

SCRIPT = """
import sys
n = int(sys.argv[1])
if n > 5:
    import not_installed
if n > 3:
    raise ValueError(f"bad size {n}")
print(f"score={n}")
"""
LEAD = ("So far:", "Since you last looked")


def submit(cluster, name, values):
    metric = {"name": "score", "goal": "maximize"}
    sweep = {"command": "python3 train.py {{n}}", "parameters": {"n": values}, "metric": metric}
    return cluster.submit(sweep | {"name": name})


def news_in(project, *flags):
    first = project.fab("status", *flags).stdout.partition("\n\n")[0]
    return first if first.startswith(LEAD) else ""


def test_news_is_told_once_to_a_person_and_can_be_had_again(project):
    project.write("train.py", SCRIPT)
    cluster = project.local(0)
    assert not news_in(project)
    mixed = submit(cluster, "mixed", [1, 3, 2, 4, 5, 6]).wait()
    submit(cluster, "hopeless", [4]).wait()

    for _ in range(2):  # a script's polling uses nothing up
        first, second = project.json("status")["news"]["sweeps"]
        assert (first["best"]["trial"], first["best"]["params"]) == (mixed.best.trial, {"n": 3})
        assert (second["best"], "No trial succeeded" in second["no_winner"]) == (None, True)
    for goal, best in (("minimize", 1), ("maximize", 3)):
        cluster.sweep("mixed").set_metric(Metric("score", goal))
        assert cluster.status().news.sweeps[0].best.params == {"n": best}
    assert "mixed" not in news_in(project, "--name", "hopeless")

    told = news_in(project)
    assert "hopeless" not in told
    assert "mixed finished: 3 succeeded, 3 failed." in told
    assert f"Best: trial {mixed.best.trial}, score 3 with n=3." in told
    assert "2 failed: ValueError: bad size" in told
    assert "1 failed: ModuleNotFoundError" in told
    assert all(words in told for words in ("fab logs --name mixed --trial", "`setup:`"))
    assert (news_in(project), project.json("status")["news"]) == ("", None)
    assert news_in(project, "--again") == told

    project.fab("resume", "--name", "hopeless", expect=1)  # followed to its end
    assert not news_in(project)
    cluster.sweep("hopeless").resume()
    cluster.sweep("hopeless").wait()
    assert "hopeless finished: 1 failed." in news_in(project)
    assert "--again" in said(project.fab("status", "--watch", "--again", expect=2))


def test_a_record_that_is_damaged_or_cannot_be_written_only_repeats_the_news(project, monkeypatch):
    project.write("train.py", SCRIPT)
    cluster = project.local(0)
    submit(cluster, "one", [1]).wait()
    assert cluster.mark_seen(cluster.status().news)
    assert not cluster.status().news
    (project.state / "clusters/test" / seen.FILE).write_text("{")

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(seen, "write_atomically", fail)
    assert not cluster.mark_seen(cluster.status().news)
    assert [sweep.name for sweep in cluster.status().news.sweeps] == ["one"]
