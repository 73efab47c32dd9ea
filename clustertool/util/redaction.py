"""Hide what looks like a secret in a report or a message, which others will read. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from clustertool.util.masking import HIDDEN, masked

SHORTEST_VALUE = 6

_WORDS = r"token|secret|passw(?:or)?d|passphrase|(?:api|access|private|secret)[_-]?key"
_NAME = re.compile(rf"(?i)(?:{_WORDS}|_key|_pass|_pwd|_auth|webhook(?:_url)?)$")
# Stricter than for a trace: `--eos-token end` must stay in a command that is copied and run.
_SHAPES = [
    re.compile(r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|$)"),
    re.compile(
        rf"""(?i)((?:{_WORDS}|Bearer|wandb login)["']?[=: ] *["']?)(?=[\w+-]*\d)[\w+-]{{20,}}"""
    ),
    re.compile(r"(://[^/\s:@]*:)(?![$*])[^/\s@]+(?=@)"),
    re.compile(r"\b()(?:hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|glpat-|sk-)[\w-]{20,})"),
]


def secrets_among(*environments: Mapping[str, str]) -> list[str]:
    """Values under `env` that belong under `secrets`."""
    return [
        value
        for variables in environments
        for name, value in variables.items()
        if _NAME.search(name) and len(value) >= SHORTEST_VALUE
    ]


def redacted(text: str, secrets: Iterable[str]) -> str:
    # In pieces too, because quoting for a shell breaks a value at its quotes.
    text = masked(text, (piece for value in secrets for piece in (value, *value.split("'"))))
    for shape in _SHAPES:
        text = shape.sub(rf"\g<1>{HIDDEN}", text)
    return text
