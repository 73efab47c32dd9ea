"""How far a node is with its launch."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from clustertool.model.node import Instance

LAUNCH_STEPS = ("requested", "running", "status checks", "SSH", "mounted", "set up")


class SetUpStep(Struct, frozen=True):
    """What the supervisor is doing to a node that it has reached."""

    kind: Literal["mount", "ship", "upload", "cache", "run"]
    text: str
    is_percentage: bool = False  # of an upload that has been announced


class Readiness(Struct, frozen=True):
    node: str
    stage: str  # what it is doing, or "ready", or the problem
    settled: bool = True
    ready: bool = False
    connected: bool = False
    needs_login: bool = False
    removed: bool = False
    mounted: bool = False
    step: SetUpStep | None = None  # that `stage` tells of
    notes: tuple[str, ...] = ()  # what was installed on it, for the user to know
    # On `aws`:
    instance: Instance | None = None
    steps: tuple[str, ...] = ()  # those of LAUNCH_STEPS that it has passed
    pending: bool = False  # AWS has no room for it now; it will be started when there is
    region_news: tuple[str, ...] = ()  # why it leaves one, and the prices in the next
