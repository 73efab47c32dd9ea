"""The providers' contract, on `aws`."""

import urllib.request

from tests.support.helpers import Terminal, host_of, said, wait_until
from tests.support.provider_contract import KEYS, contract


def test_aws_keeps_the_contract(cloud, project):
    cluster = project.on_aws(1, **KEYS)
    with contract(project, cluster, ["master", "worker-1"]):
        worker = host_of(cloud, "worker-1")
        assert worker.id in said(project.fab("status"))
        assert cluster.node_names(worker.public_address) == ["worker-1"]
        assert not worker.runs("waiter.py")
        commands_go_through_the_master(cloud, cluster, worker)
        a_shell_and_a_tunnel_reach_a_worker()
    assert not cloud.leftovers()


def commands_go_through_the_master(cloud, cluster, worker):
    (ran,) = cluster.run("echo $SSH_CLIENT; head -c 5000000 /dev/zero >&2", "workers")
    assert ran.stdout.split()[0] == host_of(cloud, "master").address
    assert ran.stderr_bytes == bytes(5_000_000)
    waiting = Terminal("run-command", "--stream", "--command", "echo up; sleep 777")
    waiting.expect("worker-1: up")
    waiting.type("\x03")
    assert waiting.exit_status() == 130
    wait_until(lambda: not worker.runs("sleep 777"))


def a_shell_and_a_tunnel_reach_a_worker():
    shell = Terminal("ssh", "--hosts", "worker-1")
    shell.expect(r"\$ ")
    shell.type("python3 -m http.server --bind 127.0.0.1 6006; exit 7\n")
    shell.expect("Serving HTTP")
    tunnel = Terminal("forward", "--port", "6006", "--hosts", "worker-1")
    tunnel.expect("http://127.0.0.1:6006 leads")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert direct.open("http://127.0.0.1:6006/note.txt", timeout=30).read() == b"hello"
    for terminal, status in ((tunnel, 130), (shell, 7)):
        terminal.type("\x03")
        assert terminal.exit_status() == status
