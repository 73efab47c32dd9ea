"""known_hosts, as OpenSSH reads it. paramiko's reader knows no wildcards and no markers."""

from __future__ import annotations

import base64
import binascii
import functools
import hmac
import os
import re
from collections.abc import Iterator
from pathlib import Path

import paramiko
from msgspec import Struct

from clustertool.errors import HostKeyChangedError, LoginError
from clustertool.ssh.settings import Settings, matches_wildcard


class KnownKey(Struct, frozen=True):
    marker: str
    hosts: str
    kind: str
    key: str
    file: str
    line: int


class HostKeyCheck(paramiko.MissingHostKeyPolicy):
    """The client is given no keys of its own, so it brings every host key here."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        known = [entry for entry in _entries(settings) if _names(entry.hosts, settings.key_name)]
        self._known = known
        self._trusted = [entry for entry in known if not entry.marker]
        self._revoked = {entry.key for entry in known if entry.marker == "@revoked"}
        self.has_authority = any(entry.marker == "@cert-authority" for entry in known)

    def lines_for(self, alias: str) -> list[str]:
        """All that the user's files say of this host, for another machine's known_hosts."""
        lines = (f"{one.marker} {alias} {one.kind} {one.key}".lstrip() for one in self._known)
        return list(dict.fromkeys(lines))

    def preferring_known(self, algorithms: tuple[str, ...]) -> list[str]:
        """A host has several keys; ask for one that we can check."""
        kinds = {entry.kind for entry in self._trusted}
        return sorted(algorithms, key=lambda a: re.sub("^rsa-sha2-.*", "ssh-rsa", a) not in kinds)

    def missing_host_key(self, client: object, hostname: str, key: paramiko.PKey) -> None:
        name, offered = self._settings.key_name, key.get_base64()
        if offered in self._revoked:
            raise LoginError(f"its host key ({key.fingerprint}) is marked as revoked")
        if any(entry.key == offered for entry in self._trusted):
            return
        if self._trusted:
            old = self._trusted[0]
            raise HostKeyChangedError(
                f"its host key has changed: {key.fingerprint}",
                "is not the one at "
                f"{old.file}:{old.line}. If you trust the change, run: "
                f"ssh-keygen -f '{old.file}' -R '{name}'",
            )
        if self._settings.strict:
            raise LoginError(
                f"its host key ({key.fingerprint}) is unknown, and StrictHostKeyChecking is on. "
                f"Add the key to {self._settings.known_hosts[0]}"
            )
        self._record(key)

    def _record(self, key: paramiko.PKey) -> None:
        name, path = self._settings.key_name.lower(), Path(self._settings.known_hosts[0])
        if self._settings.hash_known_hosts:
            name = paramiko.HostKeys.hash_host(name)
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            unended = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
            with path.open("a") as file:
                file.write("\n" * unended + f"{name} {key.get_name()} {key.get_base64()}\n")
        except OSError as error:
            raise LoginError(f"cannot record its host key in {path}: {error.strerror}") from None


def _entries(settings: Settings) -> Iterator[KnownKey]:
    for file in settings.known_hosts:
        if os.path.isfile(file) and os.access(file, os.R_OK):
            status = os.stat(file)
            yield from _read(file, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8)
def _read(file: str, *version: int) -> list[KnownKey]:
    entries = []
    for number, line in enumerate(Path(file).read_text(errors="replace").splitlines(), 1):
        words = line.split()
        marker = words.pop(0) if words and words[0].startswith("@") else ""
        if len(words) >= 3 and not words[0].startswith("#"):
            entries.append(KnownKey(marker, words[0], words[1], words[2], file, number))
    return entries


def _names(hosts: str, name: str) -> bool:
    name = name.lower()
    if hosts.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, hosts[3:].split("|"))
        except (ValueError, binascii.Error):
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    matching = [p for p in hosts.lower().split(",") if matches_wildcard(p.removeprefix("!"), name)]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
