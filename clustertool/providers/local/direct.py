"""Reach `local` nodes without their SSH server, whose keys and tokens are in the state folder."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from pathlib import Path

import msgspec
import psutil

from clustertool.bundled import bundled
from clustertool.errors import NodeError
from clustertool.nodes.agent import AgentChannel
from clustertool.nodes.protocol import AgentRequest
from clustertool.providers.local.folder import ORIGIN_VARIABLE, TOKEN_VARIABLE, LocalFolder
from clustertool.ssh.link import ByteStream
from clustertool.ssh.openssh import ProcessChannel
from clustertool.store.cluster_state import StateFolder
from clustertool.store.origin import Origin
from clustertool.supervisor.daemon import own_processes
from clustertool.util import deadline


class OwnShell:
    name, is_alive = "this machine", True

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env

    def execute(self, command: str) -> ProcessChannel:
        return ProcessChannel(["/bin/sh", "-c", command], self._env)

    def tunnel(self, host: str, port: int) -> ByteStream:
        raise NodeError("this machine needs no tunnel to itself")

    def close(self) -> None:
        pass


class DirectAccess:
    def __init__(self, cluster: str, home: Path, token: str, origin: Origin | None = None) -> None:
        self.name, self.origin, self._cluster = home.name, origin, cluster
        # Without a token, its agent would take all of the user's processes for the node's.
        env = {"HOME": str(home), TOKEN_VARIABLE: token or "none"}
        self._shell = OwnShell({**env, "PATH": os.environ.get("PATH", os.defpath)})

    def open(self, cluster_id: str, request: AgentRequest, patience_s: float) -> AgentChannel:
        agent = [sys.executable, "-IB", str(bundled("remote"))]
        scope = [f"{self._cluster}-{cluster_id}", self.name]
        script = f"cd /; exec {shlex.join([*agent, request.mode, *scope])}"
        channel = AgentChannel(self._shell, script)
        channel.begin(request, patience_s)
        return channel


def busy_nodes(state: StateFolder) -> list[DirectAccess]:
    """Those that have processes, which carry their node's home and token in their environment."""
    folder, found = LocalFolder(state), {}
    for process in own_processes():
        with contextlib.suppress(psutil.Error):
            env = process.environ()
            if env.get(TOKEN_VARIABLE) and "HOME" in env:
                found[Path(env["HOME"]), env[TOKEN_VARIABLE]] = env.get(ORIGIN_VARIABLE, "")
    return [
        DirectAccess(state.path.name, home, token, _origin_in(origin))
        for (home, token), origin in sorted(found.items())
        if _is_same(home.parent, folder.nodes)
    ]


def all_nodes(state: StateFolder) -> list[DirectAccess]:
    """Also those that only have files."""
    busy = busy_nodes(state)
    names = {node.name for node in busy}
    homes = [home for home in sorted(LocalFolder(state).nodes.glob("*")) if home.name not in names]
    return busy + [DirectAccess(state.path.name, home, "") for home in homes]


def _is_same(theirs: Path, ours: Path) -> bool:
    """$CLUSTERTOOL_HOME may have been spelled with a link."""
    if theirs != ours and theirs.parts[-4:] == ours.parts[-4:]:
        with contextlib.suppress(OSError, deadline.HungError):
            return deadline.from_disk(ours, lambda: theirs.resolve() == ours.resolve())
    return theirs == ours


def _origin_in(text: str) -> Origin | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=Origin)
    return None
