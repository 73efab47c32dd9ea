"""A host's SSH settings, as `ssh -G` resolves them."""

from __future__ import annotations

import os
import pwd
import re

from msgspec import Struct

from clustertool.model.ssh_target import Target

_OTHER_METHODS = {
    "gssapiauthentication": "gssapi-with-mic",
    "gssapikeyexchange": "gssapi-keyex",
    "hostbasedauthentication": "hostbased",
    "pkcs11provider": "publickey",
}


class Settings(Struct, frozen=True, kw_only=True):
    target: Target
    hostname: str
    port: int
    user: str
    key_name: str  # the host's name in known_hosts
    known_hosts: tuple[str, ...]  # new keys go to the first
    strict: bool
    hash_known_hosts: bool = False
    identity_files: tuple[str, ...] = ()
    certificate_files: tuple[str, ...] = ()
    identities_only: bool = False
    other_methods: tuple[str, ...] = ()  # the ways to log in that only the system's ssh has
    agent: str | None = None  # None is the environment's agent; empty is no agent
    proxy_jump: str | None = None
    proxy_command: str | None = None
    control_path: str | None = None
    needs_openssh: bool = False


def own_settings(target: Target) -> Settings:
    """Of a node that we created."""
    assert target.known_hosts
    return Settings(
        target=target,
        hostname=target.host,
        port=target.port or 22,
        user=target.user or "",
        key_name=target.host_key_alias or target.host,
        known_hosts=(target.known_hosts,),
        strict=True,
        identity_files=(target.key,) if target.key else (),
        agent="",
        proxy_jump=target.jump,
    )


def matches_wildcard(pattern: str, name: str) -> bool:
    """By OpenSSH's wildcards."""
    if "*" not in pattern and "?" not in pattern:
        return pattern == name
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), name))


def parse_settings(target: Target, listing: str) -> Settings:
    pairs = [line.partition(" ")[::2] for line in listing.splitlines()]
    values = {name: value for name, value in pairs if value != "none"}
    hostname, port, user = values["hostname"], values["port"], values["user"]
    account = pwd.getpwuid(os.getuid())  # OpenSSH takes the home folder from here, not $HOME
    tokens = {"%": "%", "h": hostname, "p": port, "r": user, "n": target.host}
    tokens |= {"d": account.pw_dir, "u": account.pw_name, "i": str(account.pw_uid)}
    tokens |= {"k": values.get("hostkeyalias", target.host), "l": os.uname().nodename}

    def filled(text: str) -> str:
        return re.sub("%(.)", lambda match: tokens.get(match[1], match[0]), text)

    def path(text: str) -> str:
        return os.path.expandvars(filled(re.sub("^~(?=/)", "%d", text)))

    def paths(name: str) -> list[str]:
        return [path(part) for part in re.split(" (?=[/~])", values.get(name, os.devnull))]

    agent = dict(pairs).get("identityagent", "SSH_AUTH_SOCK")
    return Settings(
        target=target,
        hostname=hostname,
        port=int(port),
        user=user,
        key_name=values.get("hostkeyalias")
        or (hostname if port == "22" else f"[{hostname}]:{port}"),
        known_hosts=(*paths("userknownhostsfile"), *paths("globalknownhostsfile")),
        strict=values.get("stricthostkeychecking") in ("true", "yes"),
        hash_known_hosts=values.get("hashknownhosts") in ("true", "yes"),
        identity_files=tuple(path(value) for name, value in pairs if name == "identityfile"),
        certificate_files=tuple(path(value) for name, value in pairs if name == "certificatefile"),
        other_methods=tuple(
            method for name, method in _OTHER_METHODS.items() if values.get(name, "no") != "no"
        ),
        identities_only=values.get("identitiesonly") in ("true", "yes"),
        agent={"SSH_AUTH_SOCK": None, "$SSH_AUTH_SOCK": None, "none": ""}.get(agent, path(agent)),
        proxy_jump=values.get("proxyjump"),
        proxy_command=filled(values["proxycommand"]) if "proxycommand" in values else None,
        control_path=values.get("controlpath"),
        needs_openssh=values.get("proxyusefdpass") == "yes"
        or bool(values.keys() & {"knownhostscommand", "revokedhostkeys", "bindaddress"}),
    )
