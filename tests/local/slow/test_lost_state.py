"""What `launch` and `shutdown` do when this machine's state or the project's folder fails."""

import json
import shutil
import subprocess

import pytest

from clustertool import InputError
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import supervisor_daemon
from tests.support.helpers import FAB, said, wait_until_started

CAPTURED = {"capture_output": True, "text": True}


def test_on_local_no_second_cluster_starts_and_a_damaged_state_still_saves(project):
    cluster, state = project.local(0), StateFolder.of("test")
    wait_until_started(cluster.submit(project.waiting_sweep(1)), 1)
    shutil.rmtree(state.path)
    for start in (cluster.launch, lambda: cluster.submit({"command": "true"})):
        with pytest.raises(InputError, match="still runs"):
            start()
    assert cluster.shutdown().ok

    assert cluster.submit({"command": "echo score=7"}).wait().ok
    for name in ("store.sqlite", "cluster.json"):
        supervisor_daemon(state).stop()
        for path in state.path.glob(f"{name}*"):
            path.write_bytes(b"garbage" * 999)
        report = cluster.shutdown(delete_storage=True)
        assert (set(report.leftovers), len(report.saved)) == ({"storage"}, 1), report
        (row,) = json.loads((report.saved[0] / "results.json").read_text())
        assert row["metrics"] == {"score": 7}
        assert list(report.saved[0].glob("*/attempt-1.log"))
        shutil.rmtree(project.results)
    assert cluster.shutdown(delete_storage=True).ok


def test_a_cluster_file_that_comes_through_a_pipe_is_the_same_each_time(project):
    keys = {"name": "test", "provider": "local", "workers": {"count": 0}}
    project.write("c.yaml", keys | {"workdir": str(project.folder)})
    for command in ("launch", "shutdown"):
        line = f'"$0" {command} --cluster <(cat c.yaml)'
        done = subprocess.run(["bash", "-c", line, FAB], stdin=subprocess.DEVNULL, **CAPTURED)
        assert (done.returncode, done.stderr.count("pipe")) == (0, 0), said(done)
    assert "`test` is shut down" in done.stdout


def test_shutdown_names_a_built_in_cluster_whose_folder_has_moved(project, monkeypatch):
    cluster = project.load()
    cluster.launch(0)
    monkeypatch.chdir(moved := project.folder.rename(project.folder.with_name("moved")))
    line = f"{{name: {cluster.name}, provider: local}}"
    assert line in said(project.fab("shutdown"))
    (moved / "old.yaml").write_text(line)
    assert "is shut down" in said(project.fab("shutdown", "--cluster", "old.yaml"))
