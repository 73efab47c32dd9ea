"""`setup` with the real apt-get, while another program holds its locks as at a first boot."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cloud import UNPACKED
from tests.support.helpers import wait_until

LISTS, FRONTEND = "/var/lib/apt/lists/lock", "/var/lib/dpkg/lock-frontend"
# It has no sources, so it contacts nothing, and all that it writes is the host's own.
OWN_APT = """
set -e
for folder in /etc/apt /var/lib/apt /var/lib/dpkg /var/cache/apt /var/log; do
    mount -t tmpfs -o mode=755 own $folder
done
mkdir -p /var/lib/apt/lists/partial /var/cache/apt/archives/partial /etc/apt/apt.conf.d /etc/pam.d
touch /var/lib/dpkg/status /etc/apt/sources.list
mount -t overlay own -o lowerdir=/run/lab/sshd/usr:/usr /usr
printf '%s required pam_permit.so\\n' auth account session >/etc/pam.d/sudo
printf 'Defaults env_reset, secure_path=/usr/bin, !fqdn\\nubuntu ALL=NOPASSWD:ALL\\n' >/etc/sudoers
echo "127.0.0.1 $(hostname)" >/etc/hosts
"""
HOLD = """
import fcntl, os, sys, time
lock = open(sys.argv[1], "w")
fcntl.lockf(lock, fcntl.LOCK_EX)
open(sys.argv[2], "w").close()
while os.path.exists(sys.argv[2]):
    time.sleep(0.05)
"""


@pytest.fixture
def host(lab):
    if not (shutil.which("apt-get") and (UNPACKED / "usr/bin/sudo").exists()):
        pytest.skip("it needs apt-get and sudo; `make labs` gets them on Debian")
    (host,) = lab.start(1)
    host.run(OWN_APT, "root")
    (lab.shared / "hold.py").write_text(HOLD)
    return host


def hold(host, lock):
    """It is held until the file that this returns is deleted."""
    sign = host.lab.shared / lock.rpartition("/")[2]
    host.spawn(f"/usr/bin/python3 /srv/hold.py {lock} /srv/{sign.name}", "root")
    wait_until(sign.exists)
    return sign


def logged(host):
    return "".join(path.read_text() for path in host.home.glob(".clustertool/**/setup.log"))


def test_update_and_install_outlast_the_locks(lab, project, host):
    lists, frontend = hold(host, LISTS), hold(host, FRONTEND)
    project.write("packages.sh", "sudo apt-get install -y")
    cluster = project.on(
        lab,
        setup=[
            "bash packages.sh",  # it hides apt-get, so it is run again
            "mkdir ~/once && sudo apt-get update",  # it cannot be run again, so it has to wait
        ],
    )
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(cluster.launch)
        for sign, lock in ((frontend, FRONTEND), (lists, LISTS)):
            wait_until(lambda lock=lock: launch.done() or lock in logged(host))
            sign.unlink()
        (node,) = launch.result()
    assert node.ready, node.stage


def test_a_lock_that_outlasts_the_timeout_is_named_and_other_failures_are_final(lab, project, host):
    hold(host, FRONTEND)
    line = "echo try >>~/tries; ./absent.sh"
    (node,) = project.on(lab, setup=[line]).launch()
    assert (node.ready, host.run("cat tries")) == (False, "try\n")
    (node,) = project.on(lab, setup=["sudo apt-get install -y"], timeouts={"launch": 8}).launch()
    assert not node.ready
    assert f"Could not get lock {FRONTEND}" in node.stage
