"""EC2 takes workers and masters back, and the sweep goes on."""

import json
import os
import time

import pytest

from clustertool.providers.cloud.master.workers import QUIET_POLL_S
from tests.support.aws_launch import MASTER, WORKER, Background, ids, pool_of, tags
from tests.support.bills import PRICE, ledger_in, true_bill
from tests.support.helpers import (
    host_of,
    instance_of,
    said,
    storage_of,
    supervisor_pids,
    wait_until,
    wait_until_started,
)

pytestmark = pytest.mark.timeout(1200)

BOOT_S = 300
LONG_NOTICE_S = 1000  # the test says when it comes true

# Saves a checkpoint as it starts and another when told to stop, and ends once its gate is there.
# A zip, since a file of no known format is trusted only after it has been seen at rest.
# What it does is written to `events` in the storage, out of clustertool's sight.
TRAINER = """
import glob, os, signal, sys, time, zipfile
n, folder = sys.argv[1:3]
(storage,) = glob.glob(os.path.expanduser("~/shared/test-*"))
resumed = os.environ.get("CLUSTERTOOL_CHECKPOINT")
step = int(zipfile.ZipFile(resumed).read("step")) if resumed else 0
stopping = []
signal.signal(signal.SIGTERM, lambda *_: stopping.append(1))

def tell(what):
    with open(storage + "/events", "a") as events:
        print(n, what, step, open("/run/lab/self/id").read(), file=events)

def save():
    global step
    step += 1
    with zipfile.ZipFile(folder + "/.new", "w") as archive:
        archive.writestr("step", str(step))
    os.rename(folder + "/.new", f"{folder}/step-{step}.ckpt")

def is_there(*names):
    return any(os.path.exists(f"{storage}/{name}") for name in names)

save()
tell("began")
while not is_there("gate", f"gate-{n}"):
    if stopping:
        while is_there("slow-disk"):
            time.sleep(0.1)
        save()
        tell("saved")
        sys.exit(0)
    time.sleep(0.1)
print(f"score={step}")
tell("ended")
"""


class Night:
    """A sweep of `TRAINER`, watched through the storage alone."""

    def __init__(self, cloud, project, count, *words, **keys):
        self.storage = storage_of(cloud)
        project.write("trainer.py", TRAINER)
        command = "python3 trainer.py {{n}} {{checkpoint_dir}}"
        sweep = {"name": "night", "command": command, "parameters": {"n": list(range(count))}}
        project.write("grid-search.yaml", sweep | {"stop_grace": "10m", **keys})
        project.fab("run-grid-search", "--detach", *words)

    def events(self, what):
        """(trial, step, instance) for each."""
        file = self.storage / "events"
        rows = map(str.split, file.read_text().splitlines() if file.exists() else ())
        return [(int(row[0]), int(row[2]), row[3]) for row in rows if row[1] == what]

    def trial_on(self, instance):
        """The latest that began there, once there is one."""
        return wait_until(
            lambda: [n for n, _, at in self.events("began") if at == instance], BOOT_S
        )[-1]

    def open(self, trial=None):
        (self.storage / ("gate" if trial is None else f"gate-{trial}")).touch()


def newest(cloud, role, after):
    """The instance that was started next after those in `after`."""
    listed = wait_until(lambda: cloud.instances(False, role)[after:], BOOT_S)
    return listed[0]["InstanceId"]


def described(cloud, id):
    return next(one for one in cloud.instances(live=False) if one["InstanceId"] == id)


def supervisor_log(host):
    log = host.home / ".clustertool/supervisor/supervisor.log"
    return log.read_text() if log.exists() else ""


def check_one_master_at_a_time(cloud, acts):
    """`acts` has each master's call that changed something, and the other masters alive then."""
    assert len({caller for caller, _ in acts}) > 1
    for caller, others in acts:
        successors = [
            id for id in others if int(generation(cloud, id)) > int(generation(cloud, caller))
        ]
        assert others == successors, f"{caller} acted beside {others}"
    for host in cloud.hosts():
        assert "Traceback" not in supervisor_log(host)


def generation(cloud, id):
    return tags(described(cloud, id))["clustertool:generation"]


def watch_masters(cloud):
    acts = []

    def note(call):
        alive = [one["InstanceId"] for one in cloud.instances(tags=MASTER)]
        acts.append((call.caller, [id for id in alive if id != call.caller]))

    for op in ("PutParameter", "RunInstances"):
        cloud.before(op, note, caller="i-*")
    return acts


def test_an_all_spot_night_ends_with_one_result_a_trial_and_nothing_running(cloud, project):
    cloud.set_price(PRICE)
    project.on_aws(2, limits={"budget_usd": 200}, timeouts={"silence": 10})
    project.fab("launch")
    first, acts, began = ids(cloud), watch_masters(cloud), json.loads(ledger_in(cloud))["started"]
    night = Night(cloud, project, 3, shutdown_when_done=True)
    on = {name: night.trial_on(id) for name, id in first.items()}
    laptop_calls = len([call for call in cloud.calls if call.caller == "alice"])

    # With a notice. The replacement is up while the trial is still saving.
    (night.storage / "slow-disk").touch()
    at = time.monotonic()
    cloud.give_notice(first["worker-1"], LONG_NOTICE_S)
    spare = newest(cloud, WORKER, after=2)
    print(f"from a worker's notice to the request: {time.monotonic() - at:.1f} s")
    assert pool_of(described(cloud, spare)) != pool_of(described(cloud, first["worker-1"]))
    host = cloud.host(spare).wait_for_boot()
    wait_until(lambda: host.logins() > 1, BOOT_S)
    assert len(night.events("began")) == 3
    (night.storage / "slow-disk").unlink()
    assert night.trial_on(spare) == on["worker-1"]
    assert cloud.host(first["worker-1"]).is_on
    cloud.reclaim(first["worker-1"])

    # Without one.
    at = time.monotonic()
    cloud.reclaim(first["worker-2"])
    assert night.trial_on(newest(cloud, WORKER, after=3)) == on["worker-2"]
    print(f"from a worker's loss to its trial's return: {time.monotonic() - at:.1f} s")

    # The master, which is gone before its successor has booted. A trial ends in between.
    cloud.next_boots("hang", tags=MASTER)
    at = time.monotonic()
    cloud.give_notice(first["master"], LONG_NOTICE_S)
    successor = newest(cloud, MASTER, after=1)
    print(f"from the master's notice to the request: {time.monotonic() - at:.1f} s")
    assert pool_of(described(cloud, successor)) != pool_of(described(cloud, first["master"]))
    wait_until(lambda: len(night.events("saved")) == 2)
    cloud.reclaim(first["master"])
    night.open(on["worker-1"])
    wait_until(lambda: night.events("ended"))
    at = time.monotonic()
    cloud.host(successor).release()
    wait_until(lambda: len(night.events("began")) == 6, BOOT_S)
    print(f"from the successor's boot to its first trial: {time.monotonic() - at:.1f} s")
    night.open()
    wait_until(lambda: not cloud.instances(), BOOT_S)

    assert len([call for call in cloud.calls if call.caller == "alice"]) == laptop_calls
    assert len(cloud.instances(live=False)) == 6
    check_one_master_at_a_time(cloud, acts)
    assert len(night.events("began")) == 6
    steps = {on["master"]: 3, on["worker-1"]: 3, on["worker-2"]: 2}
    assert sorted((n, step) for n, step, _ in night.events("ended")) == sorted(steps.items())
    rows = json.loads((night.storage / "sweeps/night/results.json").read_text())
    assert {row["params"]["n"]: row["metrics"]["score"] for row in rows} == steps
    assert [(row["state"], row["attempts"]) for row in rows] == [("succeeded", 2)] * 3
    assert all(row["history"][-1]["checkpoint"].endswith(".ckpt") for row in rows)

    cloud.settle()
    assert json.loads(ledger_in(cloud))["started"] == began
    # Each of the three that EC2 took back counts until a look at the instances shows it gone.
    unnoticed_usd = 3 * QUIET_POLL_S * PRICE / 3600
    assert -0.3 < project.json("cost")["spent_usd"] - true_bill(cloud) < 0.3 + unnoticed_usd
    told = ("one had shutdown_when_done", "Reclaimed", "The master was reclaimed")
    cost = project.json("cost")  # the two markets have one price here
    assert cost["on_demand_usd"] == pytest.approx(cost["spent_usd"])
    morning = said(project.fab("status"))
    assert all(words in morning for words in told), morning
    assert project.json("results") == rows
    assert project.json("results", "--collect") == rows
    project.fab("shutdown")
    assert list(cloud.leftovers()) == ["file_systems"]


def test_after_a_master_vanishes_launch_adopts_what_its_backup_never_knew(cloud, project):
    cluster = project.on_aws(2, master={"slots": 0}, timeouts={"silence": 10})
    project.fab("launch")
    quick = {"name": "quick", "command": "echo score={{n}}", "parameters": {"n": [1]}}
    assert cluster.submit(quick).wait().ok
    first, night = ids(cloud), Night(cloud, project, 4)
    on = {name: night.trial_on(first[name]) for name in ("worker-1", "worker-2")}

    # From here on the backup hangs, as on a storage that does not answer, and the sweep goes on.
    draft = night.storage / "supervisor/.store.sqlite.new"
    wait_until(lambda: not draft.exists())
    os.mkfifo(draft)
    draft.chmod(0o666)
    project.write("more.yaml", quick | {"parameters": {"n": [2]}})
    refusal = project.fab("run-grid-search", "--sweep", "more.yaml", "--detach", expect=1)
    assert "would be lost with it" in said(refusal)
    project.fab("cancel", "--name", "quick")
    night.open(on["worker-1"])
    wait_until(lambda: len(night.events("began")) == 3)

    cloud.reclaim(first["master"])
    cloud.settle()
    draft.unlink()
    assert all(part in said(project.fab("status")) for part in ("lost its master", "fab launch"))
    assert project.json("list-clusters")[0]["state"] == "orphaned"
    night.open(on["worker-2"])
    wait_until(lambda: len(night.events("ended")) == 2)

    project.fab("launch")
    assert ids(cloud) == first | {"master": newest(cloud, MASTER, after=1)}
    assert generation(cloud, instance_of(cloud, "master")) == "2"
    wait_until(lambda: len(night.events("began")) == 4)
    assert not night.events("saved")

    worker = host_of(cloud, "worker-2")
    rebooted = night.trial_on(worker.id)
    worker.reboot()
    wait_until(lambda: len(night.events("began")) == 5, BOOT_S)
    assert night.events("began")[-1] == (rebooted, 2, worker.id)
    assert worker.runs("clustertool-deadline")

    night.open()
    results = project.load().sweep("night").wait(BOOT_S)
    assert results.ok
    assert sorted(result.attempts for result in results) == [1, 1, 1, 2]
    assert sorted(n for n, _, _ in night.events("ended")) == [0, 1, 2, 3]
    assert (len(night.events("began")), len(cloud.instances(live=False))) == (5, 4)
    (kept,) = project.json("results", "--name", "quick")
    assert (kept["state"], kept["attempts"]) == ("succeeded", 1)

    # With no capacity, a noticed master says so and keeps asking. `shutdown` ends them both.
    cloud.set_capacity(0, market="spot")
    cloud.give_notice(instance_of(cloud, "master"), LONG_NOTICE_S)
    wait_until(lambda: "no successor: AWS has no spot capacity" in said(project.fab("status")))
    cloud.set_capacity(None, market="spot")
    assert pool_of(described(cloud, newest(cloud, MASTER, after=2)))[2] == "spot"
    assert "may lack" not in said(project.fab("shutdown"))
    assert list(cloud.leftovers()) == ["file_systems"]


def test_a_handover_survives_a_restart_a_full_quota_a_bad_boot_and_the_laptop(cloud, project):
    cloud.set_quota(6, "standard", "spot")
    project.on_aws(2, master={"slots": 0}, timeouts={"silence": 10})
    project.fab("launch")
    first, acts = ids(cloud), watch_masters(cloud)
    night, old = Night(cloud, project, 2, "--hosts", "worker-1"), host_of(cloud, "master")
    night.trial_on(first["worker-1"])
    follower = Background("run-grid-search", "--hosts", "worker-1")
    follower.expect("night")

    # The idle worker makes room. The first successor's request is answered to no one, as the
    # process dies, and its boot fails. The second is ready while the old master still lives.
    def kill_the_supervisor(call):
        if not call.error:
            killing.cancel()
            old.run(f"kill -9 {supervisor_pids(old)[0]}")

    killing = cloud.after("RunInstances", kill_the_supervisor)
    cloud.next_boots("broken-systemctl", tags=MASTER)
    cloud.give_notice(old.id, LONG_NOTICE_S)
    second = cloud.host(newest(cloud, MASTER, after=2))
    assert {one["InstanceId"] for one in cloud.instances()} == {
        old.id,
        first["worker-1"],
        second.id,
    }
    wait_until(lambda: f"its successor is {second.id}" in said(project.fab("status")))
    wait_until(lambda: f"waits for the end of {old.id}" in supervisor_log(second), BOOT_S)
    night.open(night.trial_on(first["worker-1"]))
    wait_until(lambda: night.events("ended"))
    later = {"name": "later", "command": "echo score={{n}}", "parameters": {"n": [1]}}
    project.fab("run-grid-search", "--sweep", project.write("later.yaml", later), "--detach")
    assert len(night.events("began")) == 1, "a master that is handing over starts nothing"
    cloud.set_quota(100)
    cloud.backdate(second.id, 200)  # the notice has run out, so it ends the old one itself
    wait_until(lambda: len(night.events("began")) == 2, BOOT_S)
    assert not old.is_on
    assert night.events("began")[-1][2] == first["worker-1"]
    assert project.load().sweep("later").wait(BOOT_S).ok
    wait_until(lambda: len(cloud.instances()) == 3)

    # It is reclaimed in its turn. Its successor cannot install itself, and `launch` steps in.
    (night.storage / "supervisor/kit.tar.gz").unlink()
    cloud.next_boots("hang", tags=MASTER)
    cloud.give_notice(second.id, LONG_NOTICE_S)
    third = cloud.host(newest(cloud, MASTER, after=3))
    cloud.reclaim(second.id)
    words = said(project.fab("status"))
    assert "A new master is taking over" in words, words
    launch = Background("launch")
    launch.expect("master: booting")
    third.release()
    assert "3 of 3 nodes ready" in launch.end()
    assert (ids(cloud)["master"], generation(cloud, third.id)) == (third.id, "4")
    night.open()
    assert "2 succeeded" in follower.end()
    assert [row["attempts"] for row in project.json("results", "--name", "night")] == [1, 1]
    check_one_master_at_a_time(cloud, acts)

    # `shutdown` finds a successor that EC2 does not list yet.
    cloud.lag = 8
    cloud.next_boots("hang", tags=MASTER)
    cloud.give_notice(third.id, LONG_NOTICE_S)
    newest(cloud, MASTER, after=4)
    cloud.reclaim(third.id)
    project.fab("shutdown")
    assert list(cloud.leftovers()) == ["file_systems"]


def test_a_master_that_is_done_outstays_its_workers_until_its_backup_works(cloud, project):
    cluster = project.on_aws(1, master={"slots": 0})
    project.fab("launch")
    wait_until_started(cluster.submit(project.aws_sweep(1, shutdown_when_done=True)), 1)
    storage = storage_of(cloud)
    draft = storage / "supervisor/.store.sqlite.new"
    wait_until(lambda: not draft.exists())
    draft.mkdir()
    (storage / "gate").touch()
    wait_until(lambda: len(cloud.instances()) == 1, 200)
    assert not (storage / "sweeps/sweep/results.json").exists()
    draft.rmdir()
    wait_until(lambda: not cloud.instances())
    (row,) = json.loads((storage / "sweeps/sweep/results.json").read_text())
    assert row["state"] == "succeeded"
