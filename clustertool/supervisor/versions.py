"""What happens when `fab` and a running supervisor are of different releases.

New work goes only to a supervisor with the very same code, since another might drop a key that it
does not know. All else goes to the one that runs, which holds secrets and logins that we may lack.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from clustertool.bundled import bundled, code_files
from clustertool.errors import ClusterToolError
from clustertool.supervisor.protocol import PROTOCOL, Envelope, Reply

# The first release knows these two by their words, so those must stay as they are.


class OtherVersionError(ClusterToolError):
    """It has done nothing, and may be replaced by one of ours."""

    code = "other_version"

    def __init__(self) -> None:
        super().__init__("The supervisor is of another version.")


class NewerVersionError(ClusterToolError):
    code = "newer_version"

    def __init__(self) -> None:
        super().__init__("A newer clustertool runs this cluster. Upgrade this one.")


def fingerprint() -> str:
    """Of the code on disk: the same for a checkout, its wheel, and its copy on a master."""
    digest = hashlib.sha256()
    for root in (Path(__file__).resolve().parents[1], bundled("remote")):
        for path in code_files(root):
            name = path.relative_to(root)
            if name.parts[0] not in ("_bundled", "examples"):
                digest.update(f"{name}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def mismatch(protocol: int, wanted: str, own: str) -> ClusterToolError | None:
    """The supervisor's side: why it does not serve a request, if it does not."""
    if protocol < PROTOCOL:
        return NewerVersionError()
    return OtherVersionError() if protocol > PROTOCOL or wanted not in ("", own) else None


def negotiate(envelope: Envelope[Any], exchange: Callable[[bytes], bytes]) -> Reply:
    """`fab`'s side. An envelope with a fingerprint is for no other supervisor than ours."""
    reply = msgspec.json.decode(exchange(msgspec.json.encode(envelope) + b"\n"), type=Reply)
    if reply.code == NewerVersionError.code:
        raise NewerVersionError
    # One that refuses without a code is not ours, and so has refused the fingerprint.
    is_uncoded = reply.error and not reply.code
    if reply.code == OtherVersionError.code or (is_uncoded and envelope.fingerprint):
        raise OtherVersionError
    return reply
