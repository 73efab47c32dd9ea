"""A new master takes from the shared storage only what is ours, and loses nothing that is there."""

import hashlib

import msgspec
import pytest

from agent.transfer import receive
from clustertool.config.cluster_file import find_cluster
from clustertool.errors import NodeError
from clustertool.nodes.protocol import CopySnapshot
from clustertool.nodes.ship.checked_snapshots import CheckedSnapshots
from clustertool.nodes.ship.snapshots import Snapshots
from clustertool.nodes.ship.workdir import list_workdir
from tests.support.backup_archives import change

pytestmark = pytest.mark.timeout(1200)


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
        call = CopySnapshot(str(tmp_path / target), str(folder), code.snapshot)
        return receive.take_snapshot(None, msgspec.to_builtins(call))

    content = (project.folder / "waiter.py").read_bytes()
    assert shipped("first") == content
    assert synced("here")
    blob = folder / "blobs" / hashlib.sha256(content).hexdigest()
    change(blob if changed == "file" else folder / f"{code.snapshot}.json")
    assert synced("there") is None
    assert not (tmp_path / "there/waiter.py").exists()
    with pytest.raises(NodeError, match=r"not as it was uploaded.*fab launch"):
        shipped("second")
