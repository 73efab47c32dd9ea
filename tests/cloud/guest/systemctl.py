"""`systemctl` for sshd and simple services. Each running service has a monitor process."""

import contextlib
import ctypes
import fcntl
import os
import pwd
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

SELF = Path("/run/lab/self")
UNITS = Path("/etc/systemd/system")
WANTED = UNITS / "multi-user.target.wants"
LOADED = Path("/run/systemd/loaded")
MONITORS = Path("/run/systemd/monitors")
SSHD_PID = Path("/run/sshd.pid")
SSHD_LOG = Path("/var/log/auth.log")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PR_SET_CHILD_SUBREAPER = 36


def fail(message, status=1):
    print(message, file=sys.stderr)
    sys.exit(status)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (held := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return held


def load_sshd():
    for key in Path("/etc/ssh").glob("ssh_host_*_key"):
        shutil.copy(key, "/run/lab/private")

    def starts():
        return SSHD_LOG.read_text().count("Server listening on 0.0.0.0")

    before = starts()
    if SSHD_PID.exists():
        if subprocess.run(["/usr/sbin/sshd", "-t"]).returncode:
            fail("Job for ssh.service failed.")
        os.kill(int(SSHD_PID.read_text()), signal.SIGHUP)
    else:
        subprocess.Popen(["/usr/sbin/sshd", "-D", "-E", SSHD_LOG], env={}, start_new_session=True)
    if not wait_until(lambda: starts() > before and SSHD_PID.exists()):
        fail("Job for ssh.service failed.")


class Unit:
    def __init__(self, name):
        self.name = name if "." in name else f"{name}.service"
        self.file = UNITS / self.name
        self.monitor = MONITORS / self.name

    def load(self):
        """As in systemd, a unit that is loaded ignores its file until daemon-reload."""
        if not (LOADED / self.name).exists():
            if not self.file.exists() or not self.name.endswith(".service"):
                fail(f"Failed to start {self.name}: Unit {self.name} not found.", 5)
            LOADED.mkdir(exist_ok=True)
            shutil.copy(self.file, LOADED)
        text = (LOADED / self.name).read_text().replace("\\\n", " ")
        self.settings = re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", text)
        if not self.all("ExecStart"):
            fail(f"Failed to start {self.name}: Unit {self.name} has a bad unit file setting.")

    def all(self, key):
        return [value.replace("%%", "%") for name, value in self.settings if name == key]

    def get(self, key, default=None):
        return (self.all(key) or [default])[-1]

    def is_active(self):
        """Its monitor holds a lock, which ends with it however it ends."""
        with contextlib.suppress(FileNotFoundError), self.monitor.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def start(self, block=True):
        self.load()
        if self.is_active():
            return
        MONITORS.mkdir(exist_ok=True)
        with self.monitor.open("w") as lock, open(f"/var/log/units/{self.name}", "a") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            monitor = subprocess.Popen(
                ["/usr/bin/systemctl", "lab-monitor", self.name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={},
                cwd="/",
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            lock.write(str(monitor.pid))
        if block and self.get("Type") == "oneshot" and monitor.wait():
            fail(f"Job for {self.name} failed because the control process exited with error code.")

    def stop(self):
        if self.is_active():
            os.kill(int(self.monitor.read_text()), signal.SIGTERM)
            wait_until(lambda: not self.is_active())

    def enable(self):
        if not self.file.exists():
            fail(f"Failed to enable unit: Unit file {self.name} does not exist.")
        if "WantedBy" in self.file.read_text() and not (WANTED / self.name).is_symlink():
            WANTED.mkdir(exist_ok=True)
            (WANTED / self.name).symlink_to(self.file)

    def supervise(self):
        self.load()
        # Orphans stay its descendants, which stands in for the unit's control group.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        while True:
            self.main = None
            try:
                commands = self.all("ExecStartPre") + self.all("ExecStart")
                status = next(filter(None, map(self.execute, commands)), 0)
            finally:
                self.kill()
            print(f"{self.name}: exited with {status}", flush=True)
            restart = self.get("Restart")
            if restart != "always" and not (restart == "on-failure" and status):
                return status
            time.sleep(float(self.get("RestartSec", "0.1").removesuffix("s")))

    def execute(self, line):
        try:
            status = self.run(line.lstrip("-"))
        except (OSError, KeyError) as error:
            print(f"{self.name}: {error!r}", flush=True)
            status = 203
        return 0 if line.startswith("-") else status

    def run(self, line):
        user = pwd.getpwnam(self.get("User", "root"))
        pairs = (SELF / "environment").read_text().split()
        if self.get("User"):
            pairs += [f"HOME={user.pw_dir}", f"USER={user.pw_name}", f"LOGNAME={user.pw_name}"]
        pairs += shlex.split(" ".join(self.all("Environment")))
        for name in self.all("EnvironmentFile"):
            if not name.startswith("-") or os.path.exists(name[1:]):
                pairs += shlex.split(Path(name.lstrip("-")).read_text(), comments=True)
        env = {"PATH": PATH, "LANG": "C.UTF-8"} | dict(pair.split("=", 1) for pair in pairs)

        def expand(match):
            return env.get(match[1], "") if match[1] else "$"

        folder = self.get("WorkingDirectory", "/")
        with contextlib.ExitStack() as files:
            out, err = (
                files.enter_context(open(target[7:], "a")) if target.startswith("append:") else None
                for target in (self.get("StandardOutput", ""), self.get("StandardError", ""))
            )
            self.main = subprocess.Popen(
                [re.sub(r"\$\$|\$\{(\w+)\}", expand, word) for word in shlex.split(line)],
                env=env,
                cwd=user.pw_dir if folder == "~" else folder,
                user=user.pw_uid,
                group=user.pw_gid,
                extra_groups=[],
                umask=int(self.get("UMask", "022"), 8),
                stdout=out,
                stderr=err or out,
                start_new_session=True,
            )
        while (ended := os.wait())[0] != self.main.pid:
            pass
        return os.waitstatus_to_exitcode(ended[1])

    def kill(self):
        def members():
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            found = descendants(os.getpid())
            if self.get("KillMode") == "process":
                return [pid for pid in found if self.main and pid == self.main.pid]
            return found

        for number in (signal.SIGTERM, signal.SIGKILL):
            for pid in members():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            wait_until(lambda: not members(), 10)


def descendants(pid):
    """Less the units that it started, which under systemd would be no children of its."""
    children = []
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            children += map(int, path.read_text().split())
    monitors = {path.read_text() for path in MONITORS.iterdir()}
    children = [child for child in children if str(child) not in monitors]
    return children + [each for child in children for each in descendants(child)]


def act(verb, unit, flags):
    sshd = "ssh.service" if os.path.exists("/usr/bin/apt-get") else "sshd.service"
    if verb in ("is-active", "is-enabled", "status"):
        enabled = verb == "is-enabled"
        yes = unit.name == sshd or ((WANTED / unit.name).exists() if enabled else unit.is_active())
        if not flags & {"--quiet", "-q"}:
            print((("inactive", "active"), ("disabled", "enabled"))[enabled][yes])
        return 0 if yes else 1 if enabled else 3
    if os.geteuid():
        fail(f"Failed to {verb} {unit.name}: Interactive authentication required.")
    if unit.name == sshd:
        return load_sshd() if "re" in verb else 0
    if verb == "enable":
        unit.enable()
    elif not unit.file.exists() and not unit.is_active():
        fail(f"Failed to {verb} {unit.name}: Unit {unit.name} not found.", 5)
    elif verb == "disable":
        (WANTED / unit.name).unlink(missing_ok=True)
    elif verb.startswith("try-") and not unit.is_active():
        return 0
    elif verb not in ("start", "stop") and not verb.endswith("restart"):
        fail(f"Unknown command verb {verb}.")
    now = verb if "--now" in flags else None
    if verb == "stop" or verb.endswith("restart") or now == "disable":
        unit.stop()
    if verb.endswith("start") or now == "enable":
        unit.start(block="--no-block" not in flags)
    return 0


def main(words):
    flags = {word for word in words if word.startswith("-")}
    verb, *names = (word for word in words if word not in flags)
    if verb == "lab-sshd":
        return load_sshd()
    if verb == "lab-units":
        for link in WANTED.glob("*.service"):
            Unit(link.name).start(block=False)
        return 0
    if verb == "lab-monitor":
        return Unit(names[0]).supervise()
    if verb == "poweroff":
        os.execv("/usr/sbin/poweroff", ["poweroff"])
    if (SELF / "broken-systemctl").exists():
        fail("Failed to connect to bus: No such file or directory")
    if verb == "daemon-reload":
        if os.geteuid():
            fail("Failed to reload daemon: Interactive authentication required.")
        return shutil.rmtree(LOADED, ignore_errors=True)
    if verb == "reset-failed":
        return 0
    if not names:
        fail(f"Unknown command verb {verb}, or too few arguments.")
    return max(act(verb, Unit(name), flags) or 0 for name in names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
