"""Trials on several nodes, with real processes."""

import json

from tests.support.gangs import wait_for_ranks
from tests.support.helpers import log_of


def test_no_rank_starts_if_one_node_cannot(lab, project):
    first, second = lab.start(2)
    second.run(f"ip route add prohibit {first.address}", user="root")
    cluster = project.on(lab)
    sweep = cluster.submit({"command": "touch ~/ran", "nodes": 2, "join_timeout": "3s"})
    (result,) = sweep.wait()
    assert result.state == "failed", result.history
    assert f"node2: it cannot reach node1 at {first.address}, port" in result.reason
    assert not any((host.home / "ran").exists() for host in lab.hosts)


def test_nodes_that_share_no_folder_all_resume_from_the_leads_checkpoint(lab, project, ranks):
    first, second, third = lab.start(3)
    cluster = project.on(lab, timeouts={"node_lost": "5s"})
    sweep = cluster.submit(ranks("waits", "waits"), hosts="all")
    wait_for_ranks(sweep, 2)
    (running,) = sweep.results()[0].history
    lead, other = ({host.name: host for host in lab.hosts}[name] for name in running.nodes)
    (spare,) = {first, second, third} - {lead, other}
    other.power_off()
    (result,) = sweep.wait()
    assert result.state == "succeeded"
    assert [one.nodes for one in result.history][1:] == [(lead.name, spare.name)]
    assert f"{other.name} stopped answering" in result.history[0].outcome
    assert "loaded from rank 0" in log_of(sweep)
    (fetched,) = sweep.fetch()
    assert "loaded from rank 0" in (fetched.folder / "node-1/attempt-2.rank-1.log").read_text()
    assert json.loads((fetched.folder / "result-2.json").read_text())["exit"] == 0
    assert not lead.runs("ranks.py")
