"""From a request to a ready node: status checks, failed boots, replacements and the live table."""

import re
import shutil

from tests.support import helpers
from tests.support.aws_launch import MASTER, WORKER, Background, ids
from tests.support.helpers import FAB, Terminal, states, wait_until, wait_until_started


def launch_on_terminal(monkeypatch, columns):
    with monkeypatch.context() as patch:
        patch.setattr(helpers, "FAB", shutil.which("env"))
        return Terminal(f"COLUMNS={columns}", FAB, "launch")


def last_table(terminal):
    """Its heading and two rows, without their colours."""
    text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|\r", "", terminal.text)
    return re.split(r"(?=node +(?:instance +)?requested)", text)[-1].splitlines()[:3]


def test_set_up_overlaps_the_status_checks_and_launch_waits_for_them(cloud, project, monkeypatch):
    cloud.hold_checks = True
    project.on_aws(setup=["touch ~/set-up"])
    terminal = launch_on_terminal(monkeypatch, 80)
    terminal.expect(r"master .*status checks.*\n.*worker-1 .*status checks")
    assert all((host.home / "set-up").exists() for host in cloud.hosts())
    assert terminal.process.poll() is None
    terminal.type("\x03")
    assert terminal.exit_status() == 130
    assert "\x1b[?25h" in terminal.text, "the cursor is shown again"
    assert [" ".join(line.split()) for line in last_table(terminal)[1:]] == [
        f"{name} ✓ ✓ · ✓ ✓ ✓ status checks" for name in ("master", "worker-1")
    ]

    assert "2 of 2 nodes ready" in project.fab("launch", "--skip-checks").stdout

    terminal = launch_on_terminal(monkeypatch, 140)
    terminal.expect(r"worker-1 .*status checks")
    cloud.hold_checks = False
    assert terminal.exit_status() == 0
    assert [" ".join(line.split()) for line in last_table(terminal)[1:]] == [
        f"{name} m7i.large spot us-west-2b ✓ ✓ ✓ ✓ ✓ ✓ ready" for name in ("master", "worker-1")
    ]


def test_nodes_that_are_impaired_or_reclaimed_are_replaced(cloud, project):
    for role in (MASTER, WORKER):
        cloud.next_boots("reclaimed", tags=role)
        cloud.next_boots("impaired", tags=role)
    cluster = project.on_aws(master={"slots": 0})
    text = project.fab("launch").stdout
    assert "2 of 2 nodes ready" in text
    for name, role in (("master", MASTER), ("worker-1", WORKER)):
        reclaimed, impaired, last = (i["InstanceId"] for i in cloud.instances(False, role))
        assert ids(cloud)[name] == last
        assert f"{reclaimed} was reclaimed" in text
        assert f"{impaired} failed its status checks" in text

    sweep = cluster.submit(project.write("s.yaml", project.waiting_sweep(1, gate="/tmp/gate")))
    wait_until_started(sweep, 1)
    cloud.reclaim(last)
    wait_until(lambda: sweep.results()[0].attempts == 2 and states(sweep) == ["running"])
    cloud.host(ids(cloud)["worker-1"]).run("touch /tmp/gate")
    assert [str(result.state) for result in sweep.wait(60)] == ["succeeded"]


def test_a_master_that_is_reclaimed_during_its_set_up_is_replaced(cloud, project):
    project.on_aws(timeouts={"connect": "5s", "silence": "10s"})
    cloud.after("RunInstances", lambda call: cloud.reclaim(call.caller), times=1, caller="i-*")
    assert "2 of 2 nodes ready" in project.fab("launch").stdout
    assert (ids(cloud).keys(), len(cloud.instances(False, MASTER))) == ({"master", "worker-1"}, 2)


def test_a_master_that_does_not_boot_shows_why_and_is_ended(cloud, project):
    project.on_aws()
    cloud.next_boots("broken-systemctl")
    text = project.fab("launch", expect=1).stderr
    assert "master: its boot failed" in text
    assert "Failed to connect to bus" in text
    assert cloud.instances() == []

    cloud.next_boots("hang")
    launch = Background("launch")
    launch.expect("master: booting")
    cloud.backdate(ids(cloud)["master"], 1000)
    text = launch.end(1)
    assert "did not boot within timeouts.launch (15m00s)" in text
    assert "Booting ip-10-77" in text
    assert cloud.instances() == []


def test_workers_that_do_not_boot_show_why_and_are_ended(cloud, project):
    for trouble in ("read-only", "hang"):
        cloud.next_boots(trouble, tags=WORKER)
    project.on_aws(3)
    launch = Background("launch")
    launch.expect("worker-2: booting")
    cloud.backdate(ids(cloud)["worker-2"], 1000)
    text = launch.end(1)
    assert re.search(r"worker-1: its boot failed.*\n(  .*\n)*  .*Read-only file system", text), text
    assert re.search(r"worker-2: it did not boot within .*\n(  .*\n)*  Booting ip-", text), text
    assert "2 of 4 nodes ready" in text
    wait_until(lambda: ids(cloud).keys() == {"master", "worker-3"})
    assert len(cloud.instances(live=False)) == 4, "another would fail in the same way"

    assert "4 of 4 nodes ready" in project.fab("launch").stdout


def test_old_instances_that_are_met_for_the_first_time_are_not_taken_for_failed_boots(
    cloud, project
):
    project.on_aws()
    project.fab("launch")
    before = ids(cloud)
    for id in before.values():
        cloud.backdate(id, 7200)

    shutil.rmtree(project.state)
    project.on_aws(
        aws={"ssh_from": ["198.51.100.0/24"]}, timeouts={"connect": "2s", "launch": "5s"}
    )
    assert f"{before['master']} is left running" in project.fab("launch", expect=1).stderr
    project.on_aws()
    project.fab("launch")
    assert ids(cloud) == before

    cloud.reclaim(before["master"])
    assert "2 of 2 nodes ready" in project.fab("launch").stdout
    assert ids(cloud)["worker-1"] == before["worker-1"]
