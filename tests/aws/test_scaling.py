"""Workers follow the queue on the EC2 stand-in."""

import pytest

from tests.support.aws_launch import ids
from tests.support.helpers import PATIENCE_S, said, wait_until

pytestmark = pytest.mark.timeout(900)

LITTER = "mkdir -p ~/.cache /tmp/torchinductor_me && touch ~/.cache/a /tmp/torchinductor_me/b"
SWEEP = {
    "before": ["echo 0.5 > ~/prepared"],
    "command": f"cat ~/installed && {LITTER} && echo loss=$(cat ~/prepared) n={{{{n}}}}",
    "parameters": {"n": [1]},
    "metric": {"name": "loss", "goal": "minimize"},
    "on_finish": ["true"],
}


def test_idle_workers_are_given_back_unless_they_hold_something_and_return_for_trials(
    cloud, project
):
    workers = {"count": 2, "release_after": "2s", "setup": ["echo here > ~/installed"]}
    cluster = project.on_aws(workers, master={"slots": 0})
    assert "idle for 2s are given back" in said(project.fab("launch"))
    assert cluster.run("echo mine > ~/notes.txt", "worker-1")[0].ok
    assert set(cluster.scaling().kept.values()) == {"no sweep has been submitted yet"}
    first = ids(cloud)

    assert cluster.submit(SWEEP, name="s", hosts="worker-2").wait(PATIENCE_S).ok
    wait_until(lambda: len(cluster.nodes("workers")) == 1)  # a listing keeps no worker
    wait_until(lambda: "notes.txt" in cluster.scaling().kept.get("worker-1", ""))
    wait_until(lambda: cluster.scaling().released == ["worker-2"])
    wait_until(lambda: ids(cloud).keys() == {"master", "worker-1"})
    status = said(project.fab("status"))
    assert "worker-1: kept, because its own disk has files" in status
    assert "worker-2: given back" in status
    assert project.json("status")["scaling"]["released"] == ["worker-2"]
    assert not cluster.missing_nodes()
    assert "worker-2: given back, so left out" in said(
        project.fab("run-command", "--command", "true")
    )
    refusal = project.fab("run-command", "--hosts", "worker-2", "--command", "true", expect=1)
    assert "fab launch" in said(refusal)

    # The same sweep, whose `before` has run on a worker of this name, but not on this disk.
    cluster.run("rm notes.txt; sleep 1000 >/dev/null 2>&1 & echo $! > /tmp/sleep.pid", "worker-1")
    sweep = cluster.submit(SWEEP | {"parameters": {"n": [1, 2]}}, name="s", hosts="worker-2")
    wait_until(lambda: "sleep 1000" in cluster.scaling().kept.get("worker-1", ""))
    assert ids(cloud)["worker-1"] == first["worker-1"]
    cluster.run("kill $(cat /tmp/sleep.pid)", "worker-1")
    assert sweep.wait(PATIENCE_S).ok
    assert [(one.node, one.metrics["loss"]) for one in sweep.results()] == [("worker-2", 0.5)] * 2
    wait_until(lambda: ids(cloud).keys() == {"master"})
    assert len(cloud.instances(live=False)) == 4

    assert "loss=0.5" in project.fab("logs").stdout
    project.fab("fetch")
    project.fab("kill-python", "--hosts", "workers")
    project.fab("shutdown")
    assert not cloud.instances()
