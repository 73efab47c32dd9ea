"""`launcher: ray`, with real Ray. It runs only in the lab, where nothing may even try to leave."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from tests.support import lab as lab_module
from tests.support.faults import kill_one
from tests.support.helpers import ROOT, log_of, states, wait_until
from tests.support.host_gpus import give_gpus
from tests.support.ray_runs import ACTIVATE, ASKED, BIN, DRIVER, on_ray, stray_packets, traces

RAYLET = "--raylet_socket_name=/tmp/ray-trial-"
EXAMPLE = "remote/examples/tune_digits.py"
WAITER = "echo '[] started'; sleep 999"  # starts sooner, where Ray is to be broken under it

# The user's own Ray, which does not go through clustertool. It answers each request once.
OTHER_RAY = """
import os, pathlib, time
pathlib.Path.home().joinpath("ray_bootstrap_config.yaml").write_text("{}")  # or it probes clouds
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
)
import ray
ray.init(address="local", num_cpus=1, resources={"TPU": 0}, include_dashboard=False)
for name in ("first", "second"):
    while not os.path.exists(f"/srv/{name}"):
        time.sleep(0.05)
    answer = f"{ray.get(ray.remote(lambda: 'alive').remote())} {len(ray.nodes())}"
    pathlib.Path(f"/srv/{name}-answer").write_text(answer)
time.sleep(999)
"""


def assert_kept_inside(host):
    assert stray_packets(host.run("cat /proc/net/snmp")) == (0, 0)
    assert not re.search(r"Ip6OutNoRoutes\s+[1-9]", host.run("cat /proc/net/snmp6; true"))


@pytest.fixture
def hosts(lab):
    hosts = lab.start(2)
    yield hosts
    for host in hosts:
        assert_kept_inside(host)


def cluster_of(lab, project, activate=ACTIVATE, **keys):
    project.write("src/driver.py", DRIVER)
    project.write("src/asked.py", ASKED)
    # Ray starts a Python for each core, and the machine may have many.
    env = {"OMP_NUM_THREADS": 1, "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    return project.on(lab, activate=activate, env=env, **keys)


def signal_all(host, name, text):
    host.run(f"kill -{name} {' '.join(map(str, host.runs(text)))}; true")


def wait_for_text(sweep, text, times=1):
    def has_come():
        time.sleep(0.3)  # each look starts a shell, and Ray needs the cores
        return "failed" in states(sweep) or log_of(sweep).count(text) >= times

    wait_until(has_come, 280)


def wait_until_ready(sweep, times=1):
    wait_for_text(sweep, "] started", times)
    assert states(sweep) == ["running"], log_of(sweep)


def epochs_of(sweep):
    return [row["epoch"] for row in sweep.history() if "val_loss" in row]


def test_a_gpu_head_and_a_cpu_worker_form_a_closed_ray_that_goes_with_its_driver(
    lab, project, hosts
):
    worker, head = hosts
    give_gpus(head)
    cluster = cluster_of(lab, project, activate=f"set -eu; {ACTIVATE}; gate=/srv/gate")
    stranger = "(RAY_AUTH_TOKEN=wrong python -c 'import ray; ray.init()' || :) 2>&1 | tail -n 9"
    command = f"python src/driver.py $gate; {stranger} >/srv/refusal; exit 7"
    flags = ["--nodes", "2", "--launcher", "ray", "--name", "closed", "--detach"]
    project.fab("run-distributed", "--command", command, *flags)
    sweep = cluster.sweep("closed")
    wait_until_ready(sweep)
    assert 'nodes [["node2", 4.0], ["node1", 0]]' in log_of(sweep)
    token = head.run("cat $(find .clustertool -name ray-token)")
    for host in hosts:
        assert traces(host)
        assert not host.runs(token)
        assert host.run("stat -c %a /tmp/ray-trial-*").split() == ["700"]
        # Each of these asks for the token. No dashboard or client server is among them.
        for name in re.findall(r'\(\("([^"]+)"', host.run("ss -Hltnp")):
            assert re.match(r"raylet|gcs_server|python$|ray::(IDLE|RuntimeEnv|whoami)", name)
        assert not host.runs("dashboard.py") + host.runs("ray.util.client")
    (lab.shared / "gate").touch()
    (result,) = sweep.wait()
    assert (result.state, result.metrics["score"]) == ("failed", 1)
    assert "worker.py" not in result.metrics
    assert "exit 7" in result.reason
    assert "AuthenticationError" in (lab.shared / "refusal").read_text()
    assert "clustertool:" not in log_of(sweep)
    for host in hosts:
        assert not traces(host)
        assert not host.run("ls -A | grep -i ray; ls -d /tmp/ray 2>/dev/null; true")
    assert not worker.runs("ray::")


@pytest.mark.timeout(900)
def test_however_a_trial_is_stopped_its_ray_is_gone_and_the_users_own_is_not(lab, project, hosts):
    head, worker = hosts
    (lab.shared / "other.py").write_text(OTHER_RAY)
    head.spawn(f"{BIN}/python /srv/other.py")
    idle = {"ignore": ["ray", "other"]}  # or it would block the slot
    cluster = cluster_of(lab, project, shared={"path": "/srv"}, idle=idle)

    def other_answers(name):
        (lab.shared / name).touch()
        answer = lab.shared / f"{name}-answer"
        return wait_until(lambda: answer.exists() and answer.read_text())

    asks = "python src/driver.py /srv/gate"
    command = f"case $CLUSTERTOOL_ATTEMPT in 1|4) {asks};; *) {WAITER};; esac"
    sweep = cluster.submit(on_ray("stopped", command))
    wait_until_ready(sweep)
    assert other_answers("first") == "alive 1"
    sweep.cancel()
    assert "saved 2" in log_of(sweep)  # both nodes still served it
    assert not traces(head) + traces(worker)

    sweep.resume()
    wait_until_ready(sweep, 2)
    assert kill_one(head, "attempts/*/claim")
    wait_until_ready(sweep, 3)  # a lost runner is no failure of the trial's
    for host in hosts:
        wait_until(lambda host=host: len(host.run("ls -d /tmp/ray-trial-*").split()) == 1)
    assert_kept_inside(worker)
    worker.reboot()  # by cutting its power
    wait_until_ready(sweep, 4)  # nor is that
    assert 'nodes [["node1", 0], ["node2", 0]]' in log_of(sweep).rpartition("[] started")[2]
    assert len(head.runs(RAYLET)) == 1
    cluster.kill_python(head.name, trials_only=True)
    assert [result.state for result in sweep.wait()] == ["killed"]
    assert not traces(head) + traces(worker)

    sweep.resume()
    wait_until_ready(sweep, 5)
    for host in hosts:  # with the runners held, so that it is not they who end the raylets
        signal_all(host, "STOP", " serve ")
        signal_all(host, "KILL", "raynode/keep.py {")  # as the kernel might, for want of memory
    wait_until(lambda: not head.runs(RAYLET) + worker.runs(RAYLET))
    for host in hosts:
        signal_all(host, "CONT", " serve ")
    sweep.wait()
    assert not traces(head) + traces(worker)
    assert other_answers("second") == "alive 1"


@pytest.mark.timeout(900)
def test_a_ray_that_cannot_form_or_breaks_says_where_and_why(lab, project, hosts):
    import ray._version

    head, worker = hosts
    # On the worker, Ray is absent, stuck or another, as /srv/fault says.
    activate = (
        f"clustertool_path=$PATH; {ACTIVATE}; case $(hostname)-$(cat /srv/fault) in "
        "node2-absent) PATH=$clustertool_path;; node2-stuck) python() { sleep 999; };; esac"
    )
    (lab.shared / "fault").touch()
    cluster = cluster_of(lab, project, activate=activate)

    names = (f"try-{n}" for n in range(9))

    def failure(fault, meanwhile=lambda sweep: None, **keys):
        (lab.shared / "fault").write_text(fault)
        sweep = cluster.submit(on_ray(next(names), WAITER, **keys))
        meanwhile(sweep)
        (result,) = sweep.wait()
        assert result.state == "failed"
        assert ("] started" in log_of(sweep)) == (fault == "killed")  # else no driver runs
        assert not result.metrics
        assert not traces(head) + traces(worker)
        return result.log_tail

    def kill_raylet(sweep):
        wait_until_ready(sweep)
        signal_all(worker, "KILL", RAYLET)

    assert "has Ray on node2. Add `pip install ray`" in failure("absent")
    for seconds in (10, 30, 90):  # on a busy machine, the head itself may not be up by then
        late = failure("stuck", join_timeout=seconds)
        if "Ray did not start on node1" not in late:
            break
    assert f"clustertool: node2 ({worker.address}) did not join Ray within {seconds}s" in late
    death = failure("killed", kill_raylet)
    assert f"Ray's raylet on node2 ({worker.address}) ended" in death
    assert "raylet.out" in worker.run(f"ls {re.search('logs are in (.*)[.]', death)[1]}")

    version = Path(ray._version.__file__).resolve()
    (lab.shared / "version").write_text(version.read_text().replace(ray.__version__, "2.60.0"))
    # Its compiled form is covered too, and only this host sees either.
    worker.run(
        f"mount --bind /srv/version {version}; mount -t tmpfs none {version.parent}/__pycache__",
        "root",
    )
    mismatch = failure("another")
    assert re.search(
        f"node2 .* has Ray 2.60.0 .*, but node1 .* has Ray {ray.__version__}", mismatch
    )


def test_two_rays_of_two_local_nodes_each_share_one_machine(lab, project, tmp_path):
    assert os.environ[lab_module.INSIDE]
    before = stray_packets(Path("/proc/net/snmp").read_text())
    project.write("src/driver.py", DRIVER)
    project.write("src/asked.py", ASKED)
    deep = tmp_path / ("long" * 20)  # no socket of Ray's would fit in it
    deep.mkdir()
    env = {"TMPDIR": str(deep), "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}
    cluster = project.local(workers=3, env=env)
    command = f"python src/driver.py '{project.gate}' {{{{n}}}}"
    sweep = cluster.submit(on_ray("pair", command, parameters={"n": [1, 2]}))
    wait_for_text(sweep, "] started", 2)
    assert states(sweep) == ["running"] * 2, log_of(sweep)
    project.gate.touch()
    assert sweep.wait().ok
    assert log_of(sweep).count("score=1 2") == 2
    assert stray_packets(Path("/proc/net/snmp").read_text())[0] == before[0]


@pytest.mark.timeout(900)
def test_the_tune_example_takes_overrides_is_restored_and_exports_its_end(lab, project, hosts):
    import torch

    project.write(EXAMPLE, (ROOT / EXAMPLE).read_text())
    cluster = cluster_of(lab, project, shared={"path": "/srv"})
    text = (ROOT / "configs/ray-tune.yaml").read_text()
    # It has no end until the test gives it one.
    endless = text.replace("{{overrides}}", "{{overrides}} training.epochs=$(cat /srv/epochs)")
    endless += "stop_grace: 1h\n"  # it saves so often that no quiet moment may come
    (lab.shared / "epochs").write_text("1000000")
    lr = "training.config.lr=0.01 augment.copies=2"
    broken = cluster.submit(project.write("broken.yaml", endless), overrides=lr, name="broken")
    wait_for_text(broken, "epoch=11 ")
    broken.cancel()
    assert "Stop signal received" in log_of(broken)
    epochs = int(broken.results()[0].metrics["epoch"]) + 3
    (lab.shared / "epochs").write_text(str(epochs))
    broken.resume()
    (resumed,) = broken.wait()
    assert (resumed.state, resumed.attempts) == ("succeeded", 2), log_of(broken)
    assert log_of(broken).count("epoch=1 ") == 1
    assert epochs_of(broken) == list(range(1, epochs + 1))

    def run(name, text, overrides):
        file = project.write(f"{name}.yaml", text)
        words = ["--sweep", str(file), "--name", name, "--set", overrides]
        (row,) = project.json("run-grid-search", *words)
        assert not {"pid", "worker.py"} & set(row["metrics"])
        project.fab("fetch", "--best")
        return row, project.results / name / row["trial"]

    row, folder = run("whole", text, f"{lr} training.epochs={epochs}")
    assert row["metrics"]["val_loss"] == resumed.metrics["val_loss"]
    assert json.loads((folder / "params.json").read_text())["training.config.lr"] == 0.01
    (fetched,) = broken.fetch(best=True)
    ends = [torch.load(f / "checkpoints/final/state.pt") for f in (folder, fetched.folder)]
    torch.testing.assert_close(ends[0]["model"], ends[1]["model"], rtol=0, atol=0)

    (final,) = lab.shared.glob("**/whole/*/checkpoints/final")
    start = f"resume_from: /srv/{final.relative_to(lab.shared)}\n"
    alone = text.replace("nodes: 2", "nodes: 1") + start
    row, folder = run("more", alone, f"training.config.lr=1e-3 training.epochs={epochs + 1}")
    assert epochs_of(cluster.sweep("more")) == [epochs, epochs + 1]
    settings = json.loads((folder / "checkpoints/final/params.json").read_text())
    state = torch.load(folder / "checkpoints/final/state.pt")
    assert (
        settings["training"]["config"]["lr"] == state["optimizer"]["param_groups"][0]["lr"] == 1e-3
    )
