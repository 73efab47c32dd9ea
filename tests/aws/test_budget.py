"""What a cluster costs, and the limits that end the bill."""

import contextlib
import json
import subprocess
import time

import pytest

from clustertool.errors import ClusterToolError
from tests.support.bills import PRICE, ledger_in, true_bill
from tests.support.helpers import (
    FAB,
    Terminal,
    host_of,
    instance_of,
    said,
    states,
    storage_of,
    supervisor_pids,
    wait_until,
    wait_until_started,
)
from tests.support.webhook import Webhook

pytestmark = pytest.mark.timeout(900)
SAVES_ON_TERM = """
import signal, sys
def save(*_):
    open(sys.argv[2] + "/saved", "w").close()
    sys.exit(1)
signal.signal(signal.SIGTERM, save)
exec(open("waiter.py").read())
"""


def apply_limits(project, workers, **keys):
    """Only now, so that a slow launch does not use them up. They may cut this launch short."""
    with contextlib.suppress(ClusterToolError):
        project.on_aws(workers, **keys).launch()


def wait_for_the_end(cloud, seconds=240):
    wait_until(lambda: not cloud.instances(), seconds)


def stays_true(condition, seconds):
    end = time.monotonic() + seconds
    wait_until(lambda: not condition() or time.monotonic() > end)
    return condition()


def test_cost_follows_the_prices_and_counts_instances_that_have_gone(cloud, project):
    cloud.set_price(PRICE)
    project.on_aws(1)
    project.fab("launch")

    def check_cost(instances):
        least = true_bill(cloud)
        cost = project.json("cost")
        assert least - 0.05 < cost["spent_usd"] < true_bill(cloud) + 0.05
        assert instances * PRICE < cost["usd_per_hour"] < instances * (PRICE + 0.1)
        return cost

    check_cost(2)
    worker = instance_of(cloud, "worker-1")
    project.fab("launch", "--workers", "0")
    wait_until(lambda: len(cloud.instances()) == 1)
    cloud.settle()
    assert {one["id"]: one["state"] for one in check_cost(1)["instances"]}[worker] == "terminated"
    wait_until(lambda: '"instances":1' in str(ledger_in(cloud)))
    bill = true_bill(cloud)
    cloud.forget_terminated()
    cost = project.json("cost")
    assert len(cost["instances"]) == 1
    assert cost["spent_usd"] > bill - 0.05

    cloud.set_price(PRICE / 2, market="spot")
    assert "Now: $18.0" in said(project.fab("status"))
    assert "EFS" in said(project.fab("cost"))
    assert "cost about $" in said(project.fab("shutdown"))
    after = project.json("cost")
    assert after["usd_per_hour"] == 0
    assert after["spent_usd"] >= cost["spent_usd"]


def test_an_unknown_price_is_never_zero_and_the_lifetime_ends_the_cluster(cloud, project):
    cloud.set_price(None, market="on-demand")
    master = {"market": "on-demand"}
    project.on_aws(0, master=master, limits={"budget_usd": 50})
    assert "budget_usd" in said(project.fab("launch", expect=1))
    assert not cloud.leftovers()

    cluster = project.on_aws(0, master=master)
    assert "Spent: unknown. Now: unknown" in said(project.fab("launch"))
    cost = project.json("cost")
    assert (cost["spent_usd"], cost["usd_per_hour"]) == (None, None)
    assert project.json("list-clusters")[0]["usd_per_hour"] is None

    wait_until_started(cluster.submit(project.aws_sweep(1)), 1)
    lifetime_s = int(time.time() - cloud.instances()[0]["LaunchTime"].timestamp()) + 40
    apply_limits(project, 0, master=master, limits={"max_lifetime": lifetime_s})
    wait_for_the_end(cloud)
    assert "because it had reached its max_lifetime" in said(project.fab("status"))
    assert "$0.00" not in said(project.fab("shutdown"))
    assert (list(cloud.leftovers()), project.load().stale().is_ranking_final) == (
        ["file_systems"],
        True,
    )


@pytest.fixture
def hook(cloud):
    with Webhook("10.77.0.1") as hook:
        yield hook


def test_the_budget_stops_trials_cleanly_and_a_larger_one_finishes_them(cloud, project, hook):
    cloud.set_price(PRICE)
    cluster = project.on_aws(1, limits={"budget_usd": 100})
    assert "The budget of $100.00 lasts 1h" in said(project.fab("launch"))
    project.write("saver.py", SAVES_ON_TERM)
    command = "python3 saver.py $(echo ~/shared/test-*)/gate {{checkpoint_dir}} {{n}}"
    project.write("grid-search.yaml", project.aws_sweep(3, command=command))
    wait_until_started(cluster.submit("grid-search.yaml"), 2)

    budget = round(true_bill(cloud) + 2 * PRICE * 90 / 3600, 2)
    apply_limits(project, 1, limits={"budget_usd": budget}, notify=hook.url)
    wait_for_the_end(cloud)
    assert true_bill(cloud) < budget
    assert len(list(storage_of(cloud).glob("sweeps/**/saved"))) == 2
    assert {message["event"] for message in hook.messages()} == {"budget"}  # and no `done`
    assert "shutting down, because its budget" in hook.messages()[-1]["text"]
    assert "because its budget" in said(project.fab("cost"))
    assert project.json("cost")["spent_usd"] == pytest.approx(true_bill(cloud), abs=0.2)
    assert "because its budget" in said(project.fab("run-grid-search", expect=1))
    assert (cluster.stale().is_ranking_final, states(cluster.sweep())) == (True, ["cancelled"] * 3)

    project.on_aws(1, limits={"budget_usd": round(true_bill(cloud) + 0.3, 2)})
    assert "Raise it" in said(project.fab("launch", expect=2))
    assert not cloud.instances()

    (storage_of(cloud) / "gate").touch()
    project.on_aws(0, limits={"budget_usd": 100})
    assert "is spent," in said(project.fab("launch"))
    assert [row["state"] for row in project.json("results")] == ["cancelled"] * 3
    rows = project.json("run-grid-search")
    assert sorted(row["attempts"] for row in rows) == [1, 2, 2]
    assert (cluster.stale(), states(cluster.sweep())) == (None, ["succeeded"] * 3)
    assert "/results/" not in str(cloud.client("ssm").describe_parameters(MaxResults=50))


def test_set_up_a_login_and_the_users_python_each_hold_off_the_idle_shutdown(cloud, project):
    project.on_aws(0)
    project.fab("launch")
    master, idle_s = host_of(cloud, "master"), 5

    def is_held():
        return stays_true(lambda: master.is_on, 3 * idle_s)

    python = master.spawn("python3 -c 'while True: __import__(\"time\").sleep(0.001)'")
    setup = ["touch ~/begun; until [ -e ~/go ]; do sleep 0.1; done"]
    project.on_aws(0, setup=setup, limits={"idle_shutdown": idle_s})
    launch = Terminal("launch")
    wait_until((master.home / "begun").exists)
    launch.type("\x03")
    assert launch.exit_status() == 130
    master.run(f"kill {python}")
    assert is_held(), "by set-up"

    shell = Terminal("ssh")
    shell.expect(r"\$ ")
    master.run("touch go")
    assert is_held(), "by a login"

    python = master.spawn("python3 -c 'while True: __import__(\"time\").sleep(0.001)'")
    shell.type("exit\n")
    shell.exit_status()
    assert is_held(), "by Python"

    master.run(f"kill {python}")
    wait_for_the_end(cloud)
    assert "because it had been idle" in said(project.fab("status"))


def test_nodes_power_themselves_off_once_the_supervisor_is_gone(cloud, project):
    project.on_aws(1)
    project.fab("launch")
    project.on_aws(1, limits={"orphan_after": 20})
    project.fab("launch")
    hosts = cloud.hosts()
    assert stays_true(lambda: all(host.is_on for host in hosts), 30)

    hosts[0].run("systemctl stop clustertool-supervisor", user="root")
    assert not supervisor_pids(hosts[0])
    wait_for_the_end(cloud)
    reasons = [one["StateReason"]["Code"] for one in cloud.instances(live=False)]
    assert reasons == ["Client.InstanceInitiatedShutdown"] * 2
    cloud.settle()
    assert "has lost its master" in said(project.fab("status"))
    assert project.json("cost")["usd_per_hour"] == 0


def test_the_morning_after_the_ranking_is_free_and_the_master_alone_collects_the_rest(
    cloud, project, monkeypatch
):
    cloud.set_price(PRICE, market="spot")
    cloud.set_price(4 * PRICE, market="on-demand")
    cluster = project.on_aws(0)
    project.fab("launch")
    command = f"{project.aws_sweep(0)['command']} && echo weights >model.txt"
    metric = {"name": "score", "goal": "maximize"}
    sweep = cluster.submit(project.aws_sweep(2, command=command, name="night", metric=metric))
    wait_until_started(sweep, 1)
    assert "night finished" not in project.fab("status").stdout
    project.on_aws(0, limits={"idle_shutdown": 2})
    project.fab("launch")
    (storage_of(cloud) / "gate").touch()
    wait_for_the_end(cloud)
    cloud.settle()

    def started():
        return len(cloud.instances(live=False))

    final = project.fab("results", "--json")
    rows = json.loads(final.stdout)
    assert [(row["state"], row["ranked"]["value"]) for row in rows] == [("succeeded", 1)] * 2
    assert all(words in said(final) for words in ("ranking is final", "been idle", "--collect"))
    cost = project.json("cost")
    assert cost["on_demand_usd"] == pytest.approx(4 * cost["spent_usd"], rel=0.01)
    news = project.fab("status").stdout.partition("\n\n")[0]
    told = ("been idle", "night finished", f"Best: trial {rows[0]['trial']}", "spot saved 75%")
    assert all(words in news for words in told), news
    assert project.json("status")["news"] is None
    project.fab("report")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CLUSTERTOOL_HOME", str(project.state.with_name("other")))
        project.fab("attach")
        assert project.json("results") == rows
        assert project.json("status")["news"]["sweeps"][0]["best"]["trial"] == rows[0]["trial"]
    assert "add: --collect" in said(project.fab("fetch", expect=1))
    assert Terminal("results").exit_status() == 0
    declined = Terminal("report")
    declined.expect(r"Start the master alone.*\[y/N\]")
    declined.type("\n")
    assert declined.exit_status() == 0
    assert started() == 1

    cloud.next_boots("hold")
    interrupted = Terminal("fetch")
    interrupted.expect(r"\[y/N\]")
    interrupted.type("y\n")
    wait_until(lambda: started() == 2)
    interrupted.type("\x03")
    assert interrupted.exit_status() == 130
    assert not cloud.instances()

    cloud.next_boots("hold")
    killed = subprocess.Popen([FAB, "results", "--collect"], stdin=subprocess.DEVNULL)
    wait_until(lambda: len(cloud.hosts()) == 3)
    killed.kill()
    killed.wait()
    cloud.hosts()[-1].release()
    assert project.json("results", "--collect") == rows
    assert (started(), cloud.instances()) == (3, [])
    assert not project.fab("results").stderr
    assert project.json("status")["news"] is None
    assert project.fab("logs").stdout.count("score=1") == 2
    assert "been idle" in said(project.fab("status"))

    assert "may lack" not in said(project.fab("shutdown"))
    project.fab("fetch", "--collect")
    assert len(list(project.results.glob("night/*/work/model.txt"))) == 2
    assert list(cloud.leftovers()) == ["file_systems"]
    assert states(project.load().sweep()) == ["succeeded"] * 2
