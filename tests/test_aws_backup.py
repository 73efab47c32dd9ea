"""A new master takes from the shared storage only what is ours, and loses nothing that is there."""

import hashlib
import os
import shutil
import sqlite3

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from agent.transfer import receive
from clustertool.config.cluster_file import find_cluster
from clustertool.errors import NodeError
from clustertool.nodes.ship.checked_snapshots import CheckedSnapshots
from clustertool.nodes.ship.snapshots import Snapshots
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.providers.aws.resources.policies import worker_policy
from clustertool.providers.cloud.master.backup.archive import RefusedBackupError, open_backup
from clustertool.providers.cloud.master.backup.signatures import sign, signer_of
from clustertool.store.records import Store
from tests.cloud.policies import decide
from tests.helpers import host_of, instance_of, said, states, storage_of, wait_until
from tests.launch_helpers import MASTER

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


def change(path):
    """One byte, and neither its size nor its time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_backup_is_opened_only_if_it_is_whole_and_signed_with_a_known_key(tmp_path):
    ours, other = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()

    def opens(key, signers, spoil=lambda path: None):
        path = tmp_path / "store.sqlite"
        path.unlink(missing_ok=True)
        Store(path).close()
        if key:
            sign(path, key)
            db = sqlite3.connect(path)  # as the first release does
            assert db.execute("SELECT * FROM sweeps").fetchall() == []
            db.close()
        spoil(path)
        try:
            open_backup(path, "there", signers)
        except RefusedBackupError as error:
            return str(error)
        return True

    known = [signer_of(ours)]
    assert opens(ours, known) is opens(None, None) is opens(other, None) is True
    assert "changed after" in opens(ours, known, change)
    assert "not known here" in opens(other, known)
    assert "not signed" in opens(None, known)
    assert "damaged" in opens(None, None, lambda path: path.write_bytes(b"?" * 5000))


@pytest.mark.parametrize("changed", ["listing", "file"])
def test_a_snapshot_that_was_changed_on_the_storage_is_refused(project, tmp_path, changed):
    project.local()
    config, folder = find_cluster(None), tmp_path / "snapshots"
    code = Snapshots(folder).take(config, list_workdir(config))

    def shipped(copies):
        checked = CheckedSnapshots(folder, tmp_path / copies)
        (entry,) = (one for one in checked.read(code).entries if one.path == "waiter.py")
        return checked.content(entry).read_bytes()

    def synced(target):
        return receive.take_snapshot(None, str(tmp_path / target), str(folder), code.snapshot)

    content = (project.folder / "waiter.py").read_bytes()
    assert shipped("first") == content
    assert synced("here")
    blob = folder / "blobs" / hashlib.sha256(content).hexdigest()
    change(blob if changed == "file" else folder / f"{code.snapshot}.json")
    assert synced("there") is None
    assert not (tmp_path / "there/waiter.py").exists()
    with pytest.raises(NodeError, match=r"not as it was uploaded.*fab launch"):
        shipped("second")


@pytest.mark.parametrize(
    ("action", "name", "decision"),
    [
        ("GetParameter", "/clustertool/test/1/key", "explicitDeny"),
        ("PutParameter", "/clustertool/test/1/ledger", "explicitDeny"),
        ("GetParametersByPath", "/clustertool", "explicitDeny"),
        ("GetParametersByPath", "/", "explicitDeny"),
        ("GetParametersByPath", "/mine", "allowed"),
    ],
)
def test_no_policy_of_the_users_gives_a_worker_the_key(action, name, decision):
    everything = {"Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]}
    arn = f"arn:aws:ssm:us-west-2:1:parameter{name}"
    assert decide([everything, worker_policy("aws")], f"ssm:{action}", arn, {}) == decision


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
