"""The real user data, under real cloud-init and systemd.

It takes minutes, so plain `pytest` leaves this folder out. Run `make test-boot`.
"""

import math
import re
import shlex
import time

import pytest

from clustertool.nodes.scripts import script
from clustertool.providers.cloud.fleet.user_data import user_data
from tests.boot.machine import BOOT_PATIENCE_S, IMAGE, Machine
from tests.support import guests
from tests.support.helpers import wait_until
from tests.support.lab import make_key

pytestmark = pytest.mark.timeout(1200)

BOOTSTRAP = "clustertool-bootstrap.service"
DEADLINE = "/var/lib/clustertool/deadline"
HOUR_S = 3600
POINT = "/mnt/shared files"
SUPERVISOR = "clustertool-supervisor.service"

STAND_IN = """
import getpass, signal, sys
print("started as", getpass.getuser(), "on", sys.argv[1], flush=True)
signal.pause()
"""


@pytest.fixture
def server(tmp_path):
    guests.require_guests()
    server = guests.NfsServer(tmp_path / "server")
    yield server
    server.stop()


@pytest.fixture
def machine(tmp_path):
    guests.require_guests()
    assert IMAGE.exists(), "run scripts/boot-image.sh first"
    machine = Machine(tmp_path)
    yield machine
    print(machine.kernel and machine.kernel.log())
    machine.power_off()
    machine.disk.unlink()


def boot(machine, user="ubuntu", deadline=math.inf, bootstrap=""):
    key = machine.key.with_suffix(".pub").read_text().strip()
    machine.give(user_data(user, key, machine.host_key.read_text(), HOUR_S, deadline, bootstrap))
    machine.boot()


def check_it_booted_well(machine):
    machine.wait_for_cloud_init()
    assert machine.run("cat /run/clustertool-boot") == "ok"
    assert machine.run("systemctl is-active clustertool-deadline.service") == "active"
    assert machine.run("cloud-init status --wait").endswith("status: done")
    assert machine.run(f"stat -c '%F %U' {DEADLINE}") == "symbolic link root"
    assert machine.run(f"stat -c '%U %a' $(dirname {DEADLINE})") == "root 755"


def replace_host_key(machine):
    key = make_key(machine.folder / "second_host_key")
    text = script("host_key.sh", new=key.read_text()) + 'install_host_key "$new"'
    machine.run(f"sudo -n bash -c {shlex.quote(text)}")
    machine.kernel.wait_for(machine.listens)
    assert "Host key verification failed" in machine.attempt("true").stderr
    machine.host_key = key
    machine.run("true")


def mount(machine, server, point=POINT):
    options = "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport"
    place = {"source": server.source, "point": point, "options": options, "folder": "ours"}
    text = script("system.sh", "mount_nfs.sh", **place, may_cover=0, owns_root=1, patience_s=60)
    return machine.run(text)


def install_supervisor(machine):
    machine.run("mkdir -p venv/bin code; ln -sf /usr/bin/python3 venv/bin/python")
    machine.run(f"printf %s {shlex.quote(STAND_IN)} >code/stand_in.py")
    folders = {name: f"/home/ubuntu/{name}" for name in ("venv", "code", "state")}
    machine.run(
        script("system.sh", "supervisor_service.sh", **folders, module="stand_in", version="1")
    )


def wait_for_supervisor_starts(machine, count):
    lines = ["started as ubuntu on /home/ubuntu/state"] * count
    wait_until(lambda: machine.run("cat state/supervisor.log").splitlines() == lines)


def wait_for_power_off(machine):
    machine.kernel.wait_for(machine.kernel.has_ended, BOOT_PATIENCE_S)
    assert "the deadline has passed" in machine.kernel.log()
    # The kernel's last words. With no power switch, it turns a power-off into a halt.
    assert re.search("reboot: (System halted|Power down)", machine.kernel.log())


def test_an_instance_keeps_its_key_mount_supervisor_and_deadline_over_a_reboot(server, machine):
    before = int(time.time())
    boot(machine)
    check_it_booted_well(machine)
    deadline = int(machine.run(f"readlink {DEADLINE}"))
    assert before <= deadline - HOUR_S <= int(machine.run("date +%s"))

    replace_host_key(machine)
    assert mount(machine, server) == "mounted"
    machine.run(f"echo first boot >'{POINT}/note'")
    install_supervisor(machine)
    wait_for_supervisor_starts(machine, 1)
    units = f"{SUPERVISOR} clustertool-deadline.service"
    assert machine.run(f"systemd-analyze verify {units} 2>&1") == ""
    machine.run(f"kill -9 $(systemctl show --value -p MainPID {SUPERVISOR})")
    wait_for_supervisor_starts(machine, 2)

    # Off and on, so that the second boot has a console log of its own.
    machine.attempt("sudo -n poweroff")
    wait_until(machine.kernel.has_ended)
    machine.boot()

    check_it_booted_well(machine)
    wait_for_supervisor_starts(machine, 3)
    assert int(machine.run(f"readlink {DEADLINE}")) == deadline
    assert machine.run("grep -c ssh-ed25519 .ssh/authorized_keys") == "1"
    wait_until(lambda: machine.attempt(f"mountpoint '{POINT}'").returncode == 0)
    assert machine.run(f"cat '{POINT}/note'") == "first boot"
    assert mount(machine, server) == "kept"

    # The administrator's automounter, which has not mounted it yet.
    machine.run(f"sudo -n systemd-mount --automount=yes -t nfs4 {server.source} /mnt/auto")
    assert mount(machine, server, "/mnt/auto") == "kept"

    machine.run(f"sudo -n /usr/local/sbin/clustertool-deadline {deadline + HOUR_S}")
    assert int(machine.run(f"readlink {DEADLINE}")) == deadline + HOUR_S
    machine.attempt(f"sudo -n /usr/local/sbin/clustertool-deadline {before}")
    wait_for_power_off(machine)
    assert machine.disk_is_clean()


def test_a_successors_bootstrap_is_tried_until_it_succeeds_and_then_never_again(machine):
    tries = 'echo "$(id -un) $(sudo -n id -un)" >>~/tries; [ "$(wc -l <~/tries)" = 2 ]'
    boot(machine, bootstrap=tries)
    check_it_booted_well(machine)
    assert machine.run(f"systemd-analyze verify {BOOTSTRAP} 2>&1") == ""

    def has_ended():
        return machine.run(f"systemctl is-active {BOOTSTRAP}; true") == "inactive"

    wait_until(has_ended)
    machine.attempt("sudo -n poweroff")
    wait_until(machine.kernel.has_ended)
    machine.boot()
    check_it_booted_well(machine)
    wait_until(has_ended)
    assert machine.run("cat tries").splitlines() == ["ubuntu root"] * 2


def test_the_deadline_powers_off_an_instance_whose_storage_has_gone(server, machine):
    boot(machine)
    machine.wait_for_cloud_init()
    mount(machine, server)
    machine.run(f"setsid sh -c 'while echo more; do sleep 0.1; done' >'{POINT}/log' 2>&1 &")
    wait_until(lambda: machine.run(f"cat '{POINT}/log'"))
    server.stop()
    machine.run("setsid sync >/dev/null 2>&1 &")
    wait_until(lambda: machine.run("ps -C sync -o state=; true") == "D")
    machine.attempt("sudo -n /usr/local/sbin/clustertool-deadline 0")
    wait_for_power_off(machine)


def test_an_instance_that_boots_after_its_latest_deadline_powers_off_untouched(machine):
    boot(machine, deadline=time.time())
    wait_for_power_off(machine)
    assert machine.disk_is_clean()


def test_an_image_without_the_login_user_says_so_on_its_console(machine):
    boot(machine, user="ec2-user")
    machine.wait_for_cloud_init()
    assert "this image has no user ec2-user; set ssh.user" in machine.kernel.log()
    assert "clustertool: the boot script failed" in machine.kernel.log()
