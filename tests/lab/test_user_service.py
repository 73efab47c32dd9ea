"""The supervisor as a service of a user who has no root: real cron, real pip, two login nodes."""

import shlex

import pytest
from msgspec.structs import replace

from clustertool.errors import NodeError
from clustertool.supervisor.hosting import user_service
from clustertool.supervisor.hosting.locator import MasterLocator
from clustertool.supervisor.hosting.protocol import GetDeployment, NotDeployedError
from clustertool.supervisor.hosting.ssh_client import SshClient
from clustertool.supervisor.hosting.user_service import (
    check_service,
    ensure_running,
    install_service,
    remove_service,
)
from clustertool.supervisor.protocol import PROTOCOL, Envelope
from clustertool.supervisor.versions import negotiate
from tests.support.helpers import wait_until

SUPERVISOR, WATCHDOG = "daemons.node_supervisor", "daemons.watchdog run"
OWN_JOBS = "MAILTO=''\nSHELL=/usr/bin/tcsh\n\n# 100% mine, ä  \n0 3 1 1 * true \\% \t\n\n"


class Master(MasterLocator):
    """Whichever host its name leads to."""

    def __init__(self, project, lab, name="node1", **keys):
        cluster = project.on(lab, [name], **keys)
        self.context, (self.node,) = cluster._context, cluster._provider.nodes()
        self.deployment = replace(self.context.deployment(), supervisor_node=self.node)
        self.context.state.write(self.deployment)
        self.label = self.deployment.label

    def find(self):
        return self.node

    @property
    def link(self):
        self.context.pool.close()
        self.context.pool.reread_settings()
        return self.context.pool.link(self.node.target)

    def install(self):
        return install_service(self.link, self.deployment)

    def checks(self):
        return [(one.result, one.detail) for one in check_service(self.link, self.deployment)]

    def answers(self):
        """It has been given no cluster, and says so."""
        assert self.link
        client = SshClient(self, self.context.state, self.context.pool)
        return negotiate(Envelope(PROTOCOL, GetDeployment()), client._send).code == "not_deployed"


def files(host, home="~"):
    return host.run(f"cd {home} && find . -type f ! -name supervisor.log | sort").splitlines()


def test_cron_keeps_it_running_and_the_users_own_jobs_stay_as_they_are(lab, project, monkeypatch):
    (host,) = lab.start(1)
    host.start_cron()
    host.offer_packages()
    host.run(f"printf %s {shlex.quote(OWN_JOBS)} | crontab -")
    master, before = Master(project, lab), files(host)
    python, restart = master.checks()
    assert python[1].endswith("its pip reaches a package index")
    assert restart[1].startswith("cron restarts the supervisor on node1")
    assert (files(host), host.crontab()) == (before, OWN_JOBS)

    assert master.install().notes[0].startswith("Cron restarts")
    assert master.answers()
    (first,), table = host.runs(SUPERVISOR), host.crontab()
    assert table.endswith(OWN_JOBS)
    assert host.run("find .clustertool/services -type d -perm /077 -prune") == ""
    master.install()
    assert (host.runs(SUPERVISOR), host.crontab()) == ([first], table)

    host.run(f"kill -9 {first}")
    (second,) = wait_until(lambda: set(host.runs(SUPERVISOR)) - {first})

    contents = user_service.package_contents() | {"newer": b""}
    monkeypatch.setattr(user_service, "package_contents", lambda: contents)
    master.install()
    (third,) = wait_until(lambda: host.runs(SUPERVISOR))
    assert third != second
    assert host.run(f"ls /proc/{third}/cwd/").split() == ["clustertool", "newer"]
    assert len(host.run("ls -d .clustertool/services/*/code-*").split()) == 1

    host.reboot()
    wait_until(lambda: host.runs(SUPERVISOR))
    assert master.answers()

    # A crontab that cannot be read is not taken for an empty one.
    (host.bin / "crontab").rename(host.bin / "real-crontab")
    broken = '[ "$1" != -l ] || { echo "Input/output error" >&2; exit 1; }\nreal-crontab "$@"'
    host.install("crontab", f"#!/bin/sh\n{broken}\n")
    host.run(f"kill -STOP {host.runs(WATCHDOG)[0]} {host.runs(SUPERVISOR)[0]}")
    with pytest.raises(NodeError, match="still in the crontab of node1: Input/output error"):
        remove_service(master.link, master.label)
    (host.bin / "real-crontab").replace(host.bin / "crontab")
    assert (host.crontab(), host.runs("clustertool.daemons")) == (table, [])

    assert remove_service(master.link, master.label) == []
    assert host.crontab() == OWN_JOBS
    assert [name for name in files(host) if "/agent-" not in name] == before
    with pytest.raises(NotDeployedError):
        master.answers()


def test_with_neither_cron_nor_systemd_the_next_command_starts_it(lab, project):
    (host,) = lab.start(1)
    host.start_cron()
    host.offer_packages()
    host.run("echo ubuntu >/etc/cron.deny", "root")
    master = Master(project, lab)
    result, detail = master.checks()[1]
    assert result == "warning"
    assert "not allowed" in detail
    assert "after a reboot only with your next `fab` command" in master.install().notes[0]
    assert master.answers()

    host.run(f"kill -9 {host.runs(WATCHDOG)[0]}")
    wait_until(lambda: not host.runs(SUPERVISOR))
    assert master.answers()

    host.run("rm /etc/cron.deny; kill $(cat /run/crond.pid)", "root")
    assert "cron (its daemon does not run)" in master.install().notes[0]

    (venv,) = host.run("ls -d ~/.clustertool/services/*/venv-*").split()
    call = f"from {user_service.__name__} import *; remove_own_service({master.label!r})"
    host.run(f"cd {venv}/../code-* && {venv}/bin/python -c {shlex.quote(call)}")
    wait_until(lambda: not (host.home / ".clustertool/services").exists())
    assert (host.crontab(), host.runs("clustertool.daemons")) == (None, [])


@pytest.mark.parametrize("user", ["tcsh", "fish"])
def test_any_login_shell_and_any_home_folder_will_do(lab, project, user):
    (host,) = lab.start(1)
    home = f"/home/{user}/it's 100% $mine/{'long' * 1}"
    host.run(f"mkdir -p {shlex.quote(home)} && cp -a .ssh {shlex.quote(home)}", user)
    host.at_boot("10-home", f"sed -i {shlex.quote(f's,:/home/{user}:,:{home}:,')} /etc/passwd")
    host.start_cron()
    host.offer_packages()
    master = Master(project, lab, ssh={"config": str(lab.config), "user": user})
    master.install()
    host.reboot()
    wait_until(lambda: host.runs(SUPERVISOR))
    assert master.answers()
    remove_service(master.link, master.label)
    assert (host.crontab(user), host.runs("clustertool.daemons")) == (None, [])


def test_login_nodes_behind_one_name_have_one_supervisor(lab, project):
    (one,) = lab.start(1)
    two = lab.start_twin(one)
    for host in (one, two):
        host.start_cron()
        host.offer_packages()
    lab.point("login", one)
    master = Master(project, lab, "login")
    assert master.install().host == "node1"

    lab.point("login", two)
    one.disconnect()  # from the network, and not from the home folder
    assert master.install().host == "node1"
    assert master.answers()
    assert (two.runs("clustertool.daemons"), two.crontab()) == ([], None)

    def lose(host):
        host.power_off()
        (two if host is one else one).run("touch -d '-1 hour' .clustertool/services/*/claims/*")

    lose(one)
    assert master.answers()
    assert len(two.runs(SUPERVISOR)) == 1
    one.reboot()
    wait_until(lambda: one.crontab() is None)
    assert one.runs(SUPERVISOR) == []

    lab.point("login", one)
    assert remove_service(master.link, master.label) == []
    assert (two.crontab(), two.runs("clustertool.daemons")) == (None, [])
    assert not ensure_running(master.link, master.label)

    master.install()
    lose(one)
    lab.point("login", two)
    (note,) = remove_service(master.link, master.label)
    assert note.startswith("node1 does not answer")
    one.reboot()
    wait_until(lambda: not one.run("ls .clustertool/services"))
    assert (one.crontab(), one.runs("clustertool.daemons")) == (None, [])


def hide_pip(host):
    """As Debian is without python3-pip and python3-venv."""
    folders = "/usr/lib/python3*/ensurepip /usr/lib/python3/dist-packages /usr/share/python-wheels"
    host.run(f"for f in {folders}; do [ ! -d $f ] || mount -t tmpfs tmpfs $f; done", "root")


def test_a_master_with_no_pip_and_no_index_is_sent_the_wheels(
    lab, project, wheelhouse, monkeypatch
):
    (host,) = lab.start(1)
    hide_pip(host)
    host.run("printf '[global]\\nno-index = true\\n' >/etc/pip.conf", "root")
    master = Master(project, lab)
    assert master.checks()[0][1].endswith("it has no pip, so `launch` brings one")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(wheelhouse))
    assert len(master.install().notes) == 1
    assert master.answers()
    host.run(".clustertool/services/*/venv-*/bin/python -c 'import optuna'")


def test_python_and_the_index_may_come_from_activate_and_a_login_shell(lab, project):
    (host,) = lab.start(1)
    old = "#!/bin/sh\necho Python 3.8 >&2; exit 1\n"
    host.install("old", old)
    host.run("mkdir /run/module && cp /usr/bin/python3 /run/module/", "root")
    host.run("mount --bind /usr/local/bin/old /usr/bin/python3", "root")
    master = Master(project, lab)
    assert master.checks()[0] == (
        "failed",
        "the master has no Python 3.10 or later (found Python 3.8)",
    )
    with pytest.raises(NodeError, match=r"no Python 3\.10 .* Name one under `python:`"):
        master.install()

    (host.home / ".profile").write_text(
        "module() { PATH=/run/module:$PATH; }\necho Welcome; export PIP_NO_INDEX=1\n"
        "export PIP_FIND_LINKS=/run/lab/unpacked/wheelhouse\n"
    )
    python = Master(project, lab, activate="module load python").checks()[0][1]
    assert python.endswith("at /run/module/python3; its pip reaches a package index")
