"""The `ssh` provider: launch, sweeps and shutdown on real OpenSSH hosts."""

import os

import pytest

from tests.support.helpers import log_of, states, wait_until, wait_until_started

HABITS = """
import pathlib, sys
rate = sys.argv[1]
assert not pathlib.Path("logs").exists(), "another trial's files are in sight"
pathlib.Path("logs").mkdir()
pathlib.Path("logs/run.txt").write_text(rate)
pathlib.Path("model.pt").write_text("weights " + rate)
(pathlib.Path(__file__).resolve().parent / "beside.txt").write_text(rate)
target = float(pathlib.Path("../data/target").read_text())
print("val_loss:", abs(float(rate) - target))
"""


def test_the_four_commands_work_one_by_one(lab, project):
    hosts = lab.start(3)
    cluster = project.on(lab)
    project.write("grid-search.yaml", project.waiting_sweep(5, "/srv/go"))
    assert "3 of 3 nodes ready" in project.fab("launch").stdout
    project.fab("run-grid-search", "--detach")
    wait_until_started(cluster.sweep(), 3)
    assert [node["state"] for node in project.json("list-running-instances")] == ["busy"] * 3
    project.fab("kill-python", "--hosts", "node[2-3]")
    assert [node["name"] for node in project.json("list-idle-instances")] == ["node2", "node3"]
    project.fab("shutdown")
    assert states(cluster.sweep()) == ["cancelled"] * 3 + ["killed"] * 2
    assert not [host for host in hosts if host.runs("python")]


def test_setup_runs_in_parallel_once_a_node_and_again_when_it_changes(lab, project):
    first, _ = lab.start(1) + lab.start(1, home=lab.hosts[0])
    project.write("requirements.txt", "v1")
    together = "touch /srv/{{node}}; until [ -e /srv/node1 -a -e /srv/node2 ]; do sleep 0.1; done"
    keys = {"setup": [together, "echo {{node}} $(cat requirements.txt) >> ~/ran"]}
    keys["master"] = {"setup": "echo master-only on {{node}} >> ~/ran"}

    def launch():
        (first.home / "ran").unlink(missing_ok=True)
        assert all(node.ready for node in project.on(lab, **keys).launch())
        return sorted(first.run("cat ran; true").splitlines())

    assert launch() == ["master-only on node1", "node1 v1", "node2 v1"]
    project.write("waiter.py", "# other code")
    assert launch() == []
    project.write("requirements.txt", "v2")
    assert launch() == ["node1 v2", "node2 v2"]
    keys["master"] = {"setup": "echo changed >> ~/ran"}
    assert launch() == ["changed"]


def test_a_failed_setup_is_shown_and_its_node_takes_no_trials(lab, project):
    _, broken = lab.start(2)
    cluster = project.on(
        lab, setup="[ {{rank}} = 0 -o -e ~/mended ] || { echo no compiler; exit 4; }"
    )
    done = project.fab("launch", expect=1)
    assert "node2: `setup` failed, exit 4" in done.stderr
    assert "no compiler" in done.stderr
    results = cluster.submit({"command": "true {{n}}", "parameters": {"n": [1, 2, 3]}}).wait()
    assert {result.node for result in results} == {"node1"}
    broken.run("touch mended")
    project.fab("launch")


def test_setup_may_create_what_activate_needs(lab, project):
    lab.start()
    keys = {"activate": "source ~/env/bin/activate"}
    (node,) = project.on(lab, **keys).launch()
    assert "`activate` failed" in node.stage
    setup = ["python3 -m venv --without-pip ~/env", '[ "$(which python)" = ~/env/bin/python ]']
    assert project.on(lab, **keys, setup=setup).launch()[0].ready


@pytest.mark.parametrize("storage", ["own homes", "one home", "shared folder"])
@pytest.mark.parametrize("data", ["node:/srv/sets", "../sets"])
def test_scripts_with_real_habits_run_side_by_side(lab, project, storage, data):
    (first,) = lab.start()
    lab.start(home=first if storage == "one home" else None)
    for folder in (lab.shared / "sets", project.folder.parent / "sets"):
        folder.mkdir()
        (folder / "target").write_text("0.3")
    shared = {"shared": {"path": "/srv"}} if storage == "shared folder" else {}
    cluster = project.on(lab, slots=2, data={"../data": data}, **shared)
    project.write("train.py", HABITS)
    project.write("model.pt", "from a run on the laptop")
    sweep = {"command": "python3 train.py {{lr}}", "parameters": {"lr": [0.1, 0.2, 0.3, 0.5, 1, 2]}}
    results = cluster.submit(sweep | {"metric": {"name": "val_loss", "goal": "minimize"}}).wait()
    assert results.ok, results[-1].log_tail

    project.fab("fetch", "--best")
    (winner,) = (project.results / "sweep").iterdir()
    work = winner / "work"
    files = {str(p.relative_to(work)): p.read_text() for p in work.rglob("*") if p.is_file()}
    assert files == {"model.pt": "weights 0.3", "logs/run.txt": "0.3", "beside.txt": "0.3"}
    project.fab("fetch")
    assert len({path.read_text() for path in project.results.glob("sweep/*/work/model.pt")}) == 6
    assert bool(list(lab.shared.glob("test-*/sweeps/sweep"))) == bool(shared)


def test_data_is_uploaded_once_and_an_interrupted_upload_goes_on(lab, project):
    (host,) = lab.start()
    content = os.urandom(1 << 20) * 40
    (project.folder / "sets").mkdir()
    (project.folder / "sets/big").write_bytes(content)
    host.run("mkdir .clustertool; chmod 700 .clustertool")
    host.run("mount -t tmpfs -o size=20m,uid=2000 small /home/ubuntu/.clustertool", "root")
    cluster = project.on(lab, data={"data": "sets"}, max_workdir_mb=1)
    assert "No space left" in cluster.launch()[0].stage
    (inode,) = host.run("stat -c %i .clustertool/*/data/*.incoming/*").split()
    host.run("mount -o remount,size=100m /home/ubuntu/.clustertool", "root")
    for _ in range(2):
        assert cluster.launch()[0].ready
        assert host.run("stat -c %i .clustertool/*/data/*/big").split() == [inode]
    host.run("cp .clustertool/*/data/*/big /srv/copy")
    assert (lab.shared / "copy").read_bytes() == content
    assert cluster.submit({"command": "cmp data/big /srv/copy"}).wait().ok


@pytest.mark.parametrize(
    "keys", [{"shared": {"path": "/srv/unmounted"}}, {"data": {"d": "node:/srv/unmounted"}}]
)
def test_a_missing_folder_on_a_node_is_named_and_never_created(lab, project, keys):
    lab.start()
    project.on(lab, **keys)
    assert "/srv/unmounted" in project.fab("launch", expect=1).stderr
    assert not (lab.shared / "unmounted").exists()


def test_shutdown_stops_only_what_clustertool_started(lab, project):
    (host,) = lab.start()
    host.run("echo precious > thesis.txt")
    cluster = project.on(lab, setup="sleep 501 &", idle={"ignore": "sleep"})
    neighbour = project.on(lab, file="other.yaml", name="other", setup="sleep 502 &")
    neighbour.launch()
    own = host.spawn("python3 -c 'import time; time.sleep(503)'")
    cluster.run("sleep 504 &")
    sweep = cluster.submit({"command": "env -i setsid sleep 505 & echo started; sleep 506"})
    wait_until_started(sweep, 1)

    report = cluster.shutdown()
    assert report.ok
    assert [n for n in range(501, 507) if host.runs(f"sleep {n}")] == [502, 504]
    assert own in host.processes()
    assert not host.runs("serve test-")
    assert list(host.home.glob(".clustertool/test-*/sweeps/sweep/*/attempt-1.log"))
    assert cluster.shutdown(delete_storage=True).ok
    assert not list(host.home.glob(".clustertool/test-*"))
    assert list(host.home.glob(".clustertool/other-*/code/waiter.py"))
    assert (host.home / "thesis.txt").exists()
    assert log_of(sweep) == "started\n"


def test_shutdown_lists_a_node_that_it_cannot_check_and_finishes_later(lab, project):
    _, gone, never_up = lab.start(3)
    never_up.disconnect()
    cluster = project.on(lab, timeouts={"connect": 2, "silence": 2})
    wait_until_started(cluster.submit(project.waiting_sweep(2, "/srv/go")), 2)
    gone.disconnect()
    done = project.fab("shutdown", expect=1)
    assert "node2: " in done.stdout
    assert "node3" not in done.stdout
    assert states(cluster.sweep()) == ["cancelled"] * 2
    gone.reconnect()
    project.fab("shutdown")
    assert not gone.runs("python")


def test_get_hosts_writes_private_addresses_with_the_master_first(lab, project):
    a, b, c = lab.start(3)
    project.on(lab, ["node2", {"host": "node1", "slots": 4}, {"host": "node3", "slots": 0}])
    project.fab("get-hosts")
    files = {path.name: path.read_text().splitlines() for path in project.results.iterdir()}
    assert files == {
        "hosts": [f"{b.address} node2", f"{a.address} node1", f"{c.address} node3"],
        "hosts_alias": ["node2", "node1", "node3"],
        "hosts_address": [b.address, a.address, c.address],
        "hostfile": [f"{b.address} slots=1", f"{a.address} slots=4"],
    }


def test_a_host_that_comes_up_late_is_set_up_and_used(lab, project):
    _, late = lab.start(2)
    late.disconnect()
    cluster = project.on(lab, setup="touch ~/set-up", timeouts={"connect": 1})
    sweep = cluster.submit(project.waiting_sweep(2, "/srv/go"))
    wait_until(lambda: "node2: unreachable" in "".join(sweep.status().waiting_for))
    late.reconnect()
    wait_until_started(sweep, 2)
    assert (late.home / "set-up").exists()


def test_unreachable_is_not_dead(lab, project):
    _, host = lab.start(2)
    cluster = project.on(lab, timeouts={"connect": 1, "silence": 2})
    sweep = cluster.submit(project.waiting_sweep(2, "/srv/go"))
    wait_until_started(sweep, 2)
    host.disconnect()
    wait_until(lambda: sweep.status().waiting_for)
    (lab.shared / "go").touch()
    wait_until(lambda: not host.runs("waiter.py"))
    host.reconnect()
    assert [(r.state, r.attempts, r.metrics) for r in sweep.wait()] == [
        ("succeeded", 1, {"score": 1})
    ] * 2


def test_a_lost_nodes_trial_moves_to_a_new_folder_and_the_old_attempt_is_killed(lab, project):
    _, lost = lab.start(2)
    timeouts = {"connect": 1, "silence": 2, "node_lost": 2}
    cluster = project.on(lab, timeouts=timeouts, shared={"path": "/srv"})
    sweep = cluster.submit(project.waiting_sweep(2, "/srv/go-{{node}}"))
    wait_until_started(sweep, 2)
    lost.disconnect()
    (lab.shared / "go-node1").touch()
    results = sweep.wait()
    assert results.ok
    assert sorted((r.node, r.attempts) for r in results) == [("node1", 1), ("node1", 2)]
    assert len(list(lab.shared.glob("test-*/sweeps/sweep/[0-9a-f]*"))) == 3
    assert lost.runs("waiter.py")
    lost.reconnect()
    wait_until(lambda: not lost.runs("waiter.py"))
    assert sweep.results().ok


def test_a_reboot_costs_no_retry(lab, project):
    (host,) = lab.start()
    sweep = project.on(lab, timeouts={"silence": 2}).submit(project.waiting_sweep(1, "/srv/go"))
    wait_until_started(sweep, 1)
    host.power_off()
    (lab.shared / "go").touch()
    host.reboot()
    assert [(result.state, result.attempts) for result in sweep.wait()] == [("succeeded", 2)]


def test_a_node_that_cannot_start_trials_is_set_aside_and_fails_none(lab, project):
    _, broken = lab.start(2)
    sweep = project.on(lab).submit(project.waiting_sweep(8, "/srv/go-{{node}}"))
    wait_until_started(sweep, 2)
    broken.run("chmod 500 .clustertool/*/sweeps/sweep; touch /srv/go-node2")
    wait_until(lambda: "node2: cannot start trials" in "".join(sweep.status().waiting_for))
    (lab.shared / "go-node1").touch()
    assert sweep.wait().ok


def test_an_unreadable_file_is_reported_and_keeps_the_storage(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab)
    command = "echo w > model.pt; [ {{n}} = 2 ] || chmod 0 {{trial_dir}}/params.json"
    sweep = cluster.submit({"command": command, "parameters": {"n": [1, 2]}})
    sweep.wait()
    spoiled, whole = sorted(sweep.fetch(), key=lambda fetched: not fetched.error)
    assert "params.json cannot be read" in spoiled.error
    assert whole.error is None
    assert len(list(project.results.glob("sweep/*/work/model.pt"))) == 2
    assert not cluster.shutdown(delete_storage=True).ok
    assert len(list(host.home.glob(".clustertool/*/sweeps/sweep/*/work/model.pt"))) == 2


def test_submissions_during_a_long_setup_do_not_pile_up_on_the_node(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab, setup="echo ran >> /srv/setups; python3 waiter.py /srv/go")
    for _ in range(12):
        waiting = set(host.runs(" setup test-"))
        sweep = cluster.submit({"command": "true"})
        wait_until(lambda: set(host.runs(" setup test-")) - waiting)  # noqa: B023
    wait_until(lambda: len(host.runs(" setup test-")) == 2)
    (lab.shared / "go").touch()
    assert sweep.wait().ok
    assert (lab.shared / "setups").read_text() == "ran\n"


def test_a_reconnection_does_not_undo_a_sync(lab, project):
    (host,) = lab.start()
    cluster = project.on(lab, activate="cat ~/.clustertool/*/code/waiter.py >> /srv/seen")
    cluster.launch()
    project.write("waiter.py", "synced")
    cluster.sync()
    (lab.shared / "seen").unlink()
    host.run(f"kill {host.runs(' serve test-')[0]}")
    wait_until(lambda: host.run("cat /srv/seen; true"))
    assert (lab.shared / "seen").read_text() == "synced"


def test_a_host_that_is_gone_for_good_can_be_forgotten(lab, project):
    kept, gone = lab.start(2)
    assert project.on(lab).submit({"command": "true"}, hosts="node2").wait().ok
    gone.power_off()
    project.on(lab, ["node1"], timeouts={"connect": 1})
    assert "--forget NODE" in project.fab("shutdown", expect=1).stdout
    project.fab("shutdown", "--forget", "node3", expect=2)
    project.fab("shutdown", "--forget", "node2", "--delete-storage", "--yes")
    assert not list(kept.home.glob(".clustertool/test-*"))
    project.fab("shutdown")
