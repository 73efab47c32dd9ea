"""The live view and the report, on the EC2 stand-in."""

import re

import pytest

from tests.cloud import environment
from tests.support.helpers import Terminal, instance_of, storage_of, wait_until, wait_until_started
from tests.support.html_report import data_in

pytestmark = pytest.mark.timeout(900)


def test_the_spend_and_a_reclaim_are_shown_and_outlive_the_cluster(cloud, project, monkeypatch):
    cluster = project.on_aws(1)
    project.fab("launch", "--skip-checks")
    sweep = cluster.submit(project.aws_sweep(2, name="s"))
    wait_until_started(sweep, 2)
    terminal = Terminal("status", "--watch")
    terminal.expect(r"Spent \$0\S*.*; \$0\.\d+ an hour")
    terminal.expect(r"worker-1  \S*busy\S*  CPU ")
    cloud.give_notice(instance_of(cloud, "worker-1"), 600)
    wait_until(lambda: any("notice" in r.history[0].outcome for r in sweep.results()), 300)
    (storage_of(cloud) / "gate").touch()
    assert sweep.wait().ok
    terminal.expect("(?s)2 succeeded.*not looked at again")
    terminal.type("\x03")
    assert terminal.exit_status() == 130
    assert ["master", "running"] in [[r[0], r[5]] for r in data_in(sweep.report())["instances"]]

    project.fab("shutdown")
    with monkeypatch.context() as offline:
        environment.point_at(offline, environment.NOWHERE)
        project.fab("report")
    data = data_in(project.results / "s/report.html")
    kinds = sorted([attempt["kind"] for attempt in trial["attempts"]] for trial in data["trials"])
    assert kinds == [["reclaimed", "succeeded"], ["succeeded"]]
    assert re.match(r"Spent: \$0\.\d+\. Now: \$0\.00 an hour", data["cost"][1])
    assert not data["warnings"]
