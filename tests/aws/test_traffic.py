"""Traffic and storage count in the spend, in the budget and in the nodes' own deadlines."""

import pytest

from tests.support.helpers import host_of, said, storage_of, wait_until

pytestmark = pytest.mark.timeout(600)

GB = 1024  # MiB


def test_traffic_is_counted_once_through_a_reboot_and_a_restart_and_ends_the_budget(cloud, project):
    cloud.gb_prices |= {"efs_month": 730 * 3600, "out": 1024}  # $1 a GB and second; $1 a MiB
    project.on_aws(1, limits={"budget_usd": 100})
    assert "$0.06 written to EFS, $0.03 read from EFS" in said(project.fab("launch"))
    master, worker = host_of(cloud, "master"), host_of(cloud, "worker-1")
    cluster = project.load()

    def has_counted(read_gb, written_gb):
        counted = cluster.cost().traffic_bytes
        return (counted["efs_read"], counted["efs_written"]) == (read_gb << 30, written_gb << 30)

    master.move_on_efs(read_mib=20 * GB)
    worker.move_on_efs(written_mib=50 * GB)
    wait_until(lambda: has_counted(20, 50))
    cost = project.json("cost")
    assert 3.6 <= cost["efs_traffic_usd"] < cost["spent_usd"] < 10
    assert not cost["prices_assumed"]

    # The nodes have been told what the ledger holds, so that is not counted again.
    for host, total in ((master, 20 << 30), (worker, 50 << 30)):
        orders = host.root / "run/clustertool-meter/orders"
        wait_until(lambda orders=orders, total=total: str(total) in orders.read_text())
    worker.reboot()
    master.run("systemctl restart clustertool-supervisor", user="root")
    worker.move_on_efs(written_mib=70 * GB)
    (storage_of(cloud) / "data").write_bytes(bytes(1 << 20))
    wait_until(lambda: has_counted(20, 120))

    meter = "/usr/local/sbin/clustertool-meter"
    worker.run(f"mkdir {meter}.new && rm {meter}", user="root")  # so it cannot be installed again
    wait_until(lambda: list(cluster.cost().unmetered) == ["worker-1"])
    assert "traffic of worker-1 is not counted" in said(project.fab("status"))
    worker.run(f"rmdir {meter}.new", user="root")
    wait_until(lambda: not cluster.cost().unmetered)

    master.run("head -c 1000000 /dev/urandom >model")
    cluster.get("model", project.folder / "models", hosts="master")
    wait_until(lambda: (cost := cluster.cost()).efs_storage_usd > 0 and cost.transfer_usd > 0)

    # A fifth of the budget is left, which another such burst would pass.
    worker.move_on_efs(written_mib=1200 * GB)
    wait_until(lambda: not cloud.instances())
    cost = project.json("cost")
    assert "its budget of $100.00 was nearly spent, with traffic" in cost["stopped"]
    assert 79.8 < cost["spent_usd"] < 100


def test_without_a_supervisor_a_node_powers_off_when_traffic_spends_its_share(cloud, project):
    project.on_aws(0, limits={"budget_usd": 10})
    project.fab("launch")
    master = host_of(cloud, "master")
    master.run("systemctl stop clustertool-supervisor", user="root")
    master.move_on_efs(written_mib=150 * GB)
    master.run(
        "/usr/local/sbin/clustertool-meter silence_s=0", user="root"
    )  # to save half a minute
    counts = master.root / "run/clustertool-meter/counts"
    for _ in range(2):
        written = counts.stat().st_mtime_ns
        wait_until(lambda written=written: counts.stat().st_mtime_ns != written)
    assert "spent its share" not in master.report()
    master.move_on_efs(written_mib=20 * GB)
    wait_until(lambda: not cloud.instances())
    assert "spent its share" in master.report()


def test_the_plan_has_the_regions_prices_and_assumes_high_ones_for_the_unknown(cloud, project):
    cloud.gb_prices |= {"efs_written": 0.07, "efs_read": None}
    project.on_aws(0, limits={"budget_usd": 10})
    text = " ".join(project.fab("launch", "--dry-run").stdout.split())
    assert "$0.07 written to EFS, $0.06 read from EFS, $0.30 kept on EFS for a month" in text
    assert "$0.09 fetched, $0.02 sent between zones" in text
    assert "twice the US price" in text

    for mode in ("bursting", "elastic"):
        own = cloud.client("efs").create_file_system(CreationToken=mode, ThroughputMode=mode)
        plan = project.on_aws(0, shared={"efs": own["FileSystemId"]}).plan_launch()
        assert ("written to EFS" in str(plan.notes)) == (mode == "elastic")
        assert "kept on EFS" not in str(plan.notes)
