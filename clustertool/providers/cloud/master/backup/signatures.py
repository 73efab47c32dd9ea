"""Sign the backup, which lies where trials can write, with a key that they cannot read.

The signature ends the file itself, so no crash can leave one that is stale. SQLite ignores it.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_MARK = b"clustertool-signature-1"
_KEY_BYTES, _SIGNATURE_BYTES = 32, 64
_TRAILER_BYTES = _KEY_BYTES + _SIGNATURE_BYTES + len(_MARK)


def signer_of(key: Ed25519PrivateKey) -> str:
    """A name for the key that is no secret."""
    return _name(key.public_key().public_bytes_raw())


def sign(path: Path, key: Ed25519PrivateKey) -> None:
    signature = key.sign(_digest(path))
    with path.open("ab") as file:
        file.write(key.public_key().public_bytes_raw() + signature + _MARK)


def check_and_strip(path: Path, signers: Collection[str] | None) -> str:
    """Of a copy that no one else can write. Returns what is wrong. With None, any will do."""
    with path.open("r+b") as file:
        start = file.seek(max(0, os.fstat(file.fileno()).st_size - _TRAILER_BYTES))
        trailer = file.read()
        if len(trailer) < _TRAILER_BYTES or not trailer.endswith(_MARK):
            return "" if signers is None else "it is not signed"
        file.truncate(start)
    if signers is None:
        return ""
    public, signature = trailer[:_KEY_BYTES], trailer[_KEY_BYTES : -len(_MARK)]
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, _digest(path))
    except InvalidSignature:
        return "it was changed after it was signed"
    return "" if _name(public) in signers else "it is signed with a key that is not known here"


def _name(public: bytes) -> str:
    return hashlib.sha256(public).hexdigest()[:32]


def _digest(path: Path) -> bytes:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.digest()
