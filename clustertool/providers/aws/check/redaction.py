"""Make an error fit for a report that is passed on. No I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable

MAX_CHARACTERS = 400
SECRET_CHARACTERS = 32  # or more: a pattern could take a part of such a name, and leave the rest

# In this order, since the earlier ones contain the later.
_PRIVATE = {
    "encoded": r"Encoded authorization failure message: \S+",  # it holds the caller and the request
    "ARN": r"arn:[^\s,]+",
    "URL": r"\w+://\S+",
    "name": r"[^\s`]+@[^\s`]+|\b(user|assumed-role|federated-user)/\S+",
    "path": r"(?<![\w/])~?/(?!aws/service/)[^\s`]+",
    "host": r"\b(ip|ec2)(-\d{1,3}){4}[\w.-]*|\b([\w-]+\.){2,}[a-z]{2,}\b",
    "address": r"\b\d{1,3}(\.\d{1,3}){3}(/\d+)?|(?<![\w:])[0-9a-f]{0,4}(:[0-9a-f]{0,4}){2,7}(?!\w)",
    "id": r"\b[a-z]+-([0-9a-f]{17}|[0-9a-f]{8})\b|\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b",
    "organisation": r"\bo-[0-9a-z]{10,32}\b|\bou-[0-9a-z]{4,32}-[0-9a-z]{8,32}\b",
    "KMS": r"\bmrk-[0-9a-f]{32}\b",
    "account": r"\d{12}|\b\d{4}-\d{4}-\d{4}\b",
    "key": r"\b(AKIA|ASIA|AIDA|AROA)\w+|(?<![\w/+=.-])(?!/aws/service/)(?=[\w/+=]*\d)[\w/+=]{32,}",
}


def redacted(text: str, names: Iterable[str]) -> str:
    """Only the first line is kept: the others quote logs and consoles, which may hold anything.

    `names` are private words that no pattern could tell from ours.
    """
    line = text.strip().partition("\n")[0]
    longest_first = sorted(filter(None, names), key=len, reverse=True)
    for secret in (name for name in longest_first if len(name) >= SECRET_CHARACTERS):
        line = line.replace(secret, "[name]")
    for kind, pattern in _PRIVATE.items():
        line = re.sub(pattern, f"[{kind}]", line)
    for name in longest_first:
        line = re.sub(
            rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", "[name]", line, flags=re.I
        )
    return line[:MAX_CHARACTERS]
