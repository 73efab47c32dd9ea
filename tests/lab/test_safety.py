"""What other accounts can see, where secrets go, and what commands at the same time do."""

import base64
import gzip
import os
import re
import subprocess

import psutil
import pytest

from clustertool.store.cluster_state import StateFolder
from tests.support.helpers import log_of, said, wait_until, wait_until_started
from tests.support.lab import UIDS


@pytest.fixture
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def holders(text, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return sorted(path.name for path in files if text.encode() in path.read_bytes())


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
