"""Unix sockets whose paths are longer than an address may be."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

MAX_ADDRESS_BYTES = 100  # Linux allows 107, and macOS 103


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """To bind or connect to. A long path works on Linux alone."""
    if len(os.fsencode(path)) <= MAX_ADDRESS_BYTES:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
