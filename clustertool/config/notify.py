"""The cluster file's `notify`.

An address is a secret, so the configuration holds only the name of one: the variable's, or for an
address that is written out, a name made from its place in the list. No message here quotes it.
"""

from __future__ import annotations

import functools
import itertools
import os
import re

from msgspec import Struct

from clustertool.config.document import parse_yaml
from clustertool.config.file_keys import cluster_keys
from clustertool.config.item import Item
from clustertool.config.text import decoded
from clustertool.errors import InputError
from clustertool.model.cluster_events import NOTIFIED, EventKind

MAX_ADDRESSES = 20
_WRITTEN_OUT = "CLUSTERTOOL_NOTIFY_"
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)
_HOLDS_VARIABLE = re.compile(r"\$\{\w+\}|[/=:@]\$[A-Z_][A-Z0-9_]{2,}(?![^/?&:@])")
_SCHEME = re.compile(r"[A-Za-z0-9][A-Za-z0-9+.-]*://")
_ADDRESS = re.compile(rf"""{_SCHEME.pattern}[^\s'"]+""")
_COMMENT = re.compile(r"(?<!\S)#.*")
_KEY = re.compile(r"(?:#+ ?)?(\w+) *:(?!/)")  # at the top level, also if it is commented out
_EXAMPLE = "https://hooks.example/x"  # as `init` writes it
_FORMS = "an address such as https://… or ntfy://…, or $NAME for a variable that holds one"


class Notify(Struct, frozen=True, dict=True):
    names: tuple[str, ...] = ()  # of the secrets that hold the addresses
    events: tuple[EventKind, ...] = NOTIFIED

    @functools.cached_property
    def written_out(self) -> dict[str, str]:
        """The addresses in the file, by name. No field, so it is never stored, sent or shown."""
        return {}

    def addresses_here(self) -> dict[str, str]:
        """Those that this machine knows, from the file or its environment."""
        exported = {name: os.environ[name].strip() for name in self.names if os.environ.get(name)}
        return exported | self.written_out


def read_notify(item: Item) -> Notify:
    notify = Notify(events=_events(item), names=tuple(_addresses(item)))
    notify.written_out.update({name: one.text().strip() for name, one in _written_out(item)})
    return notify


def without_addresses(text: str) -> str:
    """A cluster file that means the same to the cluster, with `$NAME` in place of each address.

    Any other text stays as it is.
    """
    if not ("notify" in text and re.search(r":\\?/", text)):  # parsing is slow
        return text
    try:
        root = parse_yaml(text, "the cluster file")
        is_ours = bool(root.get("name") and root.get("provider"))
        found = _written_out(root.get("notify")) if is_ours else []
    except InputError:  # so where its addresses are is unknown
        is_ours = all(re.search(rf"(?m)^{key} *:", text) for key in ("name", "provider", "notify"))
        return _ADDRESS.sub("***", text) if is_ours else text
    for name, item in sorted(found, key=lambda pair: -len(pair[1].text())):
        address = item.text().strip()
        text = text.replace(address if address in item.source else item.source, f"${name}")
    return _without_commented(text) if is_ours else text


def file_without_addresses(content: bytes) -> bytes:
    try:
        text = decoded(content, "the cluster file")
    except InputError:
        return content
    return content if (shipped := without_addresses(text)) == text else shipped.encode()


def label_of(name: str) -> str:
    """What messages call the address."""
    place = name.removeprefix(_WRITTEN_OUT)
    return f"${name}" if place == name else f"address {place}"


def _without_commented(text: str) -> str:
    """Hide the addresses in the comments of `notify`, and in those directly above it.

    Only there, since a file that is changed shows in a trial's `git status`.
    """

    def hidden(comment: re.Match[str]) -> str:
        return _ADDRESS.sub(lambda one: one[0] if one[0] == _EXAMPLE else "***", comment[0])

    lines, keys = text.splitlines(keepends=True), cluster_keys()
    starts = {n: k[1] for n, line in enumerate(lines) if (k := _KEY.match(line)) and k[1] in keys}
    for start, end in itertools.pairwise([*starts, len(lines)]):
        if starts[start] == "notify":
            while start and start - 1 not in starts and re.match(r"#+ ?\S", lines[start - 1]):
                start -= 1
            lines[start:end] = [_COMMENT.sub(hidden, line) for line in lines[start:end]]
    return "".join(lines)


def _events(item: Item) -> tuple[EventKind, ...]:
    if not (isinstance(item.value, dict) and (chosen := item.get("events"))):
        return NOTIFIED
    kinds, written = [str(kind) for kind in NOTIFIED], chosen.members()
    if not written:
        raise chosen.error("`notify.events` is empty. List some, or leave it out to get all.")
    if any("://" in one.text() for one in written):
        raise chosen.error("`notify.events` holds an address. Move it to `notify.urls`.")
    return tuple(EventKind(one.choice(kinds, "")) for one in written)


def _written_out(item: Item) -> list[tuple[str, Item]]:
    named = _addresses(item).items()
    return [(name, one) for name, one in named if not one.text().strip().startswith("$")]


def _addresses(item: Item) -> dict[str, Item]:
    """By name. One that is given twice counts once."""
    if isinstance(item.value, dict):
        if any("://" in key for key in item.value):
            raise item.error("`notify` has an address as a key. List addresses under `urls`.")
        item = item.with_keys(*cluster_keys("notify")).require("urls", "[$SLACK_WEBHOOK]")
    if len(item.members()) > MAX_ADDRESSES:
        raise item.error(f"`{item.key}` has more than {MAX_ADDRESSES} addresses. Remove some.")
    named: dict[str, tuple[str, Item]] = {}
    for place, member in enumerate(item.members(), 1):
        text = member.text().strip()
        if variable := _VARIABLE.fullmatch(text):
            name = variable[1] or variable[2]
            named.setdefault(name, (name, member))
        elif _HOLDS_VARIABLE.search(text):
            raise member.error(
                f"`{item.key}` has a variable inside an address. Put the whole address in the "
                "variable, and write only $NAME. For a `$` that is part of it, write %24."
            )
        elif _SCHEME.match(text):
            named.setdefault(text, (f"{_WRITTEN_OUT}{place}", member))
        else:
            raise member.error(f"entry {place} of `{item.key}` must be {_FORMS}.")
    return dict(named.values())
