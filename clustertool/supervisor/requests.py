"""What `fab` asks of the supervisor: one JSON line each way, on an owner-only Unix socket."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from clustertool.config.sweep_file import Plan
from clustertool.nodes.fleet import Caller
from clustertool.ssh.logins import Credentials
from clustertool.sweep.model import Code, StopReason
from clustertool.sweep.space import Setting

PROTOCOL = 1


class Configure(Struct, tag=True):
    """Read the deployment again, then connect to each node and set it up."""


class Submit(Struct, tag=True):
    family: str
    plan: Plan
    code: Code
    settings: dict[str, Setting]
    hosts: tuple[str, ...] | None
    replace: bool


class Cancel(Struct, tag=True):
    sweep: str | None
    trials: list[str] | None = None
    reason: StopReason = StopReason.CANCELLED


class Resume(Struct, tag=True):
    sweep: str
    trials: list[str] | None
    code: Code | None


class Kill(Struct, tag=True):
    nodes: list[str]
    signalled: bool


class GetProgress(Struct, tag=True):
    sweep: str


class GetNodes(Struct, tag=True):
    pass


Request = Configure | Submit | Cancel | Resume | Kill | GetProgress | GetNodes


class Envelope(Struct):
    protocol: int
    request: Request
    credentials: Credentials
    secrets: dict[str, str]
    callers: list[Caller]


class Reply(Struct):
    value: Any = None
    error: str = ""


class Submitted(Struct):
    name: str
    added: int


class Readiness(Struct, frozen=True):
    node: str
    stage: str  # what it is doing, or "ready", or the problem
    settled: bool = True
    ready: bool = False
    connected: bool = False
    needs_login: bool = False
    removed: bool = False
