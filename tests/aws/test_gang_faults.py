"""What a gang must not get wrong: who is blamed, what is refused, and what its ranks draw."""

import pytest

from clustertool.errors import InputError
from tests.support.gangs import RANKS, rank_log, wait_for_ranks
from tests.support.helpers import instance_of, wait_until


@pytest.mark.timeout(600)
def test_on_aws_a_notice_to_one_node_moves_the_gang_and_too_big_a_one_is_refused(cloud, project):
    project.write("ranks.py", RANKS)
    cluster = project.on_aws({"count": 5, "market": "spot"})
    project.fab("launch", "--workers", "2", "--yes")
    with pytest.raises(InputError, match="needs 4 nodes, and only 3 could serve"):
        cluster.submit({"command": "true", "nodes": 4})
    sweep = cluster.submit({"command": "python3 ranks.py waits waits", "nodes": 2})
    wait_for_ranks(sweep, 2)
    noticed = sweep.results()[0].history[0].nodes[1]
    cloud.give_notice(instance_of(cloud, noticed), 1000)
    wait_until(lambda: not sweep.status().unfinished)
    (result,) = sweep.results()
    stopped, resumed = result.history
    assert "got a spot notice" in stopped.outcome
    assert f"rank 1 on {noticed}" in stopped.outcome
    assert (result.state, noticed in resumed.nodes) == ("succeeded", False)
    assert "loaded from rank 0" in rank_log(sweep, 1)
