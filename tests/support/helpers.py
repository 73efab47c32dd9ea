"""What the tests share: a user's project folder, and waiting."""

import json
import os
import pty
import re
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import clustertool

ROOT = Path(__file__).parents[2]
FAB = str(Path(sys.executable).with_name("fab"))
PATIENCE_S = 90

# Runs until the test creates the file that is named by its argument.
WAITER = """
import os, sys, time
print("started", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
print("score=1")
"""


def wait_until(condition, seconds=None):
    deadline = time.monotonic() + (seconds or PATIENCE_S)
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, "the condition never held"
        # One that is dear to ask is asked less often, and leaves the processor to what it awaits.
        time.sleep(min(max(0.05, 10 * (now - asked)), 0.5))


def states(sweep):
    return sorted(str(result.state) for result in sweep.results())


def log_of(sweep, trial=None):
    return b"".join(chunk.data for chunk in sweep.logs(trial)).decode()


def wait_until_started(sweep, count):
    wait_until(lambda: log_of(sweep).count("started") >= count)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def instance_of(cloud, node, owner="alice"):
    """The id of the live instance that is this node of an `aws` cluster."""
    rank = 0 if node == "master" else int(node.removeprefix("worker-"))
    ours = {"clustertool:cluster": "test", "clustertool:owner": f"user/{owner}"}
    (found,) = (
        one["InstanceId"]
        for one in cloud.instances(tags=ours)
        for tags in [cloud.instance(one["InstanceId"]).tags]
        if int(tags["clustertool:first-rank"]) + one["AmiLaunchIndex"] == rank
    )
    return found


def host_of(cloud, node, owner="alice"):
    return cloud.host(instance_of(cloud, node, owner))


def storage_of(cloud):
    """The only cluster's folder on EFS."""
    (folder,) = cloud.efs_folder("").glob("fs-*/test-*")
    return folder


def supervisor_pids(host):
    return host.runs("-m clustertool.daemons.master")


def said(done):
    """All that a command printed, however its lines were wrapped."""
    return " ".join((done.stdout + done.stderr).split())


class Project:
    """The current folder, as a user has it."""

    def __init__(self, folder, state):
        self.folder = folder
        self.state = state
        self.gate = folder.parent / "gate"
        self.results = folder / "clustertool-results"
        self._clusters = []
        self.write("fabfile.py", "from clustertool.tasks import *\n")
        self.write("waiter.py", WAITER)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            textwrap.dedent(content) if isinstance(content, str) else json.dumps(content)
        )
        return path

    def load(self, file=None, **options):
        self._clusters.append(clustertool.Cluster.load(file, **options))
        return self._clusters[-1]

    def local(self, workers=1, file="cluster.yaml", **keys):
        keys = {"name": "test", "provider": "local", "workers": {"count": workers}, **keys}
        return self.load(self.write(file, keys))

    def on(self, lab, hosts=None, file="cluster.yaml", **keys):
        hosts = hosts or [host.name for host in lab.hosts]
        ssh = {"config": str(lab.config), **keys.pop("ssh", {})}
        keys = {"name": "test", "provider": "ssh", "hosts": hosts, "ssh": ssh, **keys}
        return self.load(self.write(file, keys))

    def on_aws(self, workers=1, file="cluster.yaml", **keys):
        """`workers` is a count, or that section. It needs the `cloud` fixture."""
        workers = workers if isinstance(workers, dict) else {"count": workers}
        aws = {"region": "us-west-2", "image": "ubuntu", **keys.pop("aws", {})}
        keys = {"name": "test", "provider": "aws", "workers": workers, "aws": aws, **keys}
        return self.load(self.write(file, keys))

    def waiting_sweep(self, count, gate=None, **keys):
        command = f"python3 waiter.py '{gate or self.gate}' {{{{n}}}}"
        return {"command": command, "parameters": {"n": list(range(count))}, **keys}

    def aws_sweep(self, count, gate="gate", **keys):
        """Its trials run until the test creates `gate` in `storage_of(cloud)`."""
        command = f"python3 waiter.py $(echo ~/shared/test-*)/{gate} {{{{n}}}}"
        return {"command": command, "parameters": {"n": list(range(count))}, **keys}

    def fab(self, *words, expect=0):
        done = subprocess.run(
            [FAB, *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert "Traceback" not in done.stderr or "trial" in done.stderr, done.stderr
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def json(self, *words, expect=0):
        return json.loads(self.fab(*words, "--json", expect=expect).stdout)

    def daemon_pid(self, name, cluster="test"):
        return int((self.state / "clusters" / cluster / f"{name}.pid").read_text().split()[0])

    def close(self):
        for cluster in self._clusters:
            cluster.close()


class Terminal:
    """`fab` on a real pseudo-terminal, as its controlling terminal."""

    def __init__(self, *words):
        self.fd, self.slave = pty.openpty()
        self.text = ""
        take_terminal = (
            "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
            "signal.signal(signal.SIGINT, signal.SIG_DFL); "  # a background job ignores it
            "os.execv(sys.argv[1], sys.argv[1:])"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", take_terminal, FAB, *words],
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
            start_new_session=True,
        )

    def _read(self):
        while select.select([self.fd], [], [], 0)[0]:
            self.text += os.read(self.fd, 1 << 16).decode(errors="replace")
        return self.text

    def expect(self, pattern):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self._read()))
        assert re.search(pattern, self._read()), self.text

    def type(self, text):
        os.write(self.fd, text.encode())

    def exit_status(self):
        wait_until(lambda: (self._read(), self.process.poll())[1] is not None)
        self._read()
        return self.process.returncode

    def hang_up(self):
        os.close(self.fd)
        os.close(self.slave)
        self.process.wait()
