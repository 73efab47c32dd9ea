"""Our end of the node agent: upload it if the node lacks this version, run it, talk to it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import json
import shlex
import subprocess
import sys
import zipfile
from collections.abc import Collection, Iterator
from typing import Any, TypeVar, get_args

import msgspec

from clustertool.bundled import bundled, code_files
from clustertool.errors import AgentError, NodeError
from clustertool.model.node import Node
from clustertool.nodes.protocol import (
    PROTOCOL,
    AgentRequest,
    Call,
    CallFailure,
    CallResult,
    Greeting,
    ServerEvent,
    ServerRequest,
    Stream,
    answer_type,
)
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.ssh.pool import Pool
from clustertool.ssh.session import Session
from clustertool.store.cluster_state import Deployment
from clustertool.util.masking import masked
from clustertool.util.trace import trace

T = TypeVar("T")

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
# These fields quote the user's programs, and end up in our messages and in the store.
_QUOTING = {"error", "fault", "tail", "command", "crashed", "doubted_crash"}
# By tag, since msgspec takes twenty times as long to convert to the union.
_EVENTS: dict[str, type[ServerEvent]] = {
    kind.__struct_config__.tag: kind for kind in get_args(ServerEvent)
}


class AgentChannel(Session):
    secrets: Collection[str] = ()

    def begin(self, request: AgentRequest, patience_s: float, archive: bytes = b"") -> None:
        """Take the greeting, and send the request. `archive` is for a node that lacks the agent."""
        try:
            self.patience_s = PATIENCE_S
            greeting = self.read_message(Greeting)
            if greeting.upload:
                self.write(archive)
                greeting = self.read_message(Greeting)
            if greeting.protocol != PROTOCOL:
                raise NodeError(f"its agent speaks another protocol: {greeting.protocol}")
            self.patience_s = patience_s
            self.send(request)
        except BaseException:
            self.close()
            raise

    def send(self, *messages: AgentRequest | ServerRequest) -> None:
        plain = msgspec.to_builtins(messages)
        for message in plain:
            trace(f"{self.heading} to the agent:", message)
        # Not msgspec's JSON, which has no NaN and refuses the names of files that are not UTF-8.
        self.write("".join(json.dumps(message) + "\n" for message in plain))

    def upload(self, data: bytes) -> None:
        try:
            self.write(data)
        except NodeError as error:
            if type(error) is NodeError:  # the agent has quit, and its last words say why
                self._read_json()
            raise

    def read_message(self, kind: type[T]) -> T:
        return _converted(self._read_json(), kind)

    def read_event(self) -> ServerEvent:
        message = self._read_json()
        if kind := _EVENTS.get(message.get("event")):
            return _converted(message, kind)
        raise NodeError("the agent said something unreadable: it is no event")

    def read_result(self, call: Call[T]) -> T:
        kind: type[T] = answer_type(type(call))
        return _converted(self.read_message(CallResult).result, kind)

    def read_stream(self, request: Stream[T]) -> Iterator[T]:
        return _items(request, iter(self._read_json, None))

    def _read_json(self) -> Any:
        line = self.readline()
        if not line.endswith(b"\n"):
            raise self.failure("the agent stopped")
        try:
            message = json.loads(line, object_hook=self._masked if self.secrets else None)
        except ValueError:
            raise NodeError(f"the agent said something unreadable: {line[:200]!r}") from None
        if "error" in message and "event" not in message:
            failure = _converted(message, CallFailure)
            raise AgentError(failure.error, failure.code)
        return message

    def _masked(self, fields: dict[str, Any]) -> dict[str, Any]:
        for name in fields.keys() & _QUOTING:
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

    def open(self, request: AgentRequest, patience_s: float = PATIENCE_S) -> AgentChannel:
        mode, (digest, archive) = request.mode, _archive()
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
        channel.begin(request, patience_s, archive)
        return channel

    def call(self, call: Call[T], patience_s: float = PATIENCE_S) -> T:
        with self.open(call, patience_s) as channel:
            return channel.read_result(call)


def stream_here(request: Stream[T], timeout_s: float | None = None) -> list[T]:
    """From an agent on this machine, which works for no cluster."""
    done = subprocess.run(
        [sys.executable, "-ISB", str(bundled("remote")), request.mode, "", ""],
        input=json.dumps(msgspec.to_builtins(request)).encode() + b"\n",
        capture_output=True,
        timeout=timeout_s,
    )
    if done.returncode:
        raise NodeError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return list(_items(request, map(json.loads, done.stdout.splitlines()[1:])))


def _converted(message: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(message, kind)
    except msgspec.ValidationError as error:
        raise NodeError(f"the agent said something unreadable: {error}") from None


def _items(request: Stream[T], messages: Iterator[dict[str, Any]]) -> Iterator[T]:
    """They come from files that any trial can write, so one that is malformed is left out."""
    kind = answer_type(type(request))
    for message in messages:
        if message.keys() == {"result"}:
            return
        with contextlib.suppress(msgspec.ValidationError):
            yield msgspec.convert(message, kind)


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
