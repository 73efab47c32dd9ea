"""A `hosts_file`, as pssh, Open MPI, DeepSpeed and PBS have it."""

from __future__ import annotations

import io
import re
from pathlib import Path

from msgspec import structs

from clustertool.config.hosts import MAX_SLOTS, Host, hosts_of
from clustertool.config.item import Item
from clustertool.config.text import read_text, shown
from clustertool.model.host_ranges import MAX_HOSTS

MAX_LINE_CHARACTERS = 10_000

_OPTIONS = {  # with Open MPI's other spellings
    **dict.fromkeys(("slots", "count", "cpu"), "slots"),
    **dict.fromkeys(("max_slots", "slots_max"), "max_slots"),
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    "port": "port",
}
_USER = re.compile(r"\w[\w.@\\-]*")
_MAY_BE_A_HOST = re.compile(r"master|localhost|.*[0-9\]]|.*[.:@].*")


def read_hosts_file(path: Path) -> tuple[Host, ...]:
    hosts: dict[str, Host] = {}
    name, listed = shown(path), 0
    for number, text in enumerate(io.StringIO(read_text(path)), 1):
        line = Item(text.partition("#")[0].strip(), f"{name}:{number}", "host", quoted=True)
        for host in _hosts_in(line):
            listed += 1
            hosts[host.name] = _joined(hosts[host.name], host, line) if host.name in hosts else host
        if len(hosts) > MAX_HOSTS or listed > 100 * MAX_HOSTS:
            raise line.error(f"there are more than {MAX_HOSTS:,} hosts.")
    return tuple(hosts.values())


def _hosts_in(line: Item) -> list[Host]:
    if len(line.text()) > MAX_LINE_CHARACTERS:
        raise line.error(f"the line has more than {MAX_LINE_CHARACTERS:,} characters.")
    if not line.text():
        return []
    written, *words = re.sub(r" ?= ?", "=", " ".join(line.text().split())).split()
    options = Item({}, line.where)
    for word in words:
        key, value = _option(word, written, line)
        if key in options.entries():
            raise line.error(f"`{key}` is given twice. Write one host a line, as `host slots=N`.")
        options.entries()[key] = Item(value, line.where, key, quoted=True)
    slots = (options.get("slots") or options.get("max_slots")).optional_integer(MAX_SLOTS)
    user, port = options.get("user").text(), options.get("port").integer(least=1, most=65535)
    if options.get("user") and not _USER.fullmatch(user):
        raise options.get("user").wrong("a login name")
    hosts = hosts_of(Item(written, line.where, "host", quoted=True))
    if (user and hosts[0].user) or (port and hosts[0].port):
        raise line.error("the user or the port is given twice. Write `user@host:port`.")
    return [
        structs.replace(
            host, user=user or host.user, port=port or host.port, slots=slots, shares_gpus=False
        )
        for host in hosts
    ]


def _option(word: str, host: str, line: Item) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    if equals and (known := _OPTIONS.get(key.lower().replace("-", "_"))):
        return known, value
    if equals:
        raise line.error(f"`{word}` is unexpected. Write `host [slots=N]`.")
    if word.isdigit():
        raise line.error(f"`{word}` is unexpected. Write `{host} slots={word}`, or `host:port`.")
    if _MAY_BE_A_HOST.fullmatch(word):
        raise line.error(f"`{word}` may be a host or a user. Write one `user@host` a line.")
    return "user", word  # pssh's second column


def _joined(earlier: Host, host: Host, line: Item) -> Host:
    """To MPI and PBS, a host that is listed again has one more slot."""
    if host.slots is not None or (host.user, host.port) != (earlier.user, earlier.port):
        raise line.error(f"`{host.name}` is listed twice. Give it once, with `slots=N`.")
    slots = (1 if earlier.slots is None else earlier.slots) + 1
    if slots > MAX_SLOTS:
        raise line.error(f"`{host.name}` is listed more than {MAX_SLOTS:,} times.")
    return structs.replace(earlier, slots=slots)
