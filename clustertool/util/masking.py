"""Hide secrets in text and in requests: those that are known, and what looks like one."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, quote_plus

HIDDEN = "***"
SHORTEST_SECRET = 4
SHORTEST_ENCODED = 6
MAX_MEMBERS = 12
_SECRET_WORD = (
    r"(?:token(?![a-z])|secret(?!s)|passw(?:or)?d|passphrase|(?:api|access|private)[_-]?key)"
)
SECRET_NAME = re.compile(rf"(?i){_SECRET_WORD}(?:_id)?$|_key$")
_HIDDEN_FIELDS = {"credentials", "contents", "UserData", "PublicKeyMaterial", "file_text", "Body"}
_VARIABLES = {"env", "secrets", "addresses"}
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
    if field in _HIDDEN_FIELDS or SECRET_NAME.search(field):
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
