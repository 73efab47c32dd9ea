"""How a master reaches the user's own hosts, with none of the user's SSH configuration or keys.

`launch` finds the routes and leaves them on the master, beside the cluster's key.
"""

from __future__ import annotations

from pathlib import Path

import msgspec
from msgspec import Struct

from clustertool.errors import HostKeyChangedError, LoginError, NodeError, UnreachableError
from clustertool.model.ssh_target import Target
from clustertool.ssh.logins import RefusedError
from clustertool.ssh.own_shell import LoginEnvironment

KEY, KNOWN_HOSTS, ROUTES = "key", "known_hosts", "routes.json"


class Route(Struct, frozen=True, kw_only=True):
    node: str
    host: str
    port: int
    user: str
    alias: str  # its name in `host_keys`
    host_keys: tuple[str, ...]  # lines of known_hosts
    hostname: str  # as it calls itself
    keys_file: str = ""  # an id of its authorized_keys, the same for nodes that share that file
    source: str = ""  # where it sees the master come from

    def target(self, folder: Path) -> Target:
        return Target(
            self.host,
            self.user,
            self.port,
            key=str(folder / KEY),
            known_hosts=str(folder / KNOWN_HOSTS),
            host_key_alias=self.alias,
        )


class Routes(Struct, frozen=True, kw_only=True):
    """Nodes are known by `route_name`."""

    format: int = 1
    master: str = ""  # its hostname
    public_key: str = ""
    login: LoginEnvironment = LoginEnvironment()
    own: tuple[str, ...] = ()  # the nodes that are the master itself
    others: dict[str, Route] = {}
    problems: dict[str, str] = {}  # why a node has no route


def route_name(target: Target) -> str:
    """Without the paths of key and configuration, which differ between the user's machines."""
    return f"{target.user or ''}@{target.host}:{target.port or ''}"


def key_folder(label: str) -> str:
    """On the master. It is apart from the cluster's storage, which others may be able to read."""
    return f"~/.clustertool/keys/{label}"


def read_routes(folder: Path) -> Routes:
    try:
        return msgspec.json.decode((folder / ROUTES).read_bytes(), type=Routes)
    except (OSError, msgspec.DecodeError) as error:
        raise LoginError(f"the master cannot read its routes: {error}. Run: fab launch") from None


def explained(error: NodeError, route: Route) -> NodeError:
    """The usual advice is about the user's own machine."""
    if isinstance(error, HostKeyChangedError):
        advice = f"Once `ssh {route.node}` works from your machine, run: fab launch"
        return HostKeyChangedError(f"{error.summary},", f"as the master sees it. {advice}")
    if isinstance(error, LoginError):
        said = "" if isinstance(error, RefusedError) else f" ({error})"
        return LoginError(
            f"it refuses the master{said}. The cluster's key is authorised from {route.source}: "
            "the master's address may have changed, or authorized_keys. Run: fab launch"
        )
    if isinstance(error, UnreachableError):
        return UnreachableError(f"from the master: {error}. If it has moved, run: fab launch")
    return error
