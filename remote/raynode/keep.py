"""Keep one node's part of a trial's Ray, under the user's Python: keep.py SETTINGS.

It runs until it is signalled or Ray fails, and leaves nothing. On the head, it prints its pid once
all nodes have joined. With no settings, its exit status says whether this Python has Ray.

`ray start` would not do. It always starts the dashboard's process, which probes three clouds'
metadata and reports to Ray's makers, and a client server on a fixed port.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import platform
import re
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

TESTED = "2.61"  # the release that was read for what it contacts
FIRST_WITH_TOKENS = (2, 52)
POLL_S = 0.1
ASK_S = 5.0
GONE_S = 20.0
HEAD_FIRST_S = 5.0  # a worker waits this much longer, since the head can say who is missing
LONGEST_BASE = 35  # bytes; Ray's sockets lie about 70 further down, and may have 107 in all
LOG_BYTES = 1 << 20
LOGS = ("*.err", "*_agent.log", "raylet.out", "gcs_server.out")
STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_GREETING = (b"clustertool-head", b"clustertool")  # a key in Ray's store, and its namespace


class NodeSettings(NamedTuple):
    rank: int
    names: list[str]
    addresses: list[str]
    port: int
    gpus: int
    timeout_s: float
    name: str  # of this attempt's Ray
    scratch_link: str
    needs_token: bool = True  # others can reach its ports, and the sweep does not allow that

    def node(self, rank: int) -> str:
        return f"{self.names[rank]} ({self.addresses[rank]})"


class RayError(Exception):
    """Its text is all that the user needs."""


class Member:
    """Ray's calls can block for minutes, so `join` runs in a thread that may be left behind."""

    def __init__(self, settings: NodeSettings, scratch: Path) -> None:
        self._settings, self._scratch = settings, scratch
        self._node: Any = None
        self.has_joined = False
        self.release = ""  # known once Ray is imported
        self.failure = ""
        self.lateness = f"Ray did not start on {settings.node(settings.rank)}"

    @property
    def has_token(self) -> bool:
        """By its package, which a later release may move. A nightly build's number says nothing."""
        release = tuple(map(int, re.findall(r"\d+", self.release)[:2]))
        is_late = release >= FIRST_WITH_TOKENS and "dev" not in self.release
        return is_late or bool(importlib.util.find_spec("ray._private.authentication"))

    def join(self) -> None:
        try:
            self.release = importlib.import_module("ray").__version__
            if self._settings.needs_token and not self.has_token:
                raise RayError(
                    f"Ray {self.release} on {self._settings.node(self._settings.rank)} "
                    "has no tokens, so whoever reaches its ports could run code as you. "
                    "If a firewall keeps others out, run the sweep with "
                    "`allow_open_ports: true`, and then: fab resume"
                )
            (self._follow if self._settings.rank else self._lead)()
            self.has_joined = True
        except RayError as trouble:
            self.failure = str(trouble)
        except BaseException as error:
            traceback.print_exc()
            here, text = self._settings.node(self._settings.rank), " ".join(str(error).split())
            self.failure = f"Ray did not start on {here}: {type(error).__name__}: {text}"
        threading.Event().wait()  # Linux ties Ray's processes to the thread that started them

    def advice(self) -> str:
        """Empty for the release that is tested."""
        if not self.release or f"{self.release}.".startswith(f"{TESTED}."):
            return ""
        return (
            f"Ray {self.release} is untested, and clustertool uses Ray's internals. "
            f"Add `pip install 'ray=={TESTED}.*'` under `setup:`."
        )

    def caveat(self) -> str:
        """For a Ray that has formed."""
        risk = "This one may contact outside addresses."
        if not self.has_token:
            risk += " It has no tokens: whoever reaches its ports can run code."
        return self.advice() and f"{self.advice()} {risk}"

    def death(self) -> str:
        """Ray goes on without its other processes."""
        for name, process in self._node.dead_processes() if self._node else ():
            if name in ("raylet", "gcs_server"):
                here = self._settings.node(self._settings.rank)
                return f"Ray's {name} on {here} ended, with status {process.returncode}."
        return ""

    def _lead(self) -> None:
        settings = self._settings
        kind = _quiet_node()
        if self._head_listens():  # Ray would take whatever answers there for its own
            raise RayError(f"Another program took port {settings.port} on {settings.node(0)}.")
        self._start(kind, gcs_server_port=settings.port, session_name=f"session_{settings.name}")
        store = self._node.get_gcs_client()
        # Until a dashboard is named, the agents of ray[default] log an error every second.
        store.internal_kv_put(b"dashboard", b"127.0.0.1:1", True, b"dashboard")
        facts = {"name": settings.name, "release": self.release, "versions": _versions()}
        greeting = json.dumps({**facts, "folder": _folder()})
        store.internal_kv_put(_GREETING[0], greeting.encode(), True, _GREETING[1])
        while True:
            nodes = store.get_all_node_info().values()
            here = {node.node_name for node in nodes if node.state == node.ALIVE}
            missing = [n for n in range(len(settings.addresses)) if f"rank-{n}" not in here]
            if not missing:
                return
            self.lateness = f"{', '.join(map(settings.node, missing))} did not join Ray"
            time.sleep(POLL_S)

    def _follow(self) -> None:
        settings, address = self._settings, os.environ["RAY_ADDRESS"]
        kind, late_start = _quiet_node(), self.lateness
        self.lateness = f"{settings.node(settings.rank)} did not reach Ray's head at {address}"
        while not self._head_listens():
            time.sleep(POLL_S)
        store = importlib.import_module("ray._raylet").GcsClient(address=address)
        while not (text := store.internal_kv_get(*_GREETING)):
            time.sleep(POLL_S)
        head = json.loads(text)
        if head["name"] != settings.name:
            raise RayError(f"The Ray at {address} is not this trial's.")
        self.lateness = late_start
        apart = {
            "worker_path": str(Path(__file__).with_name("default_worker.py")),
            "env_vars": {"CLUSTERTOOL_HEAD_DIR": head["folder"]},
        }
        mismatch = RayError(
            f"{settings.node(settings.rank)} has {_versions()}, but {settings.node(0)} has "
            f"{head['versions']}. Ray needs the same on every node: pin them under `setup:`."
        )
        if head["release"] != self.release:
            raise mismatch
        try:
            self._start(kind, gcs_address=address, **({} if head["folder"] == _folder() else apart))
            self._node.check_version_info()  # older releases leave this to `ray start`
        except RuntimeError as error:
            if "Version mismatch" not in str(error):
                raise
            raise mismatch from None

    def _head_listens(self) -> bool:
        try:
            socket.create_connection(
                (self._settings.addresses[0], self._settings.port), ASK_S
            ).close()
        except OSError:
            return False
        return True

    def _start(self, kind: Any, **options: Any) -> None:
        from ray._private.parameter import RayParams

        settings = self._settings
        # Every port but the head's is the kernel's choice, so that Rays can share a machine.
        parameters = RayParams(
            node_ip_address=settings.addresses[settings.rank],
            node_name=f"rank-{settings.rank}",
            num_gpus=settings.gpus,
            resources={"TPU": 0},  # or a device that looks like one makes Ray ask Google
            temp_dir=f"{self._scratch}/ray",  # Ray opens this folder to everyone, but not ours
            include_dashboard=False,
            dashboard_agent_listen_port=0,
            no_monitor=True,
            **options,
        )
        # On Linux the "reaper" is the kernel, which kills them if we are killed.
        is_tied = platform.system() == "Linux"
        self._node = kind(
            parameters, head=not settings.rank, shutdown_at_exit=False, spawn_reaper=is_tied
        )


def _quiet_node() -> Any:
    from ray._private import ray_constants
    from ray._private.node import Node

    if not (hasattr(Node, "start_api_server") and hasattr(ray_constants, "ENABLE_RAY_CLUSTER")):
        raise RayError(f"{_versions()} cannot be kept from contacting outside addresses.")
    return type("QuietNode", (Node,), {"start_api_server": lambda *_, **__: None})


def _folder() -> str:
    return os.path.realpath(os.environ["CLUSTERTOOL_TRIAL_DIR"])


def _versions() -> str:
    import ray

    return f"Ray {ray.__version__} on Python {platform.python_version()}"


def make_scratch(link: str) -> Path:
    """By the link, the runner removes the folder if we are killed."""
    chosen = os.environ.get("RAY_TMPDIR")
    base = os.path.abspath(chosen or os.environ.get("TMPDIR") or "/tmp")
    if len(os.fsencode(base)) > LONGEST_BASE:
        if chosen:
            raise RayError(f"RAY_TMPDIR is over {LONGEST_BASE} bytes, too long for Ray's sockets.")
        base = "/tmp"
    folder = Path(base, f"ray-trial-{os.urandom(4).hex()}")
    try:
        folder.mkdir(0o700, parents=True)
        os.symlink(folder, link)
    except OSError as error:
        raise RayError(f"Ray's temporary folder could not be made: {error}") from None
    return folder


def keep_logs(scratch: Path, rank: int) -> str:
    """Returns where they are now, in words for the user."""
    name = f"ray-logs/attempt-{os.environ['CLUSTERTOOL_ATTEMPT']}-rank-{rank}"
    folder = Path(os.environ["CLUSTERTOOL_TRIAL_DIR"], name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        rays = [log for name in LOGS for log in scratch.glob(f"ray/session_latest/logs/{name}")]
        for log in [scratch / "keeper.log", *rays]:
            if not log.name.startswith("worker-"):  # the driver has shown those
                with log.open("rb") as file:
                    file.seek(max(0, log.stat().st_size - LOG_BYTES))
                    (folder / log.name).write_bytes(file.read())
    except OSError:
        return ""
    return f" Ray's logs are in {folder}."


def kill_descendants() -> None:
    """Never `ray stop`, which ends all of the user's Rays. Nothing in this one needs saving."""
    psutil = sys.modules.get("psutil")  # Ray brings it, and loads it before it starts anything
    if psutil is None or not hasattr(psutil, "STATUS_ZOMBIE") or not hasattr(psutil, "Process"):
        return
    family = psutil.Process().children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + GONE_S
    for process in family:
        with contextlib.suppress(psutil.Error):
            # It shows as a zombie while its other threads are still going.
            while time.monotonic() < deadline and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(POLL_S / 10)


class RayNode:
    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings
        self._is_stopped = False
        # Copies that Ray's processes do not inherit: nothing they print reaches the trial's log.
        self._ready, self._log = os.dup(1), os.dup(2)

    def run(self) -> int:
        for name in STOP_SIGNALS:
            signal.signal(signal.Signals[name], lambda *_: setattr(self, "_is_stopped", True))
        try:
            scratch = make_scratch(self._settings.scratch_link)
        except RayError as trouble:
            self._say(str(trouble))
            return 1
        try:
            chatter = os.open(scratch / "keeper.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for descriptor in (1, 2):
                os.dup2(chatter, descriptor)
            member = Member(self._settings, scratch)
            if failure := self._watch(member):
                advice = member.advice() and f" {member.advice()}"
                failure = f"{failure.rstrip('.')}.{advice}"
                self._say(failure + keep_logs(scratch, self._settings.rank))
            return 1 if failure else 128 + signal.SIGTERM  # 0 would let the trial go on without us
        finally:
            kill_descendants()
            shutil.rmtree(scratch, ignore_errors=True)

    def _watch(self, member: Member) -> str:
        """Returns what went wrong, or nothing once we are told to stop."""
        settings = self._settings
        deadline = time.monotonic() + settings.timeout_s + (HEAD_FIRST_S if settings.rank else 0)
        threading.Thread(target=member.join, daemon=True).start()
        is_announced = False
        while not self._is_stopped:
            if failure := member.failure or member.death():
                time.sleep(POLL_S)  # a stop may have reached Ray's processes before us
                return "" if self._is_stopped else failure
            if not member.has_joined and time.monotonic() > deadline:
                return (
                    f"{member.lateness} within {settings.timeout_s:g}s. The nodes must reach each "
                    "other on every TCP port. If they are only slow, raise `join_timeout`."
                )
            if member.has_joined and not is_announced:
                is_announced = True
                if not settings.rank and member.caveat():
                    self._say(member.caveat())
                os.write(self._ready, f"{os.getpid()}\n".encode())
            time.sleep(POLL_S)
        return ""

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the runner may be gone
            os.write(self._log, f"clustertool: {text}\n".encode(errors="replace"))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        found = importlib.util.find_spec("ray")
        sys.exit(0 if found and found.origin else 1)  # a bare folder of that name has no origin
    os._exit(
        RayNode(NodeSettings(**json.loads(sys.argv[1]))).run()
    )  # past Ray's threads and exit hooks
