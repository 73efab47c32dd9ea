"""What `--verbose` shows: logins, commands, requests and AWS calls, less the secrets.

It has two defences. Callers pass only what is fit to show, and `brief` drops the fields that may
hold a secret. Then every line is searched for the secrets that this process knows, and for text
that looks like one.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import queue
import re
import socket
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol
from urllib.parse import quote, quote_plus

from clustertool.errors import ClusterToolError

HIDDEN = "***"
SHORTEST_SECRET = 4
SHORTEST_ENCODED = 6
MAX_LINE_CHARACTERS = 1000
MAX_MEMBERS = 12
MAX_UNSENT_LINES = 10_000
PARTING_S = 2.0

_SECRET_WORD = (
    r"(?:token(?![a-z])|secret(?!s)|passw(?:or)?d|passphrase|(?:api|access|private)[_-]?key)"
)
_SECRET_NAME = re.compile(rf"(?i){_SECRET_WORD}(?:_id)?$|_key$")
_HIDDEN_FIELDS = {"credentials", "contents", "UserData", "PublicKeyMaterial", "file_text", "Body"}
_VARIABLES = {"env", "secrets"}
_VALUE = r"""(?:'[^']*'|"[^"]*"|\S+)"""
_LOOKS_SECRET = [
    re.compile(r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|$)"),
    re.compile(rf"(?i)((?:{_SECRET_WORD}|_key|_pass|\bsig|signature)=){_VALUE}"),
    re.compile(rf"(?i)(--[\w-]{{0,40}}{_SECRET_WORD} +|\baws_\w{{0,20}}{_SECRET_WORD} +){_VALUE}"),
    re.compile(rf"""(?i)({_SECRET_WORD}["']?: *["']?)[^\s"']+"""),  # JSON, YAML or a header
    re.compile(rf"(\bwandb login (?:--\S+ )*|\bsshpass -p ?){_VALUE}"),
    re.compile(rf"(\bcurl (?:[^|;&]{{0,200}}? )?(?:-u ?|--user )){_VALUE}"),
    re.compile(r"(://)[^/\s]+(?=@)"),
    re.compile(r"(?i)(\bBearer |\bAuthorization: \w+ )[\w.~+/=-]+"),
    re.compile(r"\b()(?:hf_|ghp_|github_pat_|sk-|AKIA|ASIA)[A-Za-z0-9_-]{16,}"),
]


class SecretHolder(Protocol):
    def secret_values(self) -> Iterable[str]: ...


_holders: weakref.WeakSet[SecretHolder] = weakref.WeakSet()
_sinks: list[Callable[[str], None]] = []
_followed: list[tuple[socket.socket, threading.Thread]] = []
_lock = threading.RLock()


def hide_secrets_of(holder: SecretHolder) -> None:
    """For as long as it lives, its secrets are in no line."""
    with _lock:
        _holders.add(holder)


def trace(heading: str, detail: object = "") -> None:
    """It costs nothing unless someone listens."""
    if not _sinks:
        return
    with _lock:
        secrets = [value for holder in _holders for value in holder.secret_values()]
    secrets += [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    if not isinstance(detail, str):
        detail = json.dumps(brief(detail, secrets), ensure_ascii=False)
    line = scrubbed(f"{heading} {detail}".strip(), secrets).replace("\n", "\\n")
    for sink in list(_sinks):
        sink(line[:MAX_LINE_CHARACTERS] + "…" * (len(line) > MAX_LINE_CHARACTERS))


def masked(text: str, secrets: Iterable[str]) -> str:
    # Line by line, because the end of a log may hold only the end of a key.
    lines = {line.strip() for secret in list(secrets) for line in secret.splitlines()}
    forms = {form for line in lines if len(line) >= SHORTEST_SECRET for form in _spellings(line)}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, HIDDEN)
    return text


def _spellings(secret: str) -> set[str]:
    """As an error may quote it: in a URL, in JSON, by `repr`, or in a header's base64."""
    data = secret.encode(errors="replace")
    forms = {secret, quote(data), quote(data, ""), quote_plus(data)}
    forms |= {json.dumps(secret)[1:-1], repr(secret)[1:-1]}
    for start in range(3):  # what comes before it shifts the groups of three bytes
        groups = data[start : start + (len(data) - start) // 3 * 3]
        forms |= {base64.b64encode(groups).decode()} if len(groups) >= SHORTEST_ENCODED else set()
    return forms


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    # In pieces, because quoting for a shell breaks a secret at its quotes and backslashes.
    text = masked(text, (p for s in secrets for p in (s, *re.split(r"""['"\\]""", s))))
    for pattern in _LOOKS_SECRET:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def brief(value: object, secrets: list[str], field: str = "") -> object:
    """A request's fields for people to read. Of variables, only the names are kept."""
    if field in _HIDDEN_FIELDS or _SECRET_NAME.search(field):
        return HIDDEN
    if isinstance(value, Mapping):
        if field in _VARIABLES:
            return dict.fromkeys(value, HIDDEN)
        return {str(name): brief(member, secrets, str(name)) for name, member in value.items()}
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - MAX_MEMBERS} more"] * (len(value) > MAX_MEMBERS)
        return [brief(member, secrets) for member in value[:MAX_MEMBERS]] + more
    if isinstance(value, bytes):
        return f"{len(value)} bytes"
    if value is None or isinstance(value, int | float):
        return value
    return scrubbed(str(value), secrets)


@contextlib.contextmanager
def showing(sink: Callable[[str], None]) -> Iterator[None]:
    _sinks.append(sink)
    try:
        yield
    finally:
        while _followed:
            line, reader = _followed.pop()
            with line:
                with contextlib.suppress(OSError):
                    line.sendall(b"\n")  # the supervisor sends the rest, and hangs up
                reader.join(PARTING_S)
        _sinks.remove(sink)


def follow_supervisor(connect: Callable[[], socket.socket], protocol: int) -> None:
    """From now on, show what the supervisor does too. It is no error if none runs."""
    if not _sinks or any(reader.is_alive() for _, reader in _followed):
        return
    try:
        line = connect()
        line.settimeout(PARTING_S)
        line.sendall(json.dumps({"protocol": protocol, "trace": True}).encode() + b"\n")
        lines = line.makefile("r", encoding="utf-8", errors="replace", newline="\n")
        is_taken = lines.readline() == "ready\n"
        line.settimeout(None)
    except (OSError, ClusterToolError):
        return
    if not is_taken:
        line.close()
        return

    def read() -> None:
        with contextlib.suppress(OSError, ValueError), lines:
            for text in lines:
                trace("supervisor:", text)

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    _followed.append((line, reader))


def send_to(follower: socket.socket) -> None:
    """In the supervisor, until the follower speaks or hangs up. A slow one only loses lines."""
    unsent: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def keep(line: str) -> None:
        if unsent.qsize() < MAX_UNSENT_LINES:
            unsent.put(line)

    def await_hang_up() -> None:
        with contextlib.suppress(OSError):
            follower.recv(1)
        unsent.put(None)

    unsent.put("ready")
    threading.Thread(target=await_hang_up, daemon=True).start()
    with showing(keep), contextlib.suppress(OSError):
        for line in iter(unsent.get, None):
            follower.sendall(f"{line}\n".encode(errors="replace"))
