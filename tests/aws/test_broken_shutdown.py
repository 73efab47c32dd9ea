"""`shutdown` on `aws` ends the bill whatever else is broken, and says what it could not save."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import threading

import pytest

from tests.cloud.environment import ACCOUNT
from tests.support.helpers import (
    Terminal,
    host_of,
    said,
    states,
    storage_of,
    supervisor_pids,
    wait_until,
)

pytestmark = pytest.mark.timeout(900)

QUICK = {"name": "quick", "command": "echo score={{n}}", "parameters": {"n": [1]}}
BRIEF = {"silence": 5, "connect": 3}


def state_of(project):
    return project.state / "clusters/test"


def spoil(path):
    path.write_bytes(b"\xff not what was written" * 400)


def make_a_pipe(path):
    path.unlink(missing_ok=True)
    os.mkfifo(path)


@contextlib.contextmanager
def on_a_small_disk(folder, then):
    """The folder, with what it holds, on a disk that is `full` or `read-only`."""
    kept = shutil.copytree(folder, folder.with_name("kept"), symlinks=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "small", folder], check=True)
    try:
        shutil.copytree(kept, folder, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(kept)
        if then == "full":
            with contextlib.suppress(OSError):
                (folder / "filler").write_bytes(bytes(9 << 20))
        else:
            subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill_the_masters_disk(cloud):
    """The hosts share one disk, and the master is the only host."""
    disks = cloud.folder / "disks"
    size = shutil.disk_usage(disks).used + (4 << 20)
    subprocess.run(["mount", "-o", f"remount,size={size}", disks], check=True)
    with contextlib.suppress(OSError):
        (disks / "filler").write_bytes(bytes(64 << 20))


def test_the_results_are_saved_although_every_file_of_the_state_is_damaged(cloud, project):
    cluster = project.on_aws(0)
    project.fab("launch", "--skip-checks")
    assert cluster.submit(QUICK).wait().ok
    cluster.close()
    state = state_of(project)

    spoil(state / "store.sqlite")
    assert "fab attach" in said(project.fab("results", expect=1))
    project.fab("attach")
    assert [row["state"] for row in project.json("results")] == ["succeeded"]

    for file in [file for file in state.rglob("*") if file.is_file()]:
        spoil(file)
    make_a_pipe(state / "aws/order.json")
    (ledger,) = (name for name in cloud.leftovers()["parameters"] if name.endswith("/ledger"))
    cloud.fail("PutParameter", "AccessDeniedException", times=None, caller="i-*")
    cloud.client("ssm").put_parameter(Name=ledger, Value="{", Type="String", Overwrite=True)
    words = said(project.fab("shutdown"))
    assert list(cloud.leftovers()) == ["file_systems"]
    assert all(part in words for part in ("store.sqlite", "Saved the results and logs")), words
    assert states(project.load().sweep()) == ["succeeded"]


def test_a_full_master_and_a_read_only_state_cost_only_the_saving(cloud, project):
    cluster = project.on_aws(0, timeouts=BRIEF)
    project.fab("launch", "--skip-checks")
    assert cluster.submit(QUICK).wait().ok
    cluster.submit(project.aws_sweep(1, name="waits"))
    wait_until(lambda: list(storage_of(cloud).glob("sweeps/waits/*/attempt-1.log")))
    cluster.close()
    fill_the_masters_disk(cloud)

    with on_a_small_disk(state_of(project), "read-only"):
        words = said(project.fab("shutdown", "--delete-storage", "--yes", expect=1))
    assert list(cloud.leftovers()) == ["file_systems"]
    assert all(part in words for part in ("cannot write", "--collect", "--forget master")), words
    assert (project.results / "quick/results.json").exists()


def test_a_hung_supervisor_a_hung_results_folder_and_no_ssm_parameters(cloud, project, monkeypatch):
    cluster = project.on_aws(0, timeouts=BRIEF)
    project.fab("launch", "--skip-checks")
    assert cluster.submit(QUICK).wait().ok
    cluster.close()
    master = host_of(cloud, "master")
    master.run(f"kill -STOP {supervisor_pids(master)[0]}")
    cloud.client("ssm").delete_parameters(Names=cloud.leftovers()["parameters"])
    released = threading.Event()
    monkeypatch.setattr(
        "clustertool.providers.save_results.write_tables", lambda *_: released.wait()
    )

    report = project.load().shutdown()
    released.set()
    assert report.ok
    assert list(cloud.leftovers()) == ["file_systems"]
    words = " ".join(report.warnings + report.notes)
    assert all(part in words for part in ("grace period", "not all saved", "--collect")), words


def test_each_thing_that_can_break_leaves_no_instance(cloud, project, tmp_path):
    """With instances that have no hosts, so no master ever answers."""
    cloud.boots_hosts, cloud.lag, cloud.transition_polls = False, 0, 0
    project.on_aws(0, timeouts={"silence": 1, "connect": 1})
    state, released = state_of(project), threading.Event()

    @contextlib.contextmanager
    def locked():
        with (state / "change.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def failing(service):
        fault = cloud.fail(f"{service}:*", "AccessDeniedException", times=None)
        yield
        fault.cancel()

    @contextlib.contextmanager
    def hanging(service):
        """Until no instance is left."""
        hook = cloud.before(f"{service}:*", lambda _: released.wait(100))
        ended = cloud.after("TerminateInstances", lambda _: released.set())
        yield
        assert released.is_set()
        hook.cancel(), ended.cancel()

    @contextlib.contextmanager
    def after(work):
        work()
        yield

    def pipes():
        for name in ("cluster.json", "aws.json", "store.sqlite", "change.lock"):
            make_a_pipe(state / name)

    cases = [
        (lambda: after(pipes), True),
        (lambda: after(lambda: shutil.rmtree(state)), True),
        (lambda: on_a_small_disk(state, "full"), True),
        (locked, True),
        (lambda: failing("sts"), True),
        (lambda: hanging("ssm"), True),
        (lambda: failing("ssm"), False),
    ]
    for breaking, is_clean in cases:
        start_a_master(project)
        assert cloud.instances()
        with breaking(), project.load() as cluster:
            report = cluster.shutdown(output=tmp_path / "results")
        assert not cloud.instances()
        assert report.ok == is_clean, report

    # On a terminal it first looks for what to ask about, and that must not hang either.
    start_a_master(project)
    (state / "cluster.json").unlink()
    make_a_pipe(state / "aws.json")
    terminal = Terminal("shutdown")
    terminal.type("y\n")  # in case it asks
    terminal.exit_status()
    assert not cloud.instances(), terminal.text


def start_a_master(project):
    """As a `launch` that is interrupted while its master boots."""

    def interrupt(node):
        if node.instance:
            raise KeyboardInterrupt

    with project.load() as cluster, pytest.raises(KeyboardInterrupt):
        cluster.launch(on_change=interrupt)


def test_with_no_state_only_what_this_folder_launched_is_stopped(cloud, project, tmp_path):
    cloud.boots_hosts, cloud.lag, cloud.transition_polls = False, 0, 0
    project.on_aws(0, timeouts={"silence": 1, "connect": 1})
    start_a_master(project)
    shutil.rmtree(project.state)
    other = shutil.copytree(project.folder, tmp_path / "other") / "cluster.yaml"

    words = said(project.fab("shutdown", "--cluster", str(other), expect=1))
    assert all(part in words for part in ("1 running", "bills", "fab attach")), words
    (master,) = cloud.instances()

    # With no state, only the file says where to look.
    project.on_aws(0, "moved.yaml", aws={"region": "us-east-1"})
    words = said(project.fab("shutdown", "--cluster", "moved.yaml"))
    assert all(part in words for part in (f"us-east-1 of the account {ACCOUNT}", "--all-regions"))

    # The first release set no such tag.
    del cloud.instance(master["InstanceId"]).tags["clustertool:origin"]
    assert project.load(other).shutdown().ok
    assert not cloud.instances()


def test_a_master_with_a_full_disk_and_no_ssm_still_ends_an_idle_cluster(cloud, project):
    project.on_aws(0, limits={"idle_shutdown": 10})
    project.fab("launch", "--skip-checks")
    spoil(host_of(cloud, "master").home / ".clustertool/supervisor/cluster.json")
    fill_the_masters_disk(cloud)
    cloud.fail("ssm:*", "AccessDeniedException", times=None, caller="i-*")
    wait_until(lambda: not cloud.instances(), 120)
    assert cloud.called("TerminateInstances")
