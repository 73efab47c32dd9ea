"""Host names: ranges, `user@host:port`, host files, and folding names back into ranges."""

from __future__ import annotations

import ipaddress
import itertools
import math
import re
from collections.abc import Iterable

from msgspec import Struct, structs

from clustertool.config.item import Item
from clustertool.errors import InputError

MAX_HOSTS = 10_000
MAX_SLOTS = 1024
MAX_NAME_CHARACTERS = 400  # DNS allows 253, and there may be a user and a port

_RANGE = re.compile(r"\[([0-9][0-9,\- ]*)\]")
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


def names_in(text: str) -> list[str]:
    """Names and ranges, with commas or spaces between them."""
    names: list[str] = []
    for word in re.findall(r"(?:\[[^\[\]]*\]|[^,\s])+", text):
        names += expand(word)
        if len(names) > MAX_HOSTS:
            raise InputError(f"`{_clipped(text)}` names more than {MAX_HOSTS:,} hosts.")
    return names


def expand(pattern: str) -> list[str]:
    """`gpu[01-03,7]` gives gpu01, gpu02, gpu03 and gpu7."""
    pieces = _RANGE.split(pattern)
    spans = [_spans(piece, pattern) for piece in pieces[1::2]]
    widest = (max(max(width, len(str(span[-1]))) for span, width in one) for one in spans)
    if sum(map(len, pieces[::2])) + sum(widest) > MAX_NAME_CHARACTERS:
        raise InputError(f"`{_clipped(pattern)}` has more than {MAX_NAME_CHARACTERS} characters.")
    if math.prod(sum(len(span) for span, _ in one) for one in spans) > MAX_HOSTS:
        raise InputError(f"`{_clipped(pattern)}` names more than {MAX_HOSTS:,} hosts.")
    choices = [[piece] for piece in pieces]
    choices[1::2] = [[str(n).zfill(width) for span, width in one for n in span] for one in spans]
    return ["".join(parts) for parts in itertools.product(*choices)]


def fold(names: Iterable[str]) -> str:
    """The inverse of `expand`, in a form that `--hosts` takes."""
    groups: dict[tuple[str, str, bool], list[str]] = {}
    for name in names:
        match = re.fullmatch(r"([^\[\]]*?)([0-9]{1,9})([^0-9\[\]]*)", name)
        if match:
            groups.setdefault((match[1], match[3], True), []).append(match[2])
        else:
            groups[name, "", False] = []
    return ",".join(
        f"{head}[{_runs(numbers)}]{tail}" if len(numbers) > 1 else head + "".join(numbers) + tail
        for (head, tail, _), numbers in groups.items()
    )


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
        written = entry.with_keys("host", "slots", "gpus").require("host", "gpu01")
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


def _spans(ranges: str, pattern: str) -> list[tuple[range, int]]:
    """Each with the width that its numbers are padded to."""
    spans = []
    for part in ranges.split(","):
        match = re.fullmatch(r" *([0-9]{1,9}) *(?:- *([0-9]{1,9}) *)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(
                f"`{_clipped(pattern)}` has a bad range. Write it like [1-4] or [01-08,12]."
            )
        spans.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return spans


def _clipped(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:80]}…"


def _runs(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=int):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
