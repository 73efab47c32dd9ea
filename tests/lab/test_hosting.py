"""A supervisor on a plain SSH host, with no cloud."""

import shlex
import sys

import pytest

from clustertool.store.records import opened
from clustertool.supervisor.hosting import install
from clustertool.supervisor.hosting.locator import MasterLocator
from clustertool.supervisor.hosting.on_node import HostedOnNode
from clustertool.supervisor.hosting.protocol import GetRows, NoAnswerError
from tests.support.helpers import log_of, states, wait_until, wait_until_started

MODULE = "clustertool.daemons.node_supervisor"
CLOUD_CODE = ("clustertool.providers.aws", "clustertool.providers.cloud", "boto3", "botocore")

# The lab has no systemd. This starts the unit, with Python logging each import.
SYSTEMCTL = """#!/bin/bash
[ "$1" = restart ] || exit 0
key() { sed -n "s/^$1=//p" /etc/systemd/system/clustertool-supervisor.service; }
cd "$(key WorkingDirectory)" || exit
log=$(key StandardError)
PYTHONPROFILEIMPORTTIME=1 setsid $(key ExecStart) >>"${log#append:}" 2>&1 </dev/null &
"""


class FixedMaster(MasterLocator):
    def __init__(self, node):
        self._node = node

    def find(self):
        return self._node


def prepare(host, lab):
    """With the lab's SSH settings at the same paths as here, and the tests' Python packages."""
    host.install("systemctl", SYSTEMCTL)
    host.install("sudo", '#!/bin/sh\nshift; exec "$@"\n')
    host.run("mkdir -p /etc/systemd/system && chown ubuntu /etc/systemd/system", "root")
    venv = "/home/ubuntu/.clustertool/supervisor-venv"
    files = {
        lab.config: lab.config.read_text(),
        lab.key: lab.key.read_text(),
        lab.known_hosts: lab.known_hosts.read_text(),
        f"{venv}/bin/python": f'#!/bin/sh\nexec {sys.executable} "$@"\n',
        f"{venv}/requirements": "\n".join([*install.requirements(), *install.extras()]),
    }
    for path, text in files.items():
        path, text = shlex.quote(str(path)), shlex.quote(text)
        host.run(f'mkdir -p "$(dirname {path})" && printf %s {text} >{path} && chmod 700 {path}')


def test_a_supervisor_on_an_ssh_host_runs_a_sweep_and_its_replica_is_read_offline(
    lab, project, monkeypatch
):
    for name in [*CLOUD_CODE, *(name for name in sys.modules if name.startswith(CLOUD_CODE))]:
        monkeypatch.setitem(sys.modules, name, None)  # which fails any import of it
    master, _ = lab.start(2)
    cluster = project.on(lab, shared={"path": "/srv"})
    assert all(result.ok for result in cluster.run("true"))  # which learns the host keys
    prepare(master, lab)
    context = cluster._context
    locator = FixedMaster(cluster._provider.nodes()[0])
    hosting = context.hosting = HostedOnNode(
        context.config, context.state, context.pool, locator, open_bucket=None
    )
    with pytest.raises(NoAnswerError, match="`launch` did not get to its end"):
        hosting.deployed()
    hosting.client.reset()

    install.install_supervisor(hosting.master_agent().link, MODULE, 90)
    assert [node.ready for node in cluster.launch()] == [True, True]
    sweep = cluster.submit(project.waiting_sweep(2, gate="/srv/gate"))
    wait_until_started(sweep, 2)
    assert master.runs(f"-m {MODULE}")
    assert not (context.state.path / "supervisor.pid").exists()

    def unfinished_here():
        with context.store() as store:
            return store.unfinished()

    def unfinished_there():
        with opened(master.home / ".clustertool/supervisor/store.sqlite") as store:
            return store.unfinished()

    requests, ask = [], hosting.client.ask
    monkeypatch.setattr(hosting.client, "ask", lambda *a: (requests.append(a[0]), ask(*a))[1])
    (lab.shared / "gate").touch()
    wait_until(lambda: not unfinished_there())
    assert (unfinished_here(), requests) == ({sweep.name: 2}, [])

    for operation, expected in (
        (lambda: states(sweep), ["succeeded"] * 2),
        (lambda: sweep.status().unfinished, 0),
        (lambda: log_of(sweep).count("score=1"), 2),
        (lambda: len(sweep.curves()), 2),
        (sweep.cancel, 0),
        (cluster.unfinished, {}),
    ):
        assert operation() == expected
        assert [type(request) for request in requests] == [GetRows]
        requests.clear()

    log = (master.home / ".clustertool/supervisor/supervisor.log").read_text()
    assert "clustertool.supervisor.loop" in log
    assert [name for name in (*CLOUD_CODE, "Traceback") if name in log] == []

    master.power_off()
    assert (unfinished_here(), requests) == ({}, [])
