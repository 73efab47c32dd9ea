"""How far a node is with its launch."""

from __future__ import annotations

from msgspec import Struct

from clustertool.model.node import Instance

LAUNCH_STEPS = ("requested", "running", "status checks", "SSH", "mounted", "set up")


class Readiness(Struct, frozen=True):
    node: str
    stage: str  # what it is doing, or "ready", or the problem
    settled: bool = True
    ready: bool = False
    connected: bool = False
    needs_login: bool = False
    removed: bool = False
    mounted: bool = False
    # On `aws`:
    instance: Instance | None = None
    steps: tuple[str, ...] = ()  # those of LAUNCH_STEPS that it has passed
    pending: bool = False  # AWS has no room for it now; it will be started when there is


CONNECTING = "connecting"
SETTING_UP = "setting up"
