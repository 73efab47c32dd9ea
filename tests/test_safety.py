"""What other accounts can see, where secrets go, and what commands at the same time do."""

import base64
import contextlib
import gzip
import json
import multiprocessing
import os
import re
import signal
import sqlite3
import subprocess

import psutil
import pytest

from agent.files import TAIL_BYTES, tail_of
from clustertool import ClusterToolError
from clustertool.model.sweeps import Pulse
from clustertool.scheduler import events as e
from clustertool.store import replica
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import Store, opened
from clustertool.supervisor.client import supervisor_daemon
from clustertool.util.trace import masked
from tests.helpers import FAB, log_of, said, states, wait_until, wait_until_started
from tests.lab import UIDS
from tests.test_gathering import Gangs
from tests.test_scheduler import Rig


@pytest.fixture
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def holders(text, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if text.encode() in path.read_bytes())


def at_once(*commands):
    runs = [
        subprocess.Popen(
            [FAB, *command.split()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for command in commands
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0] * len(runs), outputs


def test_another_account_gets_nothing_from_a_local_cluster(lab, project, tmp_path, no_umask):
    def open_to_others():
        tmp_path.chmod(0o755)
        other = {"user": UIDS["other"], "group": UIDS["other"], "extra_groups": []}
        find = ["find", "state", "gate", "-readable", "-o", "-writable"]
        return subprocess.run(find, cwd=tmp_path, capture_output=True, text=True, **other).stdout

    def log_in(key):
        options = ["BatchMode=yes", "IdentitiesOnly=yes", "StrictHostKeyChecking=no"]
        options += ["UserKnownHostsFile=/dev/null", f"Port={(state.local / 'port').read_text()}"]
        ssh = ["ssh", "-F", "/dev/null", "-i", key, *(f"-o{option}" for option in options)]
        return subprocess.run([*ssh, "master@127.0.0.1", "true"], capture_output=True, text=True)

    cluster, state = project.local(0), StateFolder.of("test")
    project.gate.touch()
    cluster.submit(project.waiting_sweep(1)).wait()
    assert open_to_others().split() == ["gate"]
    for path in (state.socket, state.socket.parent, *state.local.glob("*_key")):
        assert not path.stat().st_mode & 0o077, path
    assert log_in(state.local / "client_key").returncode == 0
    assert "Permission denied (publickey)" in log_in(lab.key).stderr
    daemons = [psutil.Process(project.daemon_pid(name)) for name in ("supervisor", "local-server")]
    ours = [*daemons, *daemons[1].children(recursive=True)]
    listening = {c.laddr.ip for c in psutil.net_connections() if c.pid in [p.pid for p in ours]}
    assert listening == {"127.0.0.1"}

    for folder in (project.state, state.path.parent, state.path):  # as after `cp -r`
        folder.chmod(0o755)
    cluster.launch()
    assert open_to_others().split() == ["state", "state/clusters", "gate"]


def test_on_nodes_no_file_is_open_to_others_and_no_secret_is_kept(lab, project, monkeypatch):
    secret = "hf_" + os.urandom(12).hex()
    monkeypatch.setenv("TOKEN", secret)
    hosts = lab.start(2)
    for host in hosts:
        host.run("echo umask 0 >.bashrc")
    project.write("data/set", "rows")
    keys = {"secrets": ["TOKEN"], "shared": {"path": "/srv"}, "data": {"set": "data"}}
    cluster = project.on(lab, setup=["test -n $TOKEN"], **keys)
    command = "umask; python3 waiter.py /srv/go; echo refused $TOKEN; false"
    sweep = cluster.submit({"command": command, "nodes": 2, "before": ["true"]})
    wait_until_started(sweep, 1)
    assert "0000" in log_of(sweep)
    (claim,) = hosts[0].home.glob(".clustertool/*/nodes/*/attempts/*/claim")
    invitation = re.search(r'"secret": "(\w+)"', claim.read_text())[1]

    for host in hosts:
        found = "find /home/ubuntu/.clustertool /srv -readable -o -writable; true"
        assert host.run(found, "other").split() == ["/srv"]
    watcher = "cat /proc/*/cmdline 2>&- | grep -ac 'hf_[0-9a-f]' ; test -n $TOKEN"
    assert [result.stdout for result in cluster.run(watcher)] == ["0\n"] * 2
    arguments = str([process.info for process in psutil.process_iter(["cmdline"])])
    assert "waiter.py" in arguments
    assert secret not in arguments
    assert invitation not in arguments

    (lab.shared / "go").touch()
    assert sweep.wait().records()[0]["state"] == "failed"
    shown = [said(project.fab(*words)) for words in (["status"], ["results", "--json"])]
    packed = re.search(r'id="data"[^>]*>([^<]*)<', sweep.report().read_text())[1]
    shown.append(gzip.decompress(base64.b64decode(packed)).decode())
    assert "refused ***" in shown[-1]
    wait_until(lambda: not [p for host in hosts for p in host.home.glob("**/attempts/*")])
    everywhere = [project.state, project.folder, lab.shared, *(host.home for host in hosts)]
    assert not holders(invitation, *everywhere)
    shown.append(said(project.fab("shutdown")))
    assert secret not in str(shown)
    assert set(holders(secret, *everywhere)) <= {"attempt-1.log", "attempt-1.rank-1.log"}


def test_a_supervisor_that_lacks_a_secret_stores_nothing_of_a_log(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    waiting = project.waiting_sweep(1)
    waiting["command"] += "; echo refused $TOKEN; false"
    sweep = project.local(0, secrets=["TOKEN"]).submit(waiting)
    wait_until_started(sweep, 1)
    os.kill(project.daemon_pid("supervisor"), signal.SIGKILL)
    monkeypatch.delenv("TOKEN")
    project.gate.touch()
    wait_until(lambda: not sweep.status().unfinished)
    assert states(sweep) == ["failed"]
    assert "hunter2" not in said(project.fab("status"))
    assert not [name for name in holders("hunter2", project.state) if name.startswith("store")]


@pytest.mark.parametrize("rest", ["\nlast " + "x" * 3000, " last " + "x " * 1500])
def test_the_end_of_a_log_never_starts_within_a_secret(tmp_path, rest):
    secret = "hf_0123456789abcdef"
    (tmp_path / "log").write_text(f"token {secret}{rest.ljust(TAIL_BYTES - 10, 'y')}")
    assert masked(tail_of(tmp_path / "log"), [secret]).startswith("last ")


@pytest.mark.parametrize("news", [Pulse(invitation={"door": 1}), Pulse(ranks=(1, 1))])
def test_an_invitation_is_not_stored_and_a_new_supervisor_waits_to_hear_the_lead(news):
    rig = Gangs(a=1, b=1)
    rig.submit(1, nodes=2)
    (stored,) = rig.store.running()
    assert rig.running()[0].pulse.invitation
    assert not stored.pulse.invitation
    rig.started.remove((stored.key, "b"))
    rig.restart()
    assert (stored.key, "b") not in rig.started, "with no invitation, it would give up"
    rig.send(e.AttemptPulsed(stored.key, news, "a"))
    assert (stored.key, "b") in rig.started


def test_a_masters_store_names_no_file_on_this_machine(tmp_path):
    def catch_up():
        rig.store.commit()
        replica.catch_up(copy, "master", lambda at: replica.page_after(tmp_path / "original", at))

    rig, copy = Rig(tmp_path / "original", a=1), tmp_path / "copy"
    rig.submit(1)
    rig.store.mark_saved("s.0.1", tmp_path / "original")
    catch_up()
    rig.submit(1, "../elsewhere")
    with pytest.raises(ClusterToolError, match="a path where a name belongs"):
        catch_up()
    with opened(copy) as store, contextlib.closing(rig.store):
        assert ([sweep.name for sweep in store.sweeps()], store.saved_log("s.0.1")) == (["s"], None)


def _create_stores(folder, barrier):
    for n in range(40):
        barrier.wait(60)
        try:
            Store(folder / f"{n}.sqlite").close()
        except sqlite3.Error:
            barrier.abort()
            raise


def test_several_processes_can_be_first_to_use_a_store(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    users = [context.Process(target=_create_stores, args=(tmp_path, barrier)) for _ in range(3)]
    for user in users:
        user.start()
    for user in users:
        user.join()
    assert [user.exitcode for user in users] == [0] * 3


@pytest.mark.slow
def test_pairs_of_commands_at_once_corrupt_nothing(project):
    cluster, state = project.local(1), StateFolder.of("test")
    for name in "abc":
        command = "cat version; seq 200000 >numbers; echo n={{n}}"
        project.write(f"{name}.yaml", {"command": command, "parameters": {"n": [1, 2]}})
    project.write("version", "first\n")
    at_once("launch", "launch")
    project.write("version", "second\n")
    at_once("run-grid-search --sweep a.yaml", "sync", "run-grid-search --sweep b.yaml")
    for name in "ab":
        assert [(r.attempts, r.metrics["n"]) for r in cluster.sweep(name).results()] in (
            [(1, 1), (1, 2)],
            [(1, 2), (1, 1)],
        )
        assert log_of(cluster.sweep(name)).count("second") == 2
    assert [r.stdout for r in cluster.run("cat $CLUSTERTOOL_WORKDIR/version")] == ["second\n"] * 2

    # In either order, the trials are not left half-way, with or without a supervisor.
    at_once("run-grid-search --sweep c.yaml --detach", "shutdown")
    is_launched = state.read().launched
    assert supervisor_daemon(state).is_running() == is_launched
    ends = {str(result.state) for result in cluster.sweep("c").wait()}
    assert ends <= ({"succeeded"} if is_launched else {"succeeded", "cancelled"})
    assert cluster.shutdown().ok

    at_once("fetch --name a", "fetch --name a")
    copies = [path.read_text() for path in project.results.glob("a/*/work/numbers")]
    assert copies == ["".join(f"{n + 1}\n" for n in range(200000))] * 2
    assert not list(project.results.rglob(".clustertool-[0-9a-f]*"))
    assert len(json.loads((project.results / "a/results.json").read_text())) == 2
    with contextlib.closing(sqlite3.connect(state.store)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_visitor_to_a_stopped_local_cluster_leaves_the_server_to_another(project):
    cluster = project.local(0)
    project.gate.touch()
    sweep = cluster.submit(project.waiting_sweep(1))
    sweep.wait()
    cluster.shutdown()
    with cluster._control.visit():
        server = psutil.Process(project.daemon_pid("local-server"))
        assert sweep.fetch()[0].files
        assert server.status() != psutil.STATUS_ZOMBIE
    wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
