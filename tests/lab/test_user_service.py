"""The supervisor as a service of a user who has no root: real cron, real pip, two login nodes."""

import shlex

import pytest

from clustertool.errors import NodeError
from clustertool.supervisor.hosting import user_service
from clustertool.supervisor.hosting.protocol import NotDeployedError
from clustertool.supervisor.hosting.user_service import (
    ensure_running,
)
from tests.support.helpers import wait_until
from tests.support.user_service import SUPERVISOR, WATCHDOG, Master

LOGIN_FILES = """
printf 'setenv PIP_%s\\n' 'NO_INDEX 1' 'FIND_LINKS /run/lab/unpacked/wheelhouse' >.login
{ echo 'if status is-login'; sed 's/setenv/set -x/' .login; echo end; } >.config/fish/config.fish
"""
OWN_JOBS = "MAILTO=''\nSHELL=/usr/bin/tcsh\n\n# 100% mine, ä  \n0 3 1 1 * true \\% \t\n\n"


def files(host):
    return host.run("find . -type f ! -name supervisor.log | sort").splitlines()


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

    host.run("truncate -s 0 .clustertool/services/*/code-*/clustertool/supervisor/loop.py")
    host.run("crontab -l | grep -v clustertool | crontab -")
    assert master.checks()[1][1].endswith("its crontab line has been removed")
    master.install()
    host.reboot()
    wait_until(lambda: host.runs(SUPERVISOR))
    assert master.answers()

    # A crontab that cannot be read is not taken for an empty one.
    (host.bin / "crontab").rename(host.bin / "real-crontab")
    broken = '[ "$1" != -l ] || { echo "Input/output error" >&2; exit 1; }\nreal-crontab "$@"'
    host.install("crontab", f"#!/bin/sh\n{broken}\n")
    host.run(f"kill -STOP {host.runs(WATCHDOG)[0]} {host.runs(SUPERVISOR)[0]}")
    with pytest.raises(NodeError, match="still in the crontab of node1: Input/output error"):
        master.remove()
    assert (host.crontab(), host.runs(SUPERVISOR)) == (table, [])
    (host.bin / "real-crontab").replace(host.bin / "crontab")

    assert master.remove() == []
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

    table, other = host.crontab(), Master(project, lab, file="other.yaml", name="other")
    other.install()
    assert (len(host.runs(WATCHDOG)), host.crontab().count("@reboot")) == (2, 2)
    other.remove()
    assert (len(host.runs(WATCHDOG)), host.crontab()) == (1, table)

    (venv,) = host.run("ls -d ~/.clustertool/services/*/venv-*").split()
    call = f"from {user_service.__name__} import *; remove_own_service({master.label!r})"
    host.run(f"cd {venv}/../code-* && {venv}/bin/python -c {shlex.quote(call)}")
    wait_until(lambda: not (host.home / ".clustertool/services").exists())
    assert (host.crontab(), host.runs("clustertool.daemons")) == (None, [])


@pytest.mark.parametrize("user", ["tcsh", "fish"])
def test_any_login_shell_and_any_home_folder_will_do(lab, project, user):
    (host,) = lab.start(1)
    home = f"/home/{user}/it's 100% $mine/{'long' * 20}"
    host.run(f"mkdir -p {shlex.quote(home)} && cp -a .ssh {shlex.quote(home)}", user)
    host.at_boot("10-home", f"sed -i {shlex.quote(f's,:/home/{user}:,:{home}:,')} /etc/passwd")
    host.start_cron()
    host.offer_packages()
    host.run("rm /etc/pip.conf", "root")
    host.run(f"cd {shlex.quote(home)} && mkdir -p .config/fish && {LOGIN_FILES}", user)
    master = Master(project, lab, ssh={"user": user})
    assert master.checks()[0][1].endswith("its pip reaches a package index")
    master.install()
    host.reboot()
    wait_until(lambda: host.runs(SUPERVISOR))
    assert master.answers()
    master.remove()
    assert (host.crontab(user), host.runs(SUPERVISOR)) == (None, [])


def test_login_nodes_behind_one_name_have_one_supervisor_which_either_removes(lab, project):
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

    one.power_off()
    two.run("touch -d '-1 hour' .clustertool/services/*/claims/*")
    (note,) = master.remove()
    assert note.startswith("node1 does not answer")
    assert not ensure_running(master.link, master.label)
    one.reboot()
    wait_until(lambda: not one.run("ls .clustertool/services"))
    assert (one.crontab(), one.runs(SUPERVISOR)) == (None, [])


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
