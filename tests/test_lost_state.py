"""What `launch` and `shutdown` do when this machine's state or the project's folder fails."""

import json
import os
import shutil
import subprocess
import threading

import pytest
from msgspec.structs import replace

from clustertool import InputError
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of
from clustertool.store.ownership import other_owner
from clustertool.supervisor.client import supervisor_daemon
from clustertool.tasks.invocation import Invocation
from clustertool.util import deadline
from tests.helpers import FAB, said, states, wait_until, wait_until_started
from tests.test_project_copies import config_in

CAPTURED = {"capture_output": True, "text": True}


def test_no_second_cluster_starts_and_no_log_is_deleted_unsaved(lab, project):
    host, _ = lab.start(2)
    cluster, state = project.on(lab, timeouts={"connect": 2}), StateFolder.of("test")
    file = project.write("grid-search.yaml", project.waiting_sweep(1, "/srv/go"))
    wait_until_started(cluster.submit(file, hosts="node1"), 1)
    first = state.read().id
    wait_until(lambda: all(one.runs(" serve test-") for one in lab.hosts))
    supervisor_daemon(state).stop()
    shutil.rmtree(state.path)

    words = said(project.fab("launch", expect=1))
    assert f"fab attach --id {first}" in words
    again = cluster.submit(file)
    wait_until(lambda: "is still up" in str(again.status().waiting_for))
    assert states(again) == ["queued"]
    assert "Run it again: grid-search" in str(cluster.attach(first).notes)
    cluster.launch()
    (lab.shared / "go").touch()
    assert [(one.state, one.attempts) for one in cluster.sweep().wait()] == [("succeeded", 1)]

    assert cluster.shutdown().ok
    shutil.rmtree(project.results)
    host.disconnect()
    assert "storage" in cluster.shutdown(delete_storage=True).leftovers
    host.reconnect()
    wait_until(lambda: cluster.shutdown(delete_storage=True).ok)
    assert list(project.results.glob("*/*/attempt-1.log"))


def test_a_shutdown_with_no_state_makes_way_for_a_new_cluster(lab, project):
    lab.start()
    cluster, state = project.on(lab), StateFolder.of("test")
    cluster.launch()
    supervisor_daemon(state).stop()
    shutil.rmtree(state.path)
    assert cluster.shutdown().ok
    assert all(node.ready for node in cluster.launch())


@pytest.mark.slow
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


def test_a_project_on_a_hung_disk_is_still_known_as_ours(project, tmp_path, monkeypatch):
    (link := tmp_path / "link").symlink_to(project.folder)
    config = replace(config_in(link), provider="ssh")
    known = Deployment(id="1", config=config, launched=True, origin=origin_of(config))
    state, released, real = StateFolder.of("test"), threading.Event(), os.path.realpath
    with state.locked():
        state.write(known)

    def hang(path, **options):
        if str(path) == str(link):
            assert released.wait(20), "nothing gave up on the disk"
        return real(path, **options)

    monkeypatch.setattr(os.path, "realpath", hang)
    monkeypatch.setattr(deadline, "FILE_S", 1)
    try:
        assert Invocation(config.file).launched_from_file() == [config]
        assert other_owner(known, config) is None
        assert origin_of(config).folder == str(link)
    finally:
        released.set()
    wait_until(lambda: origin_of(config) == known.origin)


@pytest.mark.slow
def test_a_cluster_file_that_comes_through_a_pipe_is_the_same_each_time(project):
    keys = {"name": "test", "provider": "local", "workers": {"count": 0}}
    project.write("c.yaml", keys | {"workdir": str(project.folder)})
    for command in ("launch", "shutdown"):
        line = f'"$0" {command} --cluster <(cat c.yaml)'
        done = subprocess.run(["bash", "-c", line, FAB], stdin=subprocess.DEVNULL, **CAPTURED)
        assert (done.returncode, done.stderr.count("pipe")) == (0, 0), said(done)
    assert "`test` is shut down" in done.stdout


@pytest.mark.slow
def test_shutdown_names_a_built_in_cluster_whose_folder_has_moved(project, monkeypatch):
    cluster = project.load()
    cluster.launch(0)
    monkeypatch.chdir(moved := project.folder.rename(project.folder.with_name("moved")))
    line = f"{{name: {cluster.name}, provider: local}}"
    assert line in said(project.fab("shutdown"))
    (moved / "old.yaml").write_text(line)
    assert "is shut down" in said(project.fab("shutdown", "--cluster", "old.yaml"))
