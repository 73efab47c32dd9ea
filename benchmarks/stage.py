"""What the rows share: the hosts, their open ControlMaster connections, and clusters on them."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import measure
from benchmarks.delay import delayed
from benchmarks.measure import require
from clustertool.store.cluster_state import StateFolder
from clustertool.supervisor.client import supervisor_daemon
from tests.support.helpers import FAB, ROOT
from tests.support.lab import UIDS, Lab

PEERS = Path(__file__).with_name("peers")
PEERS_PYTHON = ROOT / ".lab/peers/bin/python"

# OpenSSH's default key exchange costs several times as much, and its default cipher is slower.
_FASTEST = """\
  Ciphers aes128-gcm@openssh.com
  GSSAPIAuthentication no
  CheckHostIP no
  UpdateHostKeys no
  BatchMode yes
"""


class Stage:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.lab = Lab(folder / "lab")
        self.our_config, self.cold_config, self.warm_config = (
            folder / f"ssh_config.{name}" for name in ("ours", "cold", "warm")
        )
        common = self.lab.config.read_text() + "  StrictHostKeyChecking yes\n"
        self.our_config.write_text(common)
        self.cold_config.write_text(common + _FASTEST)
        # With a ProxyCommand that fails, a lost master is an error rather than a cold login.
        self.warm_config.write_text(
            f"{common}{_FASTEST}  ControlPath {folder}/master-%h\n  ProxyCommand false\n"
        )
        self._mastered = set()
        self._whole = None
        self._numbers = itertools.count(1)

    def hosts(self, most=None):
        """They are started when first needed, and stay."""
        count = min(most or self.options.hosts, self.options.hosts)
        if count > len(self.lab.hosts):
            with self.lab.known_hosts.open("a") as known:
                for host in self.lab.start(count - len(self.lab.hosts)):
                    known.write(f"{host.address} {Path(f'{host.host_key}.pub').read_text()}")
        return self.lab.hosts[:count]

    def open_masters(self, hosts):
        def open_master(host):
            path = f"{self.folder}/master-%h"
            command = ["ssh", "-F", self.cold_config, "-MNf", "-S", path, host.address]
            quiet = subprocess.DEVNULL
            subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, check=True)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(open_master, set(hosts) - self._mastered))
        self._mastered |= set(hosts)

    def project(self, hosts=(), **keys):
        return Project(self, self.unique("bench"), hosts, keys)

    @contextlib.contextmanager
    def launched(self, hosts, **keys):
        project = self.project(hosts, **keys)
        try:
            project.fab("launch")
            yield project
        finally:
            project.shut_down()

    def whole_cluster(self):
        """Launched on every host. It stays for the next row that wants it."""
        if not self._whole:
            self._whole = self.project(self.hosts())
            self._whole.fab("launch")
        return self._whole

    def release_whole_cluster(self):
        whole, self._whole = self._whole, None
        if whole:
            whole.shut_down()

    def links(self, rtts_ms=None):
        """Yields each round trip while the links have it."""
        for rtt_ms in self.options.rtt_ms if rtts_ms is None else rtts_ms:
            with delayed(rtt_ms):
                with ThreadPoolExecutor(32) as pool:  # so that no contender pays for ARP
                    list(pool.map(_handshake_ms, self.lab.hosts))
                for _ in range(100):  # a busy machine adds to most of them
                    if (seen_ms := _handshake_ms(self.lab.hosts[0])) < rtt_ms + 5:
                        break
                require(rtt_ms <= seen_ms < rtt_ms + 5, f"the round trip is {seen_ms:.1f} ms")
                yield rtt_ms

    def compare(self, contenders, repeats=None):
        skip = self.options.skip
        chosen = [one for one in contenders if not (skip and re.search(skip, one.name, re.I))]
        return measure.interleave(chosen, repeats or self.options.repeats)

    def run(self, *command, folder=None, **options):
        return measure.timed(command, folder or self.folder, self.folder / "output", **options)

    def unique(self, stem):
        return f"{stem}{next(self._numbers)}"


class Project:
    """A user's folder with a cluster file."""

    def __init__(self, stage, name, hosts, keys):
        self.stage, self.name, self.hosts = stage, name, hosts
        self.folder = stage.folder / name
        self.folder.mkdir()
        (self.folder / "fabfile.py").write_text("from clustertool.tasks import *\n")
        if hosts:
            ssh = {"config": str(stage.our_config)}
            keys = {"provider": "ssh", "hosts": addresses(hosts), "ssh": ssh, **keys}
        (self.folder / "cluster.yaml").write_text(json.dumps({"name": name, **keys}))

    def fab(self, *words):
        return self.stage.run(FAB, *words, folder=self.folder)

    def sweep(self, command, count, *flags):
        """`{{a}}-{{b}}` tells its trials apart."""
        width = next(n for n in range(min(count, 1000), 0, -1) if count % n == 0)
        parameters = {"a": list(range(count // width)), "b": list(range(width))}
        file = self.stage.folder / f"{self.stage.unique('sweep')}.yaml"
        file.write_text(json.dumps({"command": command, "parameters": parameters}))
        sample = self.fab("run-grid-search", "--sweep", file, *flags)
        sample.facts["sweep"] = file.stem
        return sample

    def finish_sweep(self, command, count):
        sample = self.sweep(command, count, "--json")
        done = {row["trial"] for row in json.loads(sample.text) if row["state"] == "succeeded"}
        require(len(done) == count, f"{len(done)} of {count} trials have a result")
        return sample

    @property
    def supervisor(self):
        state = StateFolder.of(self.name).path
        return int((state / "supervisor.pid").read_text().split()[0])

    def shut_down(self):
        """`fab shutdown` would first fetch thousands of logs, which no row measures."""
        state = StateFolder.of(self.name)
        supervisor_daemon(state).stop()
        for pids in pythons_by_host().values():
            for pid in pids:
                with contextlib.suppress(OSError):
                    if f"{self.name}-".encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                        os.kill(pid, signal.SIGTERM)


def addresses(hosts):
    return [host.address for host in hosts]


def pythons_by_host():
    """The pids of the login user's Python processes, which are ours, by PID namespace."""
    found = {}
    for pid in measure.pids():
        with contextlib.suppress(OSError):
            is_users = os.stat(f"/proc/{pid}").st_uid == UIDS["ubuntu"]
            if is_users and "python" in os.readlink(f"/proc/{pid}/exe"):
                found.setdefault(os.readlink(f"/proc/{pid}/ns/pid"), []).append(pid)
    return found


def ratio(series, names, to, fact=None):
    """Of the lowest median among `names` to that of `to`. None if they were skipped."""
    medians = [series[name].median(fact) for name in names if name in series]
    return min(medians) / series[to].median(fact) if medians and to in series else None


def _handshake_ms(host):
    """To a closed port, so that no sshd has to start."""
    began = time.perf_counter()
    with contextlib.suppress(ConnectionRefusedError):
        socket.create_connection((host.address, 9), timeout=30).close()
    return (time.perf_counter() - began) * 1000
