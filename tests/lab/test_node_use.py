"""What would be lost with a node, as its real agent tells it."""

import pytest

from clustertool.nodes.use import use_of
from tests.support.helpers import wait_until


@pytest.mark.parametrize("visit", ["put", "run"])
def test_a_file_that_came_while_before_was_running_is_the_users(lab, project, visit):
    (host,) = lab.start()
    cluster = project.on(lab)
    # With three files in the home to name, the rest of this machine's disk is not searched.
    before = "touch ~/prepared ~/ready; until [ -e /srv/go ]; do sleep 0.1; done"
    sweep = cluster.submit({"before": [before], "command": "true"})
    wait_until((host.home / "ready").exists)
    if visit == "put":
        assert not cluster.put(project.write("mine", "1"))[0].error
    else:
        assert cluster.run("echo 1 > ~/mine")[0].ok
    (lab.shared / "go").touch()
    assert sweep.wait().ok

    context = cluster._provider.context
    use = use_of(context.node_group(), context.deployment(), context.deployment().nodes[0])
    assert "mine" in [path.rpartition("/")[2] for path in use.files]
