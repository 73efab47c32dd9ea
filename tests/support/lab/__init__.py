"""Real OpenSSH hosts, each in its own network, PID and mount namespaces.

The whole test run lives in an outer set of namespaces with no route out, so no test can see
this machine's processes or reach another machine, and nothing outlives the run.
"""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cpu
from tests.support.helpers import ROOT, wait_until

INSIDE = "LAB_IS_ISOLATED"
UNSHARE = ["unshare", "--net", "--pid", "--mount", "--fork", "--kill-child", "--mount-proc"]
UNPACKED = ROOT / ".lab"
RECENT_SSHD = ROOT / ".lab/openssh"
PASSWORD = "correct horse"
UIDS = {"ubuntu": 2000, "other": 2001, "tcsh": 2002, "fish": 2003, "root": 0}

_OUTER = """
set -e
ip link set lo up
ip link add br0 address 02:00:00:00:00:01 type bridge
ip address add 10.77.0.1/16 dev br0
ip link set br0 up
[ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf
"$@"
exit $?
"""
_QUICK_PIP = """
set -e
mount -t tmpfs -o mode=755 tmpfs /usr/local/lib
pip=$(/usr/bin/python3 -c 'import site; print(site.getsitepackages()[0])')/pip
mkdir -p "$pip" && touch "$pip/__init__.py"
install -m 644 /run/lab/folder/quick_pip.py "$pip/__main__.py"
"""
_numbers = itertools.count(258)


def sshd_root():
    """The tree that holds sshd: the one `make labs` unpacked, else this machine's."""
    return next((r for r in (ROOT / ".lab", Path("/")) if (r / "usr/sbin/sshd").exists()), None)


def why_not_isolated():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the SSH lab needs root on Linux"
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "the SSH lab needs unshare and ip; `make labs` installs them on Debian"
    if subprocess.run([*UNSHARE, "sh", "-c", _OUTER, "sh", "true"], capture_output=True).returncode:
        return "this machine does not allow the namespaces and the bridge that the SSH lab needs"
    return None


def why_unavailable():
    if not os.environ.get(INSIDE):
        return why_not_isolated() or "the SSH lab needs pytest to be started from a shell"
    missing = [p for p in ("ssh", "nc", "tcsh", "fish", "openssl") if not shutil.which(p)]
    missing += [] if sshd_root() else ["sshd"]
    return (
        missing and f"the SSH lab needs {', '.join(missing)}; `make labs` installs them on Debian"
    )


def run_isolated(argv):
    """Replace this process. bash is process 1 there, and reaps orphans."""
    os.execvpe(
        "unshare", [*UNSHARE, "bash", "-c", _OUTER, "bash", *argv], os.environ | {INSIDE: "1"}
    )


def make_key(path, *options, passphrase=""):
    options = options or ("-t", "ed25519")
    subprocess.run(["ssh-keygen", "-q", *options, "-N", passphrase, "-f", path], check=True)
    return Path(path)


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.hosts = []
        self.shared = folder / "shared"  # /srv on every host
        self.shared.mkdir(parents=True)
        self.shared.chmod(0o777)
        self.key = make_key(folder / "key")
        self.known_hosts = folder / "known_hosts"
        self.config = folder / "ssh_config"
        self.configure()

    def start(self, count=1, sshd=(), home=None, sshd_root=None):
        """`home` is a host whose /home the new ones share."""
        first = len(self.hosts) + 1
        hosts = [Host(self, f"node{first + n}", sshd, home, sshd_root) for n in range(count)]
        self.hosts += hosts
        for host in hosts:
            host.boot()
        self.configure(self._first)
        for host in hosts:
            host.wait_for_sshd()
        return hosts

    def configure(self, first=""):
        """Write the client's configuration. In OpenSSH's files, the first value wins."""
        self._first = first
        names = "".join(f"Host {host.name}\n  HostName {host.address}\n" for host in self.hosts)
        key = "" if "IdentityFile" in first else f"  IdentityFile {self.key}\n"
        self.config.write_text(
            f"{first}\n{names}Host *\n  User ubuntu\n{key}"
            f"  UserKnownHostsFile {self.known_hosts}\n  GlobalKnownHostsFile /dev/null\n"
            "  KexAlgorithms curve25519-sha256\n"
        )

    def start_twin(self, host):
        """Another login node, with the home and the host key of `host`. See `point`."""
        twin = Host(self, f"node{len(self.hosts) + 1}", host.sshd_options, host)
        for ending in ("", ".pub"):
            shutil.copy(f"{host.host_key}{ending}", f"{twin.host_key}{ending}")
        self.hosts.append(twin)
        twin.boot()
        self.configure(self._first)
        twin.wait_for_sshd()
        return twin

    def point(self, name, host):
        """New connections to `name` land on this host, as with a name in round-robin DNS."""
        self.configure(f"Host {name}\n  HostName {host.address}\n  HostKeyAlias {name}")

    def close(self):
        for host in self.hosts:
            host.power_off()


class Machine:
    """A set of namespaces on the bridge."""

    user = "ubuntu"

    def __init__(self, folder):
        self.folder = folder
        self._number = next(_numbers)
        self._link = f"v{self._number}"
        self._mac = f"02:00:00:01:{self._number // 256:02x}:{self._number % 256:02x}"
        self._process = self._init = None

    def _start(self, script, settings):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*UNSHARE, "--uts", "--ipc", "bash", *script],
                env={name: str(value) for name, value in settings.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        children = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children")

        def init():
            assert self._process.poll() is None, (self.folder / "log").read_text()
            return children.read_text().strip()

        self._init = wait_until(init)
        peer = ["peer", "name", "eth0", "address", self._mac, "netns", self._init]
        _ip("add", self._link, "master", "br0", "up", "type", "veth", *peer)

    def disconnect(self):
        """Packets vanish, as when a cable is pulled; the host itself goes on."""
        _ip("set", self._link, "nomaster")

    def reconnect(self):
        _ip("set", self._link, "master", "br0")

    def power_off(self):
        if self._process:
            # One that has powered itself off has lost its process 1, and perhaps its link.
            subprocess.run(["ip", "link", "delete", self._link], capture_output=True)
            if self._process.poll() is None:
                cpu.count_before_power_off(Path(f"/proc/{self._init}/root/proc"))
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(self._init), signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _enter(self, command, uid, env):
        enter = ["nsenter", "--target", self._init, "--net", "--pid", "--mount", "--uts"]
        return subprocess.run(
            [*enter, "--setuid", str(uid), "--setgid", str(uid), "bash", "-c", f"cd; {command}"],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    def spawn(self, command, user=None):
        """Start it in the background, and return its pid there once it has replaced the shell."""
        pid = int(self.run(f"setsid {command} >/dev/null 2>&1 & echo $!", user or self.user))
        wait_until(lambda: "setsid" not in self.processes().get(pid, ""))
        return pid

    def processes(self):
        """Command lines by pid, less zombies."""
        found = {}
        for folder in Path(f"/proc/{self._init}/root/proc").glob("[0-9]*"):
            try:
                command = (folder / "cmdline").read_bytes().replace(b"\0", b" ").decode().strip()
            except OSError:
                continue
            if command:
                found[int(folder.name)] = command
        return found

    def runs(self, text):
        return [pid for pid, command in self.processes().items() if text in command]


class Host(Machine):
    def __init__(self, lab, name, sshd_options, home, root=None):
        super().__init__(lab.folder / name)
        self.name = name
        self.lab = lab
        self.folder.mkdir()
        self.homes = home.homes if home else self.folder / "home"
        self.home = self.homes / "ubuntu"
        self.bin = self.folder / "bin"  # its /usr/local/bin
        self.bin.mkdir()
        self.host_key = make_key(self.folder / "host_key")
        self._sshd_root = root or sshd_root()
        self.sshd_options = list(sshd_options)
        self.address = f"10.77.{self._number // 250}.{self._number % 250 + 1}"
        self.authorize(lab.key)

    def authorize(self, key):
        for user, uid in UIDS.items():
            keys = self.homes / user / ".ssh" / "authorized_keys"
            keys.parent.mkdir(parents=True, exist_ok=True)
            keys.write_text(Path(f"{key}.pub").read_text())
            for path in (keys, keys.parent, keys.parent.parent):
                os.chown(path, uid, uid)

    def install(self, name, script):
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def at_boot(self, name, script):
        """Root runs it now, and before sshd at each boot, in the order of the names."""
        (self.folder / "at_boot").mkdir(exist_ok=True)
        (self.folder / "at_boot" / name).write_text(script)
        self.run(f"PATH=$PATH:/usr/sbin bash /run/lab/folder/at_boot/{name}", "root")

    def start_cron(self):
        _require("usr/sbin/cron")
        self.at_boot("90-cron", Path(__file__).with_name("cron.sh").read_text())

    def crontab(self, user="ubuntu"):
        """None if the user has none."""
        with contextlib.suppress(FileNotFoundError):
            text = (self.folder / "spool/cron/crontabs" / user).read_text()
            return text.split("\n", 3)[3]  # after the header that `crontab` adds
        return None

    def offer_packages(self, is_quick=True):
        """Its pip installs from the lab's wheels. A quick one only links to them all."""
        _require("preinstalled")
        settings = "[global]\nno-index = true\nfind-links = /run/lab/unpacked/wheelhouse\n"
        self.run(f"printf %s '{settings}' >/etc/pip.conf", "root")
        if is_quick:
            shutil.copy(Path(__file__).with_name("quick_pip.py"), self.folder)
            self.at_boot("50-pip", _QUICK_PIP)

    def boot(self):
        shown = [str(Path(p).resolve()) for p in (sys.base_prefix, sys.prefix)]
        closed = {p for path in shown for p in Path(path).parents if not p.stat().st_mode & 0o001}
        outermost = [str(path) for path in closed if not closed & set(path.parents)]
        settings = {
            "NAME": self.name,
            "ADDRESS": self.address,
            "FOLDER": self.folder,
            "HOMES": self.homes,
            "SHARED": self.lab.shared,
            "SSHD_ROOT": self._sshd_root,
            "UNPACKED": UNPACKED,
            "PASSWORD": PASSWORD,
            "SHOWN": "\n".join(path for path in shown if not path.startswith("/usr")),
            "HIDDEN": "\n".join(sorted({"/tmp", "/root", *outermost})),
            "PATH": "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin",
        }
        options = [word for option in self.sshd_options for word in ("-o", option)]
        self._start([Path(__file__).with_name("host.sh"), *options], settings)

    def wait_for_sshd(self):
        def listening():
            assert self._process.poll() is None, self.log()
            return "Server listening" in self.log()

        wait_until(listening)
        socket.create_connection((self.address, 22), timeout=30).close()

    def log(self):
        return (self.folder / "log").read_text()

    def logins(self):
        return self.log().count("Accepted ")

    def reboot(self):
        self.power_off()
        (self.folder / "log").unlink()
        self.boot()
        self.wait_for_sshd()

    def run(self, command, user="ubuntu"):
        """Run it on the host without going through SSH or clustertool."""
        env = {"HOME": f"/home/{user}", "PATH": "/usr/local/bin:/usr/bin:/bin"}
        return self._enter(command, UIDS[user], env)


def _require(name):
    if not (UNPACKED / name).exists():
        pytest.skip(f"this needs .lab/{name}, which `make labs` makes on Debian")


def _ip(*words):
    subprocess.run(["ip", "link", *words], check=True)
