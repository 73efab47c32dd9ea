"""Host names: ranges, `user@host:port`, host files, and folding names back into ranges."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from clustertool.config.document import read_text, shown
from clustertool.config.item import Item
from clustertool.errors import InputError

MAX_HOSTS = 10_000
MAX_SLOTS = 1024

_RANGE = re.compile(r"\[([0-9][0-9,\- ]*)\]")
_ENTRY = re.compile(
    r"(?:(?P<user>\w[\w.@\\-]*)@)?"
    r"(?:\[(?P<bracketed>[0-9a-fA-F:.]+)\]|(?P<ipv6>[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)$"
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


def names_in(text: str) -> list[str]:
    """Names and ranges, with commas or spaces between them."""
    return [name for word in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text) for name in expand(word)]


def expand(pattern: str) -> list[str]:
    """`gpu[01-03,7]` gives gpu01, gpu02, gpu03 and gpu7."""
    pieces = _RANGE.split(pattern)
    choices = [_numbers(p, pattern) if odd % 2 else [p] for odd, p in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_HOSTS:
        raise InputError(f"`{pattern}` names more than {MAX_HOSTS:,} hosts.")
    return ["".join(parts) for parts in itertools.product(*choices)]


def fold(names: Iterable[str]) -> str:
    """The inverse of `expand`, in a form that `--hosts` takes."""
    groups: dict[tuple[str, str, bool], list[str]] = {}
    for name in names:
        match = re.fullmatch(r"([^\[\]]*?)([0-9]+)([^0-9\[\]]*)", name)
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


def read_hosts_file(path: Path) -> list[Item]:
    """One host a line, with Open MPI's and DeepSpeed's `slots=N` allowed after it."""
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        where = f"{shown(path)}:{number}"
        host, *options = line.partition("#")[0].split() or [""]
        entry = {"host": Item(host, where, "host", quoted=True)}
        for option in options:
            key, equals, value = option.partition("=")
            if not equals or key not in ("slots", "max-slots", "max_slots"):
                raise InputError(f"{where}: `{option}` is unexpected. Write `host [slots=N]`.")
            if key == "slots":
                entry[key] = Item(value, where, key, quoted=True)
        if host:
            entries.append(Item(entry, where))
    return entries


def _read_entry(entry: Item) -> list[Host]:
    written, slots, gpus = entry, None, None
    if isinstance(entry.value, dict):
        written = entry.with_keys("host", "slots", "gpus").require("host", "gpu01")
        slots = entry.get("slots").optional_integer(MAX_SLOTS)
        if entry.get("gpus"):
            gpus = tuple(sorted({gpu.integer(most=255) for gpu in entry.get("gpus").members()}))
    text = written.text().strip()
    try:
        return [_parse(name, slots, gpus) for name in expand(text)]
    except InputError as error:
        raise written.error(str(error)) from None


def _parse(name: str, slots: int | None, gpus: tuple[int, ...] | None) -> Host:
    match = _ENTRY.fullmatch(name)
    port = int(match["port"]) if match and match["port"] else None
    if not match or (port or 0) > 65535:
        raise InputError(
            f"`{name}` is not a host. Write `host`, `user@host:port` or a range such as gpu[01-08]."
        )
    if port is not None and port < _LEAST_LIKELY_PORT:
        raise InputError(f"`{name}` names port {port}. If you mean slots, give `slots`.")
    host = match["bracketed"] or match["ipv6"] or match["host"]
    return Host(name, host, match["user"], port, slots, gpus)


def _numbers(ranges: str, pattern: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"`{pattern}` has a bad range. Write it like [1-4] or [01-08,12].")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise InputError(f"`{pattern}` names more than {MAX_HOSTS:,} hosts.")
        numbers += [str(number).zfill(len(match[1])) for number in span]
    return numbers


def _runs(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=int):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
