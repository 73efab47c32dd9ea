"""Our end of the node agent: upload it if the node lacks this version, run it, talk to it."""

from __future__ import annotations

import functools
import hashlib
import io
import json
import shlex
import zipfile
from collections.abc import Collection
from typing import Any

from clustertool.bundled import bundled, code_files
from clustertool.errors import NodeError
from clustertool.model.node import Node
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import Session
from clustertool.store.cluster_state import Deployment
from clustertool.util.trace import masked, trace

PROTOCOL = 1
PATIENCE_S = 90.0

PYTHONS = " ".join(["python3", "/usr/bin/python3", *(f"python3.{n}" for n in range(15, 7, -1))])
# Both of our snippets begin with a comment, by which agents know that they are not the user's work.
_UNPACK = """\
# clustertool
import io, os, shutil, sys, tempfile, zipfile
folder = sys.argv[1]
os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
zipfile.ZipFile(io.BytesIO(sys.stdin.buffer.read(int(sys.argv[2])))).extractall(draft)
try:
    os.rename(draft, folder)
except OSError:  # another node with the same home was first
    shutil.rmtree(draft)"""
_START = """\
for python in {pythons} ''; do
  "$python" -IS -c '# clustertool
import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && break
done
if [ -z "$python" ]; then
  echo 'found no Python 3.8 or later. Name one under `python:` in the cluster file' >&2; exit 1
fi
{place}
folder=$place/agent-{digest}
if [ ! -d "$folder" ]; then
  echo '{{"upload": true}}'
  "$python" -IS -c {unpack} "$folder" {size} || exit
fi
{start}"$python" -I "$folder" {arguments}"""
# In memory if it can be, since the disk may be full.
_FOR_A_MOMENT = """place=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d) || exit
trap 'rm -rf "$place"' EXIT"""


class AgentChannel(Session):
    secrets: Collection[str] = ()

    def send(self, *messages: dict[str, Any]) -> None:
        for message in messages:
            trace(f"{self.heading} to the agent:", message)
        self.write("".join(json.dumps(message) + "\n" for message in messages))

    def upload(self, data: bytes) -> None:
        try:
            self.write(data)
        except NodeError as error:
            if type(error) is NodeError:  # the agent has quit, and its last words say why
                self.read_message()
            raise

    def read_message(self) -> Any:
        line = self.readline()
        if not line.endswith(b"\n"):
            raise self.failure("the agent stopped")
        try:
            message = json.loads(line, object_hook=self._masked if self.secrets else None)
        except ValueError:
            raise NodeError(f"the agent said something unreadable: {line[:200]!r}") from None
        if "error" in message and "event" not in message:
            raise NodeError(message["error"])
        return message

    def _masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        """These quote the user's programs, and end up in our messages and in the store."""
        for name in fields.keys() & {
            "error",
            "fault",
            "tail",
            "command",
            "crashed",
            "doubted_crash",
        }:
            if isinstance(fields[name], str):
                fields[name] = masked(fields[name], self.secrets)
        return fields


class Agent:
    def __init__(
        self, pool: Pool, deployment: Deployment, node: Node, is_passing: bool = False
    ) -> None:
        """One that `is_passing` is uploaded for each call, and then removed."""
        self.node = node
        self._is_passing = is_passing
        self._pool = pool
        self._deployment = deployment

    @property
    def link(self) -> Link:
        return self._pool.link(self.node.target)

    def open(self, mode: str, /, patience_s: float = PATIENCE_S, **arguments: Any) -> AgentChannel:
        digest, archive = _archive()
        python = self._deployment.config.python
        if python:
            python = remote_path(python) if "/" in python else shlex.quote(python)
        script = _START.format(
            pythons=python or PYTHONS,
            digest=digest,
            place=_FOR_A_MOMENT if self._is_passing else "place=$HOME/.clustertool",
            start="" if self._is_passing else "exec ",
            unpack=shlex.quote(_UNPACK),
            size=len(archive),
            arguments=shlex.join([mode, self._deployment.label, self.node.key]),
        )
        channel = AgentChannel(
            self.link, script, shown=f"python ~/.clustertool/agent-{digest} {mode}"
        )
        channel.secrets = self._pool.keyring.secrets.values()
        try:
            channel.patience_s = PATIENCE_S
            greeting = channel.read_message()
            if "upload" in greeting:
                channel.write(archive)
                greeting = channel.read_message()
            if greeting.get("protocol") != PROTOCOL:
                raise NodeError(f"its agent speaks another protocol: {greeting}")
            channel.patience_s = patience_s
            channel.send(arguments)
        except BaseException:
            channel.close()
            raise
        return channel

    def call(self, mode: str, /, patience_s: float = PATIENCE_S, **arguments: Any) -> Any:
        with self.open(mode, patience_s, **arguments) as channel:
            return channel.read_message()["result"]


@functools.cache
def _archive() -> tuple[str, bytes]:
    root = bundled("remote")
    scripts = [path for path in code_files(root / "agent") if path.suffix != ".py"]
    digest, buffer = hashlib.sha256(), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in [root / "__main__.py", *sorted(root.glob("*/**/*.py")), *scripts]:
            if path.parent.name == "examples":
                continue
            # What trials import lies apart, or the agent's own modules would be on their path.
            folder = "lib/" if path.parent.name == "trialkit" else ""
            name, source = folder + str(path.relative_to(root)), path.read_bytes()
            digest.update(name.encode() + source)
            archive.writestr(name, source)
    return digest.hexdigest()[:12], buffer.getvalue()
