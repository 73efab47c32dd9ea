"""OpenSSH itself reads the user's configuration, with `ssh -G`.

That costs a process for each host. So where the configuration cannot tell some hosts apart, it
is asked about two of them, and if their answers differ only by the name, the rest get the same.
"""

from __future__ import annotations

import os
import re
import subprocess
import threading
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from clustertool.errors import LoginError
from clustertool.model.ssh_target import Target
from clustertool.ssh.settings import Settings, matches_wildcard, own_settings, parse_settings

TIMEOUT_S = 30
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LEFT_AS_IT_IS = re.compile(rf"[a-z]([a-z0-9.-]*[a-z0-9])?|({_OCTET}\.){{3}}{_OCTET}", re.ASCII)


@dataclass
class _SimilarHosts:
    lock: threading.Lock = field(default_factory=threading.Lock)
    first: tuple[str, str] | None = None  # a host, and its listing
    are_alike: bool | None = None


class Resolver:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._settings: dict[Target, Settings] = {}
        self._listings: dict[Target, str] = {}
        self._patterns: dict[str | None, list[str] | None] = {}  # by configuration file
        self._similar: dict[tuple[Target, tuple[str, ...]], _SimilarHosts] = {}

    def settings(self, target: Target) -> Settings:
        if target.known_hosts:
            return own_settings(target)
        if target not in self._settings:
            self._settings[target] = parse_settings(target, self._listing(target))
        return self._settings[target]

    def _listing(self, target: Target) -> str:
        with self._lock:
            if target.config not in self._patterns:
                self._patterns[target.config] = None  # so that the others do not fail in turn
                self._listings[target], files = _ask(target, lists_files=True)
                self._patterns[target.config] = host_patterns(list(map(_text_of, files)))
        patterns = self._patterns[target.config]
        if patterns is not None and _LEFT_AS_IT_IS.fullmatch(target.host):
            matched = tuple(
                pattern for pattern in patterns if matches_wildcard(pattern, target.host)
            )
            similar = self._similar.setdefault((replace(target, host=""), matched), _SimilarHosts())
            with similar.lock:
                if similar.are_alike is None:
                    return self._compare(similar, target)
            if similar.first and similar.are_alike:
                return similar.first[1].replace(similar.first[0], target.host)
        return self._own_listing(target)

    def _compare(self, similar: _SimilarHosts, target: Target) -> str:
        try:
            listing = self._own_listing(target)
        except LoginError:
            similar.are_alike = False
            raise
        if similar.first and similar.first[0] != target.host:
            similar.are_alike = listing == similar.first[1].replace(similar.first[0], target.host)
        similar.first = similar.first or (target.host, listing)
        return listing

    def _own_listing(self, target: Target) -> str:
        return self._listings.get(target) or _ask(target)[0]


def host_patterns(texts: list[str]) -> list[str] | None:
    """Of all `Host` lines. None if anything else may depend on the host."""
    patterns = []
    for line in "\n".join(texts).split("\n"):
        keyword, *words = re.sub("[=!]", " ", line).split() or [""]
        keyword = keyword.lower()
        if keyword.startswith("#"):
            continue
        if keyword == "match" or keyword.startswith("canonical") or '"' in keyword:
            return None
        if keyword in ("host", "include") and re.search(r"[%$\\]", line):
            return None
        patterns += [re.sub("[\"']", "", word) for word in words if keyword == "host"]
    return patterns


def _text_of(file: str) -> str:
    try:
        return Path(file).read_text(errors="replace")
    except OSError:
        return "Match"  # it may hold anything


def _ask(target: Target, lists_files: bool = False) -> tuple[str, list[str]]:
    try:
        done = subprocess.run(
            ["ssh", "-G", *["-v"] * lists_files, *target.arguments(), "--", target.host],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_S,
        )
    except FileNotFoundError:
        raise LoginError("there is no `ssh` program here. Install OpenSSH's client") from None
    except subprocess.TimeoutExpired:
        raise LoginError(f"`ssh -G {target.host}` did not end. Check `Match exec` lines") from None
    said = os.fsdecode(done.stderr)
    if done.returncode:
        complaint = re.sub(r"(?m)^(debug\d:|OpenSSH_).*\n", "", said).strip()
        raise LoginError(f"ssh refuses its configuration: {complaint}")
    listing = re.sub(r"(?m)^loglevel .*\n", "", os.fsdecode(done.stdout))  # which -v changes
    # With no file named, this `ssh` may word it otherwise.
    return listing, re.findall(r"Reading configuration data (.*?)\r?\n", said) or [""]
