"""User certificates, so that a login that needs one does not first fail without it."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paramiko
from paramiko.message import Message
from paramiko.pkey import PublicBlob

from clustertool.ssh.settings import Settings

SUFFIX = "-cert-v01@openssh.com"


class CertifiedKey(paramiko.PKey):
    """Shows the certificate, and signs with its key."""

    def __init__(self, key: paramiko.PKey, certificate: bytes) -> None:
        self._key = key
        self.public_blob = PublicBlob(Message(certificate).get_text(), certificate)

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> Any:
        return self._key.sign_ssh_data(data, algorithm and algorithm.removesuffix(SUFFIX))


def read_certificates(settings: Settings) -> list[bytes]:
    """As in `ssh`, those beside the keys count only if the configuration names none."""
    beside = (f"{file.removesuffix('.pub')}-cert.pub" for file in settings.identity_files)
    found = []
    for file in settings.certificate_files or beside:
        with contextlib.suppress(OSError, IndexError, ValueError):
            kind, encoded = Path(file).read_text().split()[:2]
            if kind.endswith(SUFFIX):
                found.append(base64.b64decode(encoded))
    return found


def is_for(certificate: bytes, public_key: bytes) -> bool:
    """After its type and a nonce, a certificate has the fields that a key has after its type."""
    inner, key = Message(certificate), Message(public_key)
    for message in (inner, inner, key):
        message.get_binary()
    fields = key.get_remainder()
    return bool(fields) and inner.get_remainder().startswith(fields)


def with_certificates(key: paramiko.PKey, certificates: list[bytes]) -> Iterator[paramiko.PKey]:
    if isinstance(key, paramiko.AgentKey) and key.name.endswith(SUFFIX):
        # Or paramiko would name the bare key to the agent, which may lack it.
        key.inner_key = None  # type: ignore[attr-defined]
        yield CertifiedKey(key, key.blob)
        return
    yield from (CertifiedKey(key, one) for one in certificates if is_for(one, key.asbytes()))
    yield key
