"""`supervisor: master` on plain SSH hosts that share no storage."""

import contextlib
import json
import re
import shutil
from unittest import mock

import pytest

from clustertool.errors import InputError
from clustertool.model.plan import Metric
from clustertool.providers.hosts.shutdown import scope
from clustertool.ssh.logins import Credentials
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.hosting import user_service
from clustertool.supervisor.hosting.ssh_client import SshClient
from clustertool.util.progress import progress
from tests.support.helpers import log_of, said, states, wait_until, wait_until_started
from tests.support.own_master import SUPERVISOR, left_on, supervisor_folder

SECRET = "s3cret 'value' $HOME"
SCORE = """
import os, sys
print("on", os.environ["CLUSTERTOOL_NODE"], open("inputs/word").read(), len(os.environ["TOKEN"]))
print(f"score={sys.argv[1]}")
"""
SCORES = {
    "command": "python3 score.py {{x}}",
    "parameters": {"x": [2, 1, 3]},
    "metric": {"name": "score", "goal": "minimize"},
}
KEYS = {
    "supervisor": "master",
    "secrets": ["TOKEN"],
    "data": {"inputs": "../inputs"},
    "timeouts": {"connect": "3s", "silence": "10s"},
}


@pytest.fixture
def hosts(lab, project, monkeypatch):
    hosts = lab.start(2)
    hosts[0].offer_packages()
    monkeypatch.setenv("TOKEN", SECRET)
    project.write("../inputs/word", "first")
    project.write("score.py", SCORE)
    return hosts


def files_with(content, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if not path.is_symlink() and content in path.read_bytes()]


def files_with_the_secret(*folders):
    return files_with(b"s3cret", *folders)


def test_a_cluster_runs_from_its_master_and_shuts_itself_down(lab, project, hosts, monkeypatch):
    lab.start(1)
    master, worker, spare = hosts = lab.hosts
    cluster = project.on(lab, ["node1", "node2"], **KEYS)
    with none_of_the_users_logins_travel(lab, cluster, monkeypatch):
        a_first_submission_installs_it_and_the_master_passes_on_the_data(project, cluster, hosts)
    data_that_is_misspelt_is_not_taken_from_the_master(lab, project)
    with monkeypatch.context() as patch:
        patch.delenv("TOKEN")
        no_command_needs_the_secrets_or_the_replica(project)
    the_supervisor_is_no_ones_work(project, cluster, master)
    no_trial_starts_without_its_secrets(project, cluster, master)

    cluster = project.on(lab, ["node1", "node3"], **KEYS)
    (added,) = cluster.submit(
        {**SCORES, "parameters": {"x": [5]}}, name="added", hosts="node3"
    ).wait()
    assert (added.state, added.node) == ("succeeded", "node3")
    with monkeypatch.context() as patch:
        patch.delenv("TOKEN")
        printed = said(project.fab("launch"))
    assert all(words in printed for words in ("the secrets are kept in", "2 of 2 nodes ready"))
    assert left_on(worker) == []

    ending = {"on_finish": ["cp {{sweep_dir}}/results.csv /srv"], "shutdown_when_done": True}
    search = {"method": "bayes", "run_cap": 3, "parameters": {"x": {"min": 1.0, "max": 2.0}}}
    gated = {"command": "python3 waiter.py /srv/last && python3 score.py {{x}}"}
    cluster.submit({**SCORES, **search, **gated, **ending}, name="last", hosts="node1")
    cluster.close()
    spare.power_off()
    (lab.shared / "last").touch()
    wait_until(lambda: not left_on(master))
    assert not files_with_the_secret(master.home, worker.home, spare.home, project.state)
    rows = project.json("results")
    assert [row["state"] for row in rows] == ["succeeded"] * 3
    news = project.fab("status").stdout.partition("\n\n")[0]
    assert all(words in news for words in ("shutdown_when_done", "last finished", rows[0]["trial"]))
    assert len((lab.shared / "results.csv").read_text().splitlines()) == 4
    assert (project.results / "last/results.csv").exists()
    status = cluster.status()
    assert (status.launched, status.stale, left_on(master)) == (False, None, [])
    assert re.match(r"the line .* may be left .* fab shutdown$", status.missing["node3"])
    spare.reboot()

    worst = cluster.sweep().set_metric(Metric("score", "maximize")).best
    assert worst.trial == rows[-1]["trial"]
    assert cluster.submit(SCORES, name="again").wait().ok
    assert cluster.sweep("last").results().best.trial == worst.trial
    assert cluster.shutdown().ok
    assert (cluster.missing_nodes(), [*filter(left_on, hosts)]) == ({}, [])


@contextlib.contextmanager
def none_of_the_users_logins_travel(lab, cluster, monkeypatch):
    held = Credentials("/laptop/agent", {"/laptop/key": "phrase"}, {"me@laptop": "password"})
    cluster._context.pool.keyring.refresh(held)
    sent, exchange = [], SshClient._exchange

    def record(client, master, line):
        sent.append(json.loads(line))
        return exchange(client, master, line)

    with monkeypatch.context() as patch:
        patch.setattr(SshClient, "_exchange", record)
        yield
    assert {any(one["credentials"].values()) for one in sent} == {False}
    assert "/laptop/" not in str(sent)
    private = lab.key.read_bytes().splitlines()[4]
    assert not files_with(private, *(host.home for host in lab.hosts))
    assert not any(host.runs("s3cret") for host in lab.hosts)


def data_that_is_misspelt_is_not_taken_from_the_master(lab, project):
    keys = {**KEYS, "data": {"inputs": "../inptus"}}
    with pytest.raises(InputError, match="inptus does not exist on this machine"):
        project.on(lab, ["node1", "node2"], "misspelt.yaml", **keys).submit(SCORES)


def a_first_submission_installs_it_and_the_master_passes_on_the_data(project, cluster, hosts):
    master, worker, _ = hosts
    with mock.patch.object(progress, "begin", wraps=progress.begin) as begin:
        progress.begin("submitting")
        sweep = cluster.submit(SCORES, hosts="node2")
    steps = [call.args[0] for call in begin.call_args_list]
    assert "submitting" in steps[steps.index("installing the supervisor") :]
    assert sweep.wait().best.params == {"x": 1}
    assert log_of(sweep).count(f"on node2 first {len(SECRET)}") == 3
    assert not (project.state / "clusters/test/supervisor.pid").exists()
    (file,) = files_with_the_secret(master.home, worker.home, project.state)
    assert (file.parent, file.stat().st_mode & 0o777) == (
        master.home / ".clustertool/secrets",
        0o600,
    )
    assert f"/home/ubuntu/.clustertool/secrets/{file.name} on node1" in " ".join(sweep.notices)

    project.write("../inputs/word", "second")
    sweep = cluster.submit(SCORES, hosts="node2")
    assert sweep.wait().ok
    assert log_of(sweep).count("on node2 second") == 3
    project.write("note.txt", "hello")
    project.fab("sync")
    assert {one.stdout for one in cluster.run("cat .clustertool/test-*/code/note.txt")} == {"hello"}


def no_command_needs_the_secrets_or_the_replica(project):
    for path in (project.state / "clusters/test").glob("store.sqlite*"):
        path.write_text("damaged " * 1000)
    assert [row["params"]["x"] for row in project.json("results")] == [1, 2, 3]
    ran = project.json("run-command", "--command", "echo ${#TOKEN}")
    assert [row["stdout"] for row in ran] == [f"{len(SECRET)}\n"] * 2


def the_supervisor_is_no_ones_work(project, cluster, master):
    before = master.runs(SUPERVISOR)
    assert [node.state for node in cluster.nodes()] == ["idle"] * 2
    sweep = cluster.submit(project.waiting_sweep(1, "/srv/never"), name="killed", hosts="node1")
    wait_until_started(sweep, 1)
    (stopped,) = cluster.kill_python("node1")
    assert all(process.attempt for process in stopped.value)
    assert (states(sweep), master.runs(SUPERVISOR)) == (["killed"], before)


def no_trial_starts_without_its_secrets(project, cluster, master):
    command = "python3 waiter.py /srv/gate && python3 score.py {{x}}"
    sweep = cluster.submit({**SCORES, "command": command}, name="rebooted", hosts="node1")
    wait_until_started(sweep, 1)
    shutil.rmtree(master.home / ".clustertool/secrets")
    cluster.close()  # a new connection gives up sooner than an old one
    master.power_off()
    assert sweep.status().goes_on
    master.reboot()
    (master.lab.shared / "gate").touch()
    wait_until(lambda: "TOKEN was not given. Export it" in said(project.fab("status")))
    assert "succeeded" not in states(sweep)
    project.fab("resume")
    cluster._context.hosting.client.reset()  # or it would remember the silence for a while
    assert states(sweep) == ["succeeded"] * 3


def test_another_version_and_a_damaged_store_are_replaced(lab, project, hosts, monkeypatch):
    master = hosts[0]
    cluster = project.on(lab, ["node1"], shared={"path": "~"}, **KEYS)
    assert "/var/tmp/clustertool-2000/test-" in said(project.fab("launch"))
    assert not files_with_the_secret(master.home)
    assert master.run("stat -c %a /var/tmp/clustertool-2000{,/*}").split() == ["700", "600"]
    running = cluster.submit(project.waiting_sweep(1, "/srv/gate"))
    wait_until_started(running, 1)
    older, context = user_service.package_contents() | {"clustertool/old.py": b""}, cluster._context
    with monkeypatch.context() as patch:
        patch.setattr(user_service, "package_contents", lambda: older)
        user_service.install_service(context.hosting.master_agent().link, context.deployment())
    before = master.runs(SUPERVISOR)
    sweep = cluster.submit(SCORES, name="next")
    assert set(before).isdisjoint(master.runs(SUPERVISOR))
    (lab.shared / "gate").touch()
    assert (sweep.wait().ok, running.wait().ok) == (True, True)
    assert [trial.attempts for trial in running.results()] == [1]

    for path in supervisor_folder(master).glob("store.sqlite*"):
        with path.open("r+b") as file:
            file.write(b"damaged " * 100_000)
    assert "supervisor is damaged, so no trial starts" in said(project.fab("status"))
    assert cluster.launch()[0].ready
    assert states(sweep) == ["succeeded"] * 3
    assert cluster.shutdown().ok
    assert left_on(master) == []


def test_shutdown_stops_it_whatever_is_broken(lab, project, hosts, monkeypatch):
    master, worker = hosts
    keys = worker.home / ".ssh/authorized_keys"
    before = keys.read_bytes()
    cluster = project.on(lab, ["node1", "node2"], **KEYS)
    other = project.on(lab, ["node1"], "other.yaml", name="other", supervisor="master", slots=1)

    def start():
        sweep = cluster.submit(project.waiting_sweep(3, "/srv/never"))
        wait_until(lambda: master.runs("waiter.py /srv/never") and worker.runs("waiter.py"))
        return sweep

    sweep = start()
    cluster.close()
    master.power_off()
    report = cluster.shutdown()
    assert list(report.leftovers) == ["node1"]
    assert "It may keep the supervisor, with its secrets and key" in report.leftovers["node1"]
    assert (left_on(worker), keys.read_bytes()) == ([], before)
    master.reboot()
    assert cluster.shutdown().ok
    assert (left_on(master), states(sweep)) == ([], ["cancelled"] * 3)

    sweep = start()
    master.run(f"kill -STOP {master.runs(SUPERVISOR)[0]}")
    (project.state / "clusters/test/store.sqlite").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(scope, "SUPERVISOR_S", 1)
        report = cluster.shutdown()
    assert (report.leftovers, report.cancelled, states(sweep)) == ({}, 3, ["cancelled"] * 3)
    assert (project.results / sweep.name / "results.csv").exists()
    assert not any(map(left_on, hosts))
    assert (supervisor_folder(master) / "stopped").exists()

    start()
    first = StateFolder.of("test").read().id
    shutil.rmtree(project.state / "clusters/test")
    assert f"fab attach --id {first}" in said(project.fab("launch", expect=1))
    project.fab("attach", "--id", first)
    assert len(master.runs(SUPERVISOR)) == keys.read_text().count("clustertool:") == 1

    other.launch()
    shutil.rmtree(project.state / "clusters/test")
    assert "`test` is shut down" in said(project.fab("shutdown", "--yes"))
    assert other.submit({"command": "echo {{x}}", "parameters": {"x": [1]}}).wait().ok
    assert other.shutdown().ok
    assert not any(map(left_on, hosts))
