"""Keeps exactly one supervisor alive on a host where we have no root.

`service` (remote/shell/supervisor_control.sh) starts it. It imports little, as cron runs it often.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from clustertool.supervisor.hosting.lease import DEADLINES, RENEW_S, SERVICE, Lease, extend
from clustertool.supervisor.hosting.mailbox import Mailbox
from clustertool.util.files import copy_atomically, write_atomically

MODULE = "clustertool.daemons.node_supervisor"
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 15.0
STEADY_S = 60.0  # one that has run this long is not failing at its start
TRIM_LOG_S = 3600.0


class SupervisorProcess:
    def __init__(self, state: Path, service: Path) -> None:
        self._state, self._service = state, service
        self._code = Path.cwd()  # by name, since the home may be mounted anew
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at, self._pause_s = 0.0, FIRST_PAUSE_S

    def keep_running(self, renewed_at: float) -> None:
        now = time.monotonic()
        if self._process and (status := self._process.poll()) is not None:
            _log(f"the supervisor ended (status {status}), and is started again")
            self.stop()
            pause_s = FIRST_PAUSE_S if now - self._start_at > STEADY_S else self._pause_s
            self._start_at, self._pause_s = now + pause_s, min(2 * pause_s, LONGEST_PAUSE_S)
        if not self._process and now >= self._start_at:
            self._start()
        if self._process:
            extend(self._pipe, renewed_at)

    def stop(self) -> None:
        """It needs no orderly exit. The trials on this host descend from it, and go on."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            os.close(self._pipe)

    def _start(self) -> None:
        theirs, ours = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-s", "-m", MODULE, str(self._state)],
                env=os.environ | {DEADLINES: str(theirs), SERVICE: str(self._service)},
                cwd=self._code,
                pass_fds=[theirs],
            )
        except OSError:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        os.set_blocking(ours, False)
        self._pipe, self._start_at = ours, time.monotonic()


class Watchdog:
    def __init__(self, root: Path, state: Path, host: str) -> None:
        self._root, self._state, self._host = root, state, host
        self._lease = Lease(root / "claims", host)
        self._supervisor = SupervisorProcess(state, root / "service")
        self._is_signalled = False

    def run(self) -> str | None:
        """Returns what `service` is to do next."""
        version = self._wanted()
        if not version or not self._lease.acquire():
            return None
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_is_signalled", True))
        try:
            self._fence_store()
            wanted = self._watch(version)
        finally:
            self._supervisor.stop()
        if not self._is_signalled and wanted not in ("", version):
            return "run"  # as the same process, which keeps the lease
        with contextlib.suppress(OSError):
            self._lease.release()
        if self._is_signalled:
            sys.exit(1)  # systemd starts it again, unless it was systemd that stopped it
        return "leave"

    def _watch(self, version: str) -> str:
        """Returns the version that is wanted by then."""
        mailbox, due, trim_at = Mailbox(self._state), 0.0, time.monotonic() + TRIM_LOG_S
        write_atomically(self._root / "running", version.encode())
        while not self._is_signalled:
            if (now := time.monotonic()) >= due:
                due = now + RENEW_S
                # While the storage fails, the supervisor's time runs out, and we wait.
                with contextlib.suppress(OSError):
                    if (wanted := self._wanted()) != version or not self._lease.renew():
                        return wanted
                    self._supervisor.keep_running(now)
                    if now >= trim_at:
                        trim_at = now + TRIM_LOG_S
                        subprocess.call(["bash", self._root / "service", "trim-log"])
            mailbox.deliver()
            time.sleep(mailbox.poll_s)
        return version

    def _wanted(self) -> str:
        """Listing the folder makes an NFS client forget what it knew of the names in it."""
        try:
            if "version" in os.listdir(self._root):
                return (self._root / "version").read_text()
        except FileNotFoundError:
            # Deleted for good, unless the file is just being replaced or the home is not mounted.
            if self._root.exists() or not os.listdir(Path.home()):
                raise
        return ""

    def _fence_store(self) -> None:
        """A machine that was cut off may yet write out its cache. That goes to the old files."""
        last = self._root / "last-host"
        if last.exists() and last.read_text() != self._host:
            _log(f"taking over from {last.read_text()}")
            for path in sorted(self._state.glob("store.sqlite*")):
                copy_atomically(path, path)
        write_atomically(last, self._host.encode())


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)


def main(command: str, root: Path, state: Path, host: str) -> None:
    if command == "claim":
        claim = Lease(root / "claims", host).reserve()
        print(claim.host, claim.pid)
    elif command == "detach":
        subprocess.Popen(["bash", root / "service", "run"], start_new_session=True)
    elif following := Watchdog(root, state, host).run():
        os.execvp("bash", ["bash", f"{root}/service", following])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
