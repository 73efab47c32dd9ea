"""Which machine and which project folder launched a cluster.

The state folder and the nodes both keep it. So a copy of the project is told from the original,
and a cluster is recognised as ours after the state folder is lost.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

from msgspec import Struct

from clustertool.config.cluster_file import ClusterConfig
from clustertool.util import deadline

_MACHINE_ID_FILES = ("/etc/machine-id", "/var/lib/dbus/machine-id")
_PIPE_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")
_given_up: dict[str, threading.Event] = {}  # by path: set once its disk has answered after all


class Origin(Struct, frozen=True):
    machine: str  # stands for an account on a machine, whatever the machine is called today
    folder: str  # with its links resolved
    host: str = ""  # only to show

    def __str__(self) -> str:
        return f"{self.folder} on {self.host}" if self.host else self.folder

    @property
    def digest(self) -> str:
        """Equal for the same machine and folder. It fits in a tag, and gives neither away."""
        return _digest(self.machine, self.folder)


class OriginRecord(Struct, frozen=True):
    """What each node keeps."""

    origin: Origin
    takeovers: int = 0  # the nodes refuse a supervisor that knows of fewer
    state: str = ""  # its folder on that machine
    nodes: tuple[str, ...] = ()
    master: str = ""  # the node that runs the supervisor; none if the origin does


def origin_of(config: ClusterConfig) -> Origin:
    return Origin(this_machine(), project_folder(config), socket.gethostname())


def project_folder(config: ClusterConfig) -> str:
    """That of the cluster file. The built-in cluster has no file, and a pipe no folder."""
    folder = os.path.dirname(config.file or "")
    folder = config.workdir if folder in ("", *_PIPE_FOLDERS) else folder
    return real_path(folder) or folder


def real_path(path: str) -> str | None:
    """None while its disk hangs, which is waited for only once."""
    if path in _given_up and not _given_up[path].is_set():
        return None
    answered = threading.Event()

    def resolve() -> str:
        try:
            return os.path.realpath(path)
        finally:
            answered.set()

    try:
        return deadline.from_disk(path, resolve)
    except deadline.HungError:
        _given_up[path] = answered
    return None


@functools.cache
def this_machine() -> str:
    """Hashed, because a machine's id is not meant to be shown to others."""
    return _digest(_machine_id() or socket.gethostname(), str(os.getuid()))


def _machine_id() -> str:
    """Empty where the system has none, as in most containers."""
    for file in _MACHINE_ID_FILES:
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch(r"[0-9a-f]{32}", text := Path(file).read_text().strip()):
                return text
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["/usr/sbin/ioreg", "-rd1", "-c", "IOPlatformExpertDevice"]
            listing = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
            if found := re.search(r'"IOPlatformUUID" = "([^"]+)"', listing):
                return found[1]
    return ""


def _digest(*parts: str) -> str:
    return hashlib.sha256(os.fsencode("\0".join(["clustertool", *parts]))).hexdigest()[:24]
