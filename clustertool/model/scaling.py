"""Workers that follow the queue: what uses one, and how they all stand."""

from __future__ import annotations

from msgspec import Struct


class NodeUse(Struct, frozen=True):
    """What would be lost with the node."""

    busy: tuple[str, ...] = ()  # commands
    logins: tuple[str, ...] = ()  # and all else that the user has started by hand
    files: tuple[str, ...] = ()  # the first few that the user has written since set-up


class ScalingStatus(Struct, frozen=True):
    """Of the workers that run no trial."""

    released: list[str] = []  # they return when trials wait
    kept: dict[str, str] = {}  # why
    release_in_s: dict[str, float] = {}
