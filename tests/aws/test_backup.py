"""A new master takes from the shared storage only what is ours, and loses nothing that is there."""

import shutil

import pytest

from tests.support.aws_launch import MASTER
from tests.support.backup_archives import change
from tests.support.helpers import host_of, instance_of, said, states, storage_of, wait_until

pytestmark = pytest.mark.timeout(1200)

BOOT_S = 300
SEARCH = {
    "name": "b",
    "command": "cd ~/shared/test-*; echo {{x}} >>ran; until [ -e gate ]; do sleep 0.1; done; "
    "echo step=1 loss=9; echo step=2 loss={{x}}",
    "method": "bayes",
    "run_cap": 3,
    "metric": {"name": "loss", "goal": "minimize"},
    "parameters": {"x": {"min": 0.0, "max": 1.0}},
}


def test_nothing_is_lost_with_a_master_and_nothing_changed_is_run_by_the_next(cloud, project):
    cluster = project.on_aws(0, timeouts={"silence": 10})
    project.fab("launch", "--skip-checks")
    storage, old = storage_of(cloud), host_of(cloud, "master")
    backup, ran = storage / "supervisor/store.sqlite", storage / "ran"
    cluster.submit(SEARCH)
    wait_until(ran.exists, BOOT_S)
    cluster.submit(project.aws_sweep(1, "never", name="unwanted"))

    # From here on the backup fails. The sweep ends, and the other is cancelled.
    draft = backup.with_name(".store.sqlite.new")
    wait_until(lambda: not draft.exists())
    draft.mkdir()
    project.fab("cancel", "--name", "unwanted")
    (storage / "gate").touch()
    rows = cluster.sweep("b").wait(BOOT_S)
    values = {row.trial: row.params["x"] for row in rows}

    def check_results():
        with project.load() as now:
            results = now.sweep("b").results()
            assert {row.trial: row.metrics["loss"] for row in results} == values
            assert [(str(row.state), row.attempts) for row in results] == [("succeeded", 1)] * 3
            assert states(now.sweep("unwanted")) == ["cancelled"]
        assert len(ran.read_text().split()) == 3

    # Its store is damaged. It goes on from the backup, the ledger and the trials' records.
    state = old.home / ".clustertool/supervisor"
    for file in state.glob("store.sqlite*"):
        with file.open("r+b") as damaged:
            damaged.write(b"?" * file.stat().st_size if file.suffix != ".sqlite-shm" else b"")
    wait_until(lambda: list(state.glob("store.sqlite.damaged-*")), BOOT_S)
    wait_until(lambda: "stale" not in said(project.fab("results", "--name", "b")), BOOT_S)
    check_results()

    # Its successor refuses a kit that was changed, and `launch` a backup that was.
    change(storage / "supervisor/kit.tar.gz")
    cloud.give_notice(old.id, 1000)
    listed = wait_until(lambda: cloud.instances(tags=MASTER)[1:], BOOT_S)
    cloud.reclaim(old.id)
    new = cloud.host(listed[0]["InstanceId"]).wait_for_boot()
    log = new.folder / "root/var/lib/clustertool/bootstrap/log"
    wait_until(lambda: log.exists() and "is not installed" in log.read_text(), BOOT_S)
    assert not (new.home / ".clustertool/supervisor-code").exists()
    draft.rmdir()
    change(backup)
    words = said(project.fab("launch", "--skip-checks", expect=1))
    assert all(part in words for part in ("changed after it was signed", "--backup discard")), words
    project.fab("launch", "--skip-checks", "--backup", "discard")
    assert instance_of(cloud, "master") == new.id
    check_results()

    # With SSM and this machine's state gone, the file system's tag says whose backup to take.
    project.fab("shutdown")
    shutil.rmtree(project.state)
    signed = backup.read_bytes()
    backup.write_bytes(signed[: len(signed) // 4096 * 4096])
    assert "it is not signed" in said(project.fab("launch", "--skip-checks", expect=1))
    backup.write_bytes(signed)
    project.fab("launch", "--skip-checks")
    check_results()
