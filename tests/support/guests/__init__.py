"""Guests with kernels of their own (User-Mode Linux), and a real NFS 4.1 server (nfs-ganesha).

They run on the lab's bridge, in 10.77.9.0/24. The packages that `make labs` unpacked are laid
over /usr in each one's own mount namespace, so nothing is installed on this machine.
"""

import itertools
import os
import shlex
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.support import cpu, lab
from tests.support.helpers import PATIENCE_S, ROOT

HERE = Path(__file__).parent
PACKAGES = ROOT / ".lab/guests"
SERVER = "10.77.0.2"  # not the bridge's first address, so that a guest can lose it and keep SSH
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_OVERLAY = 'mount -t overlay overlay -o "ro,lowerdir=$0/usr:/usr" /usr && "$@"; exit $?'
_numbers = itertools.count(10)


def require_packages():
    if reason := lab.why_unavailable():
        pytest.skip(reason)
    if not (PACKAGES / "packages").exists():
        pytest.skip("this needs the packages that `make labs` unpacks on Debian for x86")


def require_guests():
    require_packages()
    if not os.path.exists("/dev/net/tun"):
        pytest.skip("guests need /dev/net/tun")


def with_packages(*command):
    """The command, where the unpacked packages are in /usr. All that it starts ends with it."""
    assert os.environ.get(lab.INSIDE)
    unshare = [word for word in lab.UNSHARE if word != "--net"]
    return [*unshare, "--uts", "--ipc", "bash", "-c", _OVERLAY, PACKAGES, *command]


class Program:
    """A server or a kernel in the background."""

    def __init__(self, folder, *command, **variables):
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                with_packages(*command),
                cwd=folder,
                env={"PATH": PATH} | {name: str(value) for name, value in variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self):
        return self._log.read_text(errors="replace")

    def has_ended(self):
        return self._process.poll() is not None

    def wait_for(self, condition, patience_s=PATIENCE_S):
        give_up = time.monotonic() + patience_s
        while True:
            ended = self.has_ended()
            if condition():
                return
            assert not ended, self.log()
            assert time.monotonic() < give_up, self.log()
            time.sleep(0.05)

    def signal(self, number):
        for process in psutil.Process(self._process.pid).children(recursive=True):
            if not process.children():  # a shell would take a stopped child for an ended one
                process.send_signal(number)

    def end(self):
        if not self.has_ended():
            pid = self._process.pid
            for init in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                cpu.count_before_power_off(Path(f"/proc/{init}/root/proc"))
                os.kill(int(init), signal.SIGKILL)  # unshare exits once the whole namespace is gone
            self._process.wait()


class NfsServer:
    """Exports an empty folder that only root may write, as a new file system is."""

    def __init__(self, folder):
        self.source = f"{SERVER}:/"
        self.export = folder / "export"
        self.export.mkdir(parents=True)
        self.export.chmod(0o755)
        subprocess.run(["ip", "address", "replace", f"{SERVER}/16", "dev", "br0"], check=True)
        self._start(low_ports_only=False)

    def restart(self, low_ports_only=False):
        self.stop()
        self._start(low_ports_only)

    def stop(self):
        self._program.end()

    def hang(self):
        self._program.signal(signal.SIGSTOP)

    def go_on(self):
        self._program.signal(signal.SIGCONT)

    def _start(self, low_ports_only):
        settings = {"ADDRESS": SERVER, "LOW_PORTS_ONLY": low_ports_only}
        self._program = Program(self.export.parent, "bash", HERE / "ganesha.sh", **settings)
        self._program.wait_for(lambda: "NFS SERVER INITIALIZED" in self._program.log())


class Guest:
    """A kernel on the bridge. `start` says what it boots."""

    def __init__(self, folder, name):
        self.name = name
        self.folder = folder / name
        self.folder.mkdir(parents=True)
        self._number = next(_numbers)
        self.address = f"10.77.9.{self._number}"
        self.kernel = None

    def start(self, *arguments, script="kernel.sh", **variables):
        tap = f"tap{self._number}"
        subprocess.run(["ip", "tuntap", "add", tap, "mode", "tap"], check=True)
        # The guest drops frames that are still to be segmented, and large transfers would stall.
        settings = ["gso_max_segs", "1", "master", "br0", "up"]
        subprocess.run(["ip", "link", "set", tap, *settings], check=True)
        card = f"vec0:transport=tap,ifname={tap},mac=02:00:00:09:00:{self._number:02x}"
        cores = sorted(os.sched_getaffinity(0))
        variables["CORE"] = cores[self._number % len(cores)]
        self.kernel = Program(self.folder, "bash", HERE / script, card, *arguments, **variables)

    def power_off(self):
        if self.kernel:
            self.kernel.end()
            subprocess.run(["ip", "link", "delete", f"tap{self._number}"], check=True)
            self.kernel = None

    def listens(self):
        try:
            with socket.create_connection((self.address, 22), timeout=1) as connection:
                return connection.recv(4) == b"SSH-"
        except OSError:
            return False

    def ssh(self, options, script, check=True):
        """Run it in bash with the `ssh` command, not through clustertool."""
        done = subprocess.run(
            ["ssh", "-o", "BatchMode=yes", *options, f"bash -c {shlex.quote(script)}"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done


class Node(Guest):
    """Boots in seconds, into sshd. `ubuntu` has sudo without a password, and `other` has none."""

    def __init__(self, nodes, name):
        super().__init__(nodes.folder, name)
        self._config = nodes.config
        lab.make_key(self.folder / "host_key")
        self.start(
            script="node.sh",
            NAME=name,
            ADDRESS=self.address,
            KEY=f"{nodes.key}.pub",
            PACKAGES=PACKAGES,
            SSHD_ROOT=lab.sshd_root(),
        )

    def run(self, script, user="ubuntu"):
        return self.ssh(["-F", self._config, "-l", user, self.name], script).stdout

    def lose_server(self):
        """Its packets to the NFS server go to a card that nobody has."""
        self.run(f"ip neighbour replace {SERVER} lladdr 02:00:00:09:ff:ff dev vec0", "root")

    def find_server(self):
        self.run(f"ip neighbour delete {SERVER} dev vec0", "root")


class Nodes:
    """Stands where a `Lab` does in `Project.on`."""

    def __init__(self, folder, count):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.key = lab.make_key(folder / "key")
        self.config = folder / "ssh_config"
        self.hosts = [Node(self, f"node{n + 1}") for n in range(count)]
        names = "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in self.hosts)
        self.config.write_text(
            f"{names}Host *\n  User ubuntu\n  IdentityFile {self.key}\n"
            f"  UserKnownHostsFile {folder}/known_hosts\n  GlobalKnownHostsFile /dev/null\n"
            "  KexAlgorithms curve25519-sha256\n"
        )
        (folder / "known_hosts").write_text(
            "".join(f"{h.address} {(h.folder / 'host_key.pub').read_text()}" for h in self.hosts)
        )

    def wait_for_sshd(self):
        for host in self.hosts:
            host.kernel.wait_for(host.listens)

    def close(self):
        for host in self.hosts:
            host.power_off()
