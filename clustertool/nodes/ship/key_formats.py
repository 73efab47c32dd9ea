"""Tell a whole key from a mention of one, such as a header in a parser or a sample. No I/O."""

from __future__ import annotations

import base64
import codecs
import re
from collections.abc import Iterator

PRIVATE_KEY = "a private key"
AWS_KEY = "an AWS access key"
LONGEST_KEY_BYTES = 1 << 15  # with its headers and any quoting

AWS_KEY_ID = rb"\b(AKIA|ASIA)(?![A-Z0-9]*(EXAMPLE|XXXXXX))[A-Z0-9]{16}\b"

_NAMED_FOR_KEYS = re.compile(
    r"(^|/)(\.ssh/.*|\.aws/.*|id_\w+|[^/]*\.pem|\.env(\.\w+)?|credentials|[^/]*[Kk]eys?\.csv)$"
)
_SAMPLE = re.compile(r"\.(example|sample|template|dist)$")
_AWS_SECRET = re.compile(
    rb"(?<![\w/+%])(?=\S{0,39}[A-Z])(?=\S{0,39}[a-z])[A-Za-z0-9/+]{40}(?![\w/+%=])"
)
_AWS_PAIR_BYTES = 200
_ARMOUR = re.compile(rb"PRIVATE KEY( BLOCK)? ?-{4,5}")
_PUTTY = re.compile(rb"Private-Lines: \d+(\\+[nr]|[\s\"',])+[A-Za-z0-9+/\\]{40}")
_AGE = re.compile(rb"AGE-SECRET-KEY-1[0-9A-Z]{58}")
_ESCAPES = ((rb"\\+[nr]", b"\n"), (rb"\\+/", b"/"), (rb"\\+u002[bB]", b"+"))
_LINE = re.compile(rb"[A-Za-z0-9+/]{24,}")
_NO_BASE64 = re.compile(rb"[^A-Za-z0-9+/]")
_HEADERS_BYTES = 600  # `DEK-Info`, `Comment` and the like come before the body
_LEAST_BYTES = 48  # an Ed25519 key
_LAST_LINE_BYTES = 18  # what a last line that is too short for `_LINE` may hold
# The first bytes of other bodies than DER, and the least that a whole one has.
_MAGIC = {b"openssh-key-v1\0": 200, b"\x3f\x6f\xf9\xeb": 200}
_PGP_PACKETS = (0x94, 0x95, 0x96, 0xC5)
# A version, and then a modulus, an algorithm or a scalar; or, for PKCS #12, its contents.
_DER_KEY = re.compile(rb"\x02\x01(\0\x02[\x81\x82]|[\0\x01]\x30.\x06|\x01\x04|\x03\x30)", re.DOTALL)
# How those words read within base64, at each of the three offsets.
_ENCODED = [
    base64.b64encode(words[n : n + 9])
    for words in (b" PRIVATE KEY", b"\nPrivate-Li")
    for n in range(3)
]


def key_in(content: bytes) -> str:
    """What it holds, in words. Empty if it holds no key."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "ignore").encode()
    if _is_der_key(content) or any(map(_has_text_key, [content, *_decoded(content)])):
        return PRIVATE_KEY
    return AWS_KEY if _has_aws_pair(content) else ""


def key_by_name(path: str, head: bytes) -> str:
    """In a file that is named for keys, less is enough."""
    if not _NAMED_FOR_KEYS.search(path):
        return ""
    if re.search(rb"(?m)^-----BEGIN [A-Z ]*PRIVATE KEY", head) and not _SAMPLE.search(path):
        return PRIVATE_KEY
    return AWS_KEY if re.search(AWS_KEY_ID, head) else ""


def _has_text_key(text: bytes) -> bool:
    bodies = (text[m.end() : m.end() + LONGEST_KEY_BYTES] for m in _found(_ARMOUR, text))
    return any(map(_is_whole, bodies)) or any(_found(_PUTTY, text)) or any(_found(_AGE, text))


def _found(pattern: re.Pattern[bytes], text: bytes) -> Iterator[re.Match[bytes]]:
    """`find` is many times faster than a pattern, and most files have not even its first word."""
    start = text.find(pattern.pattern[:11])
    return pattern.finditer(text, start) if start >= 0 else iter(())


def _is_whole(body: bytes) -> bool:
    """Of what follows a header, in a PEM file, or quoted in JSON, YAML or a program."""
    body = body.partition(b"----")[0]
    for escape, meant in _ESCAPES:
        body = re.sub(escape, meant, body)
    if b"EXAMPLE" in body or b"..." in body:
        return False
    lines = list(_LINE.finditer(body))
    for n, line in enumerate(lines):
        if line.start() > _HEADERS_BYTES:
            break
        data = _from_base64(b"".join(one[0] for one in lines[n:]))
        if len(data) >= _least_size(data, b"DEK-Info" in body) and len(set(data)) > 20:
            return True
    return False


def _least_size(data: bytes, is_encrypted: bool) -> float:
    """Of a key that begins so. Infinite if none does."""
    if is_encrypted or data[0] in _PGP_PACKETS:
        return 2 * _LEAST_BYTES
    if data[0] == 0x30:
        return max(_LEAST_BYTES, sum(_der_extent(data)) - _LAST_LINE_BYTES)
    return next((size for magic, size in _MAGIC.items() if data.startswith(magic)), float("inf"))


def _der_extent(data: bytes) -> tuple[int, int]:
    """Where the contents of the first value begin, and their size."""
    count = data[1] - 0x80
    return (2, data[1]) if count < 0 else (2 + count, int.from_bytes(data[2 : 2 + count], "big"))


def _is_der_key(content: bytes) -> bool:
    if len(content) < _LEAST_BYTES or content[0] != 0x30:
        return False
    start, size = _der_extent(content)
    return start + size == len(content) and bool(_DER_KEY.match(content, start))


def _decoded(content: bytes) -> Iterator[bytes]:
    """A kubeconfig, or a `.env`, may hold a key file in base64."""
    for sign in _ENCODED:
        start = content.find(sign)
        while start >= 0:
            text = content[start : start + LONGEST_KEY_BYTES].translate(None, b"\r\n")
            yield b"P" + _from_base64(_NO_BASE64.split(text, 1)[0])  # the first may be cut off
            start = content.find(sign, start + 1)


def _from_base64(text: bytes) -> bytes:
    return base64.b64decode(text[: len(text) // 4 * 4])


def _has_aws_pair(content: bytes) -> bool:
    """An id alone, as in a signed URL, opens nothing."""
    start = content.find(b"AKIA")
    ids = re.compile(AWS_KEY_ID).finditer(content, start) if start >= 0 else ()
    near = (content[max(0, m.start() - _AWS_PAIR_BYTES) : m.end() + _AWS_PAIR_BYTES] for m in ids)
    return any(b"EXAMPLE" not in m[0] for text in near for m in _AWS_SECRET.finditer(text))
