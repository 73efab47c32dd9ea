"""The cluster file's hosts: `user@host:port`, with their slots and GPUs."""

from __future__ import annotations

import ipaddress
import re

from msgspec import Struct, structs

from clustertool.config.file_keys import cluster_keys
from clustertool.config.item import Item
from clustertool.errors import InputError
from clustertool.model.host_ranges import (
    MAX_HOSTS,
    expand,
)

MAX_SLOTS = 1024

_ENTRY = re.compile(
    r"(?:(?P<user>\w[\w.@\\-]*)@)?"
    r"(?:\[(?P<bracketed>[\w:.%-]+)\]|(?P<ipv6>\w*:\w*:[\w:.%-]*)$"
    r"|(?P<host>\w[\w.+-]*))(?::(?P<port>[0-9]{1,5}))?"
)
_LEAST_LIKELY_PORT = 17


class Host(Struct, frozen=True):
    name: str  # the entry as written
    host: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None
    gpus: tuple[int, ...] | None = None
    shares_gpus: bool = True  # if it has more slots; MPI's `slots` may count cores


def read_hosts(entries: list[Item]) -> tuple[Host, ...]:
    hosts: dict[str, Host] = {}
    for entry in entries:
        for host in _read_entry(entry):
            if host.name in hosts:
                raise entry.error(f"`{host.name}` is listed twice. Give it once, with `slots`.")
            hosts[host.name] = host
        if len(hosts) > MAX_HOSTS:
            raise entry.error(f"there are more than {MAX_HOSTS:,} hosts.")
    return tuple(hosts.values())


def hosts_of(written: Item) -> list[Host]:
    text = written.text().strip()
    try:
        return [_parse(name) for name in expand(text)]
    except InputError as error:
        raise written.error(str(error)) from None


def _read_entry(entry: Item) -> list[Host]:
    written, slots, gpus = entry, None, None
    if isinstance(entry.value, dict):
        written = entry.with_keys(*cluster_keys("hosts")).require("host", "gpu01")
        slots = entry.get("slots").optional_integer(MAX_SLOTS)
        if entry.get("gpus"):
            gpus = tuple(sorted({gpu.integer(most=255) for gpu in entry.get("gpus").members()}))
    return [structs.replace(host, slots=slots, gpus=gpus) for host in hosts_of(written)]


def _parse(name: str) -> Host:
    match = _ENTRY.fullmatch(name)
    port = int(match["port"]) if match and match["port"] else None
    if not match or (port or 0) > 65535:
        raise InputError(
            f"`{name}` is not a host. Write `host`, `user@host:port` or a range such as gpu[01-08]."
        )
    if port is not None and port < _LEAST_LIKELY_PORT:
        raise InputError(f"`{name}` names port {port}. If you mean slots, give `slots`.")
    host = match["bracketed"] or match["ipv6"] or match["host"]
    if not match["host"]:
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise InputError(
                f"`{name}` is not an IPv6 address. With a port, write one as [fd00::1]:2222."
            ) from None
    return Host(name, host, match["user"], port)
