"""Ask a host, over the user's own connection, who it is and where it can be found."""

from __future__ import annotations

import base64
import os
import re

from msgspec import Struct

from clustertool.nodes.scripts import script
from clustertool.ssh.hostkeys import HostKeyCheck
from clustertool.ssh.link import Link
from clustertool.ssh.own_shell import LoginEnvironment
from clustertool.ssh.session import Session
from clustertool.ssh.settings import Settings

PATIENCE_S = 60
# Hosts made from one image can have one host key, and containers one boot id.
MACHINE = "$(uname -n; cat /proc/sys/kernel/random/boot_id; readlink /proc/self/ns/pid)"
# The login shell stays, as the parent, so that the environment which sshd gave it can be read.
_UNDER_LOGIN_SHELL = "sh -c 'login_shell=$PPID exec bash --noprofile --norc -s'; exit"
_ENDS_WITH_THE_SESSION = re.compile(r"SSH_(AUTH_SOCK|TTY|USER_AUTH)|XDG_SESSION_\w+|KRB5CCNAME")
_LIMIT_UNITS = {"CORE": 1024, "MEMLOCK": 1024, "NOFILE": 1, "STACK": 1024, "NPROC": 1}  # `ulimit`'s


class Host(Struct, frozen=True, kw_only=True):
    configured: tuple[str, int]  # the name and port that the user's configuration gives
    user: str
    machine: tuple[str, ...]  # as `MACHINE` prints it
    entered_at: tuple[str, int]  # the address and port at which its sshd took our connection
    addresses: tuple[str, ...] = ()
    temporary: tuple[str, ...] = ()  # IPv6 addresses that it replaces every day or so
    alias: str = ""
    host_keys: tuple[str, ...] = ()
    login: LoginEnvironment = LoginEnvironment()

    @property
    def hostname(self) -> str:
        return self.machine[0]

    def is_same_login(self, other: Host) -> bool:
        return (self.machine, self.user) == (other.machine, other.user)


def survey(link: Link, settings: Settings, is_master: bool) -> Host:
    alias = _alias(settings)
    host_keys = HostKeyCheck(settings).lines_for(alias)
    # As with KnownHostsCommand, or Kerberos. The connection that the user trusts then tells them.
    lacks_keys = all(line.startswith("@revoked") for line in host_keys)
    text = f'machine="{MACHINE}" 2>/dev/null\n' + script(
        "survey.sh", wants_host_keys=lacks_keys and not is_master, wants_login=is_master
    )
    with Session(link, text, shown="a script to survey it", shell=_UNDER_LOGIN_SHELL) as session:
        session.patience_s = PATIENCE_S
        output = session.finish("survey it").decode(errors="replace")
    said: dict[str, list[str]] = {}
    for name, _, value in (line.partition("\t") for line in output.splitlines()):
        said[name] = value.split()
    address, port = said["connection"][2:4] or ("", str(settings.port))
    shown = said.get("host-keys", [])
    host_keys += [f"{alias} {k} {key}" for k, key in zip(shown[::2], shown[1::2], strict=False)]
    return Host(
        configured=(settings.hostname, settings.port),
        user="".join(said["user"]) or settings.user,
        machine=tuple(said["machine"]) or ("",),
        entered_at=(address, int(port)),
        addresses=tuple(said["addresses"]),
        temporary=tuple(said["temporary"]),
        alias=alias,
        host_keys=tuple(host_keys),
        login=_login(said) if is_master else LoginEnvironment(),
    )


def _alias(settings: Settings) -> str:
    """The name that a host certificate must be made out to, which has no port."""
    has_own_alias = settings.key_name != f"[{settings.hostname}]:{settings.port}"
    return re.sub(
        r"[^\w.:-]", "_", settings.key_name if has_own_alias else settings.hostname
    ).lower()


def _login(said: dict[str, list[str]]) -> LoginEnvironment:
    block = base64.b64decode("".join(said["environment"])).decode(errors="replace")
    pairs = (entry.partition("=")[::2] for entry in block.split("\0"))
    variables = {n: value for n, value in pairs if n and not _ENDS_WITH_THE_SESSION.fullmatch(n)}
    limits = {
        name: int(soft) * unit if soft.isdigit() else None
        for (name, unit), soft in zip(_LIMIT_UNITS.items(), said["limits"], strict=True)
    }
    return LoginEnvironment({"PATH": os.defpath} | variables, int(said["umask"][0], 8), limits)
