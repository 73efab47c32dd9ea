"""A supervisor with no root, under real systemd, logind and cron, where a logout kills."""

import shlex

import pytest

from tests.boot.test_boot import boot, machine  # noqa: F401
from tests.support.helpers import wait_until
from tests.support.user_service import GUEST_PACKAGES, Master, guest_pip

pytestmark = pytest.mark.timeout(1800)

KILL_AT_LOGOUT = """
mkdir -p /etc/systemd/logind.conf.d
printf '[Login]\\nKillUserProcesses=yes\\nUserStopDelaySec=0\\n' >/etc/systemd/logind.conf.d/a.conf
systemctl restart systemd-logind
"""
LINGERING = "ls /var/lib/systemd/linger 2>/dev/null; true"
WAIT_S = 200


def test_it_outlasts_a_crash_a_logout_and_a_reboot_and_leaves_nothing(machine, project):  # noqa: F811
    def as_root(script):
        return machine.run(f"sudo -n bash -c {shlex.quote(script)}")

    def supervisors():
        return machine.run("pgrep -f '[d]aemons.node_supervisor'; true").split()

    def log_out():
        master.context.pool.close()
        wait_until(lambda: len(machine.run("loginctl --no-legend").splitlines()) == 1, WAIT_S)

    boot(machine)
    machine.wait_for_cloud_init()
    as_root(GUEST_PACKAGES + KILL_AT_LOGOUT)
    machine.run(guest_pip())
    master = Master(project, machine, machine.name)
    restarts = "systemd user unit restarts the supervisor on instance"
    assert restarts in master.checks()[1][1]
    assert machine.run(LINGERING) == ""

    assert restarts in master.install().notes[0]
    (first,) = wait_until(supervisors)
    assert "user@" in machine.run(f"cat /proc/{first}/cgroup")
    assert machine.run("systemd-analyze --user verify .config/systemd/user/*.service 2>&1") == ""
    log_out()
    assert supervisors() == [first]
    machine.run(f"kill -9 $(ps -o ppid= {first})")
    wait_until(lambda: supervisors() not in ([], [first]), WAIT_S)

    machine.attempt("sudo -n poweroff")
    wait_until(machine.kernel.has_ended, WAIT_S)
    machine.boot()
    machine.wait_for_cloud_init()
    wait_until(supervisors, WAIT_S)
    assert master.answers()
    assert restarts in master.checks()[1][1]

    assert master.remove() == []
    assert (supervisors(), machine.run(LINGERING)) == ([], "")
    assert machine.run("systemctl --user --no-legend list-units --all 'clustertool*'") == ""
    assert machine.run("find . -name '*.service' -o -name services") == ""

    # Where lingering is not to be had, it is for cron to start it, outside any login.
    as_root("systemctl mask --now polkit")
    assert master.install().notes[0].startswith("Cron restarts")
    (first,) = wait_until(supervisors)
    log_out()
    assert supervisors() == [first]
    assert master.remove() == []
    assert "no crontab" in machine.attempt("crontab -l").stderr


def test_a_trial_on_the_master_outlasts_a_restart_and_an_upgrade_of_the_unit(machine, project):  # noqa: F811
    def pids(pattern):
        return machine.run(f"pgrep -f {shlex.quote(pattern)}; true").split()

    boot(machine)
    machine.wait_for_cloud_init()
    machine.run(f"sudo -n bash -c {shlex.quote(GUEST_PACKAGES + KILL_AT_LOGOUT)}")
    machine.run(guest_pip())
    project.on(machine, [machine.name], supervisor="master")
    project.fab("run-grid-search", "--command", "sleep {{s}}", "--set", "s=3600", "--detach")
    (trial,) = wait_until(lambda: pids("^sleep 3600"), WAIT_S)
    assert "/clustertool-" in machine.run(f"cat /proc/{trial}/cgroup")

    for replace in (
        "systemctl --user restart 'clustertool-*'",
        "echo newer | tee .clustertool/services/*/version",
    ):
        before = pids("[d]aemons.node_supervisor")
        machine.run(replace)
        wait_until(lambda: pids("[d]aemons.node_supervisor") not in ([], before), WAIT_S)  # noqa: B023
        assert "1 running" in project.fab("status").stdout
        assert pids("^sleep 3600") == [trial]

    project.fab("shutdown")
    assert (pids("^sleep 3600"), pids("[c]lustertool.daemons"), machine.run(LINGERING)) == (
        [],
        [],
        "",
    )
    assert machine.run("systemctl --user --no-legend list-units --all 'clustertool*'") == ""
    assert machine.run("find . -name '*.service' -o -name services") == ""
