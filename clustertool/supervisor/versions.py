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
from msgspec.structs import replace

from clustertool.bundled import bundled, code_files
from clustertool.errors import ClusterToolError
from clustertool.supervisor.protocol import PROTOCOL, Envelope, Reply

# Earlier protocols in which every request that brings no work still means what it does today.
STILL_SPOKEN = (2,)
# Other releases look for these very words.
OTHER = "The supervisor is of another version."
NEWER = "A newer clustertool runs this cluster. Upgrade this one."


class OtherVersionError(ClusterToolError):
    """It has done nothing, and may be replaced by one of ours."""


class NewerVersionError(ClusterToolError):
    pass


def fingerprint() -> str:
    """Of the code on disk: the same for a checkout, its wheel, and its copy on a master."""
    digest = hashlib.sha256()
    for root in (Path(__file__).resolve().parents[1], bundled("remote")):
        for path in code_files(root):
            name = path.relative_to(root)
            if name.parts[0] not in ("_bundled", "examples"):
                digest.update(f"{name}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]


def refusal(protocol: int, wanted: str, own: str) -> str:
    """The supervisor's side: why it does not serve a request, if it does not."""
    if protocol < PROTOCOL:
        return NEWER
    return OTHER if protocol > PROTOCOL or wanted not in ("", own) else ""


def negotiate(envelope: Envelope[Any], exchange: Callable[[bytes], bytes]) -> Reply:
    """`fab`'s side. An envelope with a fingerprint is for no other supervisor than ours."""
    for protocol in (PROTOCOL, *(() if envelope.fingerprint else STILL_SPOKEN)):
        line = msgspec.json.encode(replace(envelope, protocol=protocol)) + b"\n"
        reply = msgspec.json.decode(exchange(line), type=Reply)
        if reply.error == NEWER:
            raise NewerVersionError(NEWER)
        if not reply.error.startswith(OTHER):
            return reply
    raise OtherVersionError(OTHER)
