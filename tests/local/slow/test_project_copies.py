"""A cluster belongs to the project folder that launched it."""

import json
import shutil

import pytest

from clustertool import InputError
from tests.support.helpers import said, states, wait_until_started


def test_a_copy_cannot_harm_the_original_until_it_takes_over(project, monkeypatch):
    cluster = project.local(0)
    project.write("grid-search.yaml", project.waiting_sweep(2))
    sweep = cluster.submit("grid-search.yaml")
    wait_until_started(sweep, 1)
    monkeypatch.chdir(shutil.copytree(project.folder, project.folder.with_name("other")))
    copy = project.load()
    for harm in (
        copy.shutdown,
        copy.launch,
        copy.sync,
        copy.sweep,
        copy.sweeps,
        lambda: copy.submit("grid-search.yaml", replace=True),
        lambda: copy.kill_python("all"),
        lambda: copy.run("true"),
        lambda: copy.put("waiter.py"),
    ):
        with pytest.raises(InputError, match="belongs to the project in"):
            harm()
    for command in ("shutdown", "cancel", "clean-launch-and-run"):
        words = said(project.fab(command, "--yes", expect=2))
        assert "fab attach" in words
        assert "another `name`" in words
    assert states(sweep) == ["queued", "running"]
    assert "1 running" in said(project.fab("status", "--cluster", project.folder / "cluster.yaml"))

    assert f"no longer belongs to {project.folder}" in said(project.fab("attach"))
    with pytest.raises(InputError, match="belongs to the project in"):
        cluster.shutdown()
    project.gate.touch()
    assert [result.attempts for result in copy.sweep().wait()] == [1, 1]
    assert copy.shutdown().ok

    with pytest.raises(InputError, match="belongs to the project in"):
        cluster.shutdown(delete_storage=True)
    assert all(fetched.files for fetched in copy.sweep().fetch())


def test_shutdown_stays_possible_when_the_folder_is_gone(project, monkeypatch):
    wait_until_started(project.local(0).submit(project.waiting_sweep(1)), 1)
    stored = project.state / "clusters/test/cluster.json"  # as an earlier release left it
    project.write(
        stored, {k: v for k, v in json.loads(stored.read_text()).items() if k != "origin"}
    )
    monkeypatch.chdir(project.folder.rename(project.folder.with_name("moved")))
    assert "which is gone" in said(project.fab("status", expect=2))
    project.fab("shutdown", "--delete-storage", "--yes", expect=2)
    assert "Stopped 1 unfinished trial" in said(project.fab("shutdown"))
    project.fab("attach")
    project.fab("shutdown", "--delete-storage", "--yes")
