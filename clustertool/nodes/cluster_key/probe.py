"""Have the master log in to nodes with its own `ssh`, and learn what each saw of it."""

from __future__ import annotations

import ipaddress
import math
import shlex
from pathlib import Path

from msgspec import Struct

from clustertool.nodes.cluster_key.survey import MACHINE
from clustertool.nodes.scripts import run_script, script
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.ssh.routes import KEY, KNOWN_HOSTS, Route

LOGIN_S = 60
_MARK = "clustertool-sees"
# The same in sh, csh and fish.
REPORT = (
    f"exec bash --noprofile --norc -fc 'exec 2>&-; echo; echo {_MARK} $SSH_CONNECTION {MACHINE}'"
)


class Probe(Struct, frozen=True):
    route: Route
    source: str = ""  # the address that the node saw; empty if there was no login
    machine: tuple[str, ...] = ()
    complaint: str = ""

    @property
    def is_refused(self) -> bool:
        """OpenSSH's exit status is the same for every failure."""
        return "Permission denied (" in self.complaint


def probe_with_key(master: Link, routes: list[Route], key: str, connect_s: float) -> list[Probe]:
    """The key lies on the master only meanwhile."""
    setup = (
        'folder=$(mktemp -d -p /dev/shm 2>/dev/null || mktemp -d) && cd "$folder" || exit\n'
        "trap 'rm -rf \"$folder\"' EXIT\n"
        f"(umask 077; printf %s {shlex.quote(key)} >{KEY}) || exit\n"
        f"printf %s {shlex.quote(known_hosts(routes))} >{KNOWN_HOSTS} || exit\n"
    )
    return _probe(master, routes, setup, connect_s)


def probe_from(master: Link, routes: list[Route], folder: str, connect_s: float) -> list[Probe]:
    """With the cluster's own key."""
    return _probe(master, routes, f"cd {remote_path(folder)} || exit\n", connect_s)


def known_hosts(routes: list[Route]) -> str:
    return "".join(dict.fromkeys(f"{line}\n" for route in routes for line in route.host_keys))


def _probe(master: Link, routes: list[Route], setup: str, connect_s: float) -> list[Probe]:
    if not routes:
        return []
    calls = "".join(
        shlex.join(["start", str(n), *route.target(Path()).arguments(), "--", route.host]) + "\n"
        for n, route in enumerate(routes)
    )
    values = {"connect_s": math.ceil(connect_s), "login_s": math.ceil(connect_s) + LOGIN_S}
    text = setup + script("probe.sh", report=REPORT, mark=_MARK, **values) + calls + "wait"
    output = run_script(master, text, "try its way to the nodes", values["login_s"] + LOGIN_S)
    said = dict(line.partition("\t")[::2] for line in output.splitlines())
    return [_read(route, said.get(str(n), "")) for n, route in enumerate(routes)]


def _read(route: Route, said: str) -> Probe:
    mark, *words = said.split() or [""]
    if mark != _MARK:
        return Probe(route, complaint=said.strip() or "it did not answer")
    try:
        ipaddress.ip_address(words[0])
    except (IndexError, ValueError):
        return Probe(route, complaint="its login does not set SSH_CONNECTION")
    return Probe(route, words[0], tuple(words[4:]))
