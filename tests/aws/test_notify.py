"""`notify` from an `aws` master, to a stand-in on the lab's own network."""

import shutil

import pytest

from tests.support.helpers import host_of, instance_of, said, storage_of, wait_until
from tests.support.webhook import TOKEN, Webhook, holders_of

pytestmark = pytest.mark.timeout(900)

QUICK = {
    "command": "env; cat cluster.yaml; echo loss={{n}}",
    "parameters": {"n": [2, 1]},
    "metric": {"name": "loss", "goal": "minimize"},
}


def test_each_end_is_told_once_through_a_new_master_an_attach_and_its_own_shutdown(cloud, project):
    with Webhook("10.77.0.1") as hook:
        cluster = project.on_aws(0, notify=hook.url)
        project.fab("launch")
        assert "took a test from the master" in said(project.fab("doctor", "--notify"))
        cluster.submit(QUICK | {"name": "first"}).wait()
        cluster.close()
        assert hook.wait_for("done")[0]["best"]["params"] == {"n": 1}
        backup = storage_of(cloud) / "supervisor/store.sqlite"
        wait_until(lambda: b'"sweep first":{"up_to"' in backup.read_bytes())
        assert not holders_of(TOKEN, project.state, host_of(cloud, "master").home / ".clustertool")

        shutil.rmtree(project.state)
        (project.folder / "cluster.yaml").unlink()
        project.fab("attach", "--name", "test", "--region", "us-west-2")
        assert TOKEN not in (project.folder / "cluster.yaml").read_text()
        cloud.reclaim(instance_of(cloud, "master"))
        cloud.settle()
        project.fab("launch")
        project.load().submit(QUICK | {"name": "last", "shutdown_when_done": True})
        wait_until(lambda: not cloud.instances(), 240)
    assert [(message["event"], message["sweep"]) for message in hook.messages()] == [
        ("test", None),
        ("done", "first"),
        ("done", "last"),
        ("shutdown", None),
    ]
    assert not holders_of(TOKEN, project.state, storage_of(cloud))
