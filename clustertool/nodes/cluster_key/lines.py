"""Our lines in a node's authorized_keys: what they allow, and the call that edits them."""

from __future__ import annotations

import json
import re
import secrets
import shlex
import time
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct

from clustertool.bundled import bundled
from clustertool.errors import NodeError
from clustertool.nodes.agent import PYTHONS
from clustertool.nodes.cluster_key.probe import REPORT
from clustertool.nodes.scripts import run_script, script
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.ssh.routes import Route
from clustertool.ssh.session import SHELL

PATIENCE_S = 150  # beyond the script's own wait for its lock


class KeysFile(Struct, frozen=True):
    id: str  # empty if it had no line of this cluster
    open_to_others: list[str]  # paths for which sshd, by default, ignores the file


def probe_line(public_key: str) -> str:
    """Valid from anywhere, as the address is not known yet, but it can only tell that address."""
    return f'restrict,command="{REPORT}" {public_key}'


def cluster_lines(routes: Iterable[Route], public_key: str) -> dict[str, str]:
    """One for each authorized_keys, by its id. sshd reads only the first line that matches."""
    sharing: dict[str, list[Route]] = {}
    for route in routes:
        sharing.setdefault(route.keys_file, []).append(route)
    return {file: f"{_options(nodes)} {public_key}" for file, nodes in sharing.items()}


def _options(routes: list[Route]) -> str:
    """The command names the nodes, since a home may be shared with hosts outside the cluster."""
    sources = ",".join(sorted({route.source for route in routes}))
    hosts = "|".join(sorted({re.sub(r"[^A-Za-z0-9._-]", "?", r.hostname) for r in routes}))
    refusal = "echo this host is not a node of the cluster, or was renamed. Run: fab launch >&2"
    check = f"case $(uname -n) in {hosts}) {SHELL};; esac; {refusal}; exit 1"
    return f'restrict,from="{sources}",command="exec bash --noprofile --norc -c \'{check}\'"'


class KeysEditor:
    """The lines of one cluster."""

    def __init__(self, label: str, python: str | None) -> None:
        self._label = label
        self._pythons = (
            (remote_path if "/" in python else shlex.quote)(python) if python else PYTHONS
        )

    def add_probe(self, link: Link, probe: str, line: str) -> KeysFile:
        """`probe` is TIME_TOKEN, so that a later edit can remove one whose command was killed."""
        request = {"probe": probe, "line": line, "new_id": secrets.token_hex(4)}
        return self._edit(link, "add_probe", request)

    def remove_probe(self, link: Link, probe: str) -> None:
        self._edit(link, "remove_probe", {"probe": probe})

    def replace(self, link: Link, lines: Mapping[str, str]) -> KeysFile:
        """The one for that file's id, if there is one, becomes the cluster's only line there."""
        return self._edit(link, "replace", {"lines": dict(lines)})

    def _edit(self, link: Link, action: str, request: Mapping[str, object]) -> KeysFile:
        common = {"action": action, "label": self._label, "now": time.time()}
        text = f"set -- {self._pythons}\n" + script(
            "authorized_keys.sh",
            source=(bundled("remote") / "authorized_keys.py").read_text(),
            request=json.dumps({**common, **request}),
        )
        said = run_script(link, text, "edit ~/.ssh/authorized_keys", PATIENCE_S)
        try:
            return msgspec.json.decode(said, type=KeysFile)
        except msgspec.DecodeError as error:
            raise NodeError(f"it said something unreadable: {error}") from None
