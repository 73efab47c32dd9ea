"""A damaged store gets a message, and `attach` rebuilds it without running anything twice."""

import shutil

from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import supervisor_daemon
from tests.support.damaged_store import check_ran_once, counting_sweep
from tests.support.helpers import said, states, wait_until_started


def test_the_nodes_records_alone_bring_back_what_had_begun(lab, project):
    lab.start(2)
    cluster = project.on(lab)
    sweep = cluster.submit(counting_sweep(project, "/srv/starts", "/srv/go"))
    wait_until_started(sweep, 2)
    supervisor_daemon(state := StateFolder.of("test")).stop()
    shutil.rmtree(state.path)
    assert "Took in 2 attempts" in said(project.fab("attach"))
    assert states(cluster.sweep()) == ["running"] * 2 + ["succeeded"] * 2
    project.fab("run-grid-search", "--detach")
    (lab.shared / "go").touch()
    check_ran_once(cluster, lab.shared / "starts")
    assert len(cluster.sweeps()) == 1
