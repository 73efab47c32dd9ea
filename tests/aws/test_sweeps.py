"""Sweeps on the EC2 stand-in."""

import base64
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.helpers import (
    ROOT,
    host_of,
    instance_of,
    log_of,
    said,
    states,
    storage_of,
    supervisor_pids,
    wait_until,
    wait_until_started,
)

pytestmark = pytest.mark.timeout(900)

FIVE_LINES = """\
name: test
provider: aws
aws: {region: us-west-2}
workers: {count: 2}
env: {OMP_NUM_THREADS: 1}
"""


def test_five_lines_launch_run_a_pytorch_grid_search_and_leave_only_the_storage(cloud, project):
    project.write("cluster.yaml", FIVE_LINES)
    project.write(
        "remote/examples/train_cnn.py", (ROOT / "remote/examples/train_cnn.py").read_text()
    )
    project.write("grid-search.yaml", (ROOT / "configs/grid-search.yaml").read_text())
    assert "fab launch" in said(project.fab("run-grid-search", expect=1))
    assert not cloud.leftovers()

    assert "after 1h idle" in said(project.fab("launch"))
    assert [one["InstanceLifecycle"] for one in cloud.instances()] == ["spot"] * 3
    rows = project.json("run-grid-search", "--set", "lr=1e-3,0.03 batch_size=64")
    assert [row["params"]["lr"] for row in rows] == [0.03, 0.001]
    assert rows[0]["metrics"]["val_accuracy"] > 0.95
    assert len({row["node"] for row in rows}) == 2

    hosts = [host_of(cloud, node) for node in ("master", "worker-1", "worker-2")]
    supervisor = supervisor_pids(hosts[0])
    project.write("wait.yaml", project.aws_sweep(3))
    project.fab("run-grid-search", "--sweep", "wait.yaml", "--detach")
    sweep = project.load().sweep()
    wait_until_started(sweep, 3)

    def training():
        return [bool(host.runs("waiter.py")) for host in hosts]

    project.fab("kill-python", "--hosts", "worker-1")
    assert training() == [True, False, True]
    project.fab("kill-python", "--hosts", instance_of(cloud, "worker-2"))
    assert training() == [True, False, False]
    assert [row["name"] for row in project.json("list-idle-instances")] == ["worker-1", "worker-2"]
    project.fab("kill-all-python")
    assert training() == [False] * 3
    assert supervisor_pids(hosts[0]) == supervisor != []
    assert states(sweep) == ["killed"] * 3

    words = said(project.fab("shutdown"))
    (file_system,) = cloud.leftovers()["file_systems"]
    assert cloud.leftovers() == {"file_systems": [file_system]}
    assert f"Kept: EFS {file_system}" in words
    assert project.json("results", "--name", "digits") == rows
    assert "val_accuracy" in project.fab("logs", "--name", "digits").stdout
    assert json.loads((project.results / "digits/results.json").read_text()) == rows


def test_a_sweep_outlives_the_laptop_the_supervisor_a_reboot_and_a_lost_mount(cloud, project):
    cluster = project.on_aws(0)
    project.fab("launch")
    master, storage = host_of(cloud, "master"), storage_of(cloud)

    def started():
        logs = storage.glob("sweeps/**/attempt-*.log")
        return sum("started" in log.read_text() for log in logs)

    project.write("grid-search.yaml", project.aws_sweep(3))
    project.fab("run-grid-search", "--detach")
    wait_until(lambda: started() == 1)
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(project.state) in str(p.info)]

    (trial,), (supervisor,) = master.runs("python3 waiter.py /"), supervisor_pids(master)
    master.run(f"kill -9 {supervisor}")
    assert states(cluster.sweep()) == ["queued", "queued", "running"]
    assert supervisor_pids(master) not in ([], [supervisor])
    assert master.runs("python3 waiter.py /") == [trial]

    cluster.close()
    master.reboot()
    wait_until(lambda: started() == 2)
    (storage / "gate").touch()
    wait_until(lambda: len(list(storage.glob("sweeps/**/result-*.json"))) >= 3 and started() == 4)
    results = cluster.sweep().wait()
    assert sorted(result.attempts for result in results) == [1, 1, 2]
    assert results.ok

    sweep = cluster.submit(project.aws_sweep(2, gate="second", name="later"))
    wait_until_started(sweep, 1)
    master.run("umount --lazy /home/ubuntu/shared", user="root")
    master.run(f"kill {master.runs('python3 waiter.py /')[0]}")
    wait_until(lambda: "setup-nfs" in " ".join(sweep.status().waiting_for))
    assert not master.runs("waiter.py")
    assert master.run("ls -A shared") == ""
    (storage / "second").touch()
    assert "master: mounted" in said(project.fab("setup-nfs"))
    assert "succeeded" in [str(result.state) for result in sweep.wait()]
    assert "already mounted" in said(project.fab("setup-nfs"))


def files_holding(text, *folders):
    """grep follows no link, and reads binary files too."""
    found = subprocess.run(
        ["grep", "-rlF", "-D", "skip", "--", text, *folders], capture_output=True, text=True
    )
    return found.stdout.splitlines()


def test_a_secret_reaches_programs_and_nothing_else(cloud, project, monkeypatch, tmp_path):
    secret = "hf_" + os.urandom(12).hex()
    monkeypatch.setenv("HF_TOKEN", secret)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    key = tmp_path / "home/.ssh/id_ed25519"
    key.parent.mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", key], check=True)
    length = "echo length=${#HF_TOKEN}"

    project.on_aws(1, secrets=["HF_TOKEN"], setup=["echo refused $HF_TOKEN; false"])
    messages = [said(project.fab("launch", expect=1))]
    assert "refused" in messages[0]
    cluster = project.on_aws(1, secrets=["HF_TOKEN"], setup=[f"{length} >~/from-setup"])
    messages.append(said(project.fab("launch")))
    ran = project.json("run-command", "--command", f"cat from-setup; {length}")
    assert [row["stdout"] for row in ran] == [f"length={len(secret)}\n" * 2] * 2

    waiting = project.aws_sweep(2)
    sweep = cluster.submit(waiting | {"command": f"{length}; {waiting['command']}"})
    wait_until_started(sweep, 2)
    assert log_of(sweep).count(f"length={len(secret)}") == 2
    for host in cloud.hosts():
        assert secret not in cloud.user_data(host.id) + str(host.processes())
    sweep.cancel()

    project.write("loud.yaml", {"command": "echo bad token $HF_TOKEN; false", "trials": [{"n": 1}]})
    messages.append(said(project.fab("run-grid-search", "--sweep", "loud.yaml", expect=1)))
    assert "bad token" in messages[-1]
    messages += [said(project.fab(*words)) for words in (["status"], ["results", "--json"])]
    messages.append(said(project.fab("shutdown")))
    assert secret not in " ".join(messages)

    on_aws = [cloud.folder / "disks", cloud.folder / "efs"]
    holders = files_holding(secret, *on_aws, project.state, project.folder)
    assert [Path(path).name for path in holders] == ["attempt-1.log"] * 2  # on EFS, and saved here
    assert all("/loud/" in path for path in holders)
    assert not files_holding(base64.b64encode(secret.encode()).decode(), *on_aws, project.state)
    for private in (os.environ["AWS_SECRET_ACCESS_KEY"], key.read_text().splitlines()[3]):
        assert not files_holding(private, *on_aws)
    assert "parameters" not in cloud.leftovers()
